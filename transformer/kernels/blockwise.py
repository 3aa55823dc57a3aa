"""Plain attention, a part of the queries at a time. It serves any device, mask and score_mod."""

import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from transformer.functional.masks import Mask

QUERY_BLOCK = 256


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


def staircase(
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
