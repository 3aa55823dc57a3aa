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
    norm_weights = params[f"{name}_norm"]
    norm_last = config.norm_position == "post"

    seen = x if norm_last else norm(norm_weights, x, config)
    if name == "attn" and not config.first_norm:
        seen = jnp.where(call.layer == 0, x, seen)
    update = run_part(name, part_of(name, config), params.get(name, {}), seen, call)
    if config.norm_position == "both":
        update = norm(params[f"{name}_out_norm"], update, config)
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


ATTENTION = Part("multi_head_attention", attention_spec, multi_head)
CROSS_ATTENTION = Part("cross_attention", attention_spec, cross_attention)
FEED_FORWARD = Part("feed_forward", feed_forward_spec, two_layer_network)


def part_of(name: str, config: Config) -> Part:
    """The user's own sublayer, or else ours."""
    if name == "attn":
        return config.attention_part or ATTENTION
    if name == "cross":
        return CROSS_ATTENTION
    if config.num_experts:
        return EXPERTS
    return config.feed_forward_part or FEED_FORWARD
