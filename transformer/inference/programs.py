"""The decoding loop as Model runs it: a few compiled sizes, each of which can pause and go on in place."""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jaxtyping import Array

from transformer.config import Config
from transformer.explicit import any_mesh
from transformer.functional.cache import Cache
from transformer.inference.batching import power_of_two
from transformer.inference.beams import Search, beam_search
from transformer.inference.decoding import Request, State, chunk_size, decode, empty_state, prefill
from transformer.parts import Params
from transformer.runtime import quick_options
from transformer.sharding import partition
from transformer.weights.spec import count_params

SMALLEST_CACHE = 32
BATCH_SIZES = (1, 2, 4, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256)
KEPT_PROGRAMS = 24  # each holds about 400 memory mappings, and Linux allows a process 65,530


def cache_size(tokens: int) -> int:
    """Powers of two: few programs, and a short reply does not pay for the whole context."""
    return max(SMALLEST_CACHE, power_of_two(tokens))


def batch_size(rows: int) -> int:
    """The next of a few sizes, so that few programs serve them all."""
    return next(size for size in BATCH_SIZES if size >= rows)


def initial_state(config: Config, batch: int, size: int, mesh: Mesh | None) -> State:
    """A CPU's is made by NumPy, which compiles nothing. An accelerator makes its own, each device its share."""
    if jax.default_backend() != "cpu":
        return compiled_start(config, batch, size, mesh)()
    state = empty_state(config, batch, size, size)
    return jax.device_put(state, None if mesh is None else _shardings(state, mesh))


def abstract_state(config: Config, batch: int, size: int, mesh: Mesh | None, rings: bool = True) -> State:
    state = jax.eval_shape(functools.partial(empty_state, config, batch, size, size, arrays=jnp, rings=rings))
    return state if mesh is None else jax.tree.map(lambda x, s: x.update(sharding=s), state, _shardings(state, mesh))


@functools.lru_cache(KEPT_PROGRAMS)
def compiled_start(config: Config, batch: int, size: int, mesh: Mesh | None) -> Callable[[], State]:
    shardings = None if mesh is None else _shardings(abstract_state(config, batch, size, None), mesh)
    return jax.jit(functools.partial(empty_state, config, batch, size, size, arrays=jnp), out_shardings=shardings)


def resumed_state(config: Config, cache: Cache, length: int, size: int, mesh: Mesh | None) -> State:
    """A state of one row that has already read the first `length` tokens of `cache`."""
    state = empty_state(config, 1, 1, size)
    fed: Any = np.int32(length)
    state = dataclasses.replace(state, cache=_refit(cache, fed, config, size), fed=fed)
    return jax.device_put(state, None if mesh is None else _shardings(state, mesh))


@functools.partial(jax.jit, static_argnames=("config", "size"))
def _refit(cache: Cache, length: Any, config: Config, size: int) -> Cache:
    """An array that grows has never wrapped, so its tokens keep their slots."""

    def grown(x: Array, like: Any) -> Array:
        return jnp.pad(x, [(0, new - old) for old, new in zip(x.shape, like.shape, strict=True)])

    return jax.tree.map(grown, cache.truncate(length), abstract_state(config, 1, size, None).cache)


def _shardings(state: State, mesh: Mesh) -> Any:
    """Only what the layers remember is split: the host reads the rest."""

    def place(x: Any) -> NamedSharding:
        axes = ("batch", "heads") if x.ndim == 4 else ()
        return NamedSharding(mesh, partition(mesh, x.shape, axes))

    def by_row(x: Any) -> NamedSharding:
        return place(x) if x.ndim == 4 else NamedSharding(mesh, partition(mesh, x.shape, ("batch",)))

    shardings = jax.tree.map(place, state)
    cache = dataclasses.replace(shardings.cache, states=jax.tree.map(by_row, state.cache.states))
    return dataclasses.replace(shardings, cache=cache)


@functools.lru_cache(KEPT_PROGRAMS)
def compiled_advance(
    config: Config, mesh: Mesh | None, shapes: Hashable = ()
) -> Callable[[Params, State, Request, Any], State]:
    """`advance`, jitted. It updates the state, and so the cache, in place.

    A jitted function keeps its programs while it lives, so each of the `shapes` gets one of its own.
    """
    options = quick_options(jax.default_backend(), count_params(config), 0)
    return jax.jit(functools.partial(advance, config=config, mesh=mesh), donate_argnums=1, compiler_options=options)


@functools.lru_cache(KEPT_PROGRAMS)
def compiled_search(
    config: Config, beams: int, num_ends: int, shapes: Hashable
) -> Callable[[Params, Request, Search], tuple[Array, Array]]:
    """`beam_search`, jitted for one set of `shapes`."""
    options = quick_options(jax.default_backend(), count_params(config), 0)
    search = functools.partial(beam_search, config=config, beams=beams, num_ends=num_ends)
    return jax.jit(search, compiler_options=options)


@any_mesh
def advance(params: Params, state: State, request: Request, until: Array, config: Config, mesh: Mesh | None) -> State:
    """Read what is left of the prompts, then decode until step `until` or until every row is done."""
    if request.source is None:  # with one, the prompt is the start token
        state = prefill(params, state, request, config, chunk_size(state.cache.capacity))
    state = decode(params, state, request, config, until)
    if mesh is None or mesh.explicit_axes:  # there, any_mesh gives the state back as it came
        return state
    return jax.lax.with_sharding_constraint(state, _shardings(state, mesh))
