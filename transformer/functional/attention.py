"""Scaled dot-product attention: softmax(q k^T / sqrt(K)) v."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from transformer.errors import UserError
from transformer.functional.layers import precision, wide_einsum
from transformer.functional.masks import clear_padding


def attention_scores(
    q: Float[Array, "B T H K"], k: Float[Array, "B G S K"], scale: float | None = None
) -> Float[Array, "B H T S"]:
    """q k^T / sqrt(K), in float32. Each of the G key heads serves H/G neighbouring query heads."""
    batch, length, heads, size = q.shape
    grouped = q.swapaxes(1, 2).reshape(batch, k.shape[1], -1, size)
    scores = wide_einsum("bgtk,bgsk->bgts", grouped, k)
    return scores.reshape(batch, heads, length, -1) * (size**-0.5 if scale is None else scale)


def masked_softmax(scores: Float[Array, "B H T S"], mask: Bool[Array, "#B #H #T #S"] | None) -> Array:
    """Weights that sum to 1 over the visible keys. A row that sees nothing is all zero."""
    return _softmax(scores if mask is None else jnp.where(mask, scores, -jnp.inf))


def mix_values(weights: Float[Array, "B H T S"], v: Float[Array, "B G S K"]) -> Float[Array, "B T H K"]:
    """Each query's weighted sum of the values."""
    batch, heads, length, keys = weights.shape
    grouped = weights.astype(v.dtype).reshape(batch, v.shape[1], -1, keys)
    mixed = jnp.einsum("bgts,bgsk->bgtk", grouped, v, precision=precision(v))
    return mixed.reshape(batch, heads, length, -1).swapaxes(1, 2)


@jax.custom_jvp
def _softmax(scores: Array) -> Array:
    peak = jnp.maximum(scores.max(-1, keepdims=True), jnp.finfo(scores.dtype).min)
    powers = jnp.exp(scores - peak)
    return powers * (1 / jnp.maximum(powers.sum(-1, keepdims=True), 1))  # only an empty row sums to under 1


@_softmax.defjvp
def _softmax_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    weights = _softmax(*primals)
    change = weights * tangents[0]
    return weights, change - weights * change.sum(-1, keepdims=True)


@functools.partial(jax.jit, static_argnames="causal")
def attention_weights(
    q: Float[Array, "B T H K"],
    k: Float[Array, "B S G K"],
    *,
    mask: Bool[Array, "#B #H #T #S"] | None = None,
    bias: Float[Array, "#B #H #T #S"] | None = None,
    causal: bool = False,
    scale: float | None = None,
) -> Float[Array, "B H T S"]:
    """softmax(scale * q k^T + bias) over the keys where `mask` is true. `causal` aligns bottom-right."""
    _check(q, k, mask, bias)
    if mask is not None:
        q, k = clear_padding(q, mask.any((1, 3))), clear_padding(k, mask.any((1, 2)))
    if causal:
        past = jnp.tri(q.shape[1], k.shape[1], k.shape[1] - q.shape[1], dtype=bool)[None, None]
        mask = past if mask is None else mask & past
    scores = attention_scores(q, k.swapaxes(1, 2), scale)
    return masked_softmax(scores if bias is None else scores + bias, mask)


@functools.partial(jax.jit, static_argnames="causal")
def dot_product_attention(
    q: Float[Array, "B T H K"],
    k: Float[Array, "B S G K"],
    v: Float[Array, "B S G K"],
    *,
    mask: Bool[Array, "#B #H #T #S"] | None = None,
    bias: Float[Array, "#B #H #T #S"] | None = None,
    causal: bool = False,
    scale: float | None = None,
) -> Float[Array, "B T H K"]:
    """The values, mixed by `attention_weights`."""
    if v.shape[:-1] != k.shape[:-1]:
        raise UserError(f"k and v must both be [B,S,G,K], got {k.shape} and {v.shape}.")
    weights = attention_weights(q, k, mask=mask, bias=bias, causal=causal, scale=scale)
    v = clear_padding(v, None if mask is None else mask.any((1, 2))).astype(jnp.result_type(v, float))
    return mix_values(weights, v.swapaxes(1, 2))


def _check(q: Array, k: Array, mask: Array | None, bias: Array | None) -> None:
    if q.ndim != 4 or k.ndim != 4 or q.shape[::3] != k.shape[::3] or q.shape[2] % k.shape[2]:
        raise UserError(f"q must be [B,T,H,K] and k [B,S,G,K], with G dividing H. Got {q.shape} and {k.shape}.")
    if mask is not None and mask.dtype != bool:
        raise UserError(f"mask must be boolean (True attends), got {mask.dtype}. Additive terms go in bias.")
    if bias is not None and bias.dtype == bool:
        raise UserError("bias is added to the scores, so it cannot be boolean. Pass it as mask.")
    full = (q.shape[0], q.shape[2], q.shape[1], k.shape[1])
    for name, x in (("mask", mask), ("bias", bias)):
        if x is not None and (x.ndim != 4 or any(n not in (1, m) for n, m in zip(x.shape, full, strict=True))):
            raise UserError(f"{name} must have rank 4 and broadcast to [B,H,T,S] = {full}, got {x.shape}.")
