"""Keeping several processes in step, and stopping them together."""

import contextlib
import json
import os
import signal
import tempfile
import threading
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.experimental.compilation_cache import compilation_cache

from train.terminal import say
from transformer.errors import UserError
from transformer.runtime import CACHE_SCHEME
from transformer.storage.bucket import in_bucket
from transformer.storage.files import INNER_SCRATCH

T = TypeVar("T")


def leads() -> bool:
    """Whether this is the one process that writes logs and keeps the run directory."""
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


def on_any(flag: bool) -> bool:
    """Whether it is true on any process."""
    return flag if jax.process_count() == 1 else bool(multihost_utils.process_allgather(np.bool_(flag)).any())


def require_joined() -> None:
    """A TPU pod's hosts find each other's chips unasked, but cannot save or stop together."""
    if jax.process_count() > 1 and not jax.distributed.is_initialized():
        raise UserError(
            f"This job has {jax.process_count()} processes, which have not joined, so it could not save. "
            "Add --distributed, or in Python call jax.distributed.initialize() first."
        )


def _first_stranger(folder: Path) -> int | None:
    """The first process whose `folder` is not the leader's, or None if all share it."""

    def mark() -> str:
        (folder / (name := f"{INNER_SCRATCH}.shared-{uuid.uuid4().hex}")).touch()
        return name

    marker = folder / from_leader(mark)
    seen = multihost_utils.process_allgather(np.bool_(marker.exists()))
    if leads():
        marker.unlink()
    return None if seen.all() else int(seen.argmin())


def _require_renames(folder: Path) -> None:
    with tempfile.TemporaryDirectory(prefix=".rename-", dir=folder, ignore_cleanup_errors=True) as scratch:
        trial = Path(scratch, "trial")
        trial.mkdir()
        (trial / "file").touch()
        try:
            trial.rename(trial.with_name("renamed"))
        except OSError as error:
            raise UserError(
                f"{folder} cannot rename folders ({error.strerror}), which is how a checkpoint is finished. "
                "Put --out on a disk or NFS, or give the bucket's own gs:// or s3:// URL."
            ) from None


def require_shared(folder: Path) -> None:
    """Each host writes its own part of a checkpoint, and the leader then finishes it."""
    if not in_bucket(folder):
        from_leader(lambda: _require_renames(folder))
    if jax.process_count() > 1 and (stranger := _first_stranger(folder)) is not None:
        raise UserError(
            f"Process {stranger} does not see process 0's run directory. "
            "Put --out in a bucket, or on a mount that all hosts share."
        )


def _enable_cache(enabled: bool) -> None:
    jax.config.update("jax_enable_compilation_cache", enabled)
    compilation_cache.reset_cache()


def _all_share_cache(location: str, wanted: bool) -> bool:
    if not multihost_utils.process_allgather(np.bool_(wanted)).all():
        return False
    leaders = from_leader(lambda: location)
    if "://" in leaders:
        return bool(multihost_utils.process_allgather(np.bool_(location == leaders)).all())
    with contextlib.suppress(UserError):  # the leader cannot write there
        from_leader(lambda: Path(location).mkdir(parents=True, exist_ok=True))
        if _first_stranger(Path(location)) is None:
            return True
    if leads():
        say("The hosts share no compilation cache, so each compiles. JAX_COMPILATION_CACHE_DIR can name one.")
    return False


@contextlib.contextmanager
def agreed_compilation_cache() -> Iterator[None]:
    """Use it only if all hosts share it. Only the leader writes it, and a GPU host that misses waits for all."""
    if jax.process_count() == 1:
        yield
        return
    location = (jax.config.values["jax_compilation_cache_dir"] or "").removeprefix(CACHE_SCHEME)
    was_enabled = jax.config.values["jax_enable_compilation_cache"]
    _enable_cache(False)  # the check itself compiles
    try:
        is_shared = _all_share_cache(location, bool(location) and was_enabled)
        # On jax 0.12, CPU processes that start with a filled cache hang in a collective before the first step.
        _enable_cache(is_shared and jax.default_backend() != "cpu")
        yield
    finally:
        _enable_cache(was_enabled)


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
        if received:
            return received[0]
        return signal.SIGTERM if several else None

    wanted = [signal.SIGINT] if several else [signal.SIGINT, signal.SIGTERM]
    previous = {}
    if threading.current_thread() is threading.main_thread():
        # A handler that was not set from Python could not be put back.
        previous = {number: signal.signal(number, note) for number in wanted if signal.getsignal(number) is not None}
    try:
        yield requested
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
