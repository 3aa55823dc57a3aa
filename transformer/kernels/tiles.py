"""Experts on a GPU, where a loop whose length depends on the routing would make the host wait.

Each expert's rows are padded to whole tiles. However the tokens choose, a fixed number of tiles holds them all,
so one batched matmul serves every expert.
"""

import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from transformer.kernels.products import exact_einsum, wide_einsum
from transformer.weights.typed import Int8, as_arrays

# An H100 multiplies about this many rows by a matrix in the time that it takes to read it, or to copy it.
READ_ROWS, COPY_ROWS = 256, 512


@dataclass(frozen=True)
class Tiling:
    size: int  # rows in a tile
    count: int
    one_each: bool = False  # each expert has one tile, so that no matrix is copied


def choose_tiling(tokens: int, per_token: int, experts: int) -> Tiling:
    """The cheapest of three: a row to a tile, room for all tokens at each expert, or tiles of a size between."""
    rows = tokens * min(per_token, experts)
    size = 128 * math.ceil(math.sqrt(COPY_ROWS * rows / experts) / 128)  # padding and copies then cost alike
    count = (rows + experts * (size - 1)) // size
    costs = {
        Tiling(tokens, experts, one_each=True): experts * max(tokens, READ_ROWS),
        Tiling(1, rows): rows * READ_ROWS,  # XLA reads each row's matrix where it lies
        Tiling(size, count): count * (max(size, READ_ROWS) + COPY_ROWS),
    }
    return min(costs, key=costs.__getitem__)


def lay_out(tiling: Tiling, sizes: Int[Array, " E"]) -> tuple[Int[Array, " E"], Int[Array, " tiles"] | None]:
    """Each expert's first row, and each tile's expert. The tiles that are left over go to the last one."""
    if tiling.one_each:
        return jnp.arange(len(sizes)) * tiling.size, None
    taken = -(-sizes // tiling.size)
    ends = jnp.cumsum(taken)
    owners = (jnp.arange(tiling.count)[:, None] >= ends[None, :-1]).sum(1)
    return (ends - taken) * tiling.size, owners


def tiled_matmul(
    x: Float[Array, "M I"], weights: Float[Array, "E I O"] | Int8, owners: Int[Array, " tiles"] | None
) -> Float[Array, "M O"]:
    """Each tile of rows times its expert's matrix."""
    if owners is None:
        y = exact_einsum(
            "tmi,tio->tmo", x.reshape(weights.shape[0], -1, x.shape[1]), as_arrays(weights).astype(x.dtype)
        )
    else:
        y = _by_owner(x.reshape(len(owners), -1, x.shape[1]), weights, owners)
    return y.reshape(len(x), -1)


def _matrices(weights: Array | Int8, owners: Array, dtype: Any) -> Float[Array, "tiles I O"]:
    chosen = jax.tree.map(lambda part: part.at[owners].get(mode="promise_in_bounds"), weights)
    return as_arrays(chosen).astype(dtype)


@jax.custom_vjp
def _by_owner(x: Float[Array, "tiles N I"], weights: Array | Int8, owners: Array) -> Float[Array, "tiles N O"]:
    return exact_einsum("tmi,tio->tmo", x, _matrices(weights, owners, x.dtype))


def _backward(saved: tuple[Array, Array | Int8, Array], grad: Array) -> tuple[Array, Array | None, None]:
    x, weights, owners = saved
    # Without the barrier, XLA would keep the forward pass's copies of the matrices until now.
    owners, grad = jax.lax.optimization_barrier((owners, grad))
    by_x = exact_einsum("tmo,tio->tmi", grad, _matrices(weights, owners, x.dtype))
    if isinstance(weights, Int8):
        return by_x, None, None
    by_tile = exact_einsum("tmi,tmo->tio", x, grad)
    owned = jax.nn.one_hot(owners, len(weights), dtype=x.dtype)  # a scatter would move five times the bytes
    return by_x, wide_einsum("te,tio->eio", owned, by_tile).astype(weights.dtype), None


_by_owner.defvjp(lambda *given: (_by_owner(*given), given), _backward)
