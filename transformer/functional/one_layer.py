"""The public ways into one block, or one of its parts, for callers who bring their own vectors."""

import dataclasses
import functools
from typing import Any

import jax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from transformer.config import ROTARY, Config, by_layer
from transformer.docstrings import plain_signature
from transformer.errors import UserError
from transformer.explicit import any_mesh
from transformer.functional.block import part_of, run_block
from transformer.functional.cache import Cache
from transformer.functional.call import Call, run_part
from transformer.functional.checks import as_hidden, as_mask
from transformer.functional.inputs import Inputs, Padding, Pattern, RowIds, SourcePadding, check_cache, check_shapes
from transformer.functional.layers import Hidden
from transformer.functional.masks import Side, clear_padding
from transformer.functional.passes import Collected, Pass, begin, finish
from transformer.functional.positions import count_tokens
from transformer.functional.source import Source
from transformer.parts import Params, Spec
from transformer.plan import only_layer
from transformer.weights.checks import check_params
from transformer.weights.spec import block_spec

# [B,T,D] vectors. With a cache or `return_losses`, a tuple: those, the longer cache, then losses as in `Output.losses`.
Result = Any


def start(config: Config, given: Inputs, num_keys: int | None = None) -> tuple[Hidden, Pass]:
    """Check the vectors in `given.embeddings`, and begin a pass over them."""
    x = as_hidden("x", given.embeddings, config)
    if given.cache is not None:
        check_cache(given.cache, config, given)
        num_keys = given.cache.capacity
    shared = begin(config, check_shapes(given, num_keys))
    return clear_padding(x, shared.queries.real), shared


def result_of(shared: Pass, x: Hidden, collected: Collected, return_losses: bool) -> Result:
    x, cache = finish(shared, x, collected)
    if cache is None:
        return (x, collected.losses) if return_losses else x
    return (x, cache, collected.losses) if return_losses else (x, cache)


def _start_layer(layer: Config, given: Inputs) -> tuple[Hidden, Pass]:
    if given.cache is not None and len(given.cache.layers) != 1:
        raise UserError(
            f"One layer takes a cache of its own, and this one has {len(given.cache.layers)} layers. "
            "Make it with init_cache(config.replace(num_layers=1), batch, length)."
        )
    return start(layer.replace(num_layers=1), given)


def _call(layer: Config, shared: Pass) -> Call:
    cache = shared.cache
    if cache is None:
        return Call(layer, shared)
    return Call(layer, shared, stored=cache.layers[0], states=cache.states[0] if cache.states else {})


def _result_of_layer(call: Call, x: Hidden, return_losses: bool) -> Result:
    """What the cache holds for a sublayer that did not run stays as it is."""
    found = call.collector
    cached = (*found.written, *(call.stored or ())[len(found.written) :])
    return result_of(call.shared, x, Collected((cached,), {}, found.losses, (call.states | found.kept,)), return_losses)


def with_context(shared: Pass, config: Config, context: Any, context_mask: Any) -> Pass:
    """The pass, with encoded vectors for the blocks' cross-attention."""
    if context is None:
        if config.has_source:
            raise UserError("These blocks attend to a source. Pass its encoded vectors as context=.")
        if context_mask is not None:
            raise UserError("context_mask was given without a context.")
        return shared
    if not config.has_source:
        raise UserError("These blocks have no cross-attention, so they take no context.")
    context = as_hidden("context", context, config)
    if shared.queries.segment is not None or context.shape[0] != shared.rows:
        raise UserError("Cross-attention needs one context per row here. For packed pairs, use forward.")
    real = as_mask("context_mask", context_mask, context.shape[:2])
    return dataclasses.replace(shared, source=Source(clear_padding(context, real), None, real))


@functools.partial(jax.jit, static_argnames=("config", "return_losses"))
@any_mesh
@plain_signature
def block(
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
    """Run one residual block: attention and a feed-forward network, with their norms.

    Args:
        params: One layer's weights, `layer_params(params, i)`.
        x: [batch, length, d_model] vectors.
        config: The model's `Config`, or `config.layer(i)` if its layers differ.
        mask: [batch, length], true for real tokens and false for padding.
        segment_ids: [batch, length] document numbers. Tokens attend only within their own document.
        positions: [batch, length] positions for RoPE. By default they count the real tokens of each document.
        attention_mask: [batch, length, keys] booleans for any other pattern, true where a query may attend.
        context, context_mask: [batch, source length, d_model] encoded vectors for cross-attention, and their padding.
        cache: A KV cache for this layer alone, from `init_cache(config.replace(num_layers=1), batch, length)`.
        dropout_key: A random key, which turns dropout on.
        return_losses: Also return a dict of auxiliary losses, such as the load-balancing loss of a mixture of experts.

    Returns:
        [batch, length, d_model] vectors. With `cache` or `return_losses`, a tuple of the vectors, then the updated
        cache, then the losses.

    Example:
        >>> import jax, numpy as np, transformer as tj
        >>> config = tj.Config(vocab_size=100, d_model=32, num_layers=2)
        >>> params = tj.init_params(jax.random.key(0), config)
        >>> x = np.ones((2, 5, 32), np.float32)
        >>> tj.block(tj.layer_params(params, 0), x, config).shape
        (2, 5, 32)
    """
    check_params(params, block_spec(config), ("attn", "mlp", "cross", "attn_out_norm"))
    layer = only_layer(config)
    given = Inputs(None, x, mask, attention_mask, segment_ids, None, positions, cache, dropout_key)
    x, shared = _start_layer(layer, given)
    call = _call(layer, with_context(shared, layer, context, context_mask))
    x = run_block(params, x, layer, call)
    return _result_of_layer(call, x, return_losses)


@functools.partial(jax.jit, static_argnames=("config", "return_losses"))
@any_mesh
@plain_signature
def multi_head_attention(
    params: Params,
    x: Hidden,
    config: Config,
    *,
    mask: Padding | None = None,
    context: Float[Array, "B S D"] | None = None,
    context_mask: Bool[Array, "#B S"] | Int[Array, "#B S"] | None = None,
    segment_ids: RowIds | None = None,
    positions: RowIds | None = None,
    attention_mask: Pattern | None = None,
    cache: Cache | None = None,
    dropout_key: PRNGKeyArray | None = None,
    return_losses: bool = False,
) -> Result:
    """Run one attention layer with its projections, and with no norm or residual connection around it.

    Args:
        params: One layer's attention weights, `layer_params(params, i)["attn"]`.
        x: [batch, length, d_model] vectors.
        config: The model's `Config`, or `config.layer(i)` if its layers differ.
        context, context_mask: [batch, keys, d_model] vectors to attend to in place of x, and their padding mask.
            Such cross-attention is not causal, and has no sliding window and no RoPE.
        mask: [batch, length], true for real tokens and false for padding.
        segment_ids: [batch, length] document numbers. Tokens attend only within their own document.
        positions: [batch, length] positions for RoPE. By default they count the real tokens of each document.
        attention_mask: [batch, length, keys] booleans for any other pattern, true where a query may attend.
        cache: A KV cache for this layer alone, from `init_cache(config.replace(num_layers=1), batch, length)`.
        dropout_key: A random key, which turns dropout on.
        return_losses: Also return a dict of auxiliary losses, such as the load-balancing loss of a mixture of experts.

    Returns:
        [batch, length, d_model] vectors. With `cache` or `return_losses`, a tuple of the vectors, then the updated
        cache, then the losses.

    Example:
        >>> import jax, numpy as np, transformer as tj
        >>> config = tj.Config(vocab_size=100, d_model=32, num_layers=2)
        >>> params = tj.init_params(jax.random.key(0), config)
        >>> x = np.ones((2, 5, 32), np.float32)
        >>> tj.multi_head_attention(tj.layer_params(params, 0)["attn"], x, config).shape
        (2, 5, 32)
    """
    config = sublayer_config(config, "attn", context is not None)
    part = part_of("attn", config)
    check_params(params, part.weights(config), ("q", "k", "v", "out", "q_norm", "k_norm"))
    given = Inputs(None, x, mask, attention_mask, segment_ids, None, positions, cache, dropout_key)
    if context is not None:
        x, shared = _start_across(config, given, context, context_mask)
    elif context_mask is not None:
        raise UserError("context_mask was given without a context.")
    else:
        x, shared = _start_layer(config, given)
    call = _call(config, shared)
    x = run_part("attn", part, params, x, call)
    return _result_of_layer(call, x, return_losses)


def _start_across(config: Config, given: Inputs, context: Array, context_mask: Array | None) -> tuple[Hidden, Pass]:
    context = as_hidden("context", context, config)
    if given.cache is not None:
        raise UserError("Attention to a context reads all of it in each call, so it takes no cache.")
    if given.segment_ids is not None or context.shape[0] != given.shape[0]:
        raise UserError("Cross-attention needs one context per row, and takes attention_mask for segment_ids.")
    x, shared = start(config, given, num_keys=context.shape[1])
    real = as_mask("context_mask", context_mask, context.shape[:2])
    index = count_tokens(context.shape[1], real, None)
    return x, dataclasses.replace(shared, keys=Side(index, index, real), context=clear_padding(context, real))


@functools.partial(jax.jit, static_argnames=("config", "return_losses"))
@any_mesh
@plain_signature
def feed_forward(
    params: Params,
    x: Hidden,
    config: Config,
    *,
    mask: Padding | None = None,
    segment_ids: RowIds | None = None,
    cache: Cache | None = None,
    dropout_key: PRNGKeyArray | None = None,
    return_losses: bool = False,
) -> Result:
    """Run one feed-forward network (MLP) or mixture of experts, with no norm or residual connection around it.

    Args:
        params: One layer's feed-forward weights, `layer_params(params, i)["mlp"]`.
        x: [batch, length, d_model] vectors.
        config: The model's `Config`, or `config.layer(i)` if its layers differ.
        mask, segment_ids: [batch, length] padding mask and document numbers, as in `forward`.
        cache: This layer's own cache, which only a part that has a state needs.
        dropout_key: A random key, which turns dropout on.
        return_losses: Also return a dict of auxiliary losses, such as the load-balancing loss of a mixture of experts.

    Returns:
        [batch, length, d_model] vectors. With `cache` or `return_losses`, a tuple of the vectors, then the updated
        cache, then the losses.

    Example:
        >>> import jax, numpy as np, transformer as tj
        >>> config = tj.Config(vocab_size=100, d_model=32, num_layers=2)
        >>> params = tj.init_params(jax.random.key(0), config)
        >>> x = np.ones((2, 5, 32), np.float32)
        >>> tj.feed_forward(tj.layer_params(params, 0)["mlp"], x, config).shape
        (2, 5, 32)
    """
    config = sublayer_config(config, "mlp")
    part = part_of("mlp", config)
    check_params(params, part.weights(config), ("up", "gate", "down", "router", "experts"))
    given = Inputs(None, x, mask, segment_ids=segment_ids, cache=cache, dropout_key=dropout_key)
    x, shared = _start_layer(config, given)
    call = _call(config, shared)
    x = run_part("mlp", part, params, x, call)
    return _result_of_layer(call, x, return_losses)


def sublayer_spec(config: Config, name: str, has_context: bool = False) -> Spec:
    return block_spec(sublayer_config(config, name, has_context)).get(name, {})


def sublayer_config(config: Config, name: str, has_context: bool = False) -> Config:
    """`only_layer`. The usual feed-forward network and cross-attention are the same whatever the window or RoPE."""
    if config.feed_forward_part is None if name == "mlp" else has_context:
        unused = by_layer(config).keys() & {"window", "positions", *ROTARY}
        config = config.replace(**{setting: getattr(config, setting)[0] for setting in unused})
    return only_layer(config)
