"""cuDNN's flash attention. A mask reaches it as lengths or as documents, and as a dense bias only if it must."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Bool, Float

from transformer.devices import chip_of
from transformer.functional.masks import Mask, clear_padding
from transformer.functional.positions import segment_order
from transformer.kernels import cudnn_calls, cudnn_packed
from transformer.kernels.arrange import Keys, Queries, on_each_device, reorder, restore_order
from transformer.kernels.cudnn_calls import Limits, Rule

HIDDEN = -(2.0**41)  # as a bias; cuDNN subtracts such numbers from each other, so -inf would not do


def cudnn(
    q: Queries, k: Float[Array, "B G S K"], v: Float[Array, "B G S K"], mask: Mask, plain: Callable[..., Array]
) -> Queries:
    k, v = k.swapaxes(1, 2), v.swapaxes(1, 2)
    real, segments, rule = mask.keys.real, mask.keys.segment, Rule(mask.causal, mask.window)
    two_sided = mask.window is not None and not mask.causal
    cannot_pack = segments is not None and not cudnn_packed.can_pack(chip_of(q))
    if mask.pattern is not None or two_sided or cannot_pack:
        batch, length = q.shape[:2]
        visible = jnp.broadcast_to(mask.dense(), (batch, 1, length, length))  # type: ignore[arg-type]
        return on_each_device(functools.partial(_dense, Rule(mask.causal, None)), q, k, v, visible)
    if segments is not None:
        counted = jnp.ones(segments.shape, bool) if real is None else real
        documents = cudnn_packed.Documents(counted, segments, mask.max_segments)
        return clear_padding(on_each_device(functools.partial(_attend, cudnn_packed, rule), q, k, v, documents), real)
    if real is not None:
        return on_each_device(functools.partial(_padded, rule), q, k, v, real)
    return on_each_device(functools.partial(_attend, cudnn_calls, rule), q, k, v, Limits())


def _dense(rule: Rule, q: Queries, k: Keys, v: Keys, visible: Bool[Array, "B 1 T T"]) -> Queries:
    sees = visible.any(-1, keepdims=True)  # the kernel has no answer for an empty row
    bias = jnp.where(visible | ~sees, 0, HIDDEN).astype(q.dtype)
    return clear_padding(_attend(cudnn_calls, rule, q, k, v, Limits(bias=bias)), sees[:, 0, :, 0])


def _padded(rule: Rule, q: Queries, k: Keys, v: Keys, real: Bool[Array, "B T"]) -> Queries:
    order = segment_order(real, None)  # the kernel knows only padding on the right
    # Clearing the inputs clears their gradients too, which the kernel leaves unwritten at padding.
    q, k, v = (reorder(clear_padding(x, real), order) for x in (q, k, v))
    lengths = jnp.maximum(real.sum(1, dtype=jnp.int32), 1)
    out = _attend(cudnn_calls, rule, q, k, v, Limits(lengths=lengths))
    return clear_padding(restore_order(out, order), real)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _attend(kernels: ModuleType, rule: Rule, q: Queries, k: Keys, v: Keys, limits: Any) -> Queries:
    """`kernels` has a `forward` and a `backward` that understand `limits`."""
    return kernels.forward(rule, False, q, k, v, limits)[0]


def _attend_forward(kernels: ModuleType, rule: Rule, q: Queries, k: Keys, v: Keys, limits: Any) -> tuple[Queries, Any]:
    # Under this name remat keeps both, and so need not run the kernel again.
    out, statistics = (checkpoint_name(x, "attention") for x in kernels.forward(rule, True, q, k, v, limits))
    return out, (q, k, v, limits, out, statistics)


def _attend_backward(kernels: ModuleType, rule: Rule, saved: Any, grad: Queries) -> tuple[Any, ...]:
    return *kernels.backward(rule, *saved, grad), None


_attend.defvjp(_attend_forward, _attend_backward)
