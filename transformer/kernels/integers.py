"""Products with int8 weights."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int8

from transformer.devices import chip_of

LARGEST = 127
FINER = 2 * LARGEST  # a second pass's steps in one of the first's


def int8_product(
    x: Float[Array, "*batch I"], values: Int8[Array, "O I"], scale: Float[Array, " O"], passes: int
) -> Float[Array, "*batch O"]:
    """x @ (values * scale[:, None]).T in float32. A CPU rounds each row of x to 8 bits for each of its `passes`."""
    if passes == 0 or chip_of(x).platform != "cpu":
        sums = jax.checkpoint(_widened)(x, values)  # or the backward pass would keep a wide copy of every weight
    else:
        sums = _in_integers(passes, x.reshape(-1, x.shape[-1]), values).reshape(*x.shape[:-1], -1)
    return sums * jax.lax.broadcast_to_rank(scale, sums.ndim)


def _widened(x: Array, values: Array) -> Array:
    exact = "highest" if x.dtype == jnp.float32 else "default"
    return jnp.einsum("...i,oi->...o", x, values.astype(x.dtype), precision=exact, preferred_element_type="float32")


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _in_integers(passes: int, x: Float[Array, "N I"], values: Int8[Array, "O I"]) -> Float[Array, "N O"]:
    x = x.astype(jnp.float32)
    step = jnp.maximum(jnp.abs(x).max(-1, keepdims=True), 1e-30) / LARGEST
    scaled = x * (1 / step)
    coarse = jnp.rint(scaled)
    if passes == 1 and x.shape[0] != 1:  # XLA has no fast kernel for a single row
        return _sums(coarse, values) * step
    both = _sums(jnp.concatenate([coarse, jnp.rint((scaled - coarse) * FINER)]), values)
    first, second = jnp.split(both, 2)
    return (first + second * (1 / FINER)) * step


@_in_integers.defjvp
def _in_integers_jvp(passes: int, primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    """Rounding has no slope, so the derivative is that of the exact product."""
    (x, values), (dx, _) = primals, tangents
    return _in_integers(passes, x, values), _widened(dx, values)


def _sums(rows: Float[Array, "N I"], values: Int8[Array, "O I"]) -> Float[Array, "N O"]:
    return jnp.einsum("ni,oi->no", rows.astype(jnp.int8), values, preferred_element_type=jnp.int32).astype(jnp.float32)
