"""A compile report as one HTML page, which needs no script and no network."""

import math
from typing import Any

import jinja2

from transformer.inspecting.text import printable

MOST_TICKS = 6


def _ticks(seconds: float) -> list[float]:
    """Round times for the axis."""
    power = 10 ** math.floor(math.log10(seconds / MOST_TICKS))
    step = next(power * factor for factor in (1, 2, 5, 10) if seconds / (power * factor) <= MOST_TICKS)
    return [index * step for index in range(math.ceil(0.95 * seconds / step))]


def render(report: Any) -> str:
    """`report` is a CompileReport."""
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("transformer.compilation", "assets"),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    seconds = max(report.wall_seconds, 1e-3)
    templates.filters["percent"] = lambda part: f"{100 * part / seconds:.3f}%"
    page = templates.get_template("page.html").render(report=report, functions=report.functions, ticks=_ticks(seconds))
    return printable(page)
