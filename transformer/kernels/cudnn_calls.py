"""cuDNN's forward and backward attention kernels, as JAX's two private primitives offer them.

JAX's wrapper around them cannot serve us. It asks the local card what it can do, so it cannot compile for an
absent one; it bounds documents by the row and not by the batch; and it hides the statistics that remat must
keep. In jax 0.10 it also differentiates a mask, and misplaces packed keys when heads are grouped.
A test holds these calls to the wrapper's, operand by operand.
"""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from transformer.kernels.arrange import Keys, Queries

try:
    from jax._src.cudnn import fused_attention_stablehlo as lib
except ImportError:  # `is_known` then says no, and `auto` takes another back end
    lib = None  # type: ignore[assignment]

OPERANDS = "ctx query key value bias q_seqlen kv_seqlen q_offsets kv_offsets page_table_k page_table_v"
SETTINGS = "scale seed dropout_rate variadic_args mask_type layout sliding_window_length is_training"
LATER_SETTINGS = ("score_mod_args", "score_mod_name", "score_mod_jaxpr")  # jax 0.12 has them, and we use none
Statistics = Float[Array, "slots H longest"]  # the logarithm of each softmax's denominator

# The first versions without a known fault.
SOUND_FROM = (9, 15)  # before: wrong results with large heads and windows, and bad memory accesses in CUDA graphs
PACKING_FROM = (9, 18)  # before: on Hopper, the backward kernel did not clear its workspace for packed documents
EMPTY_SLOTS_FROM = (9, 25)  # before: a sequence of no tokens gives NaN
HALF_TILES_FROM = (9, 26)  # before: on Hopper, a length of 64 modulo 128 can give NaN gradients
TILE = 128


class Rule(NamedTuple):
    causal: bool
    window: int | None  # only with causal


class Limits(NamedTuple):
    """What else hides a key: nothing, a bias, each row's length, or where the batch's documents lie."""

    bias: Float[Array, "B 1 T T"] | None = None
    lengths: Int[Array, " B"] | None = None
    starts: Int[Array, " slots+1"] | None = None  # in the flattened batch; each ends where the next starts


def version() -> tuple[int, ...]:
    """That of the cuDNN that JAX has loaded, which may be the system's and not a wheel's. Zeros if there is none."""
    try:
        number = lib.check_cudnn_version()
    except (AttributeError, RuntimeError):
        number = 0
    return number // 10_000, number // 100 % 100, number % 100


@functools.cache
def _parameters() -> list[str]:
    lowering = getattr(lib, "_dot_product_attention_fwd_cuda_lowering", None)
    return [] if lowering is None else list(inspect.signature(lowering).parameters)


def is_known() -> bool:
    """Whether this JAX's primitives take what we give them."""
    return [name for name in _parameters() if name not in LATER_SETTINGS] == f"{OPERANDS} {SETTINGS}".split()


def _operands(q: Queries, k: Keys, v: Keys, limits: Limits) -> list[Array]:
    unused = jnp.zeros(0, q.dtype)
    bias = unused if limits.bias is None else limits.bias
    lengths = unused if limits.lengths is None else limits.lengths
    q_offsets = k_offsets = unused
    if limits.starts is not None:
        # cuDNN reads both arrays flat, and counts offsets in elements. Their shapes tell XLA the number of slots.
        batch, length = q.shape[:2]
        lengths = jnp.diff(limits.starts).reshape(batch, -1)
        offsets = jnp.pad(limits.starts, (0, batch - 1), constant_values=batch * length).reshape(batch, -1)
        q_offsets, k_offsets = (offsets * x.shape[2] * x.shape[3] for x in (q, k))
    return [q, k, v, bias, lengths, lengths, q_offsets, k_offsets, unused, unused]


def _settings(rule: Rule, q: Queries, limits: Limits) -> dict[str, Any]:
    if limits.lengths is None and limits.starts is None:
        mask_type = lib.MaskType.CAUSAL if rule.causal else lib.MaskType.NO_MASK
    else:
        mask_type = lib.MaskType.PADDING_CAUSAL if rule.causal else lib.MaskType.PADDING
    return {name: None for name in LATER_SETTINGS[1:] if name in _parameters()} | dict(
        scale=q.shape[-1] ** -0.5,
        seed=0,
        dropout_rate=0.0,
        variadic_args=(limits.bias is not None, False),  # a bias, but never its gradient
        mask_type=mask_type,
        layout=lib.AttentionLayout.BTNH.value,
        sliding_window_length=rule.window,
    )


def _vmappable(call: Callable[..., Any], limits: Limits) -> Callable[..., Any]:
    """Under `vmap`, the new axis joins the batch. Documents are laid out for one batch, so those take turns."""
    if limits.starts is not None:
        return jax.custom_batching.sequential_vmap(call)
    joined = jax.custom_batching.custom_vmap(call)

    @joined.def_vmap
    def rule(size: int, mapped: Any, *args: Any) -> Any:
        def join(x: Array, is_mapped: bool) -> Array:
            return jax.lax.collapse(x if is_mapped else jax.lax.broadcast(x, (size,)), 0, 2)

        results = joined(*jax.tree.map(join, args, tuple(mapped)))
        return [x.reshape(size, -1, *x.shape[1:]) for x in results], [True] * len(results)

    return joined


def _without_empty_slots(limits: Limits, *arrays: Array) -> tuple[Limits, list[Array]]:
    """For a cuDNN that needs it, zeros follow the flattened batch, and each spare slot takes one token of them."""
    if limits.starts is None or version() >= EMPTY_SLOTS_FROM:
        return limits, list(arrays)
    batch, length = arrays[0].shape[:2]
    slots = len(limits.starts) - 1
    longer = TILE * math.ceil((length + slots // batch) / TILE)
    is_spare = limits.starts >= batch * length
    starts = jnp.where(is_spare, batch * length + jnp.cumsum(is_spare, dtype=jnp.int32) - 1, limits.starts)

    def extend(x: Array) -> Array:
        flat = jnp.pad(jax.lax.collapse(x, 0, 2), ((0, batch * (longer - length)), (0, 0), (0, 0)))
        return flat.reshape(batch, longer, *x.shape[2:])

    return Limits(starts=starts), [extend(x) for x in arrays]


def _cut_to(x: Array, like: Array) -> Array:
    """Without the zeros that were added."""
    return x if x.shape == like.shape else jax.lax.collapse(x, 0, 2)[: math.prod(like.shape[:2])].reshape(like.shape)


def forward(rule: Rule, training: bool, q: Queries, k: Keys, v: Keys, limits: Limits) -> list[Array]:
    """The output, and when training its statistics. A token past the limits gets whatever memory held."""

    def call(q: Queries, k: Keys, v: Keys, limits: Limits) -> list[Array]:
        limits, (queries, keys, values) = _without_empty_slots(limits, q, k, v)
        operands, settings = _operands(queries, keys, values, limits), _settings(rule, q, limits)
        out, *statistics = lib._dot_product_attention_fwd_p.bind(*operands, **settings, is_training=training)
        return [_cut_to(out, q), *statistics]

    return _vmappable(call, limits)(q, k, v, limits)


def backward(
    rule: Rule, q: Queries, k: Keys, v: Keys, limits: Limits, out: Queries, statistics: Statistics, grad: Queries
) -> list[Array]:
    """The gradients of q, k and v."""

    def call(q: Queries, k: Keys, v: Keys, limits: Limits, statistics: Array, *results: Array) -> list[Array]:
        limits, (queries, keys, values, out, grad) = _without_empty_slots(limits, q, k, v, *results)
        operands, settings = _operands(queries, keys, values, limits), _settings(rule, q, limits)
        grads = lib._dot_product_attention_bwd_p.bind(*operands, statistics, out, grad, **settings)
        return [_cut_to(x, like) for x, like in zip(grads, (q, k, v), strict=True)]

    return _vmappable(call, limits)(q, k, v, limits, statistics, out, grad)
