"""Multi-head attention, down to softmax(q kᵀ / √K) v.

B rows, T queries, S keys, H query heads, G key/value heads, K the size of a head.
"""

import functools

import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Bool, Float

from transformer.config import Config
from transformer.functional.layers import Hidden, linear, normalize
from transformer.functional.masks import Mask
from transformer.functional.passes import LayerPass
from transformer.kernels.arrange import by_head, by_length
from transformer.kernels.choice import choose_kernel
from transformer.kernels.elementwise import softmax
from transformer.kernels.products import exact_einsum, wide_einsum
from transformer.parts import Params


def multi_head(params: Params, x: Hidden, config: Config, call: LayerPass) -> Hidden:
    """Project to heads, attend in each, and project back."""
    source = x if call.context is None else call.context
    q = project(params, "q", x, config)
    k = project(params, "k", source, config)
    v = project(params, "v", source, config)
    mixed = attend(q, k, v, call)
    return linear(params["out"], mixed.reshape(*x.shape[:2], -1))


def project(params: Params, name: str, x: Hidden, config: Config) -> Float[Array, "B T heads K"]:
    """Project x [B,T,D] to the heads named "q", "k" or "v", with `tj.ATTENTION`'s weights and any QK norm."""
    heads = linear(params[name], x).reshape(*x.shape[:2], -1, config.head_size)
    if config.qk_norm and name != "v":
        heads = normalize(params[f"{name}_norm"], heads, config.norm_eps, centre=False)
    return heads


def attend(
    q: Float[Array, "B T H K"], k: Float[Array, "B S G K"], v: Float[Array, "B S G V"], call: LayerPass
) -> Float[Array, "B T H V"]:
    """Give the heads their positions, add what the cache holds, and apply the formula."""
    q = prepare("q", q, call)
    keys, values = call.remember(prepare("k", k, call)), call.remember(prepare("v", v, call))
    return by_length(apply_formula(q, keys, values, call))


def prepare(name: str, heads: Float[Array, "B T heads K"], call: LayerPass) -> Float[Array, "B T heads K"]:
    """Queries and keys get their positions here."""
    heads = by_head(heads.astype(call.config.dtype))
    return call.tap(name, heads if name == "v" else call.rotate(heads))


def apply_formula(
    q: Float[Array, "B T H K"], keys: Float[Array, "B G S K"], values: Float[Array, "B G S V"], call: LayerPass
) -> Float[Array, "B T H V"]:
    if call.config.attention_scale is not None:  # in place of the formula's 1 / √K
        q = (q.astype(jnp.float32) * (call.config.attention_scale * q.shape[-1] ** 0.5)).astype(q.dtype)
    # A kernel computes the same formula faster: fused, or a piece at a time.
    kernel = choose_kernel(call.config, call.needs(q, values))
    mixed = kernel(q, keys, values, call.mask_over(keys), functools.partial(formula, call))
    return call.tap("head_out", checkpoint_name(mixed, "attention"))


def formula(
    call: LayerPass,
    q: Float[Array, "B T H K"],
    k: Float[Array, "B G S K"],
    v: Float[Array, "B G S V"],
    mask: Mask,
    first_query: Array | int = 0,
) -> Float[Array, "B T H V"]:
    """softmax(q kᵀ / √K) v."""
    scores = attention_scores(q, k)
    scores = call.tap("attn_scores", call.modify_scores(scores, mask))
    weights = call.tap("attn_weights", masked_softmax(scores, mask.dense(), call.sinks))
    return mix_values(call.drop_weights(weights, first_query), v)


def attention_scores(
    q: Float[Array, "B T H K"], k: Float[Array, "B G S K"], scale: Array | float | None = None
) -> Float[Array, "B H T S"]:
    """q kᵀ / √K, in float32. Each of the G key heads serves H/G neighbouring query heads."""
    batch, length, heads, size = q.shape
    grouped = q.swapaxes(1, 2).reshape(batch, k.shape[1], -1, size)
    products = wide_einsum("bgtk,bgsk->bgts", grouped, k).reshape(batch, heads, length, -1)
    return products * (size**-0.5 if scale is None else scale)


def masked_softmax(
    scores: Float[Array, "B H T S"], mask: Bool[Array, "#B #H #T #S"] | None, sinks: Float[Array, " H"] | None = None
) -> Float[Array, "B H T S"]:
    """Weights that sum to 1 over the visible keys, less what a head's sink takes. A row that sees nothing is zero."""
    scores = scores if mask is None else jnp.where(mask, scores, -jnp.inf)
    if sinks is None:
        return softmax(scores)
    sink_scores = jnp.broadcast_to(sinks[None, :, None, None], (*scores.shape[:3], 1))
    return softmax(jnp.concatenate([scores, sink_scores], -1))[..., :-1]


def mix_values(weights: Float[Array, "B H T S"], v: Float[Array, "B G S V"]) -> Float[Array, "B T H V"]:
    """Each query's weighted sum of the values."""
    batch, heads, length, keys = weights.shape
    grouped = weights.astype(v.dtype).reshape(batch, v.shape[1], -1, keys)
    mixed = exact_einsum("bgts,bgsk->bgtk", grouped, v)
    return mixed.reshape(batch, heads, length, -1).swapaxes(1, 2)
