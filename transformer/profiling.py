"""What compiling costs and gains, and a guard against paying twice."""

import contextlib
import math
import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import jax
from jax.experimental.compilation_cache import compilation_cache

from transformer.errors import UserError

COMPILE_EVENT = "/jax/core/compile/backend_compile_duration"


class RecompileError(RuntimeError):
    """Something compiled inside `no_recompile`."""


@contextlib.contextmanager
def on_compile(callback: Callable[[str, float], None]) -> Iterator[None]:
    """Call `callback(function name, seconds)` for each program that is compiled or read from the disk cache."""

    def listen(event: str, duration_secs: float, **details: Any) -> None:
        if event == COMPILE_EVENT:
            callback(str(details.get("fun_name", "a function")), duration_secs)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def no_recompile() -> contextlib.AbstractContextManager[None]:
    """A context in which any compilation by this thread raises. Call your functions once before it."""
    owner = threading.current_thread()

    def refuse(name: str, seconds: float) -> None:
        if threading.current_thread() is owner:
            raise RecompileError(
                f"{name} was compiled inside no_recompile(). An argument's shape, dtype, sharding or static "
                "value is new. JAX_EXPLAIN_CACHE_MISSES=1 says which."
            )

    return on_compile(refuse)


@dataclass(frozen=True)
class Timings:
    """Seconds for each stage of a jitted function. `step` and `eager` are medians."""

    trace: float
    lower: float
    compile: float
    cached_compile: float  # the same program, read from a warm disk cache
    step: float
    eager: float  # the same call without jit
    peak_bytes: int  # arguments, results and temporaries on one device, by the compiler's count

    @property
    def speedup(self) -> float:
        return self.eager / self.step

    @property
    def break_even(self) -> float:
        """The number of calls after which compiling has paid for itself; infinite if it never does."""
        gain = self.eager - self.step
        return math.ceil((self.trace + self.lower + self.compile) / gain) if gain > 0 else math.inf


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


def benchmark(function: Callable[..., Any], *args: Any, repeats: int = 10) -> Timings:
    """Time each stage of `jax.jit(function)(*args)`, and the same call without jit.

    `args` are arrays or trees of them, and are not donated. Close over anything static, such as a Config.
    """
    if repeats < 1:
        raise UserError(f"repeats must be at least 1, got {repeats}.")

    def fresh() -> Any:  # a new function, which JAX's in-memory caches do not know
        return jax.jit(lambda *inputs: function(*inputs))

    try:
        args = jax.block_until_ready(jax.device_put(args))
    except TypeError as error:
        raise UserError("benchmark's arguments must be arrays. Close over static ones with a lambda.") from error
    with _empty_disk_cache():
        traced, trace = timed(fresh().trace, *args)
        lowered, lower = timed(traced.lower)
        compiled, compile_ = timed(lowered.compile)
        _, cached = timed(fresh().lower(*args).compile)
    step = median_seconds(lambda: compiled(*args), repeats)
    with jax.disable_jit():
        eager = median_seconds(lambda: function(*args), min(repeats, 3))
    return Timings(trace, lower, compile_, cached, step, eager, program_bytes(compiled))
