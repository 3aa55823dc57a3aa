"""Rules on the next token that depend on the text so far. Sampling and beam search both follow them."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from transformer.inference.batching import power_of_two

Scores = Float[Array, "B V"]  # logits, or in a beam search log-probabilities


class Rules(NamedTuple):
    """All of it is data, so a new value compiles nothing, unless it needs a longer `back`."""

    repetition_penalty: Any  # 1 is none
    ngram_size: Any  # 0 lets every n-gram repeat
    back: Any  # [W]: 1, 2, ..., to at least ngram_size - 1. See `distances`
    least: Any  # [B]: new tokens before an end token is allowed
    forced: Any  # [B,N]: the token that each step must write, or -1


def distances(ngram_size: int) -> Int[np.ndarray, " W"]:
    """Few lengths, so that few programs serve all sizes."""
    return np.arange(1, max(8, power_of_two(ngram_size)), dtype=np.int32)


def apply_rules(
    scores: Scores,
    rules: Rules,
    prompt: Int[Array, "B T"],
    prompt_length: Int[Array, " B"],
    tokens: Int[Array, "B N"],
    step: Int[Array, ""],
    ends: Bool[Array, " V"],
) -> Scores:
    """The scores of token number `step`. T must leave room for the `tokens` so far after each prompt."""
    since_prompt = jnp.arange(prompt.shape[1])[None] - prompt_length[:, None]
    text = jnp.where(since_prompt < 0, prompt, jnp.take_along_axis(tokens, since_prompt, axis=1, mode="clip"))
    text = jnp.where(since_prompt < step, text, -1)

    scores = _change_seen(scores, text, prompt_length + step, rules)
    scores = jnp.where(ends[None] & (step < rules.least)[:, None], -jnp.inf, scores)
    forced = rules.forced[:, step, None]
    only_forced = jnp.where(jnp.arange(scores.shape[1])[None] == forced, 0.0, -jnp.inf)
    return jnp.where(forced >= 0, only_forced, scores)


def _change_seen(scores: Scores, text: Int[Array, "B T"], length: Int[Array, " B"], rules: Rules) -> Scores:
    """Penalise the tokens of `text` as CTRL does (Keskar et al., 2019), and forbid those that repeat an n-gram."""
    seen = jnp.take_along_axis(scores, text, axis=1, mode="clip")
    penalised = jnp.where(seen < 0, seen * rules.repetition_penalty, seen / rules.repetition_penalty)
    rows, nowhere = jnp.arange(len(text))[:, None], scores.shape[1]
    scores = scores.at[rows, jnp.where(text >= 0, text, nowhere)].set(penalised, mode="drop")
    repeats = _would_repeat(text, length, rules)
    return scores.at[rows, jnp.where(repeats, text, nowhere)].set(-jnp.inf, mode="drop")


def _would_repeat(text: Int[Array, "B T"], length: Int[Array, " B"], rules: Rules) -> Bool[Array, "B T"]:
    """The tokens that follow the same `ngram_size` - 1 tokens as the next one will."""
    size = rules.ngram_size

    def also_equal(equal: Array, back: Array) -> tuple[Array, None]:
        latest = jnp.take_along_axis(text, length[:, None] - back, axis=1, mode="clip")
        return equal & ((back >= size) | (jnp.roll(text, back, axis=1) == latest)), None

    ends_an_ngram = (text >= 0) & (size > 0) & (jnp.arange(text.shape[1])[None] >= size - 1)
    return jax.lax.scan(also_equal, ends_an_ngram, rules.back)[0]  # a fixed count, which a GPU needs
