"""What a pass is given, checked once, before the jitted core, where bad values could no longer raise."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from transformer.arguments import whole_number
from transformer.config import Config, has_state
from transformer.errors import UserError
from transformer.functional.cache import Cache, require_causal
from transformer.functional.checks import as_array, as_booleans, as_mask, check_hidden, check_ids, check_range, concrete
from transformer.functional.positions import count_segments, count_tokens, in_one_piece
from transformer.plan import encoder_of

# As callers may give them: masks may be 0 and 1, and one row may stand for all.
Ids = Int[ArrayLike, "B T"]
RowIds = Int[ArrayLike, "#B T"]
Padding = Bool[ArrayLike, "#B T"] | Int[ArrayLike, "#B T"]
Sources = Int[ArrayLike, "B N"] | Float[ArrayLike, "B N D"]
SourcePadding = Bool[ArrayLike, "#B N"] | Int[ArrayLike, "#B N"]
Pattern = Bool[ArrayLike, "#B T S"] | Int[ArrayLike, "#B T S"]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Inputs:
    """`forward`'s arguments of the same names. Exactly one of the first two is given."""

    tokens: Any = None  # [B,T] integers
    embeddings: Any = None  # [B,T,D]
    mask: Any = None  # [B,T] booleans
    attention_mask: Any = None  # [B or 1,T,S] booleans
    segment_ids: Any = None  # this and the next two are [B or 1,T] integers
    token_type_ids: Any = None
    positions: Any = None
    cache: Cache | None = None
    dropout_key: Any = None
    source: Any = None  # [B,S] integers or [B,S,D] vectors
    source_mask: Any = None  # [B,S] booleans
    source_segment_ids: Any = None
    max_segments: int | None = dataclasses.field(default=None, metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        """[B,T]."""
        return self.embeddings.shape[:2] if self.tokens is None else self.tokens.shape


def check_shapes(given: Inputs, num_keys: int | None = None) -> Inputs:
    """The inputs as arrays that fit each other, with boolean masks. `num_keys` is S, if it is not T."""
    shape = given.shape
    ids = {name: as_array(name, getattr(given, name)) for name in ("segment_ids", "token_type_ids", "positions")}
    for name, values in ids.items():
        check_ids(name, values, shape)
    mask = as_array("mask", given.mask)
    real = as_mask("mask", mask, shape)
    if mask is not None and mask.dtype != bool:
        check_range("The mask value", mask, 2, hint=" Document numbers go in segment_ids.")
    pattern = as_booleans("attention_mask", given.attention_mask, (*shape, shape[1] if num_keys is None else num_keys))
    return dataclasses.replace(given, mask=real, attention_mask=pattern, **ids)


def check_inputs(config: Config, given: Inputs) -> Inputs:
    """`check_shapes`, and that the values suit a whole model, as far as they are known."""
    if not isinstance(config, Config):
        raise UserError(f"The order is (params, tokens, config), but config is a {type(config).__name__}.")
    tokens, embeddings = as_array("tokens", given.tokens), as_array("embeddings", given.embeddings)
    if (tokens is None) == (embeddings is None):
        raise UserError("Pass either tokens or embeddings, as in forward(params, None, config, embeddings=x).")
    if tokens is None:
        check_hidden("embeddings", embeddings, config)
    elif config.vocab_size is None:
        raise UserError("This Config has no embedding table. Set vocab_size, or pass embeddings=.")
    check_ids("tokens", tokens)

    num_keys = None if given.cache is None else given.cache.capacity
    inputs = check_shapes(dataclasses.replace(given, tokens=tokens, embeddings=embeddings), num_keys)
    _check_ranges(config, inputs)
    if inputs.cache is not None:
        check_cache(inputs.cache, config, inputs)
    if inputs.segment_ids is not None and has_state(config):
        _check_documents(inputs)
    _check_lengths(config, inputs)
    return _check_max_segments(_check_source(config, inputs))


def keeps_max_segments(inputs: Inputs) -> Bool[Array, ""]:
    """Whether every row has its documents in order, and no more of them than the caller said."""
    assert inputs.max_segments is not None
    kept = jnp.array(True)
    for real, segments in ((inputs.mask, inputs.segment_ids), (inputs.source_mask, inputs.source_segment_ids)):
        if segments is not None:
            counts = count_segments(*jnp.broadcast_arrays(True if real is None else real, segments))
            kept &= ((counts > 0) & (counts <= inputs.max_segments)).all()
    return kept


def _check_max_segments(inputs: Inputs) -> Inputs:
    if inputs.max_segments is None:
        return inputs
    if isinstance(inputs.max_segments, jax.Array):
        raise UserError("max_segments is compiled in, so it must be a Python int, and static under jit.")
    inputs = dataclasses.replace(inputs, max_segments=whole_number("max_segments", inputs.max_segments, least=1))
    if (kept := concrete(keeps_max_segments(inputs))) is not None and not kept:
        raise UserError(
            f"max_segments={inputs.max_segments} needs rows whose segment ids never decrease, "
            "whose padding comes last, "
            "and that hold at most so many documents. Padding counts as one."
        )
    return inputs


def _check_source(config: Config, inputs: Inputs) -> Inputs:
    """An encoder-decoder model needs a source, or a cache that has read one. No other model takes one."""
    if inputs.source is None:
        if inputs.source_mask is not None or inputs.source_segment_ids is not None:
            raise UserError("source_mask and source_segment_ids describe a source, and none was given.")
        if config.has_source and (inputs.cache is None or inputs.cache.source is None):
            raise UserError("This model attends to a source. Pass source=, with tokens as the decoder's input.")
        return inputs
    if (inputs.segment_ids is None) != (inputs.source_segment_ids is None):
        raise UserError("Packed pairs need both segment_ids and source_segment_ids, with one number for each pair.")
    checked = check_source(config, inputs.source, inputs.source_mask, inputs.source_segment_ids)
    if checked.source.shape[0] != inputs.shape[0]:
        raise UserError(f"tokens has a batch size of {inputs.shape[0]}, and source has {checked.source.shape[0]}.")
    return dataclasses.replace(
        inputs, source=checked.source, source_mask=checked.source_mask, source_segment_ids=checked.source_segment_ids
    )


def check_source(config: Config, source: Any, mask: Any = None, segment_ids: Any = None) -> Inputs:
    """Inputs that hold only a source, checked as the encoder's own."""
    if not config.has_source:
        raise UserError("This model has no encoder, so it takes no source. Set encoder_layers, or leave source out.")
    source = as_array("source", source)
    is_ids = source.ndim != 3
    if is_ids and not config.encoder_layers:
        raise UserError("This model has no encoder of its own, so its source is encoded vectors, [B,S,D].")
    reader = encoder_of(config) if config.encoder_layers else config.replace(cross_attention=False, positions="none")
    if source.ndim > 1:
        mask = as_booleans("source_mask", mask, source.shape[:2])
    try:
        given = Inputs(source, mask=mask) if is_ids else Inputs(embeddings=source, mask=mask)
        own = check_inputs(reader, dataclasses.replace(given, segment_ids=segment_ids))
    except UserError as error:
        raise UserError(f"In the source: {error}") from None
    return Inputs(source=source, source_mask=own.mask, source_segment_ids=own.segment_ids)


def _check_ranges(config: Config, inputs: Inputs) -> None:
    if inputs.token_type_ids is not None and not config.num_token_types:
        raise UserError("This model has no token types. To keep documents apart, pass segment_ids.")
    for label, given, size in (
        ("Token id", inputs.tokens, config.vocab_size),
        ("Token type", inputs.token_type_ids, config.num_token_types),
        ("Position", inputs.positions, config.max_len if config.positions == "learned" else None),
    ):
        if size and (ids := concrete(given)) is not None:
            check_range(label, ids, size, inputs.mask)


def _check_documents(inputs: Inputs) -> None:
    """A recurrent layer has one state in a row, so it cannot return to an earlier document."""
    if concrete(inputs.segment_ids) is None or (inputs.mask is not None and concrete(inputs.mask) is None):
        return
    segments = jnp.broadcast_to(inputs.segment_ids, inputs.shape)
    real = jnp.ones(inputs.shape, bool) if inputs.mask is None else jnp.asarray(inputs.mask)
    starts = real & (count_tokens(inputs.shape[1], real, segments) == 0)
    if (whole := concrete(in_one_piece(starts, real, segments))) is not None and not whole.all():
        raise UserError(
            f"In row {whole.argmin()} of segment_ids, a document goes on after another has begun. "
            "A model with recurrent layers needs each document in one piece."
        )


def check_cache(cache: Cache, config: Config, inputs: Inputs) -> None:
    require_causal(config, "A KV cache")
    if inputs.segment_ids is not None:
        raise UserError("A cache holds one document per row, so it cannot be used with segment_ids.")
    rows, batch = cache.length.shape[0], inputs.shape[0]
    if (rows, len(cache.layers)) != (batch, config.num_layers):
        raise UserError(
            f"The cache has {rows} rows and {len(cache.layers)} layers, but the call has "
            f"{batch} and {config.num_layers}. Make it with init_cache(config, {batch}, length)."
        )


def _check_lengths(config: Config, inputs: Inputs) -> None:
    if any(jax.export.is_symbolic_dim(size) for size in inputs.shape):
        return
    limited = config.positions == "learned" and inputs.positions is None
    might_overflow = inputs.cache is not None or (limited and inputs.shape[1] > config.max_len)
    longest = _longest_sequence(inputs) if might_overflow else None
    if longest is None:
        return
    if inputs.cache is not None and longest > inputs.cache.capacity:
        raise UserError(f"The cache has room for {inputs.cache.capacity} tokens, and this call needs {longest}.")
    if limited and longest > config.max_len:
        raise UserError(f"{longest} tokens do not fit the model's context, max_len={config.max_len}.")


def _longest_sequence(inputs: Inputs) -> int | None:
    """In real tokens, cached ones included. None if that is traced."""
    real = np.ones(inputs.shape, bool) if inputs.mask is None else concrete(inputs.mask)
    held = 0 if inputs.cache is None else concrete(inputs.cache.length)
    if real is None or held is None:
        return None
    if inputs.segment_ids is None:
        return int((held + real.sum(1)).max())
    segments = concrete(inputs.segment_ids)
    if segments is None:
        return None
    longest = 0
    for ids, counted in zip(np.broadcast_to(segments, inputs.shape), real, strict=True):
        _, sizes = np.unique(ids[counted], return_counts=True)
        longest = max(longest, int(sizes.max(initial=0)))
    return longest
