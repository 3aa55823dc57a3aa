"""The loss curves of groups of runs."""

import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from train.tools.plots import figure
from train.tools.setting_names import as_text, short_keys

TITLES = {"loss": "Training loss", "val_loss": "Validation loss"}
COLOURS, DASHES, MARKERS = 10, ("-", "--", ":", "-."), "osD^vPX"
LEGEND_WIDTH = 150  # characters


def _label(group: dict[str, Any]) -> str:
    names = short_keys(list(group["settings"]))
    text = ", ".join(f"{names[key]}={as_text(value)}" for key, value in group["settings"].items())
    count = len(group["runs"])
    return textwrap.fill((text or group["runs"][0]) + (f" ({count} runs)" if count > 1 else ""), LEGEND_WIDTH)


def plot_runs(groups: Sequence[dict[str, Any]], path: Path) -> None:
    """A line for each run, in its group's colour and marker. The legend, best first, stands below."""
    labels = [_label(group) for group in groups]
    columns = max(1, min(3, LEGEND_WIDTH // (10 + max(map(len, labels)))))
    lines = -(-sum(1 + label.count("\n") for label in labels) // columns)
    with figure(path, columns=2, size=(11, 4.2 + 0.22 * lines)) as panels:
        handles = {}
        for panel, (key, title) in zip(panels, TITLES.items(), strict=True):
            for number, group in enumerate(groups):
                style = {"color": f"C{number % COLOURS}", "linestyle": DASHES[number // COLOURS % len(DASHES)]}
                style["marker"] = MARKERS[number % len(MARKERS)]
                for rows in group["curves"]:
                    scored = [row for row in rows if row.get(key) is not None]
                    steps, losses = [row["step"] for row in scored], [row[key] for row in scored]
                    every = max(1, len(steps) // 8)
                    (handles[number],) = panel.plot(
                        steps, losses, linewidth=1.2, markersize=4, markevery=every, **style
                    )
            panel.set(title=title, xlabel="step", ylabel="loss")
            panel.xaxis.get_major_locator().set_params(integer=True)
        legend = {"loc": "outside lower center", "ncols": columns, "frameon": False, "fontsize": 9}
        panels[0].figure.legend(list(handles.values()), labels, **legend)
