"""Getting the next batches onto the devices while they work on this one."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from transformer.functional.positions import count_segments
from transformer.inference.batching import power_of_two

DEPTH = 4
SEGMENTS = {"segment_ids": "mask", "source_segment_ids": "source_mask"}  # each with its padding


class Prefetch:
    """Reads in the background. `read(step)` must depend on the step alone."""

    def __init__(self, read: Callable[[int], Any], steps: int, threads: int) -> None:
        self.read, self.steps = read, steps
        self.pool = ThreadPoolExecutor(threads, "batches")
        self.started: dict[int, Future[Any]] = {}

    def __call__(self, step: int) -> Any:
        coming = {step, *range(step, min(step + DEPTH + 1, self.steps))}
        self.started = {n: self.started.get(n) or self.pool.submit(self.read, n) for n in sorted(coming)}
        return self.started.pop(step).result()


@jax.tree_util.register_static
class MaxSegments(int):
    """A number in a batch that is compiled into the step."""


class SegmentBound:
    """Adds `max_segments` to each batch, so that the step needs no branch on its documents.

    The devices count them, because all hosts must agree and each has read only its own rows. They do so a step early,
    so that they have a step to run while the host waits for the count. Each new bound compiles, so they double.
    """

    def __init__(self, read: Callable[[int], Any], steps: int, least: int) -> None:
        self.read, self.steps, self.least = read, steps, least
        self.counted: dict[int, tuple[Any, Array]] = {}

    def __call__(self, step: int) -> Any:
        batch, count = self.counted.get(step) or self._count(step)
        self.counted = {step + 1: self._count(step + 1)} if step + 1 < self.steps else {}
        most = int(count)
        return batch | {"max_segments": MaxSegments(max(self.least, power_of_two(most)))} if most else batch

    def _count(self, step: int) -> tuple[Any, Array]:
        batch = self.read(step)
        return batch, _most_segments(batch)


@jax.jit
def _most_segments(batch: dict[str, Array]) -> Int[Array, ""]:
    """In any row, or 0 if a row's documents are out of order."""
    real = {ids: batch[mask].astype(bool) for ids, mask in SEGMENTS.items() if mask in batch}
    counts = jnp.stack([count_segments(real.get(ids), batch[ids]) for ids in SEGMENTS if ids in batch])
    return jnp.where(counts.min() > 0, counts.max(), 0)
