"""The one decoding loop: read the prompts in chunks, then choose and feed a token at a time."""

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

LONGEST_CHUNK = 512  # prompt tokens read at once; the attention scores grow with it


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Request:
    """All of it is data: no value here causes a compilation."""

    prompt: Int[Array, "B T"]  # padded on the right
    prompt_length: Int[Array, " B"]
    budget: Int[Array, " B"]  # new tokens allowed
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
class State:
    cache: Cache
    hidden: Float[Array, "B D"]  # of each row's latest token
    fed: Int[Array, ""]  # prompt columns read so far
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


def empty_state(
    config: Config,
    batch: int,
    capacity: int,
    steps: int,
    with_logprobs: bool = False,
    arrays: ModuleType = np,
    rings: bool = True,
) -> State:
    """On the host by default, where it compiles nothing."""
    return State(
        cache=empty_cache(config, batch, capacity, arrays, rings),
        hidden=arrays.zeros((batch, config.d_model), jnp.dtype(config.dtype)),
        fed=arrays.zeros((), np.int32),
        step=arrays.zeros((), np.int32),
        tokens=arrays.full((batch, steps), -1, np.int32),
        logprobs=arrays.zeros((2, batch, steps), np.float32) if with_logprobs else None,
        done=arrays.zeros(batch, bool),
        broken=arrays.zeros((), bool),
        stuck=arrays.zeros((), bool),
    )


def chunk_size(capacity: int) -> int:
    return min(max(capacity // 8, 16), LONGEST_CHUNK)


def prefill(params: Params, state: State, request: Request, config: Config, chunk: int) -> State:
    """Read what is left of the prompts."""

    def has_unread(state: State) -> Array:
        return state.fed < request.prompt_length.max()

    def read_chunk(state: State) -> State:
        columns = state.fed + jnp.arange(chunk)  # after a kept cache, the last chunk may pass the prompt's end
        tokens = jnp.take(request.prompt, columns, axis=1, mode="clip")
        real = columns[None] < request.prompt_length[:, None]
        state = _read(params, state, tokens, real, request, config)
        return dataclasses.replace(state, fed=state.fed + chunk)

    return jax.lax.while_loop(has_unread, read_chunk, state)


def decode(params: Params, state: State, request: Request, config: Config, until: Array | int) -> State:
    """Write tokens until step `until`, or until every row is done. The last one is not fed.

    Prompts of one token need no `prefill`. A GPU may pass that step, up to the next multiple of `control.GPU_STEPS`.
    """

    def is_behind(state: State) -> Bool[Array, " B"]:
        return ~state.done & (state.cache.length < request.prompt_length + state.step)

    def feed_latest(state: State) -> State:
        latest = jax.lax.dynamic_slice_in_dim(state.tokens, state.step - 1, 1, axis=1)
        latest = jnp.where(state.step == 0, request.prompt[:, :1], latest)
        return _read(params, state, latest, is_behind(state)[:, None], request, config)

    def goes_on(state: State) -> Array:
        return (state.step < until) & ~state.done.all()

    def write_one(state: State) -> State:
        if control.host_decides(chip_of(state.hidden).platform):  # after a prefill, it then feeds only padding
            state = feed_latest(state)
        else:  # This loop runs once, or not at all after a prefill. Unlike cond, it never copies the cache.
            state = jax.lax.while_loop(lambda state: is_behind(state).any(), feed_latest, state)
        return _choose(params, state, request, config)

    return control.repeat_while(goes_on, write_one, state)


def _read(
    params: Params,
    state: State,
    tokens: Int[Array, "B T"],
    real: Bool[Array, "B T"],
    request: Request,
    config: Config,
) -> State:
    """Put tokens in the cache. A row that gets none keeps its hidden state."""
    cache = dataclasses.replace(state.cache, source=request.source)
    out: Any = forward(params, tokens, config, mask=real, cache=cache, logits=None, edits=request.edits)
    cache = dataclasses.replace(out.cache, source=None)  # it never changes, so the loop does not carry it
    last = jnp.maximum(real.sum(1) - 1, 0)
    hidden = jnp.take_along_axis(out.hidden, last[:, None, None], axis=1)[:, 0]
    return dataclasses.replace(state, cache=cache, hidden=jnp.where(real[:, :1], hidden, state.hidden))


def _choose(params: Params, state: State, request: Request, config: Config) -> State:
    logits = unembed(params, state.hidden, config)
    allowed = logits if request.decodable is None else jnp.where(request.decodable[None], logits, -jnp.inf)
    stuck = state.stuck
    if request.rules is not None:
        allowed = apply_rules(
            allowed, request.rules, request.prompt, request.prompt_length, state.tokens, state.step, request.ends
        )
        is_writing = ~state.done & (request.budget > 0)
        stuck |= (is_writing & (allowed.max(-1) == -jnp.inf)).any()
    row_keys = jax.random.wrap_key_data(request.keys, impl="threefry2x32")
    keys = jax.vmap(jax.random.fold_in)(row_keys, request.drawn + state.step)
    token, as_sampled = draw(keys, allowed, request.sampling)
    logprobs = state.logprobs
    if logprobs is not None:
        logprobs = logprobs.at[:, :, state.step].set(jnp.stack([logprob_of(token, logits), as_sampled]))
    return dataclasses.replace(
        state,
        tokens=state.tokens.at[:, state.step].set(jnp.where(state.done, -1, token)),
        logprobs=logprobs,
        step=state.step + 1,
        done=state.done | request.ends[token] | (state.step + 1 >= request.budget),
        broken=state.broken | jnp.isnan(logits).any(),
        stuck=stuck,
    )
