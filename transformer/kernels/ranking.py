"""The few highest of very many scores."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

BLOCK = 128


def highest(scores: Float[Array, "B S"], count: int) -> tuple[Float[Array, "B count"], Int[Array, "B count"]]:
    """`jax.lax.top_k`, which is slow on long rows. The highest scores all lie in the blocks with the highest peaks."""
    batch, size = scores.shape
    if size <= count * BLOCK:
        return jax.lax.top_k(scores, count)
    padded = jnp.pad(scores, ((0, 0), (0, -size % BLOCK)), constant_values=-jnp.inf)
    blocks, rows = padded.reshape(batch, -1, BLOCK), jnp.arange(batch)[:, None]
    _, chosen = jax.lax.top_k(blocks.max(-1), count)
    top, places = jax.lax.top_k(blocks[rows, chosen].reshape(batch, -1), count)
    return top, jnp.minimum(chosen[rows, places // BLOCK] * BLOCK + places % BLOCK, size - 1)
