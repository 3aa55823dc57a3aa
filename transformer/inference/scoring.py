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
from transformer.inference.batching import map_sequences, pad_left, power_of_two, tuned
from transformer.inference.sources import check_sources, start_of
from transformer.parts import Params


@dataclass(frozen=True)
class Score:
    """What `Model.score` gives for one continuation.

    Attributes:
        logprob: The log-probability of the whole continuation, in nats.
        is_greedy: Whether greedy decoding would have written it.
    """

    logprob: float
    is_greedy: bool


@any_mesh
def _score(
    params: Params,
    tokens: Int[Array, "B T"],
    targets: Int[Array, "B C"],
    source: Int[Array, "B S"] | None,
    config: Config,
) -> Float[Array, "B 2"]:
    """The loss of the last C positions, and how many of their targets are not the top choice."""

    def chunk(inputs: tuple[Array, Array]) -> Array:
        hidden, wanted = inputs
        logits = unembed(params, hidden, config)
        missed = (wanted >= 0) & (logits.argmax(-1) != wanted)
        return jnp.stack([token_losses(logits, wanted).sum(1), missed.sum(1).astype(jnp.float32)], 1)

    source_mask = None if source is None else source >= 0
    hidden = forward(
        params, tokens, config, mask=tokens >= 0, source=source, source_mask=source_mask, logits=None
    ).hidden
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
        targets = pad_left([pairs[index][1] for index in indices], len(tokens), width)
        return tuned(_score, "config")(params, tokens, targets, None, config)

    return _as_scores(map_sequences(run, sequences, copies, mesh))


def score_targets(
    sources: list[list[int]], targets: list[list[int]], copies: list[Params], config: Config, mesh: Mesh | None
) -> list[Score]:
    """An encoder-decoder model's scores for each source's target."""
    check_sources(sources, config)
    for number, target in enumerate(targets, 1):
        if len(target) > config.max_len:
            raise UserError(f"Target {number} has {len(target)} tokens, but the model writes at most {config.max_len}.")
    inputs = [start_of(config) + target[:-1] for target in targets]

    def run(params: Params, source: Array, indices: list[int]) -> Array:
        width = max(8, power_of_two(max(len(inputs[index]) for index in indices)))
        tokens = pad_left([inputs[index] for index in indices], len(source), width)
        wanted = pad_left([targets[index] for index in indices], len(source), width)
        return tuned(_score, "config")(params, tokens, wanted, source, config)

    return _as_scores(map_sequences(run, sources, copies, mesh))


def _as_scores(results: list[np.ndarray]) -> list[Score]:
    return [Score(-float(loss), bool(missed == 0)) for loss, missed in results]
