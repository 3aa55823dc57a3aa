"""The residual block and its two parts: multi-head attention and the feed-forward network."""

import contextlib
import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from transformer.config import Config
from transformer.errors import UserError
from transformer.functional.call import Call, begin
from transformer.functional.checks import as_hidden, as_mask
from transformer.functional.layers import ACTIVATIONS, linear, norm, normalize
from transformer.functional.masks import Mask, Side, clear_padding
from transformer.functional.positions import count_tokens
from transformer.parts import Params, Part
from transformer.sharding import constrain
from transformer.weights.checks import check_params
from transformer.weights.spec import attention_spec, block_spec, feed_forward_spec

Hidden = Float[Array, "B T D"]


def _attention(params: Params, x: Hidden, config: Config, call: Call) -> Hidden:
    def heads(name: str, source: Array) -> Array:
        return linear(params[name], source).reshape(*source.shape[:2], -1, config.head_size)

    source = x if call.context is None else call.context
    q, k, v = heads("q", x), heads("k", source), heads("v", source)
    if config.qk_norm:
        q = normalize(params["q_norm"], q, config.norm_eps, centre=False)
        k = normalize(params["k_norm"], k, config.norm_eps, centre=False)
    return linear(params["out"], call.attend(q, k, v).reshape(*x.shape[:2], -1))


def _feed_forward(params: Params, x: Hidden, config: Config, call: Call) -> Hidden:
    activate = ACTIVATIONS[config.activation]
    up = linear(params["up"], x)
    hidden = activate(linear(params["gate"], x)) * up if config.gated else activate(up)
    hidden = call.tap("mlp_hidden", hidden)
    return linear(params["down"], call.dropout("mlp_hidden", hidden, config.mlp_dropout))


ATTENTION = Part("multi_head_attention", attention_spec, _attention)
FEED_FORWARD = Part("feed_forward", feed_forward_spec, _feed_forward)


def run_block(params: Params, x: Hidden, config: Config, call: Call) -> Hidden:
    """Each part adds its update to the residual stream, with a norm before the part or after the sum."""

    def residual(name: str, x: Hidden) -> Hidden:
        pre = config.norm_position == "pre"
        update = _run_part(name, params.get(name, {}), norm(params[f"{name}_norm"], x, config) if pre else x, call)
        x = constrain(x + call.dropout(f"{name}_out", call.tap(f"{name}_out", update)), "batch")
        return x if pre else norm(params[f"{name}_norm"], x, config)

    x = call.tap("resid_mid", residual("attn", x))
    return call.tap("resid", residual("mlp", x))


def _part(name: str, config: Config) -> Part:
    return (config.attention_part or ATTENTION) if name == "attn" else (config.feed_forward_part or FEED_FORWARD)


def _run_part(name: str, params: Params, x: Hidden, call: Call) -> Hidden:
    part = _part(name, call.config)
    exact = jax.default_matmul_precision("highest") if x.dtype == jnp.float32 else contextlib.nullcontext()
    with exact:  # so that a user's plain `@` is true float32 too
        update = part.apply(params, x, call.config, call)
    if getattr(update, "shape", None) != x.shape:
        got = f"shape {update.shape}" if hasattr(update, "shape") else f"a {type(update).__name__}"
        raise UserError(f"The part {part.name!r} returned {got}. It must return its input's shape, {x.shape}.")
    if name == "attn" and call.stored is not None and call.written is None:
        raise UserError(f"The part {part.name!r} never calls call.attend, so it cannot use a KV cache.")
    return update.astype(x.dtype)


def start(x: Hidden, config: Config, **inputs: Any) -> tuple[Hidden, Call]:
    """Check vectors that come from outside, and begin a pass over them."""
    x = as_hidden("x", x, config)
    call, _ = begin(config, x.shape[:2], **inputs)
    return clear_padding(x, call.real), call


@functools.partial(jax.jit, static_argnames="config")
def multi_head_attention(
    params: Params,
    x: Hidden,
    config: Config,
    *,
    mask: Bool[Array, "B T"] | None = None,
    context: Float[Array, "B S D"] | None = None,
    context_mask: Bool[Array, "B S"] | None = None,
    segment_ids: Int[Array, "B T"] | None = None,
    positions: Int[Array, "B T"] | None = None,
    attention_mask: Bool[Array, "B T S"] | None = None,
    dropout_key: PRNGKeyArray | None = None,
) -> Hidden:
    """Attention from x to itself, or to `context`, with the weights `layer_params(params, i)["attn"]`.

    Cross-attention is not causal, and has no window and no rotary positions.
    """
    check_params(params, _part("attn", config).weights(config), ("q", "k", "v", "out", "q_norm", "k_norm"))
    inputs = dict(mask=mask, segment_ids=segment_ids, positions=positions, dropout_key=dropout_key)
    if context is None:
        if context_mask is not None:
            raise UserError("context_mask was given without a context.")
        return _run_part("attn", params, *start(x, config, attention_mask=attention_mask, **inputs))
    context = as_hidden("context", context, config)
    if segment_ids is not None or len(context) != len(x):
        raise UserError("Cross-attention needs one context per row, and takes attention_mask for segment_ids.")
    x, call = start(x, config, **inputs)
    real = as_mask("context_mask", context_mask, context.shape[:2])
    index = count_tokens(context.shape[1], real, None)
    pattern = as_mask("attention_mask", attention_mask, (*x.shape[:2], context.shape[1]))
    across = Mask(call.mask.queries, Side(index, index, real), pattern=pattern)
    call = dataclasses.replace(call, mask=across, context=clear_padding(context, real), rotary=None)
    return _run_part("attn", params, x, call)


@functools.partial(jax.jit, static_argnames="config")
def feed_forward(params: Params, x: Hidden, config: Config, *, dropout_key: PRNGKeyArray | None = None) -> Hidden:
    """The feed-forward network, with the weights `layer_params(params, i)["mlp"]`."""
    check_params(params, _part("mlp", config).weights(config), ("up", "gate", "down"))
    return _run_part("mlp", params, *start(x, config, dropout_key=dropout_key))


@functools.partial(jax.jit, static_argnames="config")
def block(
    params: Params,
    x: Hidden,
    config: Config,
    *,
    mask: Bool[Array, "B T"] | None = None,
    segment_ids: Int[Array, "B T"] | None = None,
    positions: Int[Array, "B T"] | None = None,
    attention_mask: Bool[Array, "B T T"] | None = None,
    dropout_key: PRNGKeyArray | None = None,
) -> Hidden:
    """One residual block, with the weights `layer_params(params, i)`."""
    check_params(params, block_spec(config), ("attn", "mlp"))
    inputs = dict(mask=mask, segment_ids=segment_ids, positions=positions, attention_mask=attention_mask)
    x, call = start(x, config, dropout_key=dropout_key, **inputs)
    return run_block(params, x, config, call)
