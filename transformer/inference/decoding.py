"""Prefill and decode as one compiled program, which depends only on the batch size and the cache's size."""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jaxtyping import Array, Bool, Float, Int, UInt32

from transformer.config import Config
from transformer.functional.cache import Cache, empty_cache
from transformer.functional.hooks import Edit
from transformer.functional.network import forward, unembed
from transformer.inference.sampling import draw
from transformer.parts import Params
from transformer.runtime import quick_options
from transformer.sharding import partition
from transformer.weights.spec import count_params

SMALLEST_CACHE = 32
BATCH_SIZES = (1, 2, 4, 8, 12, 16, 24, 32)
KEPT_PROGRAMS = 24  # each holds about 400 memory mappings, and Linux allows a process 65,530


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Request:
    """All of it is data: no value here causes a compilation."""

    prompt: Int[Array, "B C"]  # padded on the right
    prompt_length: Int[Array, " B"]
    budget: Int[Array, " B"]  # new tokens allowed
    streams: UInt32[Array, "B 3"]  # the seed, the prompt's number, and the tokens that it already has
    decodable: Bool[Array, " V"]
    ends: Bool[Array, " V"]
    sampling: Float[Array, "3"]  # temperature, top_k, top_p
    edits: tuple[Edit, ...]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class State:
    cache: Cache
    hidden: Float[Array, "B D"]  # of each row's latest token
    fed: Int[Array, ""]  # prompt columns read so far
    step: Int[Array, ""]
    tokens: Int[Array, "B C"]  # the new ones, then -1
    done: Bool[Array, " B"]
    broken: Bool[Array, ""]  # a logit was NaN


def cache_size(tokens: int) -> int:
    """Powers of two: few programs, and a short reply does not pay for the whole context."""
    return max(SMALLEST_CACHE, 1 << (tokens - 1).bit_length())


def batch_size(rows: int) -> int:
    """The next of a few sizes, so that few programs serve them all."""
    return next(size for size in BATCH_SIZES if size >= rows)


def initial_state(config: Config, batch: int, size: int, mesh: Mesh | None) -> State:
    zero, hidden = np.zeros((), np.int32), np.zeros((batch, config.d_model), jnp.dtype(config.dtype))
    tokens = np.full((batch, size), -1, np.int32)
    arrays: tuple[Any, ...] = hidden, zero, zero, tokens, np.zeros(batch, bool), np.False_
    state = State(empty_cache(config, batch, size), *arrays)
    return jax.device_put(state, None if mesh is None else _shardings(state, mesh))


def _shardings(state: State, mesh: Mesh) -> Any:
    """Only keys and values are split: the host reads the rest."""
    return jax.tree.map(
        lambda x: NamedSharding(mesh, partition(mesh, x.shape, ("batch", "heads") if x.ndim == 4 else ())), state
    )


@functools.lru_cache(KEPT_PROGRAMS)
def compiled_advance(
    config: Config, mesh: Mesh | None, shapes: Hashable = ()
) -> Callable[[Params, State, Request, Any], State]:
    """`advance`, jitted. It updates the state, and so the cache, in place.

    A jitted function keeps its programs while it lives, so each of the `shapes` gets one of its own.
    """
    options = quick_options(jax.default_backend(), count_params(config), 0)
    return jax.jit(functools.partial(advance, config=config, mesh=mesh), donate_argnums=1, compiler_options=options)


def advance(params: Params, state: State, request: Request, until: Array, config: Config, mesh: Mesh | None) -> State:
    """Read what is left of the prompts, then decode until step `until` or until every row is done."""
    chunk = min(max(state.cache.capacity // 8, 16), 512)

    def run(state: State, tokens: Array, real: Array) -> State:
        out = forward(params, tokens, config, mask=real, cache=state.cache, logits=None, edits=request.edits)
        last = jnp.take_along_axis(out.hidden, jnp.maximum(real.sum(1) - 1, 0)[:, None, None], 1)[:, 0]
        return dataclasses.replace(state, cache=out.cache, hidden=jnp.where(real[:, :1], last, state.hidden))  # type: ignore[arg-type]

    def prefill(state: State) -> State:
        tokens = jax.lax.dynamic_slice_in_dim(request.prompt, state.fed, chunk, axis=1)
        real = (state.fed + jnp.arange(chunk))[None] < request.prompt_length[:, None]
        return dataclasses.replace(run(state, tokens, real), fed=state.fed + chunk)

    def choose(state: State) -> State:
        logits = unembed(params, state.hidden, config)
        keys = jax.vmap(
            lambda s: jax.random.fold_in(jax.random.wrap_key_data(s[:2], impl="threefry2x32"), s[2] + state.step)
        )
        token = draw(keys(request.streams), jnp.where(request.decodable[None], logits, -jnp.inf), *request.sampling)
        return dataclasses.replace(
            state,
            tokens=state.tokens.at[:, state.step].set(jnp.where(state.done, -1, token)),
            step=state.step + 1,
            done=state.done | request.ends[token] | (state.step + 1 >= request.budget),
            broken=state.broken | jnp.isnan(logits).any(),
        )

    def feed(state: State) -> State:
        latest = jax.lax.dynamic_slice_in_dim(state.tokens, state.step - 1, 1, axis=1)
        return run(state, latest, ~state.done[:, None])

    def behind(state: State) -> Array:
        return (~state.done & (state.cache.length < request.prompt_length + state.step)).any()

    def decode(state: State) -> State:
        # The inner loop runs once, or not at all for the first token. Unlike cond, it never copies the cache.
        return choose(jax.lax.while_loop(behind, feed, state))

    state = jax.lax.while_loop(lambda s: s.fed < request.prompt_length.max(), prefill, state)
    state = jax.lax.while_loop(lambda s: (s.step < until) & ~s.done.all(), decode, state)
    return state if mesh is None else jax.lax.with_sharding_constraint(state, _shardings(state, mesh))
