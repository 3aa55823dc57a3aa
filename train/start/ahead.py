"""Making the next batches while the devices work, for data that is slow to reach."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

DEPTH = 4


class Ahead:
    """`make(step)` must depend on the step alone."""

    def __init__(self, make: Callable[[int], Any], steps: int) -> None:
        self.make, self.steps = make, steps
        self.pool = ThreadPoolExecutor(DEPTH, "batches")
        self.started: dict[int, Future[Any]] = {}

    def __call__(self, step: int) -> Any:
        coming = {step, *range(step, min(step + DEPTH + 1, self.steps))}
        self.started = {n: self.started.get(n) or self.pool.submit(self.make, n) for n in sorted(coming)}
        return self.started.pop(step).result()
