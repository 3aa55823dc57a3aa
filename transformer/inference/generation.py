"""generate: arrays in, arrays out, for weights that keep changing."""

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, ArrayLike, Bool, Int

from transformer.arguments import whole_number
from transformer.config import Config
from transformer.docstrings import plain_signature
from transformer.errors import UserError
from transformer.explicit import any_mesh
from transformer.foreign_names import GENERATE_ARRAYS
from transformer.functional.checks import as_array, as_mask, check_ids, check_range, concrete
from transformer.functional.exporting import exportable
from transformer.functional.hooks import Edit, check_edits
from transformer.functional.inputs import Sources, check_source
from transformer.inference.decoding import (
    LONGEST_CHUNK,
    Request,
    decode,
    empty_past,
    nothing_written,
    prefill,
    require_decoder,
)
from transformer.inference.sampling import Sampling, checked_sampling
from transformer.inference.sources import decoder_edits, remember_source, start_of
from transformer.parts import Params
from transformer.unknown_names import advice_from, explains_keywords
from transformer.weights.checks import check_model
from transformer.weights.layers import unstack_params


@exportable
@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Generation:
    """The new tokens, without the prompts. Each array is [B,N]."""

    tokens: Array  # `pad_id` after a row has ended
    logprobs: Array  # log_softmax of the model's logits, whatever the sampling settings; 0 after the end
    mask: Array  # true up to and including a row's end token
    sampling_logprobs: Array  # of the distribution drawn from, after all the sampling settings; 0 if greedy


@explains_keywords(advice_from(GENERATE_ARRAYS))
@plain_signature
def generate(
    params: Params,
    tokens: Any,
    config: Config,
    key: Any,
    *,
    max_new_tokens: int,
    mask: Any = None,
    source: Any = None,
    source_mask: Any = None,
    temperature: ArrayLike = 1.0,
    top_k: ArrayLike | None = None,
    top_p: ArrayLike | None = None,
    min_p: ArrayLike | None = None,
    end_ids: ArrayLike | Sequence[int] | None = None,
    pad_id: ArrayLike = 0,
    edits: Edit | Iterable[Edit] = (),
) -> Generation:
    """Generate tokens from token ids. It is pure and jitted, so new weights or sampling settings compile nothing.

    The results have no gradient: to train on them, run `forward` on the tokens. For text, use `Model.generate`.

    Args:
        params, config: The weights and the `Config` of a causal model.
        tokens: [batch, length] prompts. For an encoder-decoder model they begin the decoder's input, and None
            stands for the start token.
        key: A random key.
        max_new_tokens: The number of tokens to generate. Under your own `jit` it must be static.
        mask: [batch, length], true for real tokens. Padding may be on either side.
        source, source_mask: An encoder-decoder model's [batch, source length] input, and its padding mask.
        temperature: 0 is greedy decoding, and anything higher samples.
        top_k, top_p, min_p: Sample only from the k likeliest tokens, from the likeliest whose probabilities sum to p,
            or from those at least p times as likely as the likeliest.
        end_ids: A token id, or several, at which a row ends.
        pad_id: The id that fills a row after its end.
        edits: `Edit`s that change activations at every step.

    Returns:
        A `Generation` with the new `tokens`, their `logprobs` and `sampling_logprobs`, and a `mask` that is false
        after a row's end. Each is [batch, max_new_tokens].

    Example:
        >>> import jax, transformer as tj
        >>> config = tj.Config(vocab_size=100, d_model=32, num_layers=2)
        >>> params = tj.init_params(jax.random.key(0), config)
        >>> tj.generate(params, [[5, 6, 7]], config, jax.random.key(1), max_new_tokens=4).tokens.shape
        (1, 4)
    """
    if not isinstance(config, Config):
        raise UserError(f"The order is (params, tokens, config, key), but config is a {type(config).__name__}.")
    require_decoder(config, "Generation")
    source, source_real = _checked_source(source, source_mask, config)
    if tokens is None and source is not None:
        tokens = jnp.broadcast_to(np.array([start_of(config)]), (source.shape[0], 1))
    tokens, real = _checked_prompts(tokens, mask, config)
    if source is not None and source.shape[0] != tokens.shape[0]:
        raise UserError(f"tokens and source need the same batch size, got {tokens.shape[0]} and {source.shape[0]}.")
    count = _checked_count(max_new_tokens, real, config)
    sampling = checked_sampling(temperature, top_k, top_p, min_p)
    ends, pad = _whole_numbers("end_ids", () if end_ids is None else end_ids), _whole_numbers("pad_id", pad_id)
    check_range("The end id", ends, config.vocab_size or 0)
    if pad.size != 1:
        raise UserError(f"pad_id must be one number, got {pad_id!r}.")
    edits = check_edits(edits, config, config.max_len)
    key = _checked_key(key)
    return _generate(params, tokens, real, source, source_real, key, sampling, ends, pad, edits, config, count)


@functools.partial(jax.jit, static_argnames=("config", "count"))
@any_mesh
def _generate(
    params: Params,
    tokens: Int[Array, "B T"],
    real: Bool[Array, "B T"],
    source: Sources | None,
    source_real: Bool[Array, "B S"] | None,
    key: Array,
    sampling: Sampling,
    end_ids: Int[Array, " E"],
    pad_id: Int[Array, "1"],
    edits: tuple[Edit, ...],
    config: Config,
    count: int,
) -> Generation:
    check_model(params, config)
    batch, width = tokens.shape
    chunk = min(width, LONGEST_CHUNK) if isinstance(width, int) else width  # jax.export's may be symbolic
    real_first = jnp.argsort(~real, axis=1, stable=True)
    prompt = jnp.take_along_axis(tokens.astype(jnp.int32), real_first, axis=1)
    lengths = real.sum(1, dtype=jnp.int32)
    request = Request(
        prompt=prompt,
        prompt_length=lengths,
        budget=jnp.where(lengths > 0, count, 0),
        keys=jax.random.bits(key, (batch, 2), jnp.uint32),
        drawn=jnp.zeros(batch, jnp.int32),
        decodable=None,
        ends=jnp.isin(jnp.arange(config.vocab_size or 0), end_ids),
        sampling=sampling,
        edits=decoder_edits(edits, config),
    )
    differentiable = params, source, sampling, edits
    weights, request = jax.lax.stop_gradient((params, request))
    if not config.scan:
        weights = unstack_params(weights)  # once, not for each token
    if source is not None:
        source, source_edits = jax.lax.stop_gradient((source, edits))
        remembered = remember_source(weights, source, source_real, source_edits, config)
        request = dataclasses.replace(request, source=remembered)

    past, state = empty_past(config, batch, width + count, jnp), nothing_written(request.budget, count, True)
    past, state = _varying_as((past, state), (weights, request))
    past = prefill(weights, past, request.prompt, lengths, config, chunk, request.edits, request.source)
    _, state = decode(weights, past, state, request, config, count)

    written = state.tokens >= 0
    assert state.logprobs is not None
    logprobs = jnp.where(sampling.is_valid(), state.logprobs, jnp.nan)  # under jit a bad setting cannot raise
    logprobs = jnp.where(written[None], logprobs, 0)
    own, sampled = _without_gradient(logprobs, differentiable)
    return Generation(jnp.where(written, state.tokens, pad_id[0]), own, written, sampled)


def _varying_as(state: Any, inputs: Any) -> Any:
    """Inside `shard_map`, what a loop carries must differ between devices from the start if it ever will."""
    axes = {axis for x in jax.tree.leaves(inputs) for axis in jax.typeof(x).mat.varying}

    def varying(x: Array) -> Array:
        missing = tuple(sorted(axes - jax.typeof(x).mat.varying))
        return jax.lax.pcast(x, missing, to="varying") if missing else x

    return jax.tree.map(varying, state)


@jax.custom_vjp
def _without_gradient(logprobs: Array, sources: Any) -> Array:
    """The identity. A loss that needs its gradient with respect to `sources` is refused, not given zeros."""
    return logprobs


def _refuse_gradient(_: None, cotangent: Any) -> tuple[None, None]:
    if not isinstance(cotangent, SymbolicZero):
        raise UserError(
            "generate's log-probabilities have no gradient. To train on the tokens, run forward on them. "
            "To use these numbers as constants, wrap them in jax.lax.stop_gradient."
        )
    return None, None


_without_gradient.defvjp(lambda logprobs, _: (logprobs.value, None), _refuse_gradient, symbolic_zeros=True)


def _checked_prompts(tokens: Any, mask: Any, config: Config) -> tuple[Any, Any]:
    if tokens is None:
        raise UserError("generate needs tokens, of shape [batch, length].")
    tokens, mask = as_array("tokens", tokens), as_array("mask", mask)
    check_ids("tokens", tokens)
    if mask is None:
        arrays = jnp if isinstance(tokens, jax.core.Tracer) else np
        mask = arrays.ones(tokens.shape, bool)
    real = as_mask("mask", mask, tokens.shape)
    check_range("The mask value", mask, 2)
    check_range("Token id", tokens, config.vocab_size or 0, real)
    if (known := concrete(real)) is not None and not known.any(1).all():
        raise UserError(f"Row {known.any(1).argmin()} of mask has no real token, so there is nothing to continue.")
    return tokens, real


def _checked_source(source: Any, mask: Any, config: Config) -> tuple[Any, Any]:
    if source is None:
        if config.has_source:
            raise UserError("This model attends to a source. Pass source=, with tokens as the decoder's input or None.")
        if mask is not None:
            raise UserError("source_mask describes a source, and none was given.")
        return None, None
    checked = check_source(config, source, mask)
    known = concrete(checked.source_mask)
    if known is not None and not known.any(1).all():
        raise UserError(f"Row {known.any(1).argmin()} of source_mask has no real token, so there is nothing to read.")
    longest = checked.source.shape[1] if known is None else int(known.sum(1).max())
    if config.encoder_layers and isinstance(longest, int) and longest > config.max_len:
        hint = " Under jit, padding counts too." if known is None and mask is not None else ""
        raise UserError(f"A source has {longest} tokens, but the model reads at most {config.max_len}.{hint}")
    return checked.source, checked.source_mask


def _checked_count(max_new_tokens: Any, real: Any, config: Config) -> int:
    if isinstance(max_new_tokens, jax.core.Tracer):
        raise UserError("max_new_tokens sets the results' shape, so it must be static under jit.")
    count = whole_number("max_new_tokens", max_new_tokens, least=1)
    known = concrete(real)
    longest = real.shape[1] if known is None else int(known.sum(1).max())
    if isinstance(longest, int) and longest + count > config.max_len:
        hint = " Under jit, padding counts too." if known is None else ""
        raise UserError(
            f"A prompt of {longest} tokens and {count} new ones make {longest + count}, "
            f"but the model's context holds {config.max_len}.{hint}"
        )
    return count


def _checked_key(key: Any) -> Any:
    dtype, shape = getattr(key, "dtype", None), getattr(key, "shape", None)
    is_typed = dtype is not None and jnp.issubdtype(dtype, jax.dtypes.prng_key) and shape == ()
    is_raw = dtype == np.uint32 and shape in ((2,), (4,))
    if not (is_typed or is_raw):
        raise UserError(f"key must be one random key, such as jax.random.key(0), got {key!r:.60}.")
    return key


def _whole_numbers(name: str, given: Any) -> Any:
    """One number or several, as a row of int32."""
    is_traced = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(given))
    numbers = (jnp if is_traced else np).asarray(given).reshape(-1)
    if numbers.size and not jnp.issubdtype(numbers.dtype, jnp.integer):
        raise UserError(f"{name} must hold whole numbers, got {given!r}.")
    return numbers.astype(np.int32)
