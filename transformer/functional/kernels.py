"""Attention back ends that never hold the whole [T,S] matrix, and the choice between them."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float

from transformer.config import Config
from transformer.errors import UserError
from transformer.functional.masks import Mask, clear_padding
from transformer.functional.positions import segment_order
from transformer.sharding import mesh_of, partition, platform_of

QUERY_BLOCK = 256
BLOCKWISE_FROM = 2048  # queries; below this the scores are cheap to keep
STAIRCASE_FROM = 256  # queries; below this, skipping the future saves a CPU nothing


@dataclass(frozen=True)
class Needs:
    """What one call asks of a back end."""

    platform: str
    length: int
    square: bool = True  # no cache and no cross-attention
    dropout: bool = False
    pattern: bool = False
    hooks: bool = False  # scores or weights are captured or edited


def _obstacle(name: str, config: Config, needs: Needs) -> str | None:
    """Why a back end cannot serve a call, or None if it can."""
    shown = {"attn_scores and attn_weights exist only in plain attention": needs.hooks}
    fused = shown | {
        "it has no score_mod": config.score_mod is not None,
        "it has no dropout on attention weights (set attention_dropout=0)": needs.dropout,
        "it serves neither a cache nor cross-attention": not needs.square,
    }
    cudnn = {
        "it needs an NVIDIA GPU": needs.platform != "gpu",
        "it needs dtype bfloat16": config.dtype != "bfloat16",
        "it needs a head size that is a multiple of 8, up to 128": config.head_size % 8 or config.head_size > 128,
        "it needs an even length": needs.length % 2,
    }
    splash = {
        "it needs a TPU": needs.platform == "gpu",  # a CPU interprets it, for tests
        "it needs dtype bfloat16 on a TPU": needs.platform == "tpu" and config.dtype != "bfloat16",
        f"it needs a length that is a multiple of 128, not {needs.length}": needs.length % 128,
        "it takes no attention_mask": needs.pattern,
    }
    obstacles: Any = {"plain": {}, "blockwise": shown, "cudnn": cudnn | fused, "splash": fused | splash}[name]
    return next((reason for reason, applies in obstacles.items() if applies), None)


def choose_backend(config: Config, needs: Needs) -> tuple[str, str]:
    """The back end for a call, and the reason. `auto` falls back; an explicit choice raises."""
    if config.attention != "auto":
        if obstacle := _obstacle(config.attention, config, needs):
            raise UserError(f"attention={config.attention} cannot serve this call: {obstacle}. Use auto.")
        return config.attention, "as asked"
    fused = {"gpu": "cudnn", "tpu": "splash"}.get(needs.platform)
    reason = "a CPU has no fused kernel"
    if fused:
        obstacle = _obstacle(fused, config, needs)
        if obstacle is None:
            return fused, f"the {needs.platform.upper()}'s fused kernel serves this model"
        reason = f"not {fused}, because {obstacle}"
    if needs.length >= BLOCKWISE_FROM and not needs.hooks:
        return "blockwise", f"{reason}, and {needs.length} tokens make the full scores too large"
    return "plain", reason


def blockwise(
    q: Float[Array, "B T H K"],
    k: Float[Array, "B G S K"],
    v: Float[Array, "B G S K"],
    mask: Mask,
    plain: Callable[..., Array],
) -> Float[Array, "B T H K"]:
    """`plain` on one block of queries at a time, recomputed in the backward pass: memory linear in length."""

    def run(first: int, count: int, size: int) -> Array:
        keys = first + count * size if mask.causal and mask.is_square else k.shape[2]

        @jax.checkpoint
        def one(start: Array) -> Array:
            queries = jax.lax.dynamic_slice_in_dim(q, start, size, axis=1)
            return plain(queries, k[:, :, :keys], v[:, :, :keys], mask.slice(start, size, keys), start)

        blocks = jax.lax.map(one, first + size * jnp.arange(count))
        return blocks.swapaxes(0, 1).reshape(q.shape[0], count * size, *blocks.shape[3:])

    # Four runs of blocks, each with a fixed number of keys, skip most of what causality hides.
    whole, rest = divmod(q.shape[1], QUERY_BLOCK)
    stride = max(1, -(-whole // 4))
    runs = [run(i * QUERY_BLOCK, min(stride, whole - i), QUERY_BLOCK) for i in range(0, whole, stride)]
    return jnp.concatenate(runs + ([run(whole * QUERY_BLOCK, 1, rest)] if rest else []), axis=1)


def _staircase(
    q: Float[Array, "B T H K"],
    k: Float[Array, "B G S K"],
    v: Float[Array, "B G S K"],
    mask: Mask,
    plain: Callable[..., Array],
) -> Float[Array, "B T H K"]:
    """`plain` on each quarter of the queries, without the keys that lie in its future."""
    edges = itertools.pairwise(q.shape[1] * i // 4 for i in range(5))
    return jnp.concatenate(
        [plain(q[:, a:b], k[:, :, :b], v[:, :, :b], mask.slice(a, b - a, b), a) for a, b in edges], 1
    )


def cudnn(
    q: Float[Array, "B T H K"],
    k: Float[Array, "B G S K"],
    v: Float[Array, "B G S K"],
    mask: Mask,
    plain: Callable[..., Array],
    implementation: Any = "cudnn",
) -> Float[Array, "B T H K"]:
    """cuDNN's flash attention. Anything but causality and a causal window reaches it as a dense mask."""
    attend = functools.partial(jax.nn.dot_product_attention, is_causal=mask.causal, implementation=implementation)
    k, v = k.swapaxes(1, 2), v.swapaxes(1, 2)
    regular = mask.keys.real is None and mask.keys.segment is None and mask.pattern is None
    if regular and (mask.window is None or mask.causal):
        return attend(q, k, v, local_window_size=None if mask.window is None else (mask.window - 1, 0))
    batch, length = q.shape[:2]
    dense = jnp.broadcast_to(mask.dense(), (batch, 1, length, length))  # type: ignore[arg-type]
    sees = dense.any(-1, keepdims=True)  # the kernel has no answer for an empty row
    return clear_padding(attend(q, k, v, mask=dense | ~sees), sees[:, 0, :, 0])


def splash(
    q: Float[Array, "B T H K"],
    k: Float[Array, "B G S K"],
    v: Float[Array, "B G S K"],
    mask: Mask,
    plain: Callable[..., Array],
) -> Float[Array, "B T H K"]:
    """The TPU's splash attention, on each device's share of the batch and the heads."""
    mesh, real, segments = mesh_of(q), mask.keys.real, mask.keys.segment
    local = functools.partial(_splash_local, mask.causal, mask.window, platform_of(mesh) != "tpu")
    if mesh is not None:
        spec = partition(mesh, k.shape, ("batch", "heads"))
        rows = PartitionSpec(*spec[:1])
        local = jax.shard_map(
            local, mesh=mesh, in_specs=(spec, spec, spec, rows, rows), out_specs=spec, check_vma=False
        )
    scaled = (q.astype(jnp.float32) * q.shape[-1] ** -0.5).astype(q.dtype)
    return clear_padding(local(scaled.swapaxes(1, 2), k, v, real, segments).swapaxes(1, 2), real)


def _splash_local(
    causal: bool, window: int | None, interpret: bool, q: Array, k: Array, v: Array, real: Any, segments: Any
) -> Float[Array, "B H T K"]:
    from jax.experimental.pallas.ops.tpu import splash_attention as lib

    batch, heads, length, _ = q.shape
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
    if real is None and segments is None:
        return jax.vmap(kernel)(q, k, v)
    ids = jnp.zeros((batch, length), jnp.int32) if segments is None else segments.astype(jnp.int32)
    if real is not None:
        ids = jnp.where(real, ids, jnp.iinfo(jnp.int32).min)
    if window is None:
        return jax.vmap(kernel)(q, k, v, lib.SegmentIds(ids, ids))
    # The kernel's window counts array slots and ours counts a segment's real tokens, so close the gaps.
    order = segment_order(real, segments)
    q, k, v = (jnp.take_along_axis(x, order[:, None, :, None], 2) for x in (q, k, v))
    ids = jnp.take_along_axis(ids, order, 1)
    out = jax.vmap(kernel)(q, k, v, lib.SegmentIds(ids, ids))
    return jnp.take_along_axis(out, jnp.argsort(order, 1)[:, None, :, None], 2)


KERNELS: dict[str, Callable[..., Array]] = {"blockwise": blockwise, "cudnn": cudnn, "splash": splash}


def choose_kernel(config: Config, needs: Needs) -> Callable[..., Array] | None:
    """The fast path for a call, or None for plain attention in one piece."""
    backend, _ = choose_backend(config, needs)
    free = config.attention == "auto" and needs.platform == "cpu" and not needs.hooks
    stairs = free and config.causal and needs.square and needs.length >= STAIRCASE_FROM
    return KERNELS.get(backend, _staircase if stairs else None)
