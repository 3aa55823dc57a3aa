"""A batch's tokens, as one share for each device that the batch and the length are split over."""

from dataclasses import dataclass

from jaxtyping import Array, Shaped

from transformer.sharding import Logical, constrain, splitting


@dataclass(frozen=True)
class Shares:
    batch: int
    length: int
    batch_ways: int
    length_ways: int
    axis: Logical  # the logical axis that the shares lie along

    @property
    def count(self) -> int:
        return self.batch_ways * self.length_ways

    def split(self, x: Shaped[Array, "B T *rest"]) -> Shaped[Array, "shares N *rest"]:
        """No token leaves its device."""
        rest = x.shape[2:]
        if self.length_ways > 1:
            x = x.reshape(self.batch_ways, -1, self.length_ways, self.length // self.length_ways, *rest).swapaxes(1, 2)
        return constrain(x.reshape(self.count, -1, *rest), self.axis)

    def join(self, x: Shaped[Array, "shares N *rest"]) -> Shaped[Array, "B T *rest"]:
        rest = x.shape[2:]
        x = constrain(x, self.axis)
        if self.length_ways > 1:
            x = x.reshape(self.batch_ways, self.length_ways, -1, self.length // self.length_ways, *rest).swapaxes(1, 2)
        return x.reshape(self.batch, self.length, *rest)


def shares_of(x: Array, batch: int, length: int) -> Shares:
    """For so many tokens on the mesh around x. What does not divide evenly stays whole."""
    ways = {"batch": splitting(x, "batch", batch)[1], "length": splitting(x, "length", length)[1]}
    return Shares(batch, length, ways["batch"], ways["length"], tuple(name for name in ways if ways[name] > 1))
