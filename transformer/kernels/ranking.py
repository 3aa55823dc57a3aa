"""The few highest of very many scores."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

BLOCK = 128


def argmax(scores: Float[Array, "B S"]) -> Int[Array, " B"]:
    """`scores.argmax(-1)`, which on a CPU takes several times as long as finding the blocks' peaks."""
    size = scores.shape[1]
    if not isinstance(size, int) or size <= 8 * BLOCK:
        return scores.argmax(-1)
    blocks = _in_blocks(scores)
    chosen = blocks.max(-1).argmax(-1)
    place = jnp.take_along_axis(blocks, chosen[:, None, None], axis=1)[:, 0].argmax(-1)
    return chosen * BLOCK + place


def highest(scores: Float[Array, "B S"], count: int) -> tuple[Float[Array, "B count"], Int[Array, "B count"]]:
    """`jax.lax.top_k`, which is slow on long rows. The highest scores all lie in the blocks with the highest peaks."""
    batch, size = scores.shape
    if size <= count * BLOCK:
        return jax.lax.top_k(scores, count)
    blocks, rows = _in_blocks(scores), jnp.arange(batch)[:, None]
    _, chosen = jax.lax.top_k(blocks.max(-1), count)
    top, places = jax.lax.top_k(blocks[rows, chosen].reshape(batch, -1), count)
    return top, jnp.minimum(chosen[rows, places // BLOCK] * BLOCK + places % BLOCK, size - 1)


def _in_blocks(scores: Float[Array, "B S"]) -> Float[Array, "B blocks block"]:
    padded = jnp.pad(scores, ((0, 0), (0, -scores.shape[1] % BLOCK)), constant_values=-jnp.inf)
    return padded.reshape(scores.shape[0], -1, BLOCK)
