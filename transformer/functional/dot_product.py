"""The attention formula for callers who bring their own queries, keys and values."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from transformer.errors import UserError
from transformer.explicit import any_mesh
from transformer.functional.attention import attention_scores, masked_softmax, mix_values
from transformer.functional.checks import broadcasts
from transformer.functional.masks import clear_padding


@functools.partial(jax.jit, static_argnames="causal")
@any_mesh
def attention_weights(
    q: Float[Array, "B T H K"],
    k: Float[Array, "B S G K"],
    *,
    mask: Bool[Array, "#B #H #T #S"] | None = None,
    bias: Float[Array, "#B #H #T #S"] | None = None,
    causal: bool = False,
    scale: float | None = None,
) -> Float[Array, "B H T S"]:
    """Compute the attention weights, softmax(scale * q k^T + bias).

    Args:
        q: [batch, queries, heads, head size].
        k: [batch, keys, key/value heads, head size]. Fewer heads than q has give grouped-query attention.
        mask: Booleans of rank 4 that broadcast to [batch, heads, queries, keys], true where a query may attend.
        bias: Numbers of such a shape, which are added to the scores.
        causal: Hide later keys. The last query is aligned with the last key.
        scale: The factor on the scores. The default is 1 / sqrt(head size).

    Returns:
        [batch, heads, queries, keys]. A query that may attend to no key gets zeros.

    Example:
        >>> import jax, numpy as np, transformer as tj
        >>> q, k = np.ones((1, 5, 4, 8), np.float32), np.ones((1, 5, 2, 8), np.float32)
        >>> tj.attention_weights(q, k, causal=True)[0, 0, 1].tolist()
        [0.5, 0.5, 0.0, 0.0, 0.0]
    """
    _check(q, k, mask, bias)
    if mask is not None:
        q, k = clear_padding(q, mask.any((1, 3))), clear_padding(k, mask.any((1, 2)))
    if causal:
        past = jnp.tri(q.shape[1], k.shape[1], k.shape[1] - q.shape[1], dtype=bool)[None, None]
        mask = past if mask is None else mask & past
    scores = attention_scores(q, k.swapaxes(1, 2), scale)
    return masked_softmax(scores if bias is None else scores + bias, mask)


@functools.partial(jax.jit, static_argnames="causal")
@any_mesh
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
    """Compute scaled dot-product attention, softmax(scale * q k^T + bias) v.

    Args:
        q: [batch, queries, heads, head size].
        k, v: [batch, keys, key/value heads, head size]. Fewer heads than q has give grouped-query attention.
        mask: Booleans of rank 4 that broadcast to [batch, heads, queries, keys], true where a query may attend.
        bias: Numbers of such a shape, which are added to the scores.
        causal: Hide later keys. The last query is aligned with the last key.
        scale: The factor on the scores. The default is 1 / sqrt(head size).

    Returns:
        [batch, queries, heads, head size]. A query that may attend to no key gets zeros.

    Example:
        >>> import jax, numpy as np, transformer as tj
        >>> q, k = np.ones((1, 5, 4, 8), np.float32), np.ones((1, 5, 2, 8), np.float32)
        >>> tj.dot_product_attention(q, k, k, causal=True).shape
        (1, 5, 4, 8)
    """
    if v.shape[:-1] != k.shape[:-1]:
        raise UserError(f"k and v must both be [B,S,G,K], got {k.shape} and {v.shape}.")
    weights = attention_weights(q, k, mask=mask, bias=bias, causal=causal, scale=scale)
    v = clear_padding(v, None if mask is None else mask.any((1, 2))).astype(jnp.result_type(v, float))
    return mix_values(weights, v.swapaxes(1, 2))


def _check(q: Array, k: Array, mask: Array | None, bias: Array | None) -> None:
    same_rows_and_size = q.ndim == k.ndim == 4 and (q.shape[0], q.shape[3]) == (k.shape[0], k.shape[3])
    if not same_rows_and_size or q.shape[2] % k.shape[2]:
        raise UserError(f"q must be [B,T,H,K] and k [B,S,G,K], with G dividing H. Got {q.shape} and {k.shape}.")
    if mask is not None and mask.dtype != bool:
        raise UserError(f"mask must be boolean (True attends), got {mask.dtype}. Additive terms go in bias.")
    if bias is not None and bias.dtype == bool:
        raise UserError("bias is added to the scores, so it cannot be boolean. Pass it as mask.")
    full = (q.shape[0], q.shape[2], q.shape[1], k.shape[1])
    for name, x in (("mask", mask), ("bias", bias)):
        if x is not None and (x.ndim != 4 or not broadcasts(x.shape, full)):
            raise UserError(f"{name} must have rank 4 and broadcast to [B,H,T,S] = {full}, got {x.shape}.")
