"""A benchmark's rows as a table and as a picture."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from train.bench.harness import OURS
from train.terminal import show, show_table, size
from train.tools.plots import figure

Row = dict[str, Any]
COLUMNS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "model": ("model", lambda name: Path(name).name),
    "work": ("work", str),
    "name": ("contender", str),
    "attention": ("attention", str),
    "seed": ("seed", str),
    "layers": ("layers", str),
    "length": ("length", str),
    "val_loss": ("loss", "{:.4f}".format),
    "process_seconds": ("process s", "{:.1f}".format),
    "median_ms": ("median ms", "{:,.1f}".format),
    "spread": ("spread", "{:.0%}".format),
    "tokens_per_second": ("tokens/s", "{:,.0f}".format),
    "share_of_limit": ("of limit", "{:.0%}".format),
    "share_of_bare_step": ("of bare step", "{:.0%}".format),
    "share_without_validation": ("less validation", "{:.0%}".format),
    "mfu": ("MFU", "{:.1%}".format),
    "pytorch_2000_steps_seconds": ("2,000 PyTorch steps s", "{:.1f}".format),
    "our_speedup": ("our speed", "{:.2f}x".format),
    "trace_seconds": ("trace s", "{:.2f}".format),
    "lower_seconds": ("lower s", "{:.2f}".format),
    "compile_seconds": ("compile s", "{:.2f}".format),
    "cached_compile_seconds": ("cached s", "{:.2f}".format),
    "step_ms": ("step ms", "{:,.1f}".format),
    "peak_bytes": ("memory", size),
}


def print_rows(rows: Sequence[Row], machine: Row) -> None:
    columns = {key: column for key, column in COLUMNS.items() if any(key in row for row in rows)}
    cells = [["" if row.get(key) is None else text(row[key]) for key, (_, text) in columns.items()] for row in rows]
    show_table([title for title, _ in columns.values()], cells)
    for row in rows:
        if "kernels" in row:
            kernels = [[k["kernel"][:70], k["calls"], f"{k['ms']:,.2f}", f"{k['share']:.1%}"] for k in row["kernels"]]
            show_table([f"our top kernels in {row['work']}", "calls", "ms a step", "share"], kernels)
    if "eager_ms" in (first := rows[0]):
        calls = first["break_even_calls"]
        paid = "never pays for itself" if calls is None else f"has paid for itself after {calls:,} calls"
        show(
            f"Without jit a step takes {first['eager_ms']:,.1f} ms. "
            f"Compiling gains {first['speedup']:.1f}x, and {paid}."
        )
    hardware = machine["hardware"]
    show(
        f"{hardware['cpu']}, {hardware['cores']} cores; device: {first.get('device', 'see the run')}; "
        f"jax {machine['versions']['jax']}"
    )


def _plot_compiling(first: Row, works: dict[str, list[Row]], path: Path) -> None:
    sweeps = [(("loop", "scan"), "layers", "compile_seconds"), (("length",), "length", "step_ms")]
    sweeps = [sweep for sweep in sweeps if sweep[0][0] in works]
    with figure(path, 1 + len(sweeps), (4 + 4 * len(sweeps), 3.6)) as (stages, *panels):
        names = ("trace", "lower", "compile", "cached_compile")
        stages.bar([name.split("_")[0] for name in names], [first[f"{name}_seconds"] for name in names])
        stages.set(title=f"Start-up; a step is {first['speedup']:.1f}x faster with jit", ylabel="seconds")
        for panel, (lines, x, y) in zip(panels, sweeps, strict=True):
            for work in lines:
                panel.plot(*([row[key] for row in works[work]] for key in (x, y)), "o-", label=work)
            panel.set(xlabel=x, ylabel=y.replace("_", ", "), ylim=0)
            panel.legend(frameon=False).set_visible(len(lines) > 1)


def plot_rows(rows: Sequence[Row], path: Path) -> None:
    works: dict[str, list[Row]] = {}
    for row in rows:
        title = f"{Path(row['model']).name}, {row['work']}" if "model" in row else row["work"]
        works.setdefault(title, []).append(row)
    if "compile_seconds" in rows[0]:
        _plot_compiling(rows[0], works, path)
        return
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
