"""The frame that every picture is drawn in."""

import contextlib
import importlib.util
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from transformer.errors import UserError
from transformer.storage import files


def check_plot(path: Path) -> None:
    """Called before the work, so that it is not lost to a missing library or a wrong name."""
    if importlib.util.find_spec("matplotlib") is None:
        raise UserError("--plot needs the plot extra: pip install matplotlib.")
    if path.suffix.lower() not in (".png", ".svg", ".pdf") or not path.parent.is_dir():
        raise UserError(f"--plot takes a .png, .svg or .pdf file in a folder that exists, got {path}.")
    files.require_new(path)


@contextlib.contextmanager
def figure(path: Path, columns: int, size: tuple[float, float], rows: int = 1, font_size: int = 10) -> Iterator[Any]:
    check_plot(path)
    import matplotlib
    from matplotlib.figure import Figure

    style = {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False, "font.size": font_size}
    with matplotlib.rc_context(style):  # type: ignore[arg-type]
        canvas = Figure(figsize=size, layout="constrained")
        yield canvas.subplots(rows, columns, squeeze=False).ravel()
        with files.new_file(path) as file:
            canvas.savefig(file, format=path.suffix[1:].lower(), dpi=130)
