"""int8 weights times a few rows, in one pass over the weights. XLA's own product would first rearrange them all."""

import operator

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int8, Int32

TOTAL_STEPS = 2**24  # of a row's magnitudes together; times a weight of 127, that still fits int32


def few_rows_product(x: Float[Array, "N I"], values: Int8[Array, "O I"]) -> Float[Array, "N O"]:
    """x @ values.T. Whole numbers may be added in any order, and only so does the compiler use vectors."""
    step = jnp.abs(x).sum(1, keepdims=True) / TOTAL_STEPS
    rows = jnp.rint(x / jnp.where(step > 0, step, 1)).astype(jnp.int32)
    # The branch is a fence. XLA would round x again for each output, and widen the weights ahead of a decoding loop.
    sums = jax.lax.cond((step != 0).any(), _products, _zeros, rows, values)
    return sums.astype(jnp.float32) * step


def _products(rows: Int32[Array, "N I"], values: Int8[Array, "O I"]) -> Int32[Array, "N O"]:
    if len(rows) > 1:
        wide = values.astype(jnp.int32)
        return jnp.stack(_row_sums([wide * row for row in jnp.split(rows, len(rows))]))
    half = (len(values) + 1) // 2  # an odd middle row is in both halves
    first, second = _row_sums([part.astype(jnp.int32) * rows for part in (values[:half], values[-half:])])
    return jnp.concatenate([first, second[len(values) % 2 :]])[None]


def _zeros(rows: Int32[Array, "N I"], values: Int8[Array, "O I"]) -> Int32[Array, "N O"]:
    return jnp.zeros((len(rows), len(values)), jnp.int32)


def _row_sums(terms: list[Int32[Array, "O I"]]) -> list[Int32[Array, " O"]]:
    """Several sums in one loop. XLA would write out the terms of a lone sum, or add them in small windows."""
    zeros = [jnp.int32(0)] * len(terms)
    return jax.lax.reduce(terms, zeros, lambda left, right: list(map(operator.add, left, right)), (1,))
