"""Beam search as one compiled loop, with the scores and the stopping rules of transformers.

B prompts, K beams for each, N steps, C slots of the cache.

A prompt's beams share one row of the cache, and each sees its own slots. A recurrent state cannot be shared so, and a
model that has one gives each beam a row.
"""

import dataclasses
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from transformer.config import Config, has_state
from transformer.explicit import any_mesh
from transformer.functional.branches import extend_branches
from transformer.functional.cache import Cache
from transformer.functional.forward import forward, unembed
from transformer.inference.control import repeat_while
from transformer.inference.decoding import Request, chunk_size, empty_past, prefill
from transformer.inference.rules import apply_rules
from transformer.kernels.ranking import highest
from transformer.parts import Params


class Search(NamedTuple):
    """Three scalars. A finished text's score is its log-probability / length ** length_penalty."""

    length_penalty: Any
    stops_when_full: Any  # as soon as K texts have finished
    is_exhaustive: Any  # it goes on while a beam could win at any length, and not only at its present one


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Beams:
    cache: Cache  # one row for each prompt, or with recurrent states for each beam
    step: Int[Array, ""]
    tokens: Int[Array, "B K N"]  # the new ones, then -1
    logprobs: Float[Array, "B K"]  # of each beam so far, best first; -inf if there is no such beam
    visible: Bool[Array, "B K C"]  # the slots that hold each beam's past
    finished: Float[Array, "B K"]  # the scores of the best finished texts, best first, then -inf
    best: Int[Array, "B N"]  # the first of those texts
    done: Bool[Array, " B"]
    broken: Bool[Array, ""]  # a logit was NaN


def slots_needed(prompt_length: int, budget: int, beams: int) -> int:
    return prompt_length - 1 + beams * budget


@any_mesh
def beam_search(
    params: Params, request: Request, search: Search, config: Config, beams: int, num_ends: int
) -> tuple[Int[Array, "B N"], Bool[Array, ""]]:
    """Each prompt's best reply, then -1, and whether a logit was NaN. The cache is as long as `request.prompt`."""

    def goes_on(state: Beams) -> Array:
        return ~state.done.all()

    def write_one(state: Beams) -> Beams:
        state, logits = _feed(params, state, request, config)
        return _choose(state, logits, request, search, num_ends)

    state = repeat_while(goes_on, write_one, _begin(params, request, config, beams))
    return state.best, state.broken


def _begin(params: Params, request: Request, config: Config, beams: int) -> Beams:
    """Read each prompt once, but for its last token, which the beams' first step feeds."""
    batch, capacity = request.prompt.shape
    past = empty_past(config, batch, capacity, jnp, rings=has_state(config))
    if request.source is None:  # with one, the prompt is the start token
        all_but_last = request.prompt_length - 1
        past = prefill(params, past, request.prompt, all_but_last, config, chunk_size(capacity), request.edits)
    in_prompt = jnp.arange(capacity)[None] < past.cache.length[:, None]
    nothing = jnp.full((batch, beams), -jnp.inf, jnp.float32)
    no_tokens = jnp.full((batch, capacity // beams), -1, jnp.int32)
    return Beams(
        cache=past.cache.select(jnp.arange(batch).repeat(beams)) if past.cache.states else past.cache,
        step=jnp.zeros((), jnp.int32),
        tokens=no_tokens[:, None].repeat(beams, 1),
        logprobs=nothing.at[:, 0].set(0),
        visible=in_prompt[:, None].repeat(beams, 1),
        finished=nothing,
        best=no_tokens,
        done=request.budget == 0,
        broken=jnp.zeros((), bool),
    )


def _feed(params: Params, state: Beams, request: Request, config: Config) -> tuple[Beams, Float[Array, "B K V"]]:
    """Each beam's latest token goes in, and its logits come out."""
    _, beams, capacity = state.visible.shape
    prompt_end = request.prompt_length[:, None] - 1
    last_of_prompt = jnp.take_along_axis(request.prompt, prompt_end, axis=1)
    latest = jnp.where(state.step == 0, last_of_prompt, state.tokens[:, :, state.step - 1])
    position = jnp.minimum(prompt_end + state.step, config.max_len - 1)  # a row that is done runs on with the others
    if state.cache.states:
        cache = dataclasses.replace(state.cache, source=request.source)
        tokens, positions = latest.reshape(-1, 1), position.repeat(beams, 0)
        out: Any = forward(params, tokens, config, positions=positions, cache=cache, logits="last", edits=request.edits)
        cache = dataclasses.replace(out.cache, source=None)
        return dataclasses.replace(state, cache=cache), out.logits.reshape(*latest.shape, -1)
    slots = state.cache.length[:, None] + jnp.arange(beams)[None]
    visible = state.visible | (jnp.arange(capacity)[None, None] == slots[..., None])
    hidden, cache = extend_branches(
        params, latest, position.repeat(beams, 1), visible, state.cache, request.source, config, request.edits
    )
    return dataclasses.replace(state, cache=cache, visible=visible), unembed(params, hidden, config)


def _allowed(logprobs: Float[Array, "B K V"], state: Beams, request: Request) -> Float[Array, "B K V"]:
    if request.decodable is not None:
        logprobs = jnp.where(request.decodable[None, None], logprobs, -jnp.inf)
    rules = request.rules
    if rules is None:
        return logprobs

    def for_one_beam(scores: Array, tokens: Array) -> Array:
        return apply_rules(scores, rules, request.prompt, request.prompt_length, tokens, state.step, request.ends)

    return jax.vmap(for_one_beam, in_axes=1, out_axes=1)(logprobs, state.tokens)


def _choose(state: Beams, logits: Float[Array, "B K V"], request: Request, search: Search, num_ends: int) -> Beams:
    """Rank all the ways to go on. Those of the first K that end are finished, and the best K others are the beams."""
    batch, beams, vocab = logits.shape
    rows, length = jnp.arange(batch)[:, None], state.step + 1
    normaliser = jax.nn.logsumexp(logits, axis=-1, keepdims=True)
    totals = _allowed(logits - normaliser, state, request) + state.logprobs[..., None]
    # So many that K of them go on, even if every beam may end in every way.
    logprobs, places = highest(totals.reshape(batch, -1), beams * min(1 + num_ends, vocab))
    parents, last = places // vocab, places % vocab
    texts = state.tokens[rows, parents].at[:, :, state.step].set(last)
    is_over = request.ends[last] | (length >= request.budget)[:, None]

    finishes = is_over[:, :beams] & ~state.done[:, None]
    scores = jnp.where(finishes, _penalised(logprobs[:, :beams], length, search), -jnp.inf)
    is_new_best = scores.max(1) > state.finished[:, 0]
    best = jnp.where(is_new_best[:, None], texts[rows[:, 0], scores.argmax(1)], state.best)
    finished, _ = jax.lax.top_k(jnp.concatenate([state.finished, scores], axis=1), beams)

    logprobs, kept = jax.lax.top_k(jnp.where(is_over, -jnp.inf, logprobs), beams)
    parents = parents[rows, kept]
    return Beams(
        cache=state.cache.select((rows * beams + parents).ravel()) if state.cache.states else state.cache,
        step=length,
        tokens=texts[rows, kept],
        logprobs=logprobs,
        visible=state.visible[rows, parents],
        finished=finished,
        best=best,
        done=state.done | _is_settled(logprobs[:, 0], finished[:, -1], length, request.budget, search),
        broken=state.broken | (jnp.isnan(normaliser).any() & ~state.done.all()),  # later steps overflow the cache
    )


def _penalised(logprobs: Array, length: Array, search: Search) -> Array:
    return logprobs / length.astype(jnp.float32) ** search.length_penalty


def _is_settled(
    best_beam: Float[Array, " B"],
    worst_finished: Float[Array, " B"],
    length: Int[Array, ""],
    budget: Int[Array, " B"],
    search: Search,
) -> Bool[Array, " B"]:
    """Whether no beam is left, or none is expected to beat any of K finished texts."""
    hoped_length = jnp.where(search.is_exhaustive & (search.length_penalty > 0), budget, length)
    may_improve = _penalised(best_beam, hoped_length, search) > worst_finished
    is_full = worst_finished > -jnp.inf
    return ~may_improve | (search.stops_when_full & is_full)
