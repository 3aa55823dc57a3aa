"""Watching a block of code: a report of what it compiles, or a guard against compiling at all."""

import contextlib
import threading
import time
from collections.abc import Iterator

from transformer.compilation.recorder import Recorder
from transformer.compilation.report import CompileReport, Span, location


class RecompileError(RuntimeError):
    """Something compiled inside `no_recompile()`. The message names the function, the cause and the remedy."""


@contextlib.contextmanager
def compile_report() -> Iterator[CompileReport]:
    """Record what JAX traces, lowers and compiles inside the block, in any thread.

    The report has each function's number of compilations, its seconds in each stage and the cause of each
    recompilation. It also points out large captured constants and unrolled Python loops. It stays valid after an error.
    `transformer profile SCRIPT.py` gives the same report for a whole script.

    Yields:
        A CompileReport. Print it, read its `functions`, or call `to_json()` or `save_html(path)`.

    Example:
        double = jax.jit(lambda x: 2 * x)
        with tj.compile_report() as report:
            double(np.ones(8))
            double(np.ones(9))
        print(report.functions[0].causes)  # The shape of `x` changed from float32[8] to float32[9]. Pad ...
    """
    report = CompileReport()
    try:
        with Recorder(report.spans.append, looks_back=True).listening():
            yield report
    finally:
        report.end = time.time()


def _refusal(span: Span) -> str:
    if span.is_eager:
        return (
            f"{span.name} was compiled inside no_recompile(). It ran outside jit, at {span.caller}, with a new shape, "
            "dtype or parameter. Run that line once before the block, or move it into a jitted function."
        )
    cause = span.cause or (
        "JAX has no earlier call of this function object to compare with. Call it once before the block, and if it is "
        "made anew for each call, create and jit it once."
    )
    where = f" at {location(span.file, span.line)}" if span.file else ""
    return f"{span.name}{where} was compiled inside no_recompile(). {cause}"


def no_recompile() -> contextlib.AbstractContextManager[None]:
    """A context in which any compilation by this thread raises. Call your functions once before it.

    Raises:
        RecompileError: With the function's name, the argument that changed, both of its values and the remedy.

    Example:
        state = step(state, next(batches))
        with tj.no_recompile():
            for batch in batches:
                state = step(state, batch)
    """
    owner = threading.current_thread()

    def refuse(span: Span) -> None:
        if span.is_compilation and threading.current_thread() is owner:
            raise RecompileError(_refusal(span))

    return Recorder(refuse, looks_back=True).listening()
