"""What makes a traced program slow to compile: its size, large captured constants, and unrolled Python loops."""

import dis
import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

from jax.extend.core import Literal

from transformer.compilation.arguments import array
from transformer.compilation.jax_state import inner_jaxprs, origin
from transformer.compilation.places import Place, is_in_jax, wrappers
from transformer.compilation.report import Finding

LARGE_CONSTANTS = 2**20  # bytes, in one program
LONG_LOOPS = ((8, 16), (4, 200))  # iterations and equations: a loop with at least either pair is worth a scan
LOOP_SHARE = 0.2  # of the program's equations, at least
TREE_MAPS = ("tree_map", "tree_map_with_path")


class Program:
    """A jaxpr with all those inside it. One that is called many times counts each time, as XLA inlines it."""

    def __init__(self, jaxpr: Any) -> None:
        self._jaxprs: list[Any] = []
        self._sizes: dict[int, int] = {}
        self.equations = self._size(jaxpr)

    def _size(self, jaxpr: Any) -> int:
        if id(jaxpr) not in self._sizes:
            self._jaxprs.append(jaxpr)
            self._sizes[id(jaxpr)] = sum(map(self._weight, jaxpr.eqns))
        return self._sizes[id(jaxpr)]

    def _weight(self, equation: Any) -> int:
        return sum(map(self._size, inner_jaxprs(equation))) or 1

    def hints(self, function: Callable[..., Any] | None) -> list[Finding]:
        return [*self._captured(function), *self._unrolled()]

    def _constants(self) -> Iterator[Any]:
        for jaxpr in self._jaxprs:
            yield from getattr(jaxpr, "consts", ())
            for equation in jaxpr.eqns:
                yield from (each.val for each in equation.invars if isinstance(each, Literal) and each.aval.shape)

    def _captured(self, function: Callable[..., Any] | None) -> Iterator[Finding]:
        constants = list({id(each): each for each in self._constants() if hasattr(each, "shape")}.values())
        total = sum(map(_bytes, constants))
        if total >= LARGE_CONSTANTS:
            largest = max(constants, key=_bytes)
            name = _variable(function, largest)
            described = f"`{name}`, {array(largest)}" if name else str(array(largest))
            which = f"The largest of the {len(constants):,} is" if len(constants) > 1 else "The array is"
            text = f"The function captures {total / 2**20:,.1f} MiB as constants. {which} {described}."
            yield Finding("constants", text, "Pass large arrays as arguments, so that no program holds on to them.")

    def _unrolled(self) -> Iterator[Finding]:
        """An equation that one stack made several times, with the same shapes, is in a loop."""
        if self.equations < LONG_LOOPS[0][1]:
            return
        repeats: defaultdict[Place, Counter[int]] = defaultdict(Counter)
        equations: Counter[Place] = Counter()
        for jaxpr in self._jaxprs:
            alike = defaultdict(list)
            for each in jaxpr.eqns:
                alike[each.source_info.traceback, each.primitive, *(out.aval for out in each.outvars)].append(each)
            for group in alike.values():
                if len(group) > 1 and (loop := _outermost_loop(origin(group[0]))):
                    repeats[loop][len(group)] += 1
                    equations[loop] += sum(map(self._weight, group))
        for loop, size in equations.most_common():
            counts = repeats[loop]
            times = min(counts, key=lambda count: (-counts[count], count))
            if size >= LOOP_SHARE * self.equations and any(times >= n and size >= least for n, least in LONG_LOOPS):
                share = f"{size:,} of the program's {self.equations:,} equations"
                text = f"The Python loop at {loop} is unrolled about {times:,} times, into {share}."
                remedy = "Use jax.lax.scan, which compiles the body once, or jax.vmap for independent iterations."
                yield Finding("loop", text, remedy)


def _bytes(constant: Any) -> int:
    return constant.size * constant.dtype.itemsize


def _variable(function: Callable[..., Any] | None, constant: Any) -> str | None:
    """The global or enclosing variable that holds a constant. JAX may have cast it, so the shape has to tell."""
    inner = wrappers(function)[-1] if function else None
    if inner is None or (code := getattr(inner, "__code__", None)) is None:
        return None
    values = {name: inner.__globals__.get(name) for name in code.co_names}
    for name, cell in zip(code.co_freevars, inner.__closure__ or (), strict=True):
        try:
            values[name] = cell.cell_contents
        except ValueError:  # not assigned yet
            continue
    names = [name for name, value in values.items() if value is constant]
    names = names or [name for name, value in values.items() if getattr(value, "shape", None) == constant.shape]
    return names[0] if len(names) == 1 else None


@functools.lru_cache(maxsize=4096)
def _loops(code: CodeType) -> list[tuple[int, int, int]]:
    """Each loop's first and last offset, and its first line, outermost first. A loop ends with a jump backward."""
    instructions = list(dis.get_instructions(code))
    jumps = [(each.argval, each.offset) for each in instructions if "JUMP_BACKWARD" in each.opname]
    lines = [(each.offset, each.positions.lineno) for each in instructions if each.positions and each.positions.lineno]
    found = [(first, last, min(line for at, line in lines if first <= at <= last)) for first, last in jumps]
    return sorted(found)


def _outermost_loop(frames: tuple[tuple[CodeType, int], ...]) -> Place | None:
    """A tree_map repeats its function for each leaf, which no scan would roll up."""
    found = None
    for code, offset in frames:
        if not is_in_jax(code.co_filename):
            line = next((line for first, last, line in _loops(code) if first <= offset <= last), None)
            found = found if line is None else Place(code.co_name, code.co_filename, line)
        elif code.co_name in TREE_MAPS or code.co_name.startswith("trace_to_jaxpr"):
            break
    return found
