"""Choosing the next token. The settings are data, so a new temperature compiles nothing."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from transformer.errors import UserError
from transformer.functional.checks import concrete


def _keep_top(logits: Float[Array, "B V"], mass: Array, needed: Array) -> Float[Array, "B V"]:
    """Keep the highest logits that together hold `needed` of `mass`, and any that tie with the last.

    The cut is found bit by bit: 32 sums are far cheaper than sorting a vocabulary.
    """
    bits = jax.lax.bitcast_convert_type(jnp.where(logits == 0, 0, logits), jnp.uint32)
    ranks = jnp.where(bits >> 31 == 1, ~bits, bits | jnp.uint32(2**31))  # ordered as the floats are

    def refine(index: Array, cut: Array) -> Array:
        higher = cut | (jnp.uint32(2**31) >> index.astype(jnp.uint32))
        return jnp.where(jnp.where(ranks >= higher, mass, 0).sum(-1, keepdims=True) >= needed, higher, cut)

    cut = jax.lax.fori_loop(0, 32, refine, jnp.zeros_like(ranks[:, :1]))
    return jnp.where(ranks >= cut, logits, -jnp.inf)


@jax.jit
def draw(keys: PRNGKeyArray, logits: Float[Array, "B V"], temperature: Array, top_k: Array, top_p: Array) -> Array:
    """`sample` with one key per row, and top_k = 0 for no filter."""

    def random() -> Int[Array, " B"]:
        x = (logits - logits.max(-1, keepdims=True)) / temperature
        x = jax.lax.cond(top_k > 0, lambda: _keep_top(x, jnp.ones_like(x), top_k), lambda: x)
        x = jax.lax.cond(top_p < 1, lambda: _keep_top(x, jax.nn.softmax(x), top_p), lambda: x)
        return jax.vmap(jax.random.categorical)(keys, x)

    return jax.lax.cond(temperature > 1e-30, random, lambda: logits.argmax(-1)).astype(jnp.int32)


def check_sampling(temperature: Any, top_k: Any, top_p: Any) -> None:
    if temperature is None:
        raise UserError("temperature must be a number, got None. 0 is greedy, and 1 leaves the chances as they are.")
    for name, value in (("temperature", temperature), ("top_k", top_k), ("top_p", top_p)):
        if (known := concrete(value)) is not None and (known.size != 1 or known.dtype.kind in "OSUc"):
            raise UserError(f"{name} must be one number, got {value!r}.")
    if (known := concrete(temperature)) is not None and not 0 <= known < 1e30:
        raise UserError(f"temperature must be a finite number from 0 (greedy) up, got {temperature}.")
    if (known := concrete(top_k)) is not None and not (0 <= known < 1e30 and known % 1 == 0):
        raise UserError(f"top_k must be a positive whole number, or None for no filter, got {top_k}.")
    if (known := concrete(top_p)) is not None and not 0 < known <= 1:
        raise UserError(f"top_p must be above 0 and at most 1, got {top_p}.")


def sample(
    key: PRNGKeyArray,
    logits: Float[Array, "*batch V"],
    *,
    temperature: float | Array = 1.0,
    top_k: int | Array | None = None,
    top_p: float | Array | None = None,
) -> Int[Array, "*batch"]:
    """One token per row: scale by temperature (0 is greedy), keep the top k, then the top p, and draw."""
    check_sampling(temperature, top_k, top_p)
    rows = jnp.asarray(logits, jnp.float32).reshape(-1, logits.shape[-1])
    settings = (
        jnp.float32(temperature),
        jnp.float32(0 if top_k is None else top_k),
        jnp.float32(1 if top_p is None else top_p),
    )
    return draw(jax.random.split(key, len(rows)), rows, *settings).reshape(logits.shape[:-1])
