"""The report: spans summed by function, as text, JSON and a page. It needs no JAX."""

import os
import textwrap
import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from transformer.inspecting.text import printable

STAGES = ("trace", "lower", "compile")
EAGER = "(outside jit)"
JSON_KEYS = ("name", "file", "line", "compiles", "seconds", "causes", "cache_hits", "equations", "operations", "hints")
MOST_ROWS = 20  # in the text
MOST_CAUSES = 3  # of one kind, for one function, in the text
EAGER_REPEATS = 4  # a line that compiles one operation less often is only setting things up
WIDTH = 110


class Finding(NamedTuple):
    """The cause of a recompilation, or a hint about a program."""

    kind: str
    text: str
    remedy: str

    def __str__(self) -> str:
        return f"{self.text} {self.remedy}"


@dataclass
class Span:
    """One function's tracing, lowering or compiling. An operation outside jit has its caller's file and line."""

    stage: str
    name: str
    file: str
    line: int
    caller_file: str
    caller_line: int
    start: float  # seconds since the epoch
    end: float
    seconds: float  # without the spans inside it
    is_eager: bool = False
    has_failed: bool = False
    is_cache_hit: bool = False
    equations: int = 0
    cause: Finding | None = None
    hints: list[Finding] = field(default_factory=list)

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Span":
        cause, hints = fields["cause"] and Finding(*fields["cause"]), [Finding(*hint) for hint in fields["hints"]]
        return cls(**fields | {"cause": cause, "hints": hints})

    @property
    def is_compilation(self) -> bool:
        return self.stage == "compile" and not self.has_failed

    @property
    def caller(self) -> str:
        return location(self.caller_file, self.caller_line)


def location(file: str, line: int) -> str:
    """Short enough for a table: from the current directory, or from the installed package."""
    short = file.rpartition("-packages" + os.sep)[2]
    if short == file and os.path.isabs(file):
        try:
            short = str(Path(file).relative_to(Path.cwd()))
        except (ValueError, OSError):
            short = os.path.join(*Path(file).parts[-2:])
    return f"{short}:{line}" if file else ""


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


@dataclass(eq=False)
class FunctionReport:
    """One row of a CompileReport: a jitted function, or a line whose operations ran one by one outside jit.

    Attributes:
        name: The function's name, or "(outside jit)".
        file, line: Where the function is defined, or the line that called the operations.
        compiles: How many programs XLA compiled or read from the disk cache.
        cache_hits: How many of those came from the disk cache.
        seconds: The totals for "trace", "lower" and "compile".
        equations: The size of its largest program, in jaxpr equations.
        operations: Outside jit, how often each operation compiled.
        causes: For each recompilation, what changed and the remedy.
        hints: Large captured constants and unrolled Python loops, each with its remedy.
    """

    name: str
    file: str
    line: int
    spans: list[Span] = field(default_factory=list, repr=False)

    @property
    def compilations(self) -> list[Span]:
        return [span for span in self.spans if span.is_compilation]

    @property
    def recompilations(self) -> list[Span]:
        """Those that deserve a remedy."""
        repeated = {name for name, count in self.operations.items() if count >= EAGER_REPEATS}
        return [span for span in self.spans if span.cause and (not span.is_eager or span.name in repeated)]

    @property
    def compiles(self) -> int:
        return len(self.compilations)

    @property
    def cache_hits(self) -> int:
        return sum(span.is_cache_hit for span in self.spans)

    @property
    def seconds(self) -> dict[str, float]:
        return {stage: sum((span.seconds for span in self.spans if span.stage == stage), 0.0) for stage in STAGES}

    @property
    def total_seconds(self) -> float:
        return sum(span.seconds for span in self.spans)

    @property
    def equations(self) -> int:
        return max(span.equations for span in self.spans)

    @property
    def operations(self) -> dict[str, int]:
        return dict(Counter(span.name for span in self.compilations if span.is_eager).most_common())

    @property
    def causes(self) -> list[str]:
        return [str(span.cause) for span in self.spans if span.cause]

    @property
    def hints(self) -> list[str]:
        """Of each kind, those of the largest program."""
        by_kind: dict[str, list[str]] = {}
        for span in sorted(self.spans, key=lambda span: span.equations):
            by_kind |= {hint.kind: [str(each) for each in span.hints if each.kind == hint.kind] for hint in span.hints}
        return [hint for hints in by_kind.values() for hint in hints]

    @property
    def location(self) -> str:
        return location(self.file, self.line)

    @property
    def label(self) -> str:
        """The name, with the operations that it stands for."""
        names = list(self.operations)
        return f"{self.name} {', '.join(names[:2])}{', …' * (len(names) > 2)}".rstrip()


class CompileReport:
    """What `compile_report()` has seen so far. Print it for a table and the causes of recompilations.

    Attributes:
        functions: A FunctionReport for each function, costliest first, with its `name`, `file`, `line`, `compiles`,
            `seconds`, `cache_hits`, `equations`, `causes` and `hints`.
        compiles: The number of compilations in all, hits of the disk cache included.
        seconds: The totals for "trace", "lower" and "compile".
        wall_seconds: How long the block has run.

    Example:
        with tj.compile_report() as report:
            train()
        print(report)
        assert not any(function.causes for function in report.functions)
        report.save_html("compiles.html")
    """

    def __init__(self, title: str = "Compile report") -> None:
        self.title = title
        self.spans: list[Span] = []
        self.start = time.time()
        self.end: float | None = None

    @property
    def functions(self) -> list[FunctionReport]:
        rows: dict[tuple[str, str, int], FunctionReport] = {}
        for span in self.spans:
            key = EAGER if span.is_eager else span.name, span.file, span.line
            rows.setdefault(key, FunctionReport(*key)).spans.append(span)
        return sorted(rows.values(), key=lambda row: -row.total_seconds)

    @property
    def compiles(self) -> int:
        return sum(span.is_compilation for span in self.spans)

    @property
    def seconds(self) -> dict[str, float]:
        return FunctionReport("", "", 0, self.spans).seconds

    @property
    def wall_seconds(self) -> float:
        return (self.end or time.time()) - self.start

    def to_json(self) -> dict[str, Any]:
        """The report as plain dicts and lists: what `transformer profile --json` writes."""
        functions = [{key: getattr(function, key) for key in JSON_KEYS} for function in self.functions]
        totals = {"compiles": self.compiles, "seconds": self.seconds, "wall_seconds": self.wall_seconds}
        return {"functions": functions} | totals

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Write the timeline and the table as one self-contained page. `path` must not exist yet."""
        from transformer.compilation.page import render
        from transformer.storage.files import write_new_text

        write_new_text(Path(path), render(self))

    def summary(self) -> str:
        """The totals, in a sentence."""
        if not self.spans:
            return f"Nothing was compiled in {self.wall_seconds:.2f} s."
        seconds, again = self.seconds, sum(span.cause is not None and not span.is_eager for span in self.spans)
        hits = sum(span.is_cache_hit for span in self.spans)
        return (
            f"{counted(self.compiles, 'compilation')} took {sum(seconds.values()):.2f} s of {self.wall_seconds:.2f} s: "
            f"{seconds['trace']:.2f} tracing, {seconds['lower']:.2f} lowering and {seconds['compile']:.2f} compiling. "
            f"Jitted functions compiled again {counted(again, 'time')}, and the disk cache had {counted(hits, 'hit')}."
        )

    def __str__(self) -> str:
        functions = self.functions
        parts = [textwrap.fill(self.summary(), WIDTH), _table(functions)]
        parts += [_advice(function, self.start) for function in functions]
        return printable("\n\n".join(filter(None, parts)))

    __repr__ = __str__


def _table(functions: list[FunctionReport]) -> str:
    if not functions:
        return ""
    shown, others = functions[:MOST_ROWS], functions[MOST_ROWS:]
    if others:
        shown.append(FunctionReport(f"({len(others):,} more)", "", 0, [span for row in others for span in row.spans]))
    rows = [["function", "line", "compiles", "cache hits", "trace s", "lower s", "compile s", "equations"]]
    for row in shown:
        counts, seconds = (f"{row.compiles:,}", f"{row.cache_hits:,}"), (f"{x:.3f}" for x in row.seconds.values())
        rows.append([row.label if row.file else row.name, row.location, *counts, *seconds, f"{row.equations:,}"])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join(cell.ljust(widths[at]) if at < 2 else cell.rjust(widths[at]) for at, cell in enumerate(row))
        for row in rows
    )


def _advice(function: FunctionReport, start: float) -> str:
    """Causes that have one remedy are listed together."""
    by_remedy: dict[str, list[Span]] = {}
    for span in function.recompilations:
        if span.cause:
            by_remedy.setdefault(span.cause.remedy, []).append(span)
    lines = []
    for remedy, spans in by_remedy.items():
        first = {span.cause.text: span for span in reversed(spans) if span.cause}
        listed = sorted(first.items(), key=lambda item: item[1].start)[:MOST_CAUSES]
        lines += [f"At {span.start - start:.1f} s, from {span.caller}: {text}" for text, span in listed]
        if len(spans) > len(listed):
            lines.append(f"And {len(spans) - len(listed):,} more of this kind.")
        lines.append(f"Remedy: {remedy}")
    lines += function.hints
    if not lines:
        return ""
    heading = f"{function.name} at {function.location}, {counted(function.compiles, 'compilation')}:"
    return "\n".join([heading, *(f"  {line}" for line in lines)])
