"""What JAX's monitoring events leave out. Every private name of JAX that this package reads is in this file.

An event carries only a function's name and its times. It is sent from inside the code that traces, lowers or compiles,
so that code's variables hold the rest. They are only read. When a release of JAX moves one, the tests of the causes
fail, and users still get counts and times.
"""

import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn


@dataclass(frozen=True)
class JitCall:
    function: Callable[..., Any]  # as `jax.jit` got it
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    static: frozenset[int | str]  # positions and keywords
    options: dict[str, Any]  # those arguments of `jax.jit` that change the program
    source: str  # "name at file:line"


@dataclass(frozen=True)
class Input:
    """An array that a program reads. Under `grad` or `vmap`, it may have no name."""

    name: str
    aval: Any
    sharding: jax.sharding.Sharding | None  # None if JAX may place it anywhere


@dataclass(frozen=True)
class Lowering:
    source: str
    jaxpr: Any
    module_id: int


@dataclass(frozen=True)
class Compiling:
    source: str
    inputs: list[Input]
    options: dict[str, Any]
    module_id: int


def _is_jax(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith("jax.")


def stack() -> Iterator[FrameType]:
    """This thread's frames, from the one of JAX's that sent the event outward.

    Ours are left out: a frame that held itself would keep its callers' arrays alive until a garbage collection.
    """
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not _is_jax(frame):
        frame = frame.f_back
    while frame is not None:
        yield frame
        frame = frame.f_back


def _jax_frame(*names: str) -> FrameType | None:
    return next((frame for frame in stack() if frame.f_code.co_name in names and _is_jax(frame)), None)


def _variables(name: str) -> dict[str, Any]:
    if (frame := _jax_frame(name)) is None:
        raise LookupError(f"jax {jax.__version__} has no {name}")
    return frame.f_locals


def has_failed() -> bool:
    """Whether the stage that is ending raised an error."""
    frame = _jax_frame("__exit__")
    return frame is not None and frame.f_locals.get("exc_type") is not None


def _call(variables: dict[str, Any], info: Any) -> JitCall:
    static = frozenset((*info.static_argnums, *info.static_argnames))
    options = {
        "donate_argnums": info.donate_argnums,
        "in_shardings": info.in_shardings_leaves,
        "out_shardings": info.out_shardings_leaves,
    }
    return JitCall(variables["fun"], variables["args"], variables["kwargs"], static, options, info.fun_sourceinfo)


def traced_call() -> JitCall:
    """When tracing ends."""
    variables = _variables("_trace_for_jit")
    return _call(variables, variables["ji"])


def running_call(source: str) -> JitCall | None:
    """When lowering or compiling ends. None ahead of time, and in the backward pass of a `grad` outside jit."""
    frame = _jax_frame("cache_miss")
    if frame is None or frame.f_locals["jit_info"].fun_sourceinfo != source:
        return None
    return _call(frame.f_locals, frame.f_locals["jit_info"])


def is_transformed() -> bool:
    """Whether the program is one that `grad` or `vmap`, outside jit, made from a jitted function."""
    frame = _jax_frame("cache_miss", "call_impl_cache_miss")
    return frame is not None and frame.f_code.co_name == "call_impl_cache_miss"


def lowering() -> Lowering:
    """When lowering ends."""
    variables = _variables("_cached_lowering_to_hlo")
    jaxpr, result = variables["closed_jaxpr"], variables.get("lowering_result")
    return Lowering(jaxpr.debug_info.func_src_info, jaxpr, 0 if result is None else id(result.module))


def _inputs(names: Sequence[str], avals: Sequence[Any], shardings: Sequence[Any]) -> list[Input]:
    names = [""] * (len(avals) - len(names)) + list(names)  # captured constants come first
    placed = [sharding if isinstance(sharding, jax.sharding.Sharding) else None for sharding in shardings]
    return [Input(*each) for each in zip(names, avals, placed, strict=True)]


def compiling() -> Compiling:
    """When compiling ends."""
    variables = _variables("from_hlo")
    info = variables["all_args_info"].debug_info
    names = [name for index, name in enumerate(info.arg_names or ()) if index in variables["kept_var_idx"]]
    inputs = _inputs(names, variables["global_in_avals"], variables["in_shardings"])
    options = {"compiler_options": dict(variables["compiler_options_kvs"])}
    return Compiling(info.func_src_info, inputs, options, id(variables["hlo"]))


def earlier_arguments(function: Callable[..., Any]) -> list[tuple[tuple[Any, ...], dict[str, Any]]]:
    """The `(args, kwargs)` of each trace that JAX remembers, with abstract values for arrays."""
    from jax._src.interpreters.partial_eval import trace_to_jaxpr

    keys = trace_to_jaxpr.cache_keys()  # type: ignore[attr-defined]
    return [args[0].unflatten() for reference, _, args, _ in keys if reference() == function]


def earlier_inputs(source: str, least: int) -> list[list[Input]]:
    """The inputs of each lowering that JAX remembers of a function, the present one included.

    Each `jax.jit` makes its own string for `source`, so identity tells apart functions that one line defined. If this
    jit has only `least` lowerings, the function may have had another jit, and all of that line count.
    """
    from jax._src.interpreters.pxla import _cached_lowering_to_hlo

    found = []
    for reference, _, args, _ in _cached_lowering_to_hlo.cache_keys():  # type: ignore[attr-defined]
        jaxpr = reference()
        if jaxpr is not None and jaxpr.debug_info.func_src_info == source:
            given = next(arg for arg in args if hasattr(arg, "shardings"))
            inputs = _inputs(jaxpr.debug_info.arg_names or (), args[3], given.shardings)
            found.append((jaxpr.debug_info.func_src_info is source, inputs))
    own = [inputs for is_own, inputs in found if is_own]
    return own if len(own) > least else [inputs for _, inputs in found]


def primitive_parameters(function: Callable[..., Any]) -> dict[str, Any]:
    """Outside jit, a primitive runs as a jitted closure over its parameters, such as a slice's bounds."""
    is_primitive = getattr(function, "_apply_primitive", False)
    return inspect.getclosurevars(function).nonlocals["params"] if is_primitive else {}


def origin(equation: JaxprEqn) -> tuple[tuple[CodeType, int], ...]:
    """The stack that made an equation, innermost first: each frame's code, and the offset of its instruction."""
    traceback = equation.source_info.traceback
    return () if traceback is None else tuple(zip(*traceback.raw_frames(), strict=True))


def inner_jaxprs(equation: JaxprEqn) -> list[Any]:
    """With their constants, which `jaxprs_in_params` drops in jax 0.10."""
    values = [each for value in equation.params.values() for each in (value if type(value) is tuple else (value,))]
    return [value for value in values if isinstance(value, Jaxpr) or type(value).__name__ == "ClosedJaxpr"]
