"""How likely a continuation is, given its context."""

from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from transformer.config import Config
from transformer.errors import UserError
from transformer.explicit import any_mesh
from transformer.functional.forward import forward, unembed
from transformer.functional.losses import chunk_positions, token_losses
from transformer.inference.batching import map_sequences, power_of_two, tuned
from transformer.parts import Params


@dataclass(frozen=True)
class Score:
    logprob: float  # of the whole continuation, in nats
    is_greedy: bool  # greedy decoding would have written it


@any_mesh
def _score(
    params: Params, tokens: Int[Array, "B T"], targets: Int[Array, "B C"], config: Config
) -> Float[Array, "B 2"]:
    """The loss of the last C positions, and how many of their targets are not the top choice."""

    def chunk(inputs: tuple[Array, Array]) -> Array:
        hidden, wanted = inputs
        logits = unembed(params, hidden, config)
        missed = (wanted >= 0) & (logits.argmax(-1) != wanted)
        return jnp.stack([token_losses(logits, wanted).sum(1), missed.sum(1).astype(jnp.float32)], 1)

    hidden = forward(params, tokens, config, mask=tokens >= 0, logits=None).hidden
    return jax.lax.map(chunk, chunk_positions(hidden[:, -targets.shape[1] :], targets, config)).sum(0)


def score_tokens(
    pairs: Sequence[tuple[Sequence[int], Sequence[int]]], copies: list[Params], config: Config, mesh: Mesh | None
) -> list[Score]:
    """Scores for (context ids, continuation ids). A context needs at least one token."""
    # The last token is only a target, unless it is the only one.
    sequences = [[*context, *continuation][:-1] or list(context) for context, continuation in pairs]
    for number, sequence in enumerate(sequences):
        if len(sequence) > config.max_len:
            raise UserError(
                f"Text {number + 1} needs {len(sequence)} tokens, but the model's context holds {config.max_len}. "
                "Shorten its context; `transformer eval` scores a text of any length."
            )

    def run(params: Params, tokens: Array, indices: list[int]) -> Array:
        longest = max(len(pairs[index][1]) for index in indices)
        width = min(tokens.shape[1], max(8, power_of_two(longest)))
        targets = np.full((len(tokens), width), -1, np.int32)
        for row, index in enumerate(indices):
            targets[row, width - len(pairs[index][1]) :] = pairs[index][1]
        return tuned(_score, "config")(params, tokens, targets, config)

    return [Score(-float(loss), bool(missed == 0)) for loss, missed in map_sequences(run, sequences, copies, mesh)]
