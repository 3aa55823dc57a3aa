"""Weights that are held in some other form than one plain array. `kernels/products.py` multiplies by each."""

import abc
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from transformer.parts import Params


class TypedWeight(abc.ABC):
    """It stands in a tree of weights where the array that it equals would."""

    @property
    @abc.abstractmethod
    def shape(self) -> tuple[int, ...]:
        """That array's shape."""

    @abc.abstractmethod
    def as_array(self) -> Array: ...


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class LowRank(TypedWeight):
    """base + a @ b, without forming the sum."""

    base: Any  # [I,O], itself plain or typed
    a: Any  # [I,R]
    b: Any  # [R,O]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.base.shape

    def as_array(self) -> Array:
        return as_arrays(self.base) + jnp.matmul(self.a, self.b, precision="highest")


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Transposed(TypedWeight):
    """An [I,O] kernel stored as [O,I], which a CPU reads fastest when it decodes."""

    rows: Any

    @property
    def shape(self) -> tuple[int, ...]:
        return self.rows.shape[::-1]

    def as_array(self) -> Array:
        return self.rows.T


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PaddedTable(TypedWeight):
    """A token table with spare rows after the first `size`, so that a CPU can read it in equal slabs."""

    rows: Any
    size: int = field(metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        return self.size, self.rows.shape[1]

    def as_array(self) -> Array:
        return self.rows[: self.size]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Int8(TypedWeight):
    """An [...,I,O] kernel as whole numbers from -127 to 127, and a scale for each output."""

    values: Any  # [...,O,I]
    scale: Any  # [...,O]
    totals: Any  # [...,O]: the sum of each output's values
    passes: int = field(metadata={"static": True})  # on a CPU, activations get 8 bits for each. 0 leaves them whole

    @property
    def shape(self) -> tuple[int, ...]:
        *stack, outputs, inputs = self.values.shape
        return *stack, inputs, outputs

    def as_array(self) -> Array:
        return (self.values.astype(jnp.float32) * self.scale[..., None]).swapaxes(-1, -2)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Int8Table(TypedWeight):
    """A token table as centre + spread * scale * values."""

    values: Any  # [V,D]
    scale: Any  # [V]
    totals: Any  # [V]
    centre: Any  # [D]
    spread: Any  # [D]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    def as_array(self) -> Array:
        return self.centre[None] + self.spread[None] * self.scale[:, None] * self.values.astype(jnp.float32)


def as_arrays(params: Params | Any) -> Any:
    """Return the same weights as plain arrays: int8 ones are dequantised, and LoRA adapters are merged.

    Example:
        >>> import jax, numpy as np, transformer as tj
        >>> tj.ops.as_arrays({"kernel": np.ones((4, 8))})["kernel"].shape
        (4, 8)
    """

    def is_typed(weight: Any) -> bool:
        return isinstance(weight, TypedWeight)

    return jax.tree.map(lambda weight: weight.as_array() if is_typed(weight) else weight, params, is_leaf=is_typed)
