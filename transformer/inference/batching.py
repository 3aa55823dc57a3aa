"""Running many token sequences of different lengths through few compiled shapes."""

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jaxtyping import Array, Int

from transformer.parts import Params
from transformer.runtime import batch_options
from transformer.sharding import RULES, partition
from transformer.weights.int8 import has_int8

CPU_TOKENS, ACCELERATOR_TOKENS = 512, 16_384  # per batch; a CPU is fastest when activations fit its cache
KEPT_PROGRAMS = 128  # each holds about 90 memory mappings, and Linux allows a process 65,530
LONG_INPUT = 256  # sequences; from here a rare length gets a full batch too, so the next chunk compiles nothing
Ids = Sequence[int] | np.ndarray


def power_of_two(count: int) -> int:
    """The smallest that is at least `count`."""
    return 1 << (count - 1).bit_length()


def bucket(length: int) -> int:
    """The next multiple of 16, and past 128 the next of four sizes in each doubling."""
    step = max(16, power_of_two(length) // 8)
    return max(1, math.ceil(length / step)) * step


def pad_left(sequences: Sequence[Ids], rows: int, length: int) -> Int[np.ndarray, "rows length"]:
    """Padding is -1, and so are the rows past the sequences."""
    tokens = np.full((rows, length), -1, np.int32)
    for row, sequence in enumerate(sequences):
        tokens[row, length - len(sequence) :] = sequence
    return tokens


def pad_right(sequences: Sequence[Ids], length: int) -> tuple[Int[np.ndarray, "rows length"], Int[np.ndarray, " rows"]]:
    """The sequences, padded with 0, and their lengths."""
    tokens = np.zeros((len(sequences), length), np.int32)
    for row, sequence in enumerate(sequences):
        tokens[row, : len(sequence)] = sequence
    return tokens, np.array([len(sequence) for sequence in sequences], np.int32)


def shapes_of(arguments: Any) -> tuple[Any, ...]:
    """What a program is compiled for: the arguments' structure, and each array's shape, type and place."""
    leaves, structure = jax.tree.flatten(arguments)
    arrays = [(np.shape(x), getattr(x, "dtype", type(x)), getattr(x, "sharding", None)) for x in leaves]
    return structure, tuple(arrays)


@functools.lru_cache(KEPT_PROGRAMS)
def _jitted(function: Callable[..., Any], static: tuple[str, ...], library: str, key: Hashable) -> Callable[..., Any]:
    """JAX keeps a function's programs while the function lives, so each `key` gets a copy that can be dropped."""
    copy = functools.wraps(function)(functools.partial(function))
    return jax.jit(copy, static_argnames=static, compiler_options=batch_options(jax.default_backend(), library))


def tuned(function: Callable[..., Any], *static: str) -> Callable[..., Any]:
    """`function(params, *arrays, *static)`, jitted for whole batches. Only the latest programs are kept.

    Compiler options work only on the outermost jit.
    """

    def call(params: Params, *arguments: Any) -> Any:
        count = len(arguments) - len(static)
        one_weight = jax.tree.leaves(params)[0]  # each CPU device's replica needs a program of its own
        key = shapes_of((one_weight, arguments[:count])), arguments[count:]
        library = "YNNPACK" if has_int8(params) else "Eigen"  # only the former has fast int8 matmuls
        return _jitted(function, static, library, key)(params, *arguments)

    return call


def map_batches(
    function: Callable[[Params, list[int], int, int], Array],
    lengths: Sequence[int],
    copies: list[Params],
    mesh: Mesh | None,
) -> list[np.ndarray]:
    """`function(params, indices, rows, length)` on batches of like length, with its rows back in the input's order.

    It pads the sequences of these `indices` to that many rows of that length.
    """
    budget = CPU_TOKENS if jax.default_backend() == "cpu" else ACCELERATOR_TOKENS
    multiple = 1 if mesh is None else math.prod(mesh.shape.get(name, 1) for name in RULES["batch"])
    queue = 4 * len(copies)
    order = sorted(range(len(lengths)), key=lengths.__getitem__)
    pending: list[tuple[list[int], Array]] = []
    for length, members in itertools.groupby(order, lambda i: bucket(lengths[i])):
        group = list(members)
        wanted = max(1, budget // length)
        if len(lengths) < LONG_INPUT:
            wanted = min(wanted, power_of_two(len(group)))
        rows = multiple * math.ceil(wanted / multiple)
        for start in range(0, len(group), rows):
            indices = group[start : start + rows]
            pending.append((indices, function(copies[len(pending) % len(copies)], indices, rows, length)))
            if len(pending) > queue:  # bound the queue, so that an interrupt is heard
                _, oldest = pending[-queue - 1]
                oldest.block_until_ready()
    results = {index: row for indices, batch in pending for index, row in zip(indices, np.asarray(batch), strict=False)}
    return [results[index] for index in range(len(lengths))]


def split_by_rows(batch: Any, mesh: Mesh | None) -> Any:
    if mesh is None:
        return batch
    return jax.device_put(batch, NamedSharding(mesh, partition(mesh, (mesh.size,), ("batch",))))


def map_sequences(
    function: Callable[[Params, Int[Array, "B T"], list[int]], Array],
    sequences: Sequence[Ids],
    copies: list[Params],
    mesh: Mesh | None,
) -> list[np.ndarray]:
    """`map_batches` of `function(params, tokens, indices)`, whose tokens are padded on the left with -1."""

    def run(params: Params, indices: list[int], rows: int, length: int) -> Array:
        tokens = pad_left([sequences[index] for index in indices], rows, length)
        return function(params, split_by_rows(tokens, mesh), indices)

    return map_batches(run, list(map(len, sequences)), copies, mesh)
