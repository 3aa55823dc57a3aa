"""From token ids to logits: embed, the blocks, a last norm, the head."""

import dataclasses

import jax.numpy as jnp
from jaxtyping import Array, Float

from transformer.config import Config, pooling_of
from transformer.functional.block import run_block
from transformer.functional.heads import HEADS, pool_tokens, task_head
from transformer.functional.inputs import Inputs
from transformer.functional.layers import Hidden, norm, soft_cap
from transformer.functional.masks import clear_padding
from transformer.functional.passes import Collected, LayerPass, Pass
from transformer.functional.positions import bias_by_distance, sinusoids
from transformer.functional.stack import run_layers
from transformer.kernels.tables import for_each_row, look_up
from transformer.parts import Params
from transformer.sharding import constrain


def run_network(params: Params, inputs: Inputs, config: Config, shared: Pass) -> tuple[Hidden, Collected]:
    """Everything before the head."""
    call = LayerPass(config, shared)
    x = run_embedding(params.get("embed", {}), inputs, config, call)
    hidden, collected = run_blocks(params, x, config, shared)
    if "embed" in dict(shared.capture):
        collected.activations["embed"] = call.collector.sites["embed"]
    return hidden, collected


def run_embedding(tables: Params, inputs: Inputs, config: Config, call: LayerPass) -> Hidden:
    """Each token's row of the table, plus its position."""
    if inputs.tokens is None:
        x = jnp.asarray(inputs.embeddings, config.dtype).astype(jnp.float32)
    else:
        x = look_up(tables["tokens"], inputs.tokens, config.dtype, rows="vocab")
        if config.embed_scale != 1:
            x *= config.embed_scale

    if config.num_token_types:
        types = jnp.zeros((1, 1), int) if inputs.token_type_ids is None else inputs.token_type_ids
        x += look_up(tables["types"], types, config.dtype)
    if config.positions == "learned":
        x += look_up(tables["positions"], for_each_row(call.positions, x), config.dtype)
    if config.positions == "sinusoidal":
        x += sinusoids(call.positions, config.d_model)

    x = clear_padding(x, call.real)
    if config.embed_norm:
        x = norm(tables["norm"], x, config)
    x = constrain(x.astype(config.dtype), "batch", "length")
    return call.dropout("embed", call.tap("embed", x))


def run_blocks(params: Params, x: Hidden, config: Config, shared: Pass) -> tuple[Hidden, Collected]:
    """`x = run_block(x)` for each layer, then the final norm."""
    if config.relative_buckets:
        shared = dataclasses.replace(shared, bias_by_distance=bias_by_distance(params["relative"]["table"], config))
    x, collected = run_layers(run_block, params["blocks"], x, config, shared)
    if config.final_norm:
        x = norm(params["final_norm"], x, config)
    return x, collected


def run_head(params: Params, hidden: Float[Array, "*batch D"], config: Config) -> Float[Array, "*batch V"]:
    """Logits, in float32."""
    if config.logit_scale != 1:
        hidden = hidden * config.logit_scale
    head = HEADS[config.head]
    return soft_cap(head(params, hidden.astype(config.dtype), config), config.logit_cap)


def run_task_head(params: Params, hidden: Hidden, config: Config, shared: Pass) -> Float[Array, "B ... C"]:
    """Logits over the labels, in float32: for each text, or for each of its tokens."""
    call, pooling = LayerPass(config, shared), pooling_of(config)
    x = hidden if pooling is None else pool_tokens(hidden, call.real, pooling)
    return task_head(params, x, config, lambda x: call.dropout("head", x, config.head_dropout))
