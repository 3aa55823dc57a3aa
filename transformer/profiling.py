"""What compiling costs and gains: JAX's events, timers and memory counts."""

import contextlib
import inspect
import math
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.experimental.compilation_cache import compilation_cache

from transformer.errors import UserError, suggest

STAGE_EVENTS = {
    "/jax/core/compile/jaxpr_trace_duration": "trace",
    "/jax/core/compile/jaxpr_to_mlir_module_duration": "lower",
    "/jax/core/compile/backend_compile_duration": "compile",  # or a read from the disk cache
}


@contextlib.contextmanager
def on_stage(callback: Callable[[str, str, float, float], None]) -> Iterator[None]:
    """Call `callback(stage, function name, start, end)` when JAX has traced, lowered or compiled a function."""

    def listen(event: str, start_time: float, end_time: float, **details: Any) -> None:
        if event in STAGE_EVENTS:
            callback(STAGE_EVENTS[event], str(details.get("fun_name", "a function")), start_time, end_time)

    jax.monitoring.register_event_time_span_listener(listen)
    try:
        yield
    finally:
        jax.monitoring.unregister_event_time_span_listener(listen)


def on_compile(callback: Callable[[str, float], None]) -> contextlib.AbstractContextManager[None]:
    """Call `callback(function name, seconds)` for each program that is compiled or read from the disk cache."""
    return on_stage(lambda stage, name, start, end: callback(name, end - start) if stage == "compile" else None)


def _duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{scale * seconds:,.{2 if scale * seconds < 10 else 1}f} {unit}"


@dataclass(frozen=True, repr=False)
class Timings:
    """What `benchmark` measured. Printed, it is a small table with units. Its times are in seconds.

    Attributes:
        trace: Running the Python function on abstract values, to get its jaxpr.
        lower: Turning the jaxpr into StableHLO.
        compile: Compiling that with XLA, with an empty disk cache.
        cached_compile: Reading the same program from a warm disk cache instead.
        step: One call of the compiled program, as a median.
        eager: One call without jit, as a median.
        peak_bytes: The arguments, results and temporaries on one device, by the compiler's count.

    Example:
        timings = tj.benchmark(jnp.tanh, jnp.ones((512, 512)))
        print(timings)
        print(timings.step, timings.speedup, timings.break_even)
    """

    trace: float
    lower: float
    compile: float
    cached_compile: float
    step: float
    eager: float
    peak_bytes: int

    @property
    def speedup(self) -> float:
        """How many times faster a compiled call is than one without jit."""
        return self.eager / self.step

    @property
    def break_even(self) -> float:
        """The number of calls after which compiling has paid for itself; infinite if it never does."""
        gain = self.eager - self.step
        return math.ceil((self.trace + self.lower + self.compile) / gain) if gain > 0 else math.inf

    def __repr__(self) -> str:
        pays = f"after {self.break_even:,} call{'s' * (self.break_even != 1)}" if self.eager > self.step else "never"
        rows = {
            "trace": _duration(self.trace),
            "lower": _duration(self.lower),
            "compile": _duration(self.compile),
            "cached_compile": f"{_duration(self.cached_compile)} from a warm disk cache",
            "step": f"{_duration(self.step)} for a compiled call",
            "eager": f"{_duration(self.eager)} for a call without jit",
            "speedup": f"{self.speedup:,.1f}x" if self.step else "unknown",
            "break_even": f"compiling pays {pays}",
            "peak_bytes": f"{self.peak_bytes / 2**20:,.2f} MiB on one device",
        }
        return "\n".join(f"{name:<16}{value}" for name, value in rows.items())


def timed(function: Callable[..., Any], *args: Any) -> tuple[Any, float]:
    """A call's result, and its seconds until the device has finished."""
    start = time.perf_counter()
    result = jax.block_until_ready(function(*args))
    return result, time.perf_counter() - start


def median_seconds(function: Callable[[], Any], repeats: int) -> float:
    """The median of `repeats` calls, after one to warm up."""
    return statistics.median([timed(function)[1] for _ in range(repeats + 1)][1:])


def bytes_per_device(tree: Any) -> int:
    """Of arrays or their ShapeDtypeStructs."""

    def size(x: Any) -> int:
        return math.prod(x.shape if x.sharding is None else x.sharding.shard_shape(x.shape)) * x.dtype.itemsize

    return sum(map(size, jax.tree.leaves(tree)))


def program_bytes(compiled: Any) -> int:
    """What a compiled program needs on each device. A donated argument counts once."""
    memory = compiled.memory_analysis()
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return held + memory.temp_size_in_bytes + memory.generated_code_size_in_bytes


@contextlib.contextmanager
def _empty_disk_cache() -> Iterator[None]:
    with tempfile.TemporaryDirectory() as folder:
        settings = {
            "jax_enable_compilation_cache": True,
            "jax_compilation_cache_dir": folder,
            "jax_persistent_cache_min_compile_time_secs": 0,
            "jax_persistent_cache_min_entry_size_bytes": -1,
        }
        before = {name: getattr(jax.config, name) for name in settings}

        def use(values: dict[str, Any]) -> None:
            for name, value in values.items():
                jax.config.update(name, value)
            compilation_cache.reset_cache()

        use(settings)
        try:
            yield
        finally:
            use(before)


def _static_keys(
    function: Callable[..., Any], given: dict[int | str, Any], numbers: Sequence[int], names: Sequence[str]
) -> set[int | str]:
    """Positions and keywords. As in `jax.jit`, an argument is static however it is passed."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):  # a built-in
        parameters = inspect.Signature().parameters.values()
    positional = [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    count = sum(isinstance(key, int) for key in given)
    known = [*(each.name for each in parameters), *(key for key in given if isinstance(key, str))]
    for name in names:
        if name not in known:
            raise UserError(f"static_argnames has {name!r}, which is no argument. {suggest(name, known)}")
    for number in numbers:
        if not -count <= number < max(count, len(positional)):
            raise UserError(f"static_argnums has {number}, and the function is given {count} positional arguments.")
    keys: set[int | str] = {*names, *(number + count if number < 0 else number for number in numbers)}
    return keys.union(*(pair for pair in enumerate(positional) if keys.intersection(pair)))


def _holds_only_arrays(value: Any) -> bool:
    return all(
        isinstance(x, jax.Array | np.ndarray | np.generic | int | float | complex) for x in jax.tree.leaves(value)
    )


def benchmark(
    function: Callable[..., Any],
    /,
    *args: Any,
    repeats: int = 10,
    static_argnums: int | Sequence[int] = (),
    static_argnames: str | Sequence[str] = (),
    **kwargs: Any,
) -> Timings:
    """Time each stage of `jax.jit(function)(*args, **kwargs)`, and the same call without jit.

    Args:
        function: Any function that JAX can trace.
        *args, **kwargs: Its arguments. Arrays, numbers and trees of them are traced, and never donated. An argument
            with no array that JAX cannot trace, such as a string or a Config, is static.
        repeats: How many compiled calls to take the median of.
        static_argnums, static_argnames: Further static arguments, as in `jax.jit`: a number that sets a shape, say.

    Returns:
        Timings, with the seconds of each stage, the speedup and the number of calls after which compiling pays.

    Example:
        print(tj.benchmark(jnp.sum, jnp.ones((512, 512)), axis=0, static_argnames="axis"))
    """
    if repeats < 1:
        raise UserError(f"repeats must be at least 1, got {repeats}.")
    given: dict[int | str, Any] = {**dict(enumerate(args)), **kwargs}  # type: ignore[dict-item]
    numbers = [static_argnums] if isinstance(static_argnums, int) else static_argnums
    names = [static_argnames] if isinstance(static_argnames, str) else static_argnames
    static = _static_keys(function, given, numbers, names)
    traced_keys = [key for key in given if key not in static and _holds_only_arrays(given[key])]
    for key in given.keys() - static - set(traced_keys):
        if any(isinstance(x, jax.Array | np.ndarray) for x in jax.tree.leaves(given[key])):
            raise UserError(f"Argument {key!r} mixes arrays with values that JAX cannot trace. Pass those separately.")
    inputs = jax.block_until_ready(jax.device_put([given[key] for key in traced_keys]))

    def call(*arrays: Any) -> Any:
        values = given | dict(zip(traced_keys, arrays, strict=True))
        return function(*(values[index] for index in range(len(args))), **{name: values[name] for name in kwargs})

    def fresh() -> Any:  # a new function, which JAX's in-memory caches do not know
        return jax.jit(lambda *arrays: call(*arrays))

    with _empty_disk_cache():
        traced, trace = timed(fresh().trace, *inputs)
        lowered, lower = timed(traced.lower)
        compiled, compile_ = timed(lowered.compile)
        _, cached = timed(fresh().lower(*inputs).compile)
    step = median_seconds(lambda: compiled(*inputs), repeats)
    with jax.disable_jit():
        eager = median_seconds(lambda: call(*inputs), min(repeats, 3))
    return Timings(trace, lower, compile_, cached, step, eager, program_bytes(compiled))
