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
from transformer.docstrings import plain_signature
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
from transformer.unknown_names import advice_from, explains_attributes, explains_keywords
from transformer.weights.checks import check_entries, check_model, check_params
from transformer.weights.spec import model_spec, stack_spec


@explains_attributes
@exportable
@jax.tree_util.register_dataclass
@dataclass(frozen=True, repr=False)
class Output:
    """What `forward` returns. Values at padded positions mean nothing.

    Attributes:
        logits: float32 [batch, length, vocab_size], or [batch, vocab_size] with `logits="last"`. None without a head.
        hidden: [batch, length, d_model] hidden states, after the final norm and before the head.
        cache: The KV cache with this call's tokens added, if one was given.
        activations: The arrays that `capture` asked for, by the name of their site.
        losses: Auxiliary losses by name, such as a mixture of experts' "balance", summed over the layers.

    Example:
        >>> import jax, numpy as np, transformer as tj
        >>> config = tj.Config(vocab_size=100, d_model=32, num_layers=2)
        >>> params = tj.init_params(jax.random.key(0), config)
        >>> tj.forward(params, [[5, 6, 7]], config).hidden.shape
        (1, 3, 32)
    """

    logits: Float[Array, "B T V"] | Float[Array, "B V"] | None
    hidden: Hidden
    cache: Cache | None
    activations: dict[str, Array]
    losses: dict[str, Array] = field(default_factory=dict)

    def __repr__(self) -> str:
        shapes = jax.tree.map(lambda x: list(jnp.shape(x)), (self.logits, self.hidden, self.activations))
        losses = f", losses={list(self.losses)}" if self.losses else ""
        return "Output(logits={}, hidden={}, activations={}, cache={}{})".format(*shapes, self.cache, losses)


@explains_keywords(advice_from(FORWARD))
@plain_signature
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
    """Run the whole model, from token ids to logits. It is pure and jitted, and works under `jit`, `grad` and `vmap`.

    Args:
        params: The weights, from `init_params` or a `Model`.
        tokens: [batch, length] token ids, or None if you give `embeddings`.
        config: The model's `Config`. Under your own `jit` it must be static.
        embeddings: [batch, length, d_model] vectors to use in place of the tokens' embeddings.
        mask: [batch, length], true or 1 for real tokens, like transformers' attention_mask. Padding may be anywhere.
        attention_mask: [batch, length, keys] booleans for any other pattern, true where a query may attend.
        segment_ids: [batch, length] document numbers for packed rows. Tokens attend only within their own document.
        token_type_ids: [batch, length] numbers that tell apart the two texts of a BERT pair.
        positions: [batch, length] position ids. By default they count the real tokens of each document.
        source: For an encoder-decoder model, the encoder's [batch, source length] ids. `tokens` go to the decoder.
        source_mask, source_segment_ids: The source's padding mask and document numbers.
        max_segments: A Python int that promises at most this many documents in a row, in order. It speeds up cuDNN.
        cache: A KV cache, from `init_cache` or the last `Output`. Then pass only the new tokens, and `source` once.
        logits: "all", "last" for only each row's last real token, or None to skip the head.
        capture: The activations to return, such as ["resid", "attn_weights"], or a dict from those names to layers.
        edits: `Edit`s that change activations during the pass.
        dropout_key: A random key, which turns dropout on.

    Returns:
        An `Output` with `logits` [batch, length, vocab_size], `hidden` [batch, length, d_model], `cache`,
        `activations` and `losses`. A classifier's logits are [batch, labels], a tagger's are [batch, length, labels],
        and a span head's are [batch, length, 2].

    Example:
        >>> import jax, numpy as np, transformer as tj
        >>> config = tj.Config(vocab_size=100, d_model=32, num_layers=2)
        >>> params = tj.init_params(jax.random.key(0), config)
        >>> tj.forward(params, [[5, 6, 7], [0, 5, 6]], config, mask=[[1, 1, 1], [0, 1, 1]]).logits.shape
        (2, 3, 100)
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


@plain_signature
def encode(
    params: Params,
    source: Sources,
    config: Config,
    *,
    mask: SourcePadding | None = None,
    dropout_key: PRNGKeyArray | None = None,
) -> Float[Array, "B N D"]:
    """Run only the encoder of an encoder-decoder model.

    Args:
        params, config: The weights and the `Config` of a model that has `encoder_layers`.
        source: [batch, length] token ids, or [batch, length, d_model] vectors in place of their embeddings.
        mask: [batch, length], true for real tokens and false for padding.
        dropout_key: A random key, which turns dropout on.

    Returns:
        The encoder's hidden states, [batch, length, d_model].

    Example:
        >>> import jax, numpy as np, transformer as tj
        >>> config = tj.Config(vocab_size=100, d_model=32, num_layers=1, encoder_layers=1)
        >>> tj.encode(tj.init_params(jax.random.key(0), config), np.array([[5, 6, 7]]), config).shape
        (1, 3, 32)
    """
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


@plain_signature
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
    """Look up the tokens' embeddings, and add any learned or sinusoidal position embeddings.

    Args:
        params, config: The model's weights and its `Config`.
        tokens: [batch, length] token ids.
        mask, segment_ids, token_type_ids, positions: [batch, length] arrays, as in `forward`.
        dropout_key: A random key, which turns dropout on.

    Returns:
        The first block's input, [batch, length, d_model].

    Example:
        >>> import jax, numpy as np, transformer as tj
        >>> config = tj.Config(vocab_size=100, d_model=32, num_layers=2)
        >>> params = tj.init_params(jax.random.key(0), config)
        >>> tj.embed(params, [[5, 6, 7]], config).shape
        (1, 3, 32)
    """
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
@plain_signature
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
    """Run all the blocks on vectors, and then the final norm if the Config has one.

    Args:
        params, config: The model's weights and its `Config`.
        x: [batch, length, d_model] vectors, such as those from `embed`.
        mask: [batch, length], true for real tokens and false for padding.
        segment_ids: [batch, length] document numbers. Tokens attend only within their own document.
        positions: [batch, length] positions for RoPE. By default they count the real tokens of each document.
        attention_mask: [batch, length, keys] booleans for any other pattern, true where a query may attend.
        context, context_mask: [batch, source length, d_model] encoded vectors for cross-attention, and their padding.
        cache: A KV cache from `init_cache`.
        dropout_key: A random key, which turns dropout on.
        return_losses: Also return a dict of auxiliary losses, such as the load-balancing loss of a mixture of experts.

    Returns:
        [batch, length, d_model] vectors. With `cache` or `return_losses`, a tuple of the vectors, then the updated
        cache, then the losses.

    Example:
        >>> import jax, numpy as np, transformer as tj
        >>> config = tj.Config(vocab_size=100, d_model=32, num_layers=2)
        >>> params = tj.init_params(jax.random.key(0), config)
        >>> tj.apply_blocks(params, tj.embed(params, [[5, 6, 7]], config), config).shape
        (1, 3, 32)
    """
    check_params(params, stack_spec(config))
    given = Inputs(None, x, mask, attention_mask, segment_ids, None, positions, cache, dropout_key)
    x, shared = start(config, given)
    x, collected = run_blocks(params, x, config, with_context(shared, config, context, context_mask))
    return result_of(shared, x, collected, return_losses)


@functools.partial(jax.jit, static_argnames="config")
@any_mesh
def unembed(params: Params, hidden: Float[Array, "*batch D"], config: Config) -> Float[Array, "*batch V"]:
    """Apply the language-model head: [..., d_model] final hidden states become float32 [..., vocab_size] logits.

    Example:
        >>> import jax, numpy as np, transformer as tj
        >>> config = tj.Config(vocab_size=100, d_model=32, num_layers=2)
        >>> params = tj.init_params(jax.random.key(0), config)
        >>> hidden = tj.forward(params, [[5, 6, 7]], config, logits=None).hidden
        >>> tj.unembed(params, hidden[:, -1], config).shape
        (1, 100)
    """
    require_vocabulary_head(config, "unembed, and so a language model's loss,")
    if not config.has_head:
        raise UserError("This model has no head, so it has no logits. Use its hidden states.")
    check_entries(params, model_spec(config), "head")
    return run_head(params, hidden, config)
