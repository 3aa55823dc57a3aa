"""What the trainer says. Results go to standard output, everything else to standard error."""

import contextlib
import itertools
import os
import re
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from transformer.inspecting.text import printable


def say(message: str) -> None:
    print(f"{printable(message)}\n", end="", file=sys.stderr, flush=True)  # one write, so that threads do not mix


class WarningPrinter:
    """The commands' `warnings.showwarning`. Each warning is said once, however often the data is read."""

    MOST_ALIKE = 10  # a folder of a thousand like files would give a thousand

    def __init__(self) -> None:
        self.said: set[str] = set()
        self.alike: Counter[str] = Counter()

    def __call__(self, message: Warning | str, *place: Any, **more: Any) -> None:
        if (text := str(message)) in self.said:
            return
        self.said.add(text)
        kind = " ".join(word for word in text.split() if word.isalpha())  # without its files and its numbers
        self.alike[kind] += 1
        if self.alike[kind] <= self.MOST_ALIKE:
            say(f"note: {text}" + (" More of this kind are not shown." * (self.alike[kind] == self.MOST_ALIKE)))


def show(text: str, end: str = "\n") -> None:
    """A result. On a terminal, escape codes in it stay text."""
    print(printable(text) if sys.stdout.isatty() else text, end=end, flush=True)


def show_table(header: Sequence[str], rows: Iterable[Sequence[Any]], title: str | None = None) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table

    rows = [[printable(str(cell)) for cell in row] for row in rows]
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for column, name in enumerate(header):
        numeric = all(re.fullmatch(r"(-?\d.*)?", row[column]) for row in rows)
        table.add_column(printable(name), justify="right" if numeric else "left", overflow="fold", no_wrap=numeric)
    for row in rows:
        table.add_row(*row)
    if title:
        show(title)
    Console(markup=False, emoji=False, highlight=False, width=None if sys.stdout.isatty() else 10_000).print(table)
    show("")


def size(count: float) -> str:
    unit = min(3, max(0, (int(count).bit_length() - 1) // 10 - 1))
    return f"{count / 1024 ** (unit + 1):,.1f} {('KiB', 'MiB', 'GiB', 'TiB')[unit]}"


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"


@contextlib.contextmanager
def progress(label: str, total: float, line_every: float = 10) -> Iterator[Callable[..., None]]:
    """Yields `update(done, note="")`: a bar, or off a terminal a line now and then. None only moves the bar."""
    if not sys.stderr.isatty() or os.environ.get("TERM") == "dumb":
        last = time.monotonic()

        def line(done: float, note: str | None = "") -> None:
            nonlocal last
            if note is not None and time.monotonic() - last >= line_every:
                last = time.monotonic()
                say(f"{label} {note or f'{min(1, done / max(1, total)):.0%}'}")

        yield line
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

    columns = (
        TextColumn(label, markup=False),
        BarColumn(None),
        TaskProgressColumn(),
        TextColumn("{task.fields[note]}", markup=False),
    )
    with Progress(
        *columns, console=Console(stderr=True), refresh_per_second=2, transient=True, redirect_stdout=False
    ) as bar:
        task = bar.add_task(label, total=total, note="")
        yield lambda done, note="": bar.update(task, completed=done, **({} if note is None else {"note": note}))


def in_chunks(items: Iterable[Any], label: str, total: int, size: int) -> Iterator[list[Any]]:
    """Lists of `size` items, with the progress of whoever works through them."""
    items, done = iter(items), 0
    with progress(label, total) as update:
        while chunk := list(itertools.islice(items, size)):
            yield chunk
            done += len(chunk)
            update(done)
