"""The one decoding loop: prefill the prompts in chunks, then choose and feed a token at a time."""

import dataclasses
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, UInt32

from transformer.config import Config
from transformer.devices import chip_of
from transformer.errors import UserError
from transformer.functional.cache import Cache, require_causal
from transformer.functional.forward import forward, unembed
from transformer.functional.hooks import Edit
from transformer.functional.new_cache import empty_cache
from transformer.functional.source import Source
from transformer.inference import control
from transformer.inference.rules import Rules, apply_rules
from transformer.inference.sampling import Sampling, draw, logprob_of
from transformer.parts import Params

SHORTEST_CHUNK, LONGEST_CHUNK = 16, 512  # prompt tokens read at once; the attention scores grow with it


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Request:
    """All of it is data: no value here causes a compilation."""

    prompt: Int[Array, "B T"]  # with any tokens that earlier requests wrote, padded on the right
    prompt_length: Int[Array, " B"]
    budget: Int[Array, " B"]  # new tokens allowed; 0 in a free row
    keys: UInt32[Array, "B 2"]  # each row's own, so that its draws do not depend on the other rows
    drawn: Int[Array, " B"]  # tokens that earlier requests drew with that key
    decodable: Bool[Array, " V"] | None  # None: any id may be drawn
    ends: Bool[Array, " V"]
    sampling: Sampling
    edits: tuple[Edit, ...]  # the decoder's
    source: Source | None = None  # cross-attention's keys and values
    rules: Rules | None = None


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Past:
    """What the model has read. Every array begins with the batch axis, so a row can move to another batch."""

    cache: Cache
    hidden: Float[Array, "B D"]  # of each row's latest token


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Written:
    """What one request has written."""

    step: Int[Array, ""]
    tokens: Int[Array, "B N"]  # the new ones, then -1
    logprobs: Float[Array, "2 B N"] | None  # under the model, and as sampled; None if they are not wanted
    done: Bool[Array, " B"]
    broken: Bool[Array, ""]  # a logit was NaN
    stuck: Bool[Array, ""]  # the rules left a row no token


def require_decoder(config: Config, what: str) -> None:
    require_causal(config, what)
    if not config.has_head:
        raise UserError(f"{what} needs logits, and this model has no head.")


def empty_past(config: Config, batch: int, capacity: int, arrays: ModuleType = np, rings: bool = True) -> Past:
    """On the host by default, where it compiles nothing."""
    hidden = arrays.zeros((batch, config.d_model), jnp.dtype(config.dtype))
    return Past(empty_cache(config, batch, capacity, arrays, rings), hidden)


def nothing_written(budget: Int[Array, " B"], steps: int, with_logprobs: bool = False) -> Written:
    (batch,) = budget.shape
    return Written(
        step=jnp.zeros((), np.int32),
        tokens=jnp.full((batch, steps), -1, np.int32),
        logprobs=jnp.zeros((2, batch, steps), np.float32) if with_logprobs else None,
        done=budget == 0,
        broken=jnp.zeros((), bool),
        stuck=jnp.zeros((), bool),
    )


def chunk_size(capacity: int) -> int:
    return min(max(capacity // 16, SHORTEST_CHUNK), LONGEST_CHUNK)


def prefill(
    params: Params,
    past: Past,
    prompt: Int[Array, "B T"],
    prompt_length: Int[Array, " B"],
    config: Config,
    chunk: int,
    edits: tuple[Edit, ...],
    source: Source | None = None,
) -> Past:
    """Read each prompt, from where its row of the cache ends."""

    def has_unread(past: Past) -> Array:
        return (past.cache.length < prompt_length).any()

    def read_chunk(past: Past) -> Past:
        columns = past.cache.length[:, None] + jnp.arange(chunk)[None]
        tokens = jnp.take_along_axis(prompt, columns, axis=1, mode="clip")
        return _read(params, past, tokens, columns < prompt_length[:, None], config, edits, source)

    return jax.lax.while_loop(has_unread, read_chunk, past)


def decode(
    params: Params,
    past: Past,
    written: Written,
    request: Request,
    config: Config,
    until: Array | int,
    fewest: Array | int = 0,
) -> tuple[Past, Written]:
    """Write tokens until step `until`, or until only `fewest` rows go on. The last token is not fed.

    The cache may lack a prompt's last token. A GPU may run on, up to the next multiple of `control.GPU_STEPS`.
    """
    last_of_prompt = jnp.take_along_axis(request.prompt, request.prompt_length[:, None] - 1, axis=1, mode="clip")

    def goes_on(state: tuple[Past, Written]) -> Array:
        _, written = state
        return (written.step < until) & ((~written.done).sum() > fewest)

    def write_one(state: tuple[Past, Written]) -> tuple[Past, Written]:
        past, written = state
        latest = jax.lax.dynamic_slice_in_dim(written.tokens, written.step - 1, 1, axis=1)
        latest = jnp.where(written.step == 0, last_of_prompt, latest)

        def is_behind(past: Past) -> Bool[Array, " B"]:
            return ~written.done & (past.cache.length < request.prompt_length + written.step)

        def feed_latest(past: Past) -> Past:
            return _read(params, past, latest, is_behind(past)[:, None], config, request.edits, request.source)

        if control.host_decides(chip_of(past.hidden).platform):  # after a prefill, it then feeds only padding
            past = feed_latest(past)
        else:  # This loop runs once, or not at all after a prefill. Unlike cond, it never copies the cache.
            past = jax.lax.while_loop(lambda past: is_behind(past).any(), feed_latest, past)
        return past, _choose(unembed(params, past.hidden, config), written, request)

    return control.repeat_while(goes_on, write_one, (past, written))


def _read(
    params: Params,
    past: Past,
    tokens: Int[Array, "B T"],
    real: Bool[Array, "B T"],
    config: Config,
    edits: tuple[Edit, ...],
    source: Source | None,
) -> Past:
    """Put tokens in the cache. A row that gets none keeps its hidden state."""
    cache = dataclasses.replace(past.cache, source=source)
    out: Any = forward(params, tokens, config, mask=real, cache=cache, logits=None, edits=edits)
    cache = dataclasses.replace(out.cache, source=None)  # it never changes, so the loop does not carry it
    last = jnp.maximum(real.sum(1) - 1, 0)
    hidden = jnp.take_along_axis(out.hidden, last[:, None, None], axis=1)[:, 0]
    return Past(cache, jnp.where(real[:, :1], hidden, past.hidden))


def _choose(logits: Float[Array, "B V"], written: Written, request: Request) -> Written:
    step, done, stuck = written.step, written.done, written.stuck
    allowed = logits if request.decodable is None else jnp.where(request.decodable[None], logits, -jnp.inf)
    if request.rules is not None:
        allowed = apply_rules(
            allowed, request.rules, request.prompt, request.prompt_length, written.tokens, step, request.ends
        )
        stuck |= (~done & (allowed.max(-1) == -jnp.inf)).any()
    row_keys = jax.random.wrap_key_data(request.keys, impl="threefry2x32")
    keys = jax.vmap(jax.random.fold_in)(row_keys, request.drawn + step)
    token, as_sampled = draw(keys, allowed, request.sampling)
    logprobs = written.logprobs
    if logprobs is not None:
        logprobs = logprobs.at[:, :, step].set(jnp.stack([logprob_of(token, logits), as_sampled]))
    return Written(
        step=step + 1,
        tokens=written.tokens.at[:, step].set(jnp.where(done, -1, token)),
        logprobs=logprobs,
        done=done | request.ends[token] | (step + 1 >= request.budget),
        broken=written.broken | jnp.isnan(logits).any(),
        stuck=stuck,
    )
