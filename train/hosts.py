"""Keeping several processes in step, and stopping them together."""

import contextlib
import json
import os
import signal
import threading
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

from transformer.errors import UserError

T = TypeVar("T")


def leads() -> bool:
    """Whether this is the one process that writes logs and keeps the run folder."""
    return jax.process_index() == 0


def from_leader(function: Callable[[], T]) -> T:
    """Run `function` on the leader alone. All get its JSON result, or all raise its error."""
    if jax.process_count() == 1:
        return function()
    outcome: dict[str, Any] = {}
    if leads():
        try:
            outcome = {"value": function()}
        except (UserError, OSError) as error:
            outcome = {"error": str(error)}
    data = np.frombuffer(json.dumps(outcome).encode(), np.uint8).astype(np.int32)
    length = int(multihost_utils.broadcast_one_to_all(np.int32(len(data))))
    outcome = json.loads(multihost_utils.broadcast_one_to_all(np.resize(data, length)).astype(np.uint8).tobytes())
    if "error" in outcome:
        raise UserError(outcome["error"])
    return outcome["value"]


def require_shared(folder: Path) -> None:
    """Each host writes its own part of a checkpoint, so all must see the one folder."""
    if jax.process_count() == 1:
        return

    def mark() -> str:
        (folder / (name := f".shared-{uuid.uuid4().hex}")).touch()
        return name

    marker = folder / from_leader(mark)
    seen = multihost_utils.process_allgather(np.bool_(marker.exists()))
    if leads():
        marker.unlink()
    if not seen.all():
        raise UserError(
            f"Process {seen.argmin()} does not see process 0's run folder. Put --out on a mount that all hosts share."
        )


@contextlib.contextmanager
def stop_requests() -> Iterator[Callable[[int], int | None]]:
    """Yields `requested(step)`: the signal that asks for a stop, at the same step on every process."""
    received: list[int] = []
    several = jax.process_count() > 1

    def note(number: int, frame: Any) -> None:
        if received and number == signal.SIGINT:
            raise KeyboardInterrupt  # a second Ctrl-C does not wait
        received.append(number)
        if several:
            os.kill(os.getpid(), signal.SIGTERM)  # JAX has taken that one, and tells the other processes

    def requested(step: int) -> int | None:
        if several and not multihost_utils.reached_preemption_sync_point(step):
            return None
        return received[0] if received else signal.SIGTERM if several else None

    wanted = [signal.SIGINT] if several else [signal.SIGINT, signal.SIGTERM]
    previous = {n: signal.signal(n, note) for n in wanted if threading.current_thread() is threading.main_thread()}
    try:
        yield requested
    finally:
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
