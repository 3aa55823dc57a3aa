"""The TPU's splash attention. A CPU interprets it, for tests."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from transformer.devices import chip_of
from transformer.functional.masks import Mask, clear_padding
from transformer.functional.positions import segment_order
from transformer.kernels.arrange import Keys, Queries, on_each_device, reorder, restore_order


def splash(
    q: Queries, k: Float[Array, "B G S K"], v: Float[Array, "B G S K"], mask: Mask, plain: Callable[..., Array]
) -> Queries:
    real, segments = mask.keys.real, mask.keys.segment
    local = functools.partial(_local, mask.causal, mask.window, chip_of(q).platform != "tpu")
    scaled = (q.astype(jnp.float32) * q.shape[-1] ** -0.5).astype(q.dtype)
    return clear_padding(on_each_device(local, scaled, k.swapaxes(1, 2), v.swapaxes(1, 2), real, segments), real)


def _local(
    causal: bool,
    window: int | None,
    interpret: bool,
    q: Queries,
    k: Keys,
    v: Keys,
    real: Bool[Array, "B T"] | None,
    segments: Int[Array, "B T"] | None,
) -> Queries:
    from jax.experimental.pallas.ops.tpu import splash_attention as lib

    batch, length, heads, _ = q.shape
    shape = (length, length)
    pattern: Any = lib.CausalMask(shape) if causal else lib.FullMask(shape)
    if window is not None:
        pattern = lib.LocalMask(shape, (window - 1, 0 if causal else window - 1), 0)
    tile = next(n for n in (512, 256, 128) if length % n == 0)
    tiles = lib.BlockSizes(tile, tile, tile, tile, tile, tile, tile, tile)
    kernel = lib.make_splash_mha_single_device(
        lib.MultiHeadMask([pattern] * heads),
        block_sizes=tiles,
        residual_checkpoint_name="attention",
        interpret=interpret,
    )

    def attend(q: Queries, k: Keys, v: Keys, ids: Int[Array, "B T"] | None) -> Queries:
        heads_first = (x.swapaxes(1, 2) for x in (q, k, v))
        return jax.vmap(kernel)(*heads_first, None if ids is None else lib.SegmentIds(ids, ids)).swapaxes(1, 2)

    if real is None and segments is None:
        return attend(q, k, v, None)
    ids = jnp.zeros((batch, length), jnp.int32) if segments is None else segments.astype(jnp.int32)
    if real is not None:
        ids = jnp.where(real, ids, jnp.iinfo(jnp.int32).min)
    if window is None:
        return attend(q, k, v, ids)
    # The kernel's window counts array slots and ours counts a segment's real tokens, so close the gaps.
    order = segment_order(real, segments)
    out = attend(reorder(q, order), reorder(k, order), reorder(v, order), jnp.take_along_axis(ids, order, 1))
    return restore_order(out, order)
