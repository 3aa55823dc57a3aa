"""One process's error ends the whole job, and every process says why.

A process that waits in a collective or a barrier cannot be interrupted, and JAX's own exit waits five minutes for it.
So errors travel through the key-value store of JAX's coordinator, and each process has a thread that watches it.
"""

import contextlib
import errno
import faulthandler
import itertools
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import jax

from train.terminal import say
from transformer.errors import UserError
from transformer.runtime import has_started

# Seconds, one after the other. With the time to notice an error, they must stay below the 45 that the docs promise.
AGREE_SECONDS = 10.0  # for all processes to leave the block, in which case none is ended
HANDLE_SECONDS = 15.0  # for a caller to handle its exception
LEADER_SECONDS = 3.0  # process 0 ends last, since JAX aborts the others when its coordinator is gone
POLL_SECONDS = 0.5

_numbers = itertools.count()  # every process enters the same blocks in the same order
_watches: list["_Watch"] = []


def coordinator() -> tuple[Any, int, int]:
    """JAX's client, this process's index and the number of processes, without starting a backend.

    JAX has no public interface to its key-value store. This is the only use of the private one.
    """
    from jax._src.distributed import global_state

    return global_state.client, global_state.process_id, global_state.num_processes


class _Watch:
    """One process's view of one `ending_together` block."""

    def __init__(self) -> None:
        self.client, self.process, self.processes = coordinator()
        self.key = f"transformer-jax/{next(_numbers)}"
        self.own_cause: str | None = None
        self.all_have_left, self.is_ending = threading.Event(), threading.Event()
        self.thread = threading.Thread(target=self._watch, name="failures", daemon=True)
        self.thread.start()

    def announce(self, error: BaseException) -> None:
        if self.own_cause is None:
            self.own_cause = f"Process {self.process} failed: {_describe(error)}"
            with contextlib.suppress(jax.errors.JaxRuntimeError):  # another process was first
                self.client.key_value_set(f"{self.key}/cause", self.own_cause)

    def cause(self) -> str | None:
        """The job's first error."""
        try:
            return self.client.key_value_try_get(f"{self.key}/cause")
        except jax.errors.JaxRuntimeError:  # there is none, or the coordinator is gone
            return self.own_cause

    def wait_until(self, condition: Callable[[], bool]) -> bool:
        pause = 0.01
        while not condition():
            if self.is_ending.wait(pause):
                return False
            pause = min(2 * pause, POLL_SECONDS)
        return True

    def leave(self) -> None:
        """Wait until all processes have left the block, or the job is ending."""
        # Work that stays unfinished is a collective that another process will never join.
        arrays = jax.live_arrays() if self.own_cause is not None and has_started() else []
        self.wait_until(lambda: all(x.is_deleted() or x.is_ready() for x in arrays))
        if self.is_ending.is_set():
            return
        self._count_leavers(1)
        if self.wait_until(lambda: self._count_leavers(0) == self.processes):
            self.all_have_left.set()
            self.thread.join(2 * POLL_SECONDS)

    def _count_leavers(self, more: int) -> int:
        try:
            return self.client.key_value_increment(f"{self.key}/left", more)
        except jax.errors.JaxRuntimeError:  # the coordinator is gone, and JAX is about to end this process
            return 0

    def _watch(self) -> None:
        while (cause := self.cause()) is None:
            if self.all_have_left.wait(POLL_SECONDS):
                return
        if self.all_have_left.wait(AGREE_SECONDS):
            return
        seconds = HANDLE_SECONDS + (LEADER_SECONDS if self.process == 0 else 0)
        # This timer exits with status 1, even if a thread that hangs holds the interpreter's lock.
        faulthandler.dump_traceback_later(seconds, exit=True, file=os.open(os.devnull, os.O_WRONLY))
        self.is_ending.set()
        advice = f"All processes end in {HANDLE_SECONDS:.0f} seconds. Fix the cause, and start them all again."
        say(f"error: {cause}\n{advice}")
        time.sleep(max(0, seconds - 1))
        sys.stdout.flush()


def _describe(error: BaseException) -> str:
    text = str(error) if isinstance(error, UserError) else "".join(traceback.format_exception_only(error))
    return text.strip()[:2000].encode(errors="backslashreplace").decode()


@contextlib.contextmanager
def ending_together() -> Iterator[None]:
    """A block that every process enters. If it raises on one, it returns on none.

    An exception goes on to the caller. If all processes leave the block soon after it, they are still in step,
    and the program may go on. Otherwise all print the cause, and exit with status 1 a little later.
    """
    if not jax.distributed.is_initialized() or coordinator()[2] == 1:
        yield
        return
    _watches.append(watch := _Watch())
    try:
        with announcing():
            yield
    finally:
        _watches.pop()
        watch.leave()
    if (cause := watch.cause()) is not None:
        raise OSError(errno.EIO, cause)


@contextlib.contextmanager
def announcing() -> Iterator[None]:
    """Tell the other processes of an error at once: on a thread of its own, or before a clean-up that may wait."""
    try:
        yield
    except BaseException as error:
        for watch in _watches:
            watch.announce(error)
        raise


def wait_until(condition: Callable[[], bool]) -> bool:
    """For a clean-up that may depend on other processes. False if the job is ending, and there is no time for it."""
    return not _watches or _watches[-1].wait_until(condition)
