"""The public ways into a whole model. Each checks what it is given, and then runs network.py under jit."""

import dataclasses
import functools
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from transformer.config import Config, pooling_of, require_vocabulary_head
from transformer.errors import UserError
from transformer.explicit import any_mesh
from transformer.foreign_names import FORWARD
from transformer.functional.cache import Cache
from transformer.functional.encoder import for_cache, read_source
from transformer.functional.exporting import exportable
from transformer.functional.heads import pool_tokens
from transformer.functional.hooks import Capture, Captures, Edit, check_capture, check_edits, in_encoder
from transformer.functional.inputs import (
    Ids,
    Inputs,
    Padding,
    Pattern,
    RowIds,
    SourcePadding,
    Sources,
    check_inputs,
    check_source,
    keeps_max_segments,
)
from transformer.functional.layers import Hidden
from transformer.functional.network import run_blocks, run_embedding, run_head, run_network, run_task_head
from transformer.functional.one_layer import Result, result_of, start, with_context
from transformer.functional.passes import Collected, LayerPass, Pass, begin, finish
from transformer.parts import Params
from transformer.unknown_names import advice_from, explains_keywords
from transformer.weights.checks import check_entries, check_model, check_params
from transformer.weights.spec import model_spec, stack_spec


@exportable
@jax.tree_util.register_dataclass
@dataclass(frozen=True, repr=False)
class Output:
    """What `forward` returns. Values at padded positions mean nothing."""

    logits: Float[Array, "B T V"] | Float[Array, "B V"] | None
    hidden: Hidden  # after the final norm, before any head
    cache: Cache | None
    activations: dict[str, Array]
    losses: dict[str, Array] = field(default_factory=dict)  # what parts gave to `call.add_loss`, summed over layers

    def __repr__(self) -> str:
        shapes = jax.tree.map(lambda x: list(jnp.shape(x)), (self.logits, self.hidden, self.activations))
        losses = f", losses={list(self.losses)}" if self.losses else ""
        return "Output(logits={}, hidden={}, activations={}, cache={}{})".format(*shapes, self.cache, losses)


@explains_keywords(advice_from(FORWARD))
def forward(
    params: Params,
    tokens: Ids | None,
    config: Config,
    *,
    embeddings: Float[ArrayLike, "B T D"] | None = None,
    mask: Padding | None = None,
    attention_mask: Pattern | None = None,
    segment_ids: RowIds | None = None,
    token_type_ids: RowIds | None = None,
    positions: RowIds | None = None,
    source: Sources | None = None,
    source_mask: SourcePadding | None = None,
    source_segment_ids: Int[ArrayLike, "#B N"] | None = None,
    max_segments: int | None = None,
    cache: Cache | None = None,
    logits: Literal["all", "last"] | None = "all",
    capture: Capture = (),
    edits: Iterable[Edit] = (),
    dropout_key: PRNGKeyArray | None = None,
) -> Output:
    """The whole model, on `tokens` or on `embeddings`. It checks what it can, then calls a jitted core.

    `mask` is true for real tokens. `logits="last"` gives [B,V], at each row's last real token.
    A task head's logits are [B,C] for whole texts, [B,T,C] for a tagger, and [B,T,2] for a span's start and end.
    `capture` names sites, or maps them to layers. Dropout runs only with a `dropout_key`.
    An encoder-decoder model reads `source`, and `tokens` are its decoder's input. A cache remembers the source.
    `max_segments` says that each row holds at most so many documents, in order, which spares cuDNN a branch.
    """
    if logits not in ("all", "last", None):
        raise UserError(f"logits must be 'all', 'last' or None, got {logits!r}.")
    given = Inputs(tokens, embeddings, mask, attention_mask, segment_ids, token_type_ids, positions, cache, dropout_key)
    given = dataclasses.replace(given, source=source, source_mask=source_mask, source_segment_ids=source_segment_ids)
    inputs = check_inputs(config, dataclasses.replace(given, max_segments=max_segments))
    if logits is not None:
        _require_whole_texts(config, inputs)
    length = inputs.shape[1]
    bounds_positions = cache is None and positions is None and isinstance(length, int)
    edits = check_edits(edits, config, length if bounds_positions else None)
    return _forward(params, inputs, edits, config, logits, check_capture(capture, config))


@functools.partial(jax.jit, static_argnames=("config", "logits", "capture"))
@any_mesh
def _forward(
    params: Params, inputs: Inputs, edits: tuple[Edit, ...], config: Config, logits: str | None, capture: Captures
) -> Output:
    check_model(params, config)
    shared, of_encoder = _begin_with_source(params, inputs, config, capture, edits)
    hidden, collected = run_network(params, inputs, config, shared)
    activations, losses = collected.activations | of_encoder.activations, collected.losses
    for name, value in of_encoder.losses.items():
        losses[name] = losses.get(name, 0) + value

    if inputs.max_segments is not None:  # under jit nothing can raise
        hidden *= jnp.where(keeps_max_segments(inputs), 1, jnp.nan).astype(hidden.dtype)
    hidden, cache = finish(shared, hidden, collected)
    if logits is not None and config.has_task_head:
        scores = run_task_head(params, hidden, config, shared)
        if logits == "last" and pooling_of(config) is None:
            scores = pool_tokens(scores, shared.queries.real, "last")
        return Output(scores, hidden, cache, activations, losses)
    if logits is None or not config.has_head:
        return Output(None, hidden, cache, activations, losses)
    scored = hidden if logits == "all" else pool_tokens(hidden, shared.queries.real, "last")
    return Output(unembed(params, scored, config), hidden, cache, activations, losses)


def _begin_with_source(
    params: Params, inputs: Inputs, config: Config, capture: Captures, edits: tuple[Edit, ...]
) -> tuple[Pass, Collected]:
    """The decoder's pass, after the encoder has read the source, if there is one. Each gets its own hooks."""
    source_capture = tuple(item for item in capture if in_encoder(item[0], config))
    source_edits = tuple(edit for edit in edits if in_encoder(edit.site, config))
    source = None if inputs.cache is None else inputs.cache.source
    of_encoder = Collected((), {}, {})
    if inputs.source is not None:
        source, of_encoder = read_source(params, inputs, config, source_capture, source_edits)
        if inputs.cache is not None:
            source = for_cache(params, source, config)
            inputs = dataclasses.replace(inputs, cache=dataclasses.replace(inputs.cache, source=source))
    elif source_capture or source_edits:
        raise UserError("The encoder runs only in the call that gives source, so its sites are hooked there.")

    own_capture = tuple(item for item in capture if not in_encoder(item[0], config))
    own_edits = tuple(edit for edit in edits if not in_encoder(edit.site, config))
    return dataclasses.replace(begin(config, inputs, own_capture, own_edits), source=source), of_encoder


def _require_whole_texts(config: Config, inputs: Inputs) -> None:
    """A head that pools takes each row of this call for one whole text."""
    pooling = pooling_of(config)
    if pooling is not None and inputs.segment_ids is not None:
        raise UserError(f"A {config.head} head reads one text in each row, so it takes no segment_ids.")
    if pooling in ("first", "mean") and inputs.cache is not None:
        raise UserError(f"head_pooling={pooling!r} needs the whole text in one call, so it cannot use a cache.")


def encode(
    params: Params,
    source: Sources,
    config: Config,
    *,
    mask: SourcePadding | None = None,
    dropout_key: PRNGKeyArray | None = None,
) -> Float[Array, "B N D"]:
    """What an encoder-decoder model's encoder makes of `source`: ids, or vectors in place of their rows."""
    if not isinstance(config, Config):
        raise UserError(f"The order is (params, source, config), but config is a {type(config).__name__}.")
    if not config.encoder_layers:
        raise UserError("encode is for a model with encoder_layers. For an encoder alone, use forward(...).hidden.")
    return _encode(params, dataclasses.replace(check_source(config, source, mask), dropout_key=dropout_key), config)


@functools.partial(jax.jit, static_argnames="config")
@any_mesh
def _encode(params: Params, inputs: Inputs, config: Config) -> Any:
    check_model(params, config)
    return read_source(params, inputs, config)[0].hidden


def embed(
    params: Params,
    tokens: Ids,
    config: Config,
    *,
    mask: Padding | None = None,
    segment_ids: RowIds | None = None,
    token_type_ids: RowIds | None = None,
    positions: RowIds | None = None,
    dropout_key: PRNGKeyArray | None = None,
) -> Hidden:
    """Each token's row of the table, plus its position."""
    given = Inputs(
        tokens,
        mask=mask,
        segment_ids=segment_ids,
        token_type_ids=token_type_ids,
        positions=positions,
        dropout_key=dropout_key,
    )
    return _embed(params, check_inputs(config.replace(encoder_layers=0, cross_attention=False), given), config)


@functools.partial(jax.jit, static_argnames="config")
@any_mesh
def _embed(params: Params, inputs: Inputs, config: Config) -> Hidden:
    check_entries(params, model_spec(config), "embed")
    return run_embedding(params.get("embed", {}), inputs, config, LayerPass(config, begin(config, inputs)))


@functools.partial(jax.jit, static_argnames=("config", "return_losses"))
@any_mesh
def apply_blocks(
    params: Params,
    x: Hidden,
    config: Config,
    *,
    mask: Padding | None = None,
    segment_ids: RowIds | None = None,
    positions: RowIds | None = None,
    attention_mask: Pattern | None = None,
    context: Float[Array, "B N D"] | None = None,
    context_mask: SourcePadding | None = None,
    cache: Cache | None = None,
    dropout_key: PRNGKeyArray | None = None,
    return_losses: bool = False,
) -> Result:
    """All the blocks, then the final norm if the Config has one. Cross-attention reads `context`, already encoded.

    With a `cache`, the result is the vectors and the longer cache.
    """
    check_params(params, stack_spec(config))
    given = Inputs(None, x, mask, attention_mask, segment_ids, None, positions, cache, dropout_key)
    x, shared = start(config, given)
    x, collected = run_blocks(params, x, config, with_context(shared, config, context, context_mask))
    return result_of(shared, x, collected, return_losses)


@functools.partial(jax.jit, static_argnames="config")
@any_mesh
def unembed(params: Params, hidden: Float[Array, "*batch D"], config: Config) -> Float[Array, "*batch V"]:
    """float32 logits from final hidden states."""
    require_vocabulary_head(config, "A language model's loss, or unembed,")
    if not config.has_head:
        raise UserError("This model has no head, so it has no logits. Use its hidden states.")
    check_entries(params, model_spec(config), "head")
    return run_head(params, hidden, config)
