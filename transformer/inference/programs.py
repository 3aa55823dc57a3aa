"""The compiled programs of `Model.generate`: a few sizes of each, which update the KV cache in place."""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Int

from transformer.config import Config
from transformer.explicit import any_mesh
from transformer.functional.hooks import Edit
from transformer.functional.source import Source
from transformer.inference.batching import power_of_two, shapes_of
from transformer.inference.beams import Search, beam_search
from transformer.inference.decoding import (
    Past,
    Request,
    Written,
    chunk_size,
    decode,
    empty_past,
    nothing_written,
    prefill,
)
from transformer.parts import Params
from transformer.profiling import bytes_per_device
from transformer.runtime import quick_options
from transformer.sharding import partition
from transformer.weights.spec import count_params

SMALLEST_CACHE = 32
USUAL_CACHE = 128  # slots: a short chat prompt and its reply
UNNOTICED_SHARE = 1 / 32  # of the weights' bytes: a cache of this size adds little to a step
UNNOTICED_BYTES = 2**20, 2**28  # the least and the most that count so
BATCH_SIZES = (1, 2, 4, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256)
KEPT_PROGRAMS = 12  # of each kind. Each holds about 400 memory mappings, and Linux allows a process 65,530


def cache_size(tokens: int) -> int:
    """Powers of two: few programs, and a short reply does not pay for the whole context."""
    return max(SMALLEST_CACHE, power_of_two(tokens))


@functools.lru_cache(256)
def roomy_size(config: Config, rows: int) -> int:
    """The size of cache that serves all shorter texts too, since a smaller one would save next to no time."""
    weights = count_params(config) * jnp.dtype(config.dtype).itemsize
    size, largest = USUAL_CACHE, cache_size(config.max_len)
    allowed = np.clip(UNNOTICED_SHARE * weights, *UNNOTICED_BYTES)
    while size < largest and bytes_per_device(abstract_past(config, rows, 2 * size, None, rings=False)) <= allowed:
        size *= 2
    return min(size, largest)


def prefill_rows(rows: int) -> int:
    """How many prompts are read at once for a batch of so many rows."""
    return max(1, rows // 16)


def initial_past(config: Config, batch: int, size: int, mesh: Mesh | None) -> Past:
    """A CPU's is made by NumPy, which compiles nothing. An accelerator makes its own, each device its share."""
    if jax.default_backend() != "cpu":
        return compiled_start(config, batch, size, mesh)()
    past = empty_past(config, batch, size)
    return jax.device_put(past, _shardings(past, mesh))


@functools.lru_cache(256)
def abstract_past(config: Config, batch: int, size: int, mesh: Mesh | None, rings: bool = True) -> Past:
    past = jax.eval_shape(functools.partial(empty_past, config, batch, size, jnp, rings))
    return past if mesh is None else jax.tree.map(lambda x, s: x.update(sharding=s), past, _shardings(past, mesh))


def with_source(past: Past, source: Source | None) -> Past:
    return Past(dataclasses.replace(past.cache, source=source), past.hidden)


def _shardings(past: Past, mesh: Mesh | None) -> Any:
    """Only what the layers remember is split."""
    if mesh is None:
        return None

    def place(x: Any) -> NamedSharding:
        axes = ("batch", "heads") if x.ndim == 4 else ()
        return NamedSharding(mesh, partition(mesh, x.shape, axes))

    def by_row(x: Any) -> NamedSharding:
        return place(x) if x.ndim == 4 else NamedSharding(mesh, partition(mesh, x.shape, ("batch",)))

    shardings = jax.tree.map(place, past)
    cache = dataclasses.replace(shardings.cache, states=jax.tree.map(by_row, past.cache.states))
    return Past(cache, shardings.hidden)


def _placed(past: Past, mesh: Mesh | None) -> Past:
    """Inside a program. With Explicit axes, `any_mesh` gives it back as it came."""
    return (
        past if mesh is None or mesh.explicit_axes else jax.lax.with_sharding_constraint(past, _shardings(past, mesh))
    )


def _jit(function: Callable[..., Any], config: Config, **settings: Any) -> Any:
    """A jitted function keeps its programs while it lives. So each set of shapes has its own, and old ones go."""
    return jax.jit(function, compiler_options=quick_options(jax.default_backend(), count_params(config), 0), **settings)


@functools.lru_cache(KEPT_PROGRAMS)
def compiled_start(config: Config, batch: int, size: int, mesh: Mesh | None) -> Callable[[], Past]:
    shardings = _shardings(abstract_past(config, batch, size, None), mesh)
    return jax.jit(functools.partial(empty_past, config, batch, size, jnp), out_shardings=shardings)


@functools.lru_cache(KEPT_PROGRAMS)
def compiled_prefill(config: Config, mesh: Mesh | None, shapes: Hashable = ()) -> Callable[..., Past]:
    return _jit(functools.partial(read_prompts, config=config, mesh=mesh), config, donate_argnums=1)


@functools.lru_cache(2 * KEPT_PROGRAMS)
def compiled_advance(config: Config, mesh: Mesh | None, shapes: Hashable = ()) -> Callable[..., tuple[Past, Written]]:
    return _jit(functools.partial(advance, config=config, mesh=mesh), config, donate_argnums=1)


@functools.lru_cache(2 * KEPT_PROGRAMS)
def compiled_search(
    config: Config, beams: int, num_ends: int, shapes: Hashable
) -> Callable[[Params, Request, Search], tuple[Array, Array]]:
    return _jit(functools.partial(beam_search, config=config, beams=beams, num_ends=num_ends), config)


@any_mesh
def read_prompts(
    params: Params,
    past: Past,
    prompt: Int[Array, "B T"],
    prompt_length: Int[Array, " B"],
    shared: Int[Array, " B"],
    edits: tuple[Edit, ...],
    config: Config,
    mesh: Mesh | None,
) -> Past:
    """Prefill. Each prompt's first `shared` tokens are those that its row holds, and stay if the cache can go back."""
    cache = past.cache
    shared = jnp.minimum(shared, cache.length)
    length = jnp.where(cache.can_truncate(shared), shared, 0)

    def kept(state: Array, first: Array) -> Array:
        return jnp.where((length > 0).reshape(-1, *[1] * (state.ndim - 1)), state, first)

    # The keys past `length` stay where they are, since causality hides them.
    states = jax.tree.map(kept, cache.states, empty_past(config, len(length), 1, jnp).cache.states)
    past = Past(dataclasses.replace(cache, length=length, states=states), past.hidden)
    return _placed(prefill(params, past, prompt, prompt_length, config, chunk_size(cache.capacity), edits), mesh)


@any_mesh
def advance(
    params: Params, past: Past, request: Request, until: Array, fewest: Array, config: Config, mesh: Mesh | None
) -> tuple[Past, Written]:
    """`decode` from the start of a request. The source is that of the cache."""
    source, written = past.cache.source, nothing_written(request.budget, past.cache.capacity)
    request = dataclasses.replace(request, source=source)
    past, written = decode(params, with_source(past, None), written, request, config, until, fewest)
    if mesh is not None and not mesh.explicit_axes:  # every process's host reads all of it
        written = jax.lax.with_sharding_constraint(written, NamedSharding(mesh, PartitionSpec()))
    return _placed(with_source(past, source), mesh), written


def placed_source(past: Past, source: Source, mesh: Mesh | None) -> Past:
    """`with_source`, split over the mesh as every program gives it back."""
    past = with_source(past, source)
    return past if mesh is None else jax.device_put(past, _shardings(past, mesh))


def resized(past: Past, rows: list[int], size: int, config: Config, mesh: Mesh | None) -> Past:
    """A new batch of these rows, with a cache of `size` slots, which must hold their tokens."""
    return _compiled_resize(config, mesh, size, len(rows), shapes_of(past))(past, np.array(rows, np.int32))


def with_row(past: Past, row: int, other: Past, other_row: int, config: Config, mesh: Mesh | None) -> Past:
    """Copy a row of `other` into `past`, in place."""
    copy = _compiled_copy(config, mesh, shapes_of((past, other)))
    return copy(past, np.int32(row), other, np.int32(other_row))


@functools.lru_cache(2 * KEPT_PROGRAMS)
def _compiled_resize(config: Config, mesh: Mesh | None, size: int, count: int, shapes: Hashable) -> Callable[..., Past]:
    @any_mesh
    def select(past: Past, rows: Int[Array, " N"]) -> Past:
        chosen = jax.tree.map(lambda x: jnp.take(x, rows, axis=0, mode="clip"), past)
        fitted = jax.tree.map(_fitted, with_source(chosen, None), abstract_past(config, count, size, None))
        return _placed(with_source(fitted, chosen.cache.source), mesh)

    def resize(past: Past, rows: Int[Array, " N"]) -> Past:
        new = select(past, rows)
        return jax.sharding.reshard(new, _shardings(new, mesh)) if mesh is not None and mesh.explicit_axes else new

    return _jit(resize, config)


@functools.lru_cache(KEPT_PROGRAMS)
def _compiled_copy(config: Config, mesh: Mesh | None, shapes: Hashable) -> Callable[..., Past]:
    @any_mesh
    def copy_row(past: Past, row: Int[Array, ""], other: Past, other_row: Int[Array, ""]) -> Past:
        def copy(x: Array, theirs: Array) -> Array:
            new = _fitted(jax.lax.dynamic_slice_in_dim(theirs, other_row, 1), x[:1])
            return jax.lax.dynamic_update_slice_in_dim(x, new, row, axis=0)

        return _placed(jax.tree.map(copy, past, other), mesh)

    return _jit(copy_row, config, donate_argnums=0)


def _fitted(x: Array, like: Any) -> Array:
    """Padded or cut to another shape. A ring whose size changes has never wrapped, so its tokens keep their slots."""
    edges = [(0, new - old, 0) for old, new in zip(x.shape, like.shape, strict=True)]
    return jax.lax.pad(x, jnp.zeros((), x.dtype), edges)
