"""Starting contenders, checking that they agree, and timing them in turns."""

import contextlib
import importlib.metadata
import importlib.util
import json
import os
import platform
import select
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from typing import Any

from train.bench.worker import PROFILE
from train.terminal import progress, say
from transformer.errors import UserError

OURS = "transformer-jax"
TURN = 0.5  # seconds of work in a turn
LONG_CALL = 20  # seconds; such a call fills a turn, however much of it was warming up
PACKAGES = (OURS, "jax", "flax", "optax", "torch", "transformers", "trl", "onnxruntime", "ctranslate2")
Contender = tuple[str, dict[str, Any]]  # "module:function" in this package, and its arguments


def installed(*modules: str) -> bool:
    missing = [name for name in modules if importlib.util.find_spec(name) is None]
    if missing:
        say(f"Leaving out a peer: {missing[0]} is not installed (the peers extra).")
    return not missing


class Worker:
    def __init__(
        self, name: str, contender: Contender, stack: contextlib.ExitStack, env: Mapping[str, str] = {}
    ) -> None:
        self.name, self.log = name, stack.enter_context(tempfile.TemporaryFile("w+"))  # noqa: SIM115
        command = [sys.executable, "-P", "-m", "train.bench.worker", contender[0], json.dumps(contender[1])]
        # All contenders share one GPU.
        first_gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
        shared_gpu = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "CUDA_VISIBLE_DEVICES": first_gpu}
        self.process: Any = stack.enter_context(
            subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self.log,
                text=True,
                env=os.environ | shared_gpu | dict(env),
            )
        )
        stack.callback(self.process.kill)

    def replies_by(self, deadline: float | None) -> bool:
        """Wait for its next reply, but only until `time.monotonic()` reaches the deadline."""
        seconds = None if deadline is None else max(0, deadline - time.monotonic())
        return bool(select.select([self.process.stdout], [], [], seconds)[0])

    def wait_until_ready(self) -> None:
        reply = self._read()
        if "error" in reply:
            raise UserError(reply["error"])
        self.answer, self.facts = reply["answer"], reply["facts"]

    def _read(self) -> Any:
        if line := self.process.stdout.readline():
            return json.loads(line)
        with contextlib.suppress(subprocess.TimeoutExpired):
            if self.process.wait(5) == -signal.SIGKILL:
                raise UserError(f"{self.name} was killed, probably for lack of memory, which all the libraries share.")
        self.log.seek(0)
        raise UserError(f"{self.name} failed:\n{self.log.read()[-1500:]}")

    def seconds(self, count: int) -> float:
        time.sleep(0.15)  # the last contender's threads spin for a moment
        print(count, file=self.process.stdin, flush=True)
        return self._read()

    def top_kernels(self) -> list[dict[str, Any]]:
        print(PROFILE, file=self.process.stdin, flush=True)
        return self._read()


def agree(expected: Any, found: Any, tolerance: float) -> bool:
    """Whether two answers have one shape and lie within the tolerance, which may be infinite. NaN never agrees."""
    import numpy as np

    if np.shape(expected) != np.shape(found):
        return False
    distances = np.abs(np.subtract(expected, found))
    return bool(np.all(distances <= tolerance))


def start(name: str, contender: Contender, stack: contextlib.ExitStack) -> Worker:
    say(f"Starting {name}")
    worker = Worker(name, contender, stack)
    worker.wait_until_ready()
    return worker


def start_peers(
    ours: Worker,
    peers: Mapping[str, Contender],
    tolerance: float,
    stack: contextlib.ExitStack,
    seconds: int | None = None,
) -> tuple[dict[str, Worker], dict[str, UserError]]:
    """The peers that are ready within `seconds`, and the errors of those that failed. A wrong answer raises.

    They compile side by side, from the weights that ours left them.
    """
    say(f"Starting {', '.join(peers)}")
    deadline = None if seconds is None else time.monotonic() + seconds
    ready, errors = {}, {}
    for worker in [Worker(name, contender, stack) for name, contender in peers.items()]:
        if not worker.replies_by(deadline):
            worker.process.kill()
            say(f"Leaving out a peer: {worker.name} was not ready after {seconds} s.")
            continue
        try:
            worker.wait_until_ready()
        except UserError as error:
            errors[worker.name] = error
            continue
        if worker.answer is not None and not agree(ours.answer, worker.answer, tolerance):
            raise UserError(
                f"{worker.name} does not compute what {OURS} does: "
                f"{str(worker.answer)[:200]} against {str(ours.answer)[:200]}."
            )
        ready[worker.name] = worker
    return ready, errors


@contextlib.contextmanager
def started(contenders: Mapping[str, Contender], tolerance: float) -> Iterator[dict[str, Worker]]:
    """Workers that all compute what the first one does."""
    with contextlib.ExitStack() as stack:
        (name, contender), *others = contenders.items()
        ours = start(name, contender, stack)
        peers, errors = start_peers(ours, dict(others), tolerance, stack)
        for error in errors.values():
            raise error
        yield {name: ours} | peers


def take_turns(workers: Mapping[str, Worker], rounds: int) -> dict[str, list[float]]:
    """Seconds per call, once per round. The order turns round, so that nobody always follows the same one."""
    counts = {}
    for name, worker in workers.items():
        is_long = worker.seconds(1) > LONG_CALL
        counts[name] = 1 if is_long else max(1, round(TURN / worker.seconds(1)))
    times: dict[str, list[float]] = {name: [] for name in workers}
    with progress("Timing", rounds) as update:
        for number in range(rounds):
            for name in reversed(times) if number % 2 else times:
                times[name].append(workers[name].seconds(counts[name]))
            update(number + 1)
    return times


def summary(seconds: list[float]) -> dict[str, float]:
    """The median, and the range of the middle half as a share of it."""
    low, median, high = statistics.quantiles(seconds, method="inclusive") if len(seconds) > 1 else seconds * 3
    return {"median_ms": 1e3 * median, "spread": (high - low) / median}


def machine() -> dict[str, Any]:
    from transformer.runtime import processor_name, usable_cores

    versions = {"python": platform.python_version()}
    for package in PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return {
        "hardware": {"cpu": processor_name(), "cores": usable_cores(), "system": platform.system()},
        "versions": versions,
    }
