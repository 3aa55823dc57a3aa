"""The encoder of an encoder-decoder model: the same network, run on the source."""

import dataclasses

import jax
import jax.numpy as jnp

from transformer.config import Config
from transformer.functional.cross import source_heads
from transformer.functional.dropout import fold
from transformer.functional.hooks import ENCODER, Captures, Edit
from transformer.functional.inputs import Inputs
from transformer.functional.masks import clear_padding
from transformer.functional.network import run_network
from transformer.functional.passes import Collected, begin
from transformer.functional.source import Source
from transformer.parts import Params
from transformer.plan import encoder_of
from transformer.weights.layers import is_grouped, unstack


def read_source(
    params: Params, inputs: Inputs, config: Config, capture: Captures = (), edits: tuple[Edit, ...] = ()
) -> tuple[Source, Collected]:
    """`inputs.source`, encoded. Of the hooks, it serves those whose sites begin with "encoder_"."""
    is_ids = jnp.issubdtype(inputs.source.dtype, jnp.integer)
    own = Inputs(
        tokens=inputs.source if is_ids else None,
        embeddings=None if is_ids else inputs.source,
        mask=inputs.source_mask,
        segment_ids=inputs.source_segment_ids,
        max_segments=inputs.max_segments,
        dropout_key=inputs.dropout_key,
    )
    if config.encoder_layers:
        hidden, collected = _encode(params, own, config, capture, edits)
    else:  # the caller has encoded it
        hidden, collected = jnp.asarray(own.embeddings, config.dtype), Collected((), {}, {})
    segments = None if own.segment_ids is None else jnp.broadcast_to(own.segment_ids, own.shape)
    return Source(clear_padding(hidden, own.mask), None, own.mask, segments), collected


def encoder_params(params: Params, config: Config) -> Params:
    """The weights of the model `encoder_of(config)`: the encoder's own, and the shared token table."""
    weights = dict(params["encoder"])
    if config.vocab_size:
        weights["embed"] = {**weights.get("embed", {}), "tokens": params["embed"]["tokens"]}
    return weights


def _encode(
    params: Params, inputs: Inputs, config: Config, capture: Captures, edits: tuple[Edit, ...]
) -> tuple[jax.Array, Collected]:
    own_capture = tuple((site.removeprefix(ENCODER), layers) for site, layers in capture)
    own_edits = tuple(dataclasses.replace(edit, site=edit.site.removeprefix(ENCODER)) for edit in edits)

    encoder = encoder_of(config)
    shared = begin(encoder, inputs, own_capture, own_edits)
    if shared.seed is not None:
        shared = dataclasses.replace(shared, seed=fold(shared.seed, "encoder", 0))
    hidden, collected = run_network(encoder_params(params, config), inputs, encoder, shared)
    return hidden, collected._replace(activations={ENCODER + site: x for site, x in collected.activations.items()})


def for_cache(params: Params, source: Source, config: Config) -> Source:
    """Each layer's keys and values, so that decoding computes them only once."""
    blocks, hidden = params["blocks"], source.hidden
    assert hidden is not None
    if isinstance(blocks, list | tuple) or is_grouped(blocks):
        layers = [source_heads(layer["cross"], hidden, config) for layer in unstack(blocks)]
    else:
        keys, values = jax.lax.map(lambda weights: source_heads(weights, hidden, config), blocks["cross"])
        layers = list(zip(jnp.unstack(keys), jnp.unstack(values), strict=True))
    return Source(None, tuple(layers), source.real)
