"""Turns JAX's monitoring events into spans, each with its function, and with the cause if it is a recompilation."""

import contextlib
import dataclasses
import functools
import json
import os
import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import jax

from transformer.compilation import arguments, causes, jax_state, places
from transformer.compilation.causes import Call
from transformer.compilation.jax_state import JitCall
from transformer.compilation.places import Place
from transformer.compilation.program import Program
from transformer.compilation.report import Finding, Span
from transformer.profiling import on_stage

CACHE_HIT_EVENT = "/jax/compilation_cache/cache_hits"
HISTORY = 64  # earlier compilations of a function that a new one is compared with
PENDING = 256  # programs that were lowered ahead of time, and may yet be compiled
TRANSFORMED = "an outer grad or vmap"
BACKWARD = "the backward pass of an outer grad"


@dataclass(frozen=True)
class _Subject:
    """What a stage works on."""

    place: Place
    call: Call


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.finished: deque[tuple[float, float]] = deque(maxlen=100_000)  # start and end, of stages not in another
        self.traced: dict[str, _Subject] = {}  # the last trace of each function, by JAX's name for it
        self.is_cache_hit = False


def _reference(function: Any) -> Callable[[], Any] | None:
    try:
        return weakref.ref(function)
    except TypeError:
        return None


def _wrapper_name(wrapper: Any) -> str:
    code = getattr(wrapper, "__code__", None)
    return type(wrapper).__name__ if code is None else code.co_name


def _subject(jit_call: JitCall) -> _Subject:
    function, described = arguments.describe(jit_call)
    place = places.definition(function)
    for name, value in jax_state.primitive_parameters(function).items():
        described.update(arguments.static(name, value))
    # JAX makes its own operations' functions anew as it likes, so their identity explains nothing.
    reference = None if places.is_in_jax(place.file) else _reference(jit_call.function)
    form = tuple(_wrapper_name(each) for each in places.wrappers(function) if not isinstance(each, functools.partial))
    return _Subject(place, Call(reference, form, described, settings=jit_call.options))


class Recorder:
    """Hands each finished stage to `receive`, in the thread that ran it.

    With `looks_back`, a function's first compilation is compared with those that JAX remembers from before.
    """

    def __init__(self, receive: Callable[[Span], None], looks_back: bool) -> None:
        self._receive, self._looks_back = receive, looks_back
        self._thread = _ThreadState()
        self._lock = threading.RLock()
        self._history: defaultdict[tuple[Place, Place], deque[Call]] = defaultdict(lambda: deque(maxlen=HISTORY))
        self._lowered: dict[int, tuple[str, _Subject]] = {}  # by the id of the MLIR module

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        jax.monitoring.register_event_listener(self._note_cache_hit)
        try:
            with on_stage(self._note_stage):
                yield
        finally:
            jax.monitoring.unregister_event_listener(self._note_cache_hit)

    def _note_cache_hit(self, event: str, **details: Any) -> None:
        if event == CACHE_HIT_EVENT:
            self._thread.is_cache_hit = True

    def _own_seconds(self, start: float, end: float) -> float:
        """Without the stages that ran inside this one."""
        finished, inside = self._thread.finished, 0.0
        while finished and finished[-1][0] >= start:
            inner_start, inner_end = finished.pop()
            inside += inner_end - inner_start
        finished.append((start, end))
        return max(0.0, end - start - inside)

    def _note_stage(self, stage: str, name: str, start: float, end: float) -> None:
        caller = places.calling_line()
        name = name.removeprefix("jit(").removesuffix(")") if name.startswith("jit(") else name
        span = Span(stage, name, "", 0, caller.file, caller.line, start, end, self._own_seconds(start, end))
        span.has_failed = jax_state.has_failed()
        if stage == "compile":
            span.is_cache_hit, self._thread.is_cache_hit = self._thread.is_cache_hit, False
        try:
            with self._lock:
                {"trace": self._trace, "lower": self._lower, "compile": self._compile}[stage](span)
        except Exception as error:  # the user's __repr__, or another release of JAX: the program must go on
            text = f"The details of this call could not be read ({type(error).__name__}: {error})."
            span.hints.append(Finding("unreadable", text, "Its count and its times are right."))
        self._receive(span)

    def _name(self, span: Span, place: Place) -> None:
        span.name, span.is_eager = place.name, places.is_in_jax(place.file)
        span.file, span.line = (span.caller_file, span.caller_line) if span.is_eager else (place.file, place.line)

    def _trace(self, span: Span) -> None:
        call = jax_state.traced_call()
        self._name(span, places.parse_source(call.source))
        self._thread.traced[call.source] = subject = _subject(call)
        self._name(span, subject.place)

    def _current(self, source: str) -> _Subject:
        """The function that is being lowered or compiled."""
        call, is_transformed = jax_state.running_call(source), jax_state.is_transformed()
        unknown = _Subject(places.parse_source(source), Call(None, (BACKWARD,) * is_transformed, {}))
        if call is None:
            return unknown if is_transformed else self._thread.traced.get(source, unknown)
        subject = _subject(call)
        subject.call.form = (TRANSFORMED,) * is_transformed + subject.call.form
        return subject

    def _lower(self, span: Span) -> None:
        lowering = jax_state.lowering()
        self._name(span, places.parse_source(lowering.source))
        subject = self._current(lowering.source)
        self._name(span, subject.place)
        self._lowered[lowering.module_id] = lowering.source, subject
        if len(self._lowered) > PENDING:
            del self._lowered[next(iter(self._lowered))]
        program = Program(lowering.jaxpr)
        span.equations = program.equations
        span.hints += program.hints(subject.call.function and subject.call.function())

    def _compile(self, span: Span) -> None:
        compiling = jax_state.compiling()
        self._name(span, places.parse_source(compiling.source))
        source, subject = self._lowered.pop(compiling.module_id, (None, None))
        was_lowered = source == compiling.source
        if subject is None or not was_lowered:
            subject = self._current(compiling.source)
        self._name(span, subject.place)
        if span.has_failed:
            return
        settings = jax.config.values | subject.call.settings | compiling.options
        settings["jax.set_mesh"] = jax.sharding.get_abstract_mesh()
        call = dataclasses.replace(subject.call, inputs=compiling.inputs, settings=settings)
        earlier = self._history[subject.place, Place("", span.file, span.line)]
        if self._looks_back and not earlier and not span.is_eager:
            earlier.extend(self._remembered(call, subject.place, compiling.source, was_lowered))
        if earlier:
            span.cause = causes.explain(call, earlier, span.name if span.is_eager else None)
        earlier.append(call)

    def _remembered(self, call: Call, place: Place, source: str, was_lowered: bool) -> list[Call]:
        """The function's calls from before this recorder began. JAX's caches already hold the present one too."""
        running = jax_state.running_call(source)
        if running is None or jax_state.is_transformed():
            return []
        lowerings = jax_state.earlier_inputs(source, least=int(was_lowered))
        if was_lowered and call.inputs in lowerings:
            lowerings.remove(call.inputs)
        if not lowerings:
            return []
        remembered = jax_state.earlier_arguments(running.function)
        subjects = [_subject(dataclasses.replace(running, args=args, kwargs=kwargs)) for args, kwargs in remembered]
        traces = [subject.call for subject in subjects if subject.place == place]
        same = [each for each in traces if each.arguments == call.arguments]
        others = [each for each in traces if each.arguments != call.arguments]
        if len(same) == 1 and source in self._thread.traced:
            return others
        shapes = [arguments.array(each.aval) for each in call.inputs]
        alike = [inputs for inputs in lowerings if [arguments.array(each.aval) for each in inputs] == shapes]
        return others + [dataclasses.replace(call, inputs=inputs, settings={}) for inputs in alike]


_until_exit = contextlib.ExitStack()


def record_to_file(path: str, process: int) -> None:
    """For the rest of this process, append each span as a line of JSON, so that a crash loses none."""

    def append(span: Span) -> None:
        if os.getpid() == process:
            with contextlib.suppress(OSError), open(path, "a") as file:  # a full disk is no fault of the script's
                file.write(json.dumps(vars(span)) + "\n")

    _until_exit.enter_context(Recorder(append, looks_back=False).listening())
