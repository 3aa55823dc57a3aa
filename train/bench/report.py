"""A benchmark's rows as a table and as a picture."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from train.bench.harness import OURS
from train.terminal import show, show_table
from train.tools.plots import figure

Row = dict[str, Any]
COLUMNS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "model": ("model", lambda name: Path(name).name),
    "work": ("work", str),
    "name": ("contender", str),
    "attention": ("attention", str),
    "seed": ("seed", str),
    "val_loss": ("loss", "{:.4f}".format),
    "process_seconds": ("process s", "{:.1f}".format),
    "median_ms": ("median ms", "{:,.1f}".format),
    "spread": ("spread", "{:.0%}".format),
    "tokens_per_second": ("tokens/s", "{:,.0f}".format),
    "share_of_limit": ("of peak", "{:.0%}".format),
    "share_of_bare_step": ("of bare step", "{:.0%}".format),
    "share_without_validation": ("less validation", "{:.0%}".format),
    "mfu": ("MFU", "{:.1%}".format),
    "pytorch_2000_steps_seconds": ("2,000 PyTorch steps s", "{:.1f}".format),
    "our_speedup": ("our speed", "{:.2f}x".format),
}


def print_rows(rows: Sequence[Row], machine: Row) -> None:
    columns = {key: column for key, column in COLUMNS.items() if any(key in row for row in rows)}
    cells = [["" if row.get(key) is None else text(row[key]) for key, (_, text) in columns.items()] for row in rows]
    show_table([title for title, _ in columns.values()], cells)
    for row in rows:
        if "kernels" in row:
            kernels = [[k["kernel"][:70], k["calls"], f"{k['ms']:,.2f}", f"{k['share']:.1%}"] for k in row["kernels"]]
            show_table([f"our top kernels in {row['work']}", "calls", "ms a step, all devices", "share"], kernels)
    show(describe_machine(machine, rows[0].get("device", "see the run")))


def describe_machine(machine: Row, device: str) -> str:
    hardware = machine["hardware"]
    return f"{hardware['cpu']}, {hardware['cores']} cores; device: {device}; jax {machine['versions']['jax']}"


def plot_rows(rows: Sequence[Row], path: Path) -> None:
    works: dict[str, list[Row]] = {}
    for row in rows:
        title = f"{Path(row['model']).name}, {row['work']}" if "model" in row else row["work"]
        works.setdefault(title, []).append(row)
    with figure(path, len(works), (5.5 * len(works), 3)) as panels:
        for panel, (work, members) in zip(panels, works.items(), strict=True):
            names = tuple(row.get("name", f"seed {row.get('seed')}") for row in members)
            colours = ["C0" if row.get("name", OURS) == OURS else "0.7" for row in members]
            panel.bar_label(
                panel.barh(names, [row["tokens_per_second"] for row in members], color=colours),
                fmt="{:,.0f}",
                padding=3,
            )
            panel.set(title=work, xlabel="tokens/s")
            panel.invert_yaxis()
