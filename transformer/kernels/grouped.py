"""Grouped products: each run of rows meets a matrix of its own. The cost follows the rows, and not the matrices.

This serves a TPU and a CPU. A GPU takes tiles.py.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from transformer.devices import chip_of
from transformer.kernels.products import matmul, precision, wide_einsum
from transformer.weights.typed import Int8, as_arrays

LARGEST_TILE = 256  # rows in one product
TILES_PER_GROUP = 4  # of an average one. Half of its last tile is wasted


def grouped_matmul(
    x: Float[Array, "M I"], weights: Float[Array, "E I O"] | Int8, sizes: Int[Array, " E"], usual: int
) -> Float[Array, "M O"]:
    """The first sizes[0] rows times weights[0], and so on. Rows that are left over give zeros.

    `usual` is a guess at a group's size, and changes only the speed.
    """
    if chip_of(x).platform == "tpu":
        filled = jnp.arange(len(x))[:, None] < sizes.sum()  # the kernel leaves other rows unwritten
        x, wide = jnp.where(filled, x, 0), as_arrays(weights).astype(x.dtype)
        return jnp.where(filled, jax.lax.ragged_dot(x, wide, sizes, precision=precision(x)), 0)
    # On a CPU, XLA computes a ragged product by multiplying every row with every matrix.
    tile = max(usual // TILES_PER_GROUP, min(usual, 64), 1)
    return _in_tiles(min(tile, LARGEST_TILE, len(x)), x, weights, sizes)


def _for_each_group(sizes: Int[Array, " E"], visit: Callable[..., Any], carry: Any) -> Any:
    """`carry = visit(carry, group, its first row, the row after its last)`. An empty group's matrix is never read."""
    ends, (filled,) = jnp.cumsum(sizes), jnp.nonzero(sizes, size=len(sizes))

    def step(index: Array, carry: Any) -> Any:
        group = filled[index]
        return visit(carry, group, ends[group] - sizes[group], ends[group])

    return jax.lax.fori_loop(0, jnp.count_nonzero(sizes), step, carry)


def _for_each_tile(tile: int, rows: int, first: Array, end: Array, visit: Callable[..., Any], carry: Any) -> Any:
    """`carry = visit(carry, start, own)`, where `own` marks the rows from `start` that are this tile's to compute."""

    def step(index: Array, carry: Any) -> Any:
        wanted = first + index * tile
        start = jnp.minimum(wanted, rows - tile)
        numbers = start + jnp.arange(tile)[:, None]
        return visit(carry, start, (numbers >= wanted) & (numbers < end))

    return jax.lax.fori_loop(0, -((first - end) // tile), step, carry)


def _multiply(tile: int, x: Array, matrix_of: Callable[[Array], Any], sizes: Array, width: int) -> Array:
    def group_product(y: Array, group: Array, first: Array, end: Array) -> Array:
        matrix = matrix_of(group)
        if not isinstance(matrix, Int8):
            matrix = matrix.astype(x.dtype)

        def tile_product(y: Array, start: Array, own: Array) -> Array:
            product = matmul(jax.lax.dynamic_slice_in_dim(x, start, tile), matrix)
            kept = jnp.where(own, product, jax.lax.dynamic_slice_in_dim(y, start, tile))
            return jax.lax.dynamic_update_slice_in_dim(y, kept, start, 0)

        return _for_each_tile(tile, len(x), first, end, tile_product, y)

    return _for_each_group(sizes, group_product, jnp.zeros((len(x), width), x.dtype))


def _weight_gradient(tile: int, x: Array, grad: Array, weights: Array, sizes: Array) -> Array:
    def group_gradient(gradient: Array, group: Array, first: Array, end: Array) -> Array:
        def add_tile(total: Array, start: Array, own: Array) -> Array:
            inputs, grads = (jnp.where(own, jax.lax.dynamic_slice_in_dim(a, start, tile), 0) for a in (x, grad))
            return total + wide_einsum("mi,mo->io", inputs, grads)

        total = _for_each_tile(tile, len(x), first, end, add_tile, jnp.zeros(weights.shape[1:], jnp.float32))
        return jax.lax.dynamic_update_index_in_dim(gradient, total.astype(weights.dtype), group, 0)

    return _for_each_group(sizes, group_gradient, jnp.zeros_like(weights))


def _matrix(weights: Array | Int8, group: Array) -> Any:
    return jax.tree.map(lambda part: part[group], weights)


def _forward(tile: int, x: Array, weights: Array | Int8, sizes: Array) -> Array:
    return _multiply(tile, x, lambda group: _matrix(weights, group), sizes, weights.shape[2])


def _backward(tile: int, saved: tuple[Array, Array | Int8, Array], grad: Array) -> tuple[Array, Array | None, None]:
    x, weights, sizes = saved
    by_x = _multiply(tile, grad, lambda group: as_arrays(_matrix(weights, group)).T, sizes, weights.shape[1])
    by_weights = None if isinstance(weights, Int8) else _weight_gradient(tile, x, grad, weights, sizes)
    return by_x, by_weights, None


# JAX cannot reverse a loop whose length depends on the data.
_in_tiles = jax.custom_vjp(_forward, nondiff_argnums=(0,))
_in_tiles.defvjp(lambda tile, *given: (_forward(tile, *given), given), _backward)
