"""Softmax and GELU, with derivatives that take fewer passes over memory than JAX's own."""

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


def held(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """x, computed once. On a CPU, XLA would repeat a stream's cheap steps since the first layer in each reader."""
    return jax.lax.optimization_barrier(x) if chip_of(x).platform == "cpu" else x
