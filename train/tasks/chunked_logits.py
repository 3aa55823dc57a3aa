"""Numbers for each token that need its logits, computed so that all [B,T,V] logits never exist at once."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from transformer.config import Config
from transformer.devices import chip_of
from transformer.functional.forward import unembed
from transformer.functional.head_loss import chunk_tokens, in_chunks
from transformer.parts import Params
from transformer.sharding import constrain, splitting

CPU_ROWS = 4  # a CPU's chunk has as many tokens as the ordinary loss gives so many rows
Head = tuple[Params, Float[Array, "B T _"], Config]  # a model, with the final hidden states that it gave


def map_logits(function: Callable[..., Any], targets: Int[Array, "B T"], heads: Sequence[Head]) -> Any:
    """`function(targets, *logits)` on a few positions at a time. It gives arrays of the shape of its targets.

    The backward pass computes each chunk's logits again. `head_loss` need not, but it serves only a plain sum.
    """

    @jax.checkpoint
    def of_chunk(chunk: tuple[Array, list[Array]]) -> Any:
        wanted, states = chunk
        logits = (unembed(params, hidden, config) for (params, _, config), hidden in zip(heads, states, strict=True))
        return function(wanted, *(constrain(each, "batch", None, "vocab") for each in logits))

    (batch, length), (_, first, config) = targets.shape, heads[0]
    rows = batch // splitting(first, "batch", batch)[1]
    positions = max(1, chunk_tokens(chip_of(first), CPU_ROWS, config.vocab_size or 1) // rows)
    cut = [in_chunks(hidden, jnp.asarray(targets), positions) for _, hidden, _ in heads]
    results = jax.lax.map(of_chunk, (cut[0][1], [hidden for hidden, _ in cut]))
    return jax.tree.map(lambda x: x.swapaxes(0, 1).reshape(batch, -1)[:, :length], results)
