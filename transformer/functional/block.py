"""The residual block: attention, cross-attention if there is a source, then a feed-forward network."""

import jax.numpy as jnp

from transformer.config import Config
from transformer.functional.attention import multi_head
from transformer.functional.call import Call, run_part
from transformer.functional.cross import cross_attention
from transformer.functional.experts import EXPERTS
from transformer.functional.layers import ACTIVATIONS, Hidden, linear, norm
from transformer.kernels.elementwise import held
from transformer.parts import Params, Part
from transformer.sharding import constrain
from transformer.weights.spec import attention_spec, feed_forward_spec


def run_block(params: Params, x: Hidden, config: Config, call: Call) -> Hidden:
    x = residual("attn", params, x, config, call)
    if config.has_source:
        x = residual("cross", params, x, config, call)
    x = call.tap("resid_mid", x)
    return call.tap("resid", residual("mlp", params, x, config, call))


def residual(name: str, params: Params, x: Hidden, config: Config, call: Call) -> Hidden:
    """x + part(norm(x)), or with the norm last, norm(x + part(x))."""
    part, weights = part_of(name, config), params.get(name, {})
    if part.owns_residual:
        return constrain(run_part(name, part, weights, x, call), "batch", "length")
    norm_weights = params[f"{name}_norm"]
    norm_last = config.norm_position == "post"

    seen = norm(norm_weights, x, config) if config.norm_position in ("pre", "both") else x
    if name == "attn" and not config.first_norm:
        seen = jnp.where(call.layer == 0, x, seen)
    update = run_part(name, part, weights, seen, call)
    if config.norm_position == "both":
        update = norm(params[f"{name}_out_norm"], update, config)
    if config.norm_position == "output":
        update = norm(norm_weights, update, config)
    update = call.dropout(f"{name}_out", call.tap(f"{name}_out", update))
    x = constrain(x + update, "batch", "length")
    return norm(norm_weights, held(x, on="cpu"), config) if norm_last else x


def two_layer_network(params: Params, x: Hidden, config: Config, call: Call) -> Hidden:
    """down(activate(up(x))), or with a gate, down(activate(gate(x)) * up(x))."""
    activate = ACTIVATIONS[config.activation]

    up = linear(params["up"], x)
    units = activate(linear(params["gate"], x)) * up if config.gated else activate(up)
    units = call.dropout("mlp_hidden", call.tap("mlp_hidden", units), config.mlp_dropout)
    return linear(params["down"], units)


ATTENTION = Part("multi_head_attention", attention_spec, multi_head, typed_weights=True)
CROSS_ATTENTION = Part("cross_attention", attention_spec, cross_attention, typed_weights=True)
FEED_FORWARD = Part("feed_forward", feed_forward_spec, two_layer_network, typed_weights=True)


def part_of(name: str, config: Config) -> Part:
    """The sublayer that the Config names, or else the usual one."""
    if name == "attn":
        return config.attention_part or ATTENTION
    if name == "cross":
        return CROSS_ATTENTION
    return config.feed_forward_part or (EXPERTS if config.num_experts else FEED_FORWARD)
