"""Running many token sequences of different lengths through few compiled shapes."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Int

from transformer.config import Config, uses_scan
from transformer.params import unstack_params
from transformer.parts import Params
from transformer.runtime import batch_options
from transformer.sharding import batch_sharding

CPU_TOKENS, ACCELERATOR_TOKENS = 512, 16_384  # per batch; a CPU is fastest when activations fit its cache


def bucket(length: int) -> int:
    """The next multiple of 16, and past 128 the next of four sizes in each doubling."""
    step = max(16, (1 << (length - 1).bit_length()) // 8)
    return -(-length // step) * step


@functools.cache
def tuned(function: Callable[..., Array], *static: str) -> Callable[..., Array]:
    """`function`, jitted for whole batches. Compiler options work only on the outermost jit."""
    return jax.jit(function, static_argnames=static, compiler_options=batch_options(jax.default_backend()))


def replicas(params: Params, config: Config, mesh: Mesh | None) -> list[Params]:
    """The weights on each CPU device, so that each core can run batches of its own."""
    if mesh is not None or jax.default_backend() != "cpu":
        return [params]
    params = params if uses_scan(config) else unstack_params(params)  # once, not for each batch
    return [jax.device_put(params, device) for device in jax.local_devices()]


def map_sequences(
    function: Callable[[Params, Int[Array, "B T"], list[int]], Array],
    sequences: Sequence[Sequence[int]],
    copies: list[Params],
    mesh: Mesh | None,
) -> list[np.ndarray]:
    """`function(params, tokens, indices)` on batches of like length, with its rows back in the input's order.

    Tokens are padded on the left with -1. `indices` says which sequence each row holds.
    """
    budget = CPU_TOKENS if jax.default_backend() == "cpu" else ACCELERATOR_TOKENS
    multiple = 1 if mesh is None else mesh.size // mesh.shape["tensor"]
    order = sorted(range(len(sequences)), key=lambda i: len(sequences[i]))
    pending: list[tuple[list[int], Array]] = []
    for length, members in itertools.groupby(order, lambda i: bucket(len(sequences[i]))):
        group = list(members)
        rows = multiple * math.ceil(min(max(1, budget // length), 1 << (len(group) - 1).bit_length()) / multiple)
        for start in range(0, len(group), rows):
            indices = group[start : start + rows]
            tokens = np.full((rows, length), -1, np.int32)
            for row, index in enumerate(indices):
                tokens[row, length - len(sequences[index]) :] = sequences[index]
            placed = jax.device_put(tokens, batch_sharding(mesh)) if mesh else tokens
            pending.append((indices, function(copies[len(pending) % len(copies)], placed, indices)))  # type: ignore[arg-type]
            if len(pending) > 4 * len(copies):  # bound the queue, so that an interrupt is heard
                pending[-4 * len(copies) - 1][1].block_until_ready()
    results = {index: row for indices, batch in pending for index, row in zip(indices, np.asarray(batch), strict=False)}
    return [results[index] for index in range(len(sequences))]
