"""Products with int8 weights."""

import functools
import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int8, Int32

from transformer.devices import chip_of
from transformer.kernels import unsigned
from transformer.kernels.few_rows import few_rows_product
from transformer.weights import typed

LARGEST, OFFSET = 127, 128
FINER = 2 * LARGEST  # a second pass's steps in one of the first's
FEW_ROWS = 2 if unsigned.HAS_VNNI else 8  # for more, rearranging the weights pays


def int8_product(x: Float[Array, "*batch I"], weight: typed.Int8) -> Float[Array, "*batch O"]:
    """x @ weight in float32. A CPU rounds each of many rows of x to 8 bits for each of the weight's passes."""
    if weight.passes == 0 or chip_of(x).platform != "cpu":
        sums = jax.checkpoint(_widened)(x, weight.values)  # or the backward pass would keep a wide copy of each weight
    else:
        rows = x.reshape(-1, x.shape[-1])
        sums = _in_integers(weight.passes, rows, weight.values, weight.totals).reshape(*x.shape[:-1], -1)
    return sums * jax.lax.broadcast_to_rank(weight.scale, sums.ndim)


def _widened(x: Array, values: Array) -> Array:
    exact = "highest" if x.dtype == jnp.float32 else "default"
    return jnp.einsum("...i,oi->...o", x, values.astype(x.dtype), precision=exact, preferred_element_type="float32")


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _in_integers(
    passes: int, x: Float[Array, "N I"], values: Int8[Array, "O I"], totals: Float[Array, " O"]
) -> Float[Array, "N O"]:
    x = x.astype(jnp.float32)
    # In one pass a row is rounded coarsely, and that must not depend on the size of its batch.
    if isinstance(x.shape[0], int) and 1 <= x.shape[0] <= (1 if passes == 1 else FEW_ROWS):
        return few_rows_product(x, values)
    step = jnp.maximum(_peaks(x), 1e-30) / LARGEST
    scaled = x * (1 / step)
    if passes == 1:
        return _sums(scaled, values, totals) * step
    coarse = jnp.rint(scaled)
    both = _sums(jnp.concatenate([coarse, (scaled - coarse) * FINER]), values, totals)
    first, second = jnp.split(both, 2)
    return (first + second * (1 / FINER)) * step


@_in_integers.defjvp
def _in_integers_jvp(passes: int, primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    """Rounding has no slope, so the derivative is that of the exact product."""
    return _in_integers(passes, *primals), _widened(tangents[0], primals[1])


def _peaks(x: Float[Array, "N I"]) -> Float[Array, "N 1"]:
    """Each row's largest magnitude. As integers, a NaN is the largest; XLA's fast float maximum would skip it."""
    bits = jax.lax.bitcast_convert_type(x, jnp.int32) & 0x7FFFFFFF
    while bits.shape[1] > 32 and (parts := math.gcd(bits.shape[1], 8)) > 1:  # whole vectors at a time
        bits = bits.reshape(-1, parts, bits.shape[1] // parts).max(1)
    return jax.lax.bitcast_convert_type(bits.max(1, keepdims=True), jnp.float32)


def _nearest(x: Float[Array, "N I"], offset: int) -> Int32[Array, "N I"]:
    """Its low byte is round(x) + offset, since floats of this size are whole. A cast would also test the range."""
    return jax.lax.bitcast_convert_type(x + (1.5 * 2**23 + offset), jnp.int32)


def _sums(rows: Float[Array, "N I"], values: Int8[Array, "O I"], totals: Float[Array, " O"]) -> Float[Array, "N O"]:
    """round(rows) @ values.T, which is the same either way."""
    if not unsigned.HAS_VNNI:
        signed = _nearest(rows, 0).astype(jnp.int8)
        return jnp.einsum("ni,oi->no", signed, values, preferred_element_type=jnp.int32).astype(jnp.float32)
    sums = unsigned.unsigned_product(_nearest(rows, OFFSET).astype(jnp.uint8), values)
    return (sums - OFFSET * totals.astype(jnp.int32)[None]).astype(jnp.float32)
