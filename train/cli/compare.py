"""Compare runs in a table. Runs that differ only in their seed are averaged."""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path

from train.cli import options
from train.terminal import show, show_table


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", metavar="RUN", help="the run directories to compare")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="also draw the loss curves in this new image file")
    options.add_json(parser)


def run(args: argparse.Namespace) -> None:
    report(args.runs, args.plot, args.json)


def report(runs: Sequence[str], plot: Path | None, as_json: bool) -> None:
    from train.tools.compare import compare_runs
    from train.tools.curves import plot_runs
    from train.tools.setting_names import as_text, short_keys

    groups = compare_runs(runs)
    if plot:
        plot_runs(groups, plot)
    if as_json:
        show(json.dumps([{key: value for key, value in group.items() if key != "curves"} for group in groups]))
        return
    scores = {"val_loss": "validation loss"}
    if "best_by" in groups[0]:
        scores = {"val_metric": groups[0]["best_by"]} | scores
    shared = _shared_folder([run for group in groups for run in group["runs"]])
    # A part's setting that one run leaves at none, and another run's part lacks, would fill a column with "none".
    varied = [key for key in groups[0]["settings"] if any(as_text(each["settings"][key]) != "none" for each in groups)]
    rows = []
    for group in groups:
        names = "\n".join(run.removeprefix(f"{shared}/") if shared else run for run in group["runs"])
        settings, seeds = [as_text(group["settings"][key]) for key in varied], len(set(group["seeds"]))
        results = [_with_spread(group[name], group[f"{name}_std"]) for name in scores]
        rows.append(
            [*settings, seeds, *results, f"{group['parameters']:,}", f"{group['tokens_per_second']:,.0f}", names]
        )
    keys = short_keys(varied).values()
    titles = [*keys, "seeds", *scores.values(), "parameters", "median tokens/s", "runs"]
    show_table(titles, rows, shared and f"Runs in the directory {shared}:")


def _shared_folder(runs: Sequence[str]) -> str:
    folders = {run.rpartition("/")[0] for run in runs}
    return folders.pop() if len(folders) == 1 else ""


def _with_spread(mean: float | None, spread: float | None) -> str:
    if mean is None:
        return ""
    return f"{mean:.4f}" if spread is None else f"{mean:.4f} ± {spread:.4f}"
