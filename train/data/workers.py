"""Reading a corpus's files in several processes, since Python's share of the work would hold back the other cores."""

import collections
import contextlib
import functools
import math
import multiprocessing
import multiprocessing.connection
import os
import pickle
import signal
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from pathlib import Path
from typing import Any

from train.data.files import size_of
from train.data.read import Source
from train.data.tally import recorded_warnings, warn_again
from transformer.runtime import usable_cores

LEAST_BYTES = 2**27  # a smaller corpus does not repay the second or two that each process takes to start
GROUP_BYTES = 2**23


def group_files(paths: Sequence[Path]) -> list[list[Path]]:
    """The files in order, in groups of at least GROUP_BYTES. Only the last may be smaller."""
    groups: list[list[Path]] = []
    size = GROUP_BYTES
    for path in paths:
        if size >= GROUP_BYTES:
            groups.append([])
            size = 0
        groups[-1].append(path)
        size += path.stat().st_size
    return groups


@contextlib.contextmanager
def map_parts(function: Callable[..., Any], parts: Sequence[Source], *more: Sequence[Any]) -> Iterator[Any]:
    """Yields `map(function, parts, *more)`. The results come in order, and so do their warnings and errors.

    A worker imports the main program again, so this is for our own commands, and not for a user's script.
    """
    cores, sizes = usable_cores(), [size_of(part.paths) for part in parts]
    # Twice the largest part's share of the cores, so that they stay busy when only a few parts are left.
    threads = min(cores, math.ceil(2 * cores * max(sizes) / max(1, sum(sizes))))
    context = multiprocessing.get_context("spawn")  # a fork would copy the locks of other threads
    lifeline, held_end = context.Pipe(duplex=False)
    with (
        lifeline,
        held_end,
        tempfile.NamedTemporaryFile(prefix="transformer-") as job,
        ProcessPoolExecutor(min(cores, len(parts)), context, _start, (lifeline, threads)) as pool,
    ):
        # A tokenizer would fill the pool's pipe, and then Python before 3.11.5 hangs if a worker ends.
        Path(job.name).write_bytes(pickle.dumps((function, list(zip(parts, *more, strict=True)))))
        try:
            # Not `pool.map`, which cancels futures. Python 3.11 stumbles over those when the workers end.
            futures = collections.deque(pool.submit(_run, job.name, number) for number in range(len(parts)))
            yield (_warn_again(*futures.popleft().result()) for _ in parts)
        except BrokenProcessPool:
            raise OSError(
                "A worker process was killed, perhaps for lack of memory. Run on fewer cores, as with taskset."
            ) from None
        except BaseException:
            held_end.close()  # or the pool would first finish all the other files
            raise


def _start(lifeline: multiprocessing.connection.Connection, threads: int) -> None:
    """A worker ends as soon as its parent closes the pipe, or dies."""

    def end_with_parent() -> None:
        lifeline.poll(None)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent answers Ctrl-C
    os.environ.setdefault("RAYON_NUM_THREADS", str(threads))  # the threads of `tokenizers`
    threading.Thread(target=end_with_parent, daemon=True).start()


@functools.cache
def _read_job(file: str) -> tuple[Callable[..., Any], list[tuple[Any, ...]]]:
    return pickle.loads(Path(file).read_bytes())


def _run(job: str, number: int) -> tuple[Any, list[str]]:
    function, arguments = _read_job(job)
    with recorded_warnings() as messages:
        result = function(*arguments[number])
    return result, messages


def _warn_again(result: Any, messages: list[str]) -> Any:
    warn_again(messages)
    return result
