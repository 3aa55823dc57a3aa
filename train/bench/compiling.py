"""bench compile: what compiling costs and gains, and how that grows with depth and length."""

import contextlib
import math
import tempfile
from collections.abc import Sequence
from typing import Any

from train.bench.harness import Worker
from train.recipe_file import find_recipe
from train.terminal import say
from transformer.errors import UserError
from transformer.profiling import Timings


def _point(work: str, source: str, data: list[str], changes: dict[str, Any]) -> dict[str, Any]:
    say(f"Compiling {work} {changes or ''}")
    try:
        is_recipe = bool(find_recipe(source))
    except UserError:
        is_recipe = False
    given = {"source": source, "is_recipe": is_recipe, "changes": changes, "data": data}
    with tempfile.TemporaryDirectory() as cache:

        def start(**options: bool) -> dict[str, Any]:
            with contextlib.ExitStack() as stack:
                return Worker(
                    work, ("stages:measure", given | options), stack, {"JAX_COMPILATION_CACHE_DIR": cache}
                ).facts

        cold, warm = start(steps=True, eager=not changes), start(steps=False, eager=False)
    row = {"work": work, "layers": cold["layers"], "length": cold["length"], "device": cold["device"]}
    row |= {f"{stage}_seconds": cold[stage] for stage in ("trace", "lower", "compile")}
    row |= {"cached_compile_seconds": warm["compile"], "step_ms": 1e3 * cold["step"], "peak_bytes": cold["peak_bytes"]}
    if "eager" in cold:
        timings = Timings(
            cold["trace"],
            cold["lower"],
            cold["compile"],
            warm["compile"],
            cold["step"],
            cold["eager"],
            cold["peak_bytes"],
        )
        calls = timings.break_even if math.isfinite(timings.break_even) else None
        row |= {"eager_ms": 1e3 * timings.eager, "speedup": timings.speedup, "break_even_calls": calls}
    return row


def sweep(source: str, data: list[str], depths: Sequence[int], lengths: Sequence[int]) -> list[dict[str, Any]]:
    """A recipe's training step, or a model's forward pass on one row."""
    rows = [_point("as it is", source, data, {})]
    for work, scan in (("loop", False), ("scan", True)):
        rows += [_point(work, source, data, {"num_layers": depth, "scan": scan}) for depth in depths]
    return rows + [_point("length", source, data, {"max_len": length}) for length in lengths]
