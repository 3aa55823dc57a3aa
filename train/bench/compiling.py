"""bench compile: what compiling costs and gains, and how that grows with depth and length."""

import contextlib
import math
import statistics
import tempfile
from collections.abc import Sequence
from typing import Any

from train.bench.harness import Worker
from train.recipe.reading import find_recipe
from train.terminal import say
from transformer.errors import UserError
from transformer.profiling import Timings


def _once(work: str, source: str, data: list[str], parts: list[str], changes: dict[str, Any]) -> dict[str, Any]:
    """A cold process's measurements, and how long a second one takes to compile from its cache."""
    say(f"Compiling {work}: {', '.join(f'{key}={value}' for key, value in changes.items()) or source}")
    try:
        is_recipe = bool(find_recipe(source))
    except UserError:
        is_recipe = False
    given = {"source": source, "is_recipe": is_recipe, "changes": changes, "data": data, "parts": parts}
    with tempfile.TemporaryDirectory() as cache:

        def start(**options: bool) -> dict[str, Any]:
            with contextlib.ExitStack() as stack:
                worker = Worker(work, ("stages:measure", given | options), stack, {"JAX_COMPILATION_CACHE_DIR": cache})
                worker.wait_until_ready()
                return worker.facts

        return start(steps=True, eager=not changes) | {"cached": start(steps=False, eager=False)["compile"]}


def _row(work: str, rounds: Sequence[dict[str, Any]]) -> dict[str, Any]:
    timed = (key for key, value in rounds[0].items() if isinstance(value, float))
    cold = rounds[0] | {key: statistics.median(facts[key] for facts in rounds) for key in timed}
    row = {"work": work, "layers": cold["layers"], "length": cold["length"], "device": cold["device"]}
    row |= {f"{stage}_seconds": cold[stage] for stage in ("trace", "lower", "compile")}
    row |= {"cached_compile_seconds": cold["cached"], "step_ms": 1e3 * cold["step"], "peak_bytes": cold["peak_bytes"]}
    if "eager" in cold:
        timings = Timings(
            *(cold[key] for key in ("trace", "lower", "compile", "cached", "step", "eager", "peak_bytes"))
        )
        calls = timings.break_even if math.isfinite(timings.break_even) else None
        row |= {"eager_ms": 1e3 * timings.eager, "speedup": timings.speedup, "break_even_calls": calls}
    return row


def sweep(
    source: str, data: list[str], parts: list[str], depths: Sequence[int], lengths: Sequence[int], rounds: int
) -> list[dict[str, Any]]:
    """A recipe's training step, or a model's forward pass on one row. Each round visits every point."""
    points: list[tuple[str, dict[str, Any]]] = [("as it is", {})]
    for work, scan in (("loop", False), ("scan", True)):
        points += [(work, {"num_layers": depth, "scan": scan}) for depth in depths]
    points += [("length", {"max_len": length}) for length in lengths]
    measured = [[_once(work, source, data, parts, changes) for work, changes in points] for _ in range(rounds)]
    return [_row(work, facts) for (work, _), *facts in zip(points, *measured, strict=True)]
