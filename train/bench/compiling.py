"""bench compile: what compiling costs and gains, and how that grows with depth and length."""

import contextlib
import math
import multiprocessing
import statistics
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from train.bench.harness import OURS, Worker, installed
from train.bench.shapes import DECODING, FORWARD, TRAINING
from train.recipe.reading import find_recipe
from transformer.errors import UserError
from transformer.profiling import Timings

Row = dict[str, Any]
STAGES = ("trace", "lower", "compile", "first_call")
PEER = "torch.compile"


def _in_fresh_process(given: dict[str, Any], cache: str) -> dict[str, Any]:
    """It is forked from one that has done the imports and nothing else, which saves seconds each time."""
    from train.bench import stages

    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([stages.__name__])
    with ProcessPoolExecutor(1, context, stages.isolate, (cache,)) as pool:
        return pool.submit(stages.measure, **given).result()


def _in_peer_process(given: dict[str, Any], cache: str) -> dict[str, Any]:
    with contextlib.ExitStack() as stack:
        worker = Worker(PEER, ("peer_compiling:measure", given), stack, {"TORCHINDUCTOR_CACHE_DIR": cache})
        worker.wait_until_ready()
        return worker.facts


def _measure(
    process: Callable[..., dict[str, Any]], given: dict[str, Any], rounds: int, in_full: bool
) -> dict[str, Any]:
    """Medians from a cold process. `in_full` adds the call without jit, and a second process with the first's cache."""
    found = []
    for _ in range(rounds):
        with tempfile.TemporaryDirectory() as cache:
            facts = process(given | {"steps": True, "eager": in_full and given["program"] != DECODING}, cache)
            if in_full:
                warm = process(given | {"steps": False, "eager": False}, cache)
                facts |= {f"cached_{stage}": warm[stage] for stage in STAGES if stage in warm}
        found.append(facts)
    timed = (key for key, value in found[0].items() if isinstance(value, float))
    return found[0] | {key: statistics.median(facts[key] for facts in found) for key in timed}


def _row(work: str, name: str, facts: dict[str, Any]) -> Row:
    row = {"work": work, "name": name} | {key: facts.get(key) for key in ("layers", "length", "device", "peak_bytes")}
    for start, prefix in (("cold", ""), ("warm", "cached_")):
        seconds = {f"{prefix}{stage}_seconds": facts[prefix + stage] for stage in STAGES if prefix + stage in facts}
        if seconds:
            row |= seconds | {f"{start}_start_seconds": sum(seconds.values())}
    row["step_ms"] = 1e3 * facts["step"]
    if "eager" in facts:
        waiting = row["cold_start_seconds"] - facts["step"]
        timings = Timings(0, 0, waiting, 0, facts["step"], facts["eager"], 0)
        calls = timings.break_even if math.isfinite(timings.break_even) else None
        row |= {"eager_ms": 1e3 * timings.eager, "speedup": timings.speedup, "break_even_calls": calls}
    return row


def _is_recipe(source: str) -> bool:
    try:
        return bool(find_recipe(source))
    except UserError:
        return False


def _peer_rows(ours: dict[str, dict[str, Any]], rounds: int) -> Iterator[Row]:
    for program, facts in ours.items():
        given = {"program": program} | {key: facts[key] for key in ("config", "rows", "length")}
        try:
            yield _row(program, PEER, _measure(_in_peer_process, given, rounds, in_full=True))
        except UserError as error:
            warnings.warn(f"Leaving out {PEER}. {error}", stacklevel=2)
            return


def measure_all(
    source: str,
    data: list[str],
    parts: list[str],
    depths: Sequence[int],
    lengths: Sequence[int],
    rounds: int,
    peers: bool,
) -> Iterator[Row]:
    """Each row as soon as it is known. The sweeps are of a recipe's training step, or of a model's forward pass."""
    given = {"source": source, "is_recipe": _is_recipe(source), "data": data, "parts": parts}

    def measure(program: str, **changes: Any) -> dict[str, Any]:
        return _measure(_in_fresh_process, given | {"program": program, "changes": changes}, rounds, not changes)

    programs = [TRAINING, FORWARD, DECODING] if given["is_recipe"] else [FORWARD, DECODING]
    main, whole = programs[0], dict[str, dict[str, Any]]()
    for program in programs:
        if program != DECODING or whole[main]["decodes"]:
            whole[program] = measure(program)
            yield _row(program, OURS, whole[program])
    if peers and installed("torch"):
        yield from _peer_rows(whole, rounds)
    for depth in sorted(set(depths)):
        for work, scan in (("loop", False), ("scan", True)):
            is_known = (whole[main]["layers"], whole[main]["scan"]) == (depth, scan)
            yield _row(work, OURS, whole[main] if is_known else measure(main, num_layers=depth, scan=scan))
    for length in sorted(set(lengths)):
        yield _row("length", OURS, measure(main, max_len=length))
