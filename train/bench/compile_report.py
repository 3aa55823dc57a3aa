"""bench compile's rows as lines, one at a time, and as a picture."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from train.bench.compiling import PEER, STAGES, Row
from train.bench.harness import OURS
from train.bench.report import describe_machine
from train.bench.shapes import DECODING, FORWARD, TRAINING
from train.terminal import size
from train.tools.plots import figure

# A row's key, with its title, width and form.
COLUMNS: dict[str, tuple[str, int, Any]] = {
    "layers": ("layers", 7, str),
    "length": ("length", 7, str),
    "cold_start_seconds": ("cold s", 8, "{:.2f}".format),
    "warm_start_seconds": ("warm s", 8, "{:.2f}".format),
    "step_ms": ("step ms", 9, "{:,.1f}".format),
    "eager_ms": ("eager ms", 10, "{:,.1f}".format),
    "speedup": ("gain", 8, "{:,.1f}x".format),
    "break_even_calls": ("paid after", 12, "{:,} calls".format),
    "peak_bytes": ("memory", 11, size),
}
WORK_WIDTH = 16
HEADING = "work".ljust(WORK_WIDTH) + "".join(title.rjust(width) for title, width, _ in COLUMNS.values())
STAGE_NAMES = {"trace": "trace", "lower": "lower", "compile": "compile, or\nread cache", "first_call": "first call"}
BLUE, ORANGE, GREY = "C0", "C1", "0.55"


def line(row: Row) -> str:
    cells = (("" if row.get(key) is None else text(row[key])).rjust(width) for key, (_, width, text) in COLUMNS.items())
    work = row["work"] if row["name"] == OURS else f"{row['work'].split()[0]}, torch"
    return (work.ljust(WORK_WIDTH) + "".join(cells)).rstrip()


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}" if value >= 1 else f"{value:.2f}"


def _bars(panel: Any, names: Sequence[str], series: dict[str, tuple[list[float], str]]) -> None:
    width = 0.8 / len(series)
    for number, (label, (values, colour)) in enumerate(series.items()):
        places = np.arange(len(values)) + (number - (len(series) - 1) / 2) * width
        panel.bar_label(panel.bar(places, values, width, color=colour, label=label), fmt=_number, padding=2)
    panel.set_xticks(range(len(names)), names)
    panel.margins(y=0.3)
    panel.legend(frameon=False, loc="upper left", ncols=2, fontsize=10)


def _break_even(panel: Any, row: Row) -> None:
    even, start = row["break_even_calls"], row["cold_start_seconds"]
    calls = np.array([1, max(10, 2 * (even or 0))])
    for label, first, ms, colour in (
        ("eager", row["eager_ms"] / 1e3, row["eager_ms"], GREY),
        ("jit, cold start", start, row["step_ms"], ORANGE),
        ("jit, warm start", row["warm_start_seconds"], row["step_ms"], BLUE),
    ):
        panel.plot(
            calls,
            first + (calls - 1) * ms / 1e3,
            color=colour,
            linewidth=2.5,
            label=f"{label}: {_number(ms)} ms a call",
        )
    if even is not None:
        crossing = (start - row["step_ms"] / 1e3) / (row["eager_ms"] - row["step_ms"]) * 1e3
        point = crossing, crossing * row["eager_ms"] / 1e3
        panel.plot(*point, "ko")
        panel.annotate(f"break-even:\ncall {even:,}", point, (10, -32), textcoords="offset points")
    panel.set(
        title=f"Eager against jit: {row['speedup']:,.1f}x", xlabel="calls", ylabel="total time, seconds", ylim=0, xlim=0
    )
    panel.xaxis.get_major_locator().set_params(integer=True)
    panel.legend(frameon=False, loc="upper left", fontsize=10)


def _starts(panel: Any, row: Row) -> None:
    series = {}
    for start, prefix, colour in (("cold", "", ORANGE), ("warm", "cached_", BLUE)):
        label = f"{start}: {_number(row[f'{start}_start_seconds'])} s in all"
        series[label] = [row[f"{prefix}{stage}_seconds"] for stage in STAGES], colour
    _bars(panel, [STAGE_NAMES[stage] for stage in STAGES], series)
    panel.set(title="Cold against warm start", ylabel="seconds")


def _comparisons(rows: Sequence[Row]) -> list[tuple[list[str], dict[str, Any], dict[str, str]]]:
    """For each further panel: its groups of bars, their series, and its labels."""

    def chosen(work: str, name: str = OURS) -> list[Row]:
        return [row for row in rows if (row["work"], row["name"]) == (work, name)]

    panels: list[Any] = []
    if scans := chosen("scan"):
        for key, title, unit in (("compile_seconds", "compile time", "seconds"), ("step_ms", "step time", "ms")):
            series = {"loop": ([row[key] for row in chosen("loop")[: len(scans)]], GREY)}
            series["scan"] = [row[key] for row in scans], "C2"
            labels = {"title": f"Scan against loop: {title}", "xlabel": "layers", "ylabel": unit}
            panels.append(([str(row["layers"]) for row in scans], series, labels))
    if lengths := chosen("length"):
        labels = {"title": "Step time by length", "xlabel": "tokens in a row", "ylabel": "ms"}
        panels.append(
            ([str(row["length"]) for row in lengths], {"jit": ([row["step_ms"] for row in lengths], BLUE)}, labels)
        )
    if works := [work for work in (TRAINING, FORWARD, DECODING) if chosen(work, PEER)]:
        for key, title in (
            ("cold_start_seconds", "cold start"),
            ("warm_start_seconds", "warm start"),
            ("step_ms", "step"),
        ):
            series = {
                name: ([chosen(work, name)[0][key] for work in works], colour)
                for name, colour in ((OURS, BLUE), (PEER, GREY))
            }
            panels.append(
                (works, series, {"title": f"Beside {PEER}: {title}", "ylabel": "ms" if key == "step_ms" else "seconds"})
            )
    return panels


def plot(rows: Sequence[Row], source: str, machine: Row, path: Path) -> None:
    first, further = rows[0], _comparisons(rows)
    count = 2 + len(further)
    columns = 2 if count <= 4 else 3 if count <= 6 else 4
    lines = -(-count // columns)
    with figure(path, columns, (5.6 * columns, 3.7 * lines + 0.7), lines, font_size=12) as panels:
        _break_even(panels[0], first)
        _starts(panels[1], first)
        for panel, (names, series, labels) in zip(panels[2:], further, strict=False):
            _bars(panel, names, series)
            panel.set(**labels)
        for panel in panels[count:]:
            panel.remove()
        subject = (
            f"the {first['work']} of {Path(source).name} (depth {first['layers']}, {first['length']} tokens a row)"
        )
        panels[0].figure.suptitle(f"Compiling {subject}\n{describe_machine(machine, first['device'])}")
