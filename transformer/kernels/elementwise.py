"""Softmax and GELU, with derivatives that take fewer passes over memory than JAX's own."""

import functools
import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from transformer.devices import chip_of


@jax.custom_jvp
def softmax(scores: Float[Array, "*batch S"]) -> Float[Array, "*batch S"]:
    """exp(scores) / sum(exp(scores)), and zeros for a row that is all -inf."""
    peak = jnp.maximum(scores.max(-1, keepdims=True), jnp.finfo(scores.dtype).min)
    powers = jnp.exp(scores - peak)
    return powers * (1 / jnp.maximum(powers.sum(-1, keepdims=True), 1))  # only an empty row sums to under 1


@softmax.defjvp
def _softmax_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    weights = softmax(*primals)
    change = weights * tangents[0]
    return weights, change - weights * change.sum(-1, keepdims=True)


def peak_and_total(x: Float[Array, "*batch N"]) -> tuple[Float[Array, "*batch"], Float[Array, "*batch"]]:
    """The highest value, and the sum of exp(x - that). A GPU finds both in one pass (Milakov and Gimelshein, 2018)."""
    if chip_of(x).platform != "gpu":
        peak = jax.lax.stop_gradient(x.max(-1))
        return peak, jnp.exp(x - peak[..., None]).sum(-1)
    return _in_one_pass(x)


@jax.custom_jvp
def _in_one_pass(x: Float[Array, "*batch N"]) -> tuple[Float[Array, "*batch"], Float[Array, "*batch"]]:
    def join(left: tuple[Array, Array], right: tuple[Array, Array]) -> tuple[Array, Array]:
        (a, a_total), (b, b_total) = left, right
        ratio = jnp.exp(-abs(a - b))
        return jnp.maximum(a, b), jnp.where(a > b, a_total + b_total * ratio, a_total * ratio + b_total)

    lowest = jnp.finfo(x.dtype).min  # two infinities would have no difference
    ones = (x != -jnp.inf).astype(x.dtype)
    return jax.lax.reduce((jnp.maximum(x, lowest), ones), (lowest, x.dtype.type(0)), join, (x.ndim - 1,))


@_in_one_pass.defjvp
def _in_one_pass_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    """The peak counts as a constant."""
    peak, total = _in_one_pass(*primals)
    return (peak, total), (jnp.zeros_like(peak), (jnp.exp(primals[0] - peak[..., None]) * tangents[0]).sum(-1))


def _normal_cdf(x: Array) -> Array:
    return 0.5 + 0.5 * jax.lax.erf(x * math.sqrt(0.5))


@jax.custom_jvp
def gelu(x: Float[Array, "..."]) -> Float[Array, "..."]:
    """Exact GELU. jax.nn.gelu(approximate=False) goes through erfc, which is far slower on a CPU."""
    wide = x.astype(jnp.float32)
    return (wide * _normal_cdf(wide)).astype(x.dtype)


@gelu.defjvp
def _gelu_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    (x,), (dx,) = primals, tangents
    wide = x.astype(jnp.float32)
    slope = _normal_cdf(wide) + wide * jnp.exp(-0.5 * wide * wide) * (1 / math.sqrt(2 * math.pi))
    return gelu(x), dx * slope.astype(x.dtype)


def gelu_tanh(x: Float[Array, "..."]) -> Float[Array, "..."]:
    """On a GPU the backward pass starts again from x. So cuBLAS can apply it inside the matmul that made x."""
    approximate = functools.partial(jax.nn.gelu, approximate=True)
    return jax.checkpoint(approximate)(x) if chip_of(x).platform == "gpu" else approximate(x)


def held(x: Float[Array, "*shape"], on: str) -> Float[Array, "*shape"]:
    """x, computed once. On this platform, XLA would repeat the steps that made it in each kernel that reads it."""
    return jax.lax.optimization_barrier(x) if chip_of(x).platform == on else x
