"""Running a script in a real `python` of its own, which `startup/sitecustomize.py` makes record its compilations."""

import contextlib
import json
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from transformer.compilation.report import CompileReport, Span

STARTUP = Path(__file__).parent / "startup"
RELAYED = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
WITNESS_SECONDS = 0.2


@contextlib.contextmanager
def _relaying_signals(script: subprocess.Popen[bytes]) -> Iterator[None]:
    """The script gets each signal once, whether it was sent to this process or, like Ctrl-C, to the whole group.

    An idle shell in the group tells which: it dies of the second kind. It also ends the script if we are killed.
    """

    def start_witness() -> subprocess.Popen[bytes]:
        return subprocess.Popen(["/bin/sh", "-c", f"read _; kill -9 {script.pid}"], stdin=subprocess.PIPE)

    witnesses = [start_witness()]

    def relay(number: int, frame: object) -> None:
        try:
            witnesses[-1].wait(WITNESS_SECONDS)
            witnesses.append(start_witness())
        except subprocess.TimeoutExpired:
            script.send_signal(number)

    heeded = [number for number in RELAYED if signal.getsignal(number) is not signal.SIG_IGN]
    handlers = {number: signal.signal(number, relay) for number in heeded}
    try:
        yield
    finally:
        for witness in witnesses:
            with witness:
                witness.kill()
        for number, handler in handlers.items():
            signal.signal(number, handler)


def profile_script(command: list[str], title: str) -> tuple[CompileReport, int]:
    """The report of a `python` command, and its exit status: negative if a signal ended it."""
    report = CompileReport(title)
    with tempfile.NamedTemporaryFile("r", prefix="transformer-profile-") as spans:
        path = [str(STARTUP), *([os.environ["PYTHONPATH"]] if os.environ.get("PYTHONPATH") else [])]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(path), "TRANSFORMER_PROFILE_SPANS": spans.name}
        script = subprocess.Popen(command, env=environment, close_fds=False)
        with _relaying_signals(script):
            status = script.wait()
        report.end = time.time()
        report.spans = [Span.from_json(json.loads(line)) for line in spans if line.endswith("\n")]
    return report, status
