"""Where a step's time goes, from JAX's profiler."""

import re
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax

STEPS, SHOWN = 3, 15
CONTAINERS = ("while", "call", "conditional")  # their time is that of the kernels inside them


def top_kernels(run: Callable[[int], Any]) -> list[dict[str, Any]]:
    """The kernels that take longest in `run(count)`, with like ones added together."""
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            run(STEPS)
        profile = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    nanoseconds, calls = Counter[str](), Counter[str]()
    for event in _kernel_events(profile):
        name = re.sub(r"([._]\d+|\.clone)+$", "", event.name)
        if name not in CONTAINERS:
            nanoseconds[name] += event.duration_ns
            calls[name] += 1
    total = nanoseconds.total()
    return [
        {"kernel": name, "calls": calls[name] // STEPS, "ms": time / STEPS / 1e6, "share": time / total}
        for name, time in nanoseconds.most_common(SHOWN)
    ]


def _kernel_events(profile: Any) -> Iterator[Any]:
    on_cpu = jax.default_backend() == "cpu"
    for plane in profile.planes:
        for line in plane.lines:
            if on_cpu:
                yield from (event for event in line.events if "hlo_op" in dict(event.stats))
            elif plane.name.startswith("/device:") and line.name.startswith(_kernel_lines(plane)):
                yield from line.events


def _kernel_lines(plane: Any) -> str:
    return "Stream" if "GPU" in plane.name else "XLA Ops"
