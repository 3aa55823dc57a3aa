"""The one product of activations with a weight, and how each kind of weight and of chip does it best."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from transformer.devices import chip_of
from transformer.kernels.integers import int8_product
from transformer.sharding import splits_length
from transformer.weights.typed import Int8, LowRank, Transposed, TypedWeight

TPU_SUBLANES = 8
MOST_SLABS = 8
MOST_JOINED = 2**19  # results; joining the slabs of more, as of many rows' logits, costs more than slabs save


def matmul(x: Float[Array, "*batch I"], weight: Float[Array, "I O"] | TypedWeight) -> Float[Array, "*batch O"]:
    """Compute x @ weight, from [..., inputs] to [..., outputs], in x's dtype. The weight may be int8 or have LoRA.

    Example:
        >>> import numpy as np, transformer as tj
        >>> tj.ops.matmul(np.ones((2, 4), np.float32), np.ones((4, 8), np.float32)).shape
        (2, 8)
    """
    return _product(weight, x)


@functools.singledispatch
def _product(weight: Any, x: Array) -> Array:
    return exactly(jnp.matmul, x, weight.astype(x.dtype))


@_product.register
def _low_rank_product(weight: LowRank, x: Array) -> Array:
    return matmul(x, weight.base) + matmul(matmul(x, weight.a), weight.b)


@_product.register
def _int8_product(weight: Int8, x: Array) -> Array:
    return int8_product(x, weight).astype(x.dtype)


@_product.register
def _transposed_product(weight: Transposed, x: Array) -> Array:
    """XLA streams the weights up to twice as fast as a batch of slabs, if there are few rows."""
    rows = x.reshape(-1, x.shape[-1])
    count = math.gcd(len(weight.rows), _useful_slabs(len(rows), len(weight.rows)))
    copies = jnp.broadcast_to(rows, (count, *rows.shape))
    slabs = weight.rows.reshape(count, -1, x.shape[-1]).astype(x.dtype)
    return exact_einsum("hni,hoi->nho", copies, slabs).reshape(*x.shape[:-1], -1)


def _useful_slabs(rows: int, outputs: int) -> int:
    if rows == 1:
        return MOST_SLABS
    return 2 if rows <= 64 and rows * outputs <= MOST_JOINED else 1


def precision(x: Array) -> jax.lax.Precision:
    """float32 means true float32 products. JAX's default is TF32 on a GPU and bfloat16 on a TPU."""
    return jax.lax.Precision.DEFAULT if x.dtype == jnp.bfloat16 else jax.lax.Precision.HIGHEST


def exactly(product: Callable[..., Array], a: Float[Array, "*batch I"], b: Array) -> Array:
    """`product(a, b)` at a's `precision`."""
    exact = functools.partial(product, precision=precision(a))
    is_one_row = a.ndim == 1 or a.shape[-2] == 1
    if not is_one_row or chip_of(a).platform != "cpu":
        return exact(a, b)
    # A CPU's default is true float32 too. At the highest precision, jax 0.12 takes five times as long over one row.
    return jax.lax.platform_dependent(a, b, cpu=functools.partial(product, precision="default"), default=exact)


def exact_einsum(formula: str, a: Array, b: Array) -> Array:
    return exactly(functools.partial(jnp.einsum, formula), a, b)


def wide_einsum(formula: str, a: Array, b: Array) -> Array:
    """A product with a float32 result."""
    if a.dtype == b.dtype == jnp.bfloat16:
        return _widened(formula, a, b)
    return _wide(formula, a, b)


def _wide(formula: str, a: Array, b: Array) -> Array:
    return exactly(functools.partial(jnp.einsum, formula, preferred_element_type="float32"), a, b)


_widened = jax.custom_jvp(_wide, nondiff_argnums=(0,))


@_widened.defjvp
def _widened_jvp(formula: str, primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    """JAX's own rule would run the backward products in float32, at half of a GPU's rate or less."""
    (a, b), (da, db) = primals, tangents
    product = functools.partial(jnp.einsum, formula, precision=precision(a))
    return _widened(formula, a, b), (product(da, b) + product(a, db)).astype(jnp.float32)


def as_rows(x: Float[Array, "*batch D"]) -> Array:
    """A CPU is faster with one batch axis, backward pass included. A TPU would copy x to join them."""
    stays_apart = chip_of(x).platform != "cpu" or (x.ndim > 2 and splits_length(x))
    return x if stays_apart else x.reshape(-1, x.shape[-1])


def spread(vector: Float[ArrayLike, " N"], x: Array) -> Array:
    """A vector with as many axes as x, so that it broadcasts even where rank promotion is forbidden."""
    return jax.lax.broadcast_to_rank(vector, x.ndim)


def add_bias(y: Float[Array, "*batch O"], bias: Float[Array, " O"]) -> Float[Array, "*batch O"]:
    bias = bias.astype(y.dtype)
    return _add_on_tpu(y, bias) if chip_of(y).platform == "tpu" else y + spread(bias, y)


@jax.custom_jvp
def _add_on_tpu(y: Float[Array, "*batch O"], bias: Float[Array, " O"]) -> Float[Array, "*batch O"]:
    return y + spread(bias, y)


@_add_on_tpu.defjvp
def _add_on_tpu_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    """The bias's gradient is a sum over tokens. As a product with ones, it goes to the far faster matrix unit."""
    (y, bias), (dy, dbias) = primals, tangents
    # Without the barrier and the extra rows, XLA would turn the product back into a sum.
    ones = jax.lax.optimization_barrier(jnp.ones((*y.shape[:-1], TPU_SUBLANES), y.dtype))
    rows = jnp.pad(dbias[None], ((0, TPU_SUBLANES - 1), (0, 0)))
    return _add_on_tpu(y, bias), dy + jnp.matmul(ones, rows, precision=precision(y))
