"""Who may attend to whom, kept as structure until a back end needs it dense. True means attend."""

import dataclasses
import functools
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int


@dataclass(frozen=True)
class Side:
    """The queries or the keys."""

    index: Int[Array, "#B N"]  # real tokens before it in its segment: causality and windows compare these
    position: Int[Array, "#B N"]  # the same, unless the caller gave positions
    real: Bool[Array, "B N"] | None = None
    segment: Int[Array, "B N"] | None = None

    def slice(self, start: Array | int, size: int) -> "Side":
        cut = functools.partial(jax.lax.dynamic_slice_in_dim, start_index=start, slice_size=size, axis=1)
        return Side(**jax.tree.map(cut, vars(self)))


@dataclass(frozen=True)
class Mask:
    queries: Side
    keys: Side
    causal: bool = False
    window: int | None = None
    pattern: Bool[Array, "#B T S"] | None = None
    max_segments: int | None = None  # see `forward`

    @property
    def is_square(self) -> bool:
        """Whether a sequence attends to itself, with no cache."""
        return self.queries is self.keys

    def dense(self) -> Bool[Array, "#B 1 T S"] | None:
        """None when everything is visible."""
        q, k = self.queries, self.keys
        distance = q.index[:, :, None] - k.index[:, None]
        rules = [] if self.pattern is None else [self.pattern]
        if self.causal:
            rules.append(distance >= 0)
        if self.window is not None:
            rules.append(abs(distance) < self.window)
        if q.real is not None:
            rules.append(q.real[:, :, None])
        if k.real is not None:
            rules.append(k.real[:, None])
        if q.segment is not None and k.segment is not None:
            rules.append(q.segment[:, :, None] == k.segment[:, None])
        return functools.reduce(jnp.logical_and, rules)[:, None] if rules else None

    def slice(self, start: Array | int, size: int, num_keys: int) -> "Mask":
        """The mask of `size` queries from `start`, over the first `num_keys` keys."""
        pattern = self.pattern
        if pattern is not None:
            pattern = jax.lax.dynamic_slice_in_dim(pattern[..., :num_keys], start, size, axis=1)
        queries, keys = self.queries.slice(start, size), self.keys.slice(0, num_keys)
        return dataclasses.replace(self, queries=queries, keys=keys, pattern=pattern)


def clear_padding(x: Array, real: Bool[Array, "B T"] | None) -> Array:
    """A zero weight does not stop a NaN, so padded rows are zeroed before they meet real ones."""
    return x if real is None else jnp.where(real.reshape(*real.shape, *[1] * (x.ndim - 2)), x, 0)
