"""Compare runs, with those that differ only in their seed taken together."""

import argparse
import json
from pathlib import Path

from train.cli import options
from train.terminal import show, show_table


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", metavar="RUN", help="run folders")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw the loss curves")
    options.add_json(parser)


def run(args: argparse.Namespace) -> None:
    from train.tools.compare import compare_runs, plot_runs

    groups = compare_runs(args.runs)
    if args.plot:
        plot_runs(groups, args.plot)
    if args.json:
        show(json.dumps([{key: value for key, value in group.items() if key != "curves"} for group in groups]))
        return
    # Few, short settings get columns. More would squeeze the results out of a terminal.
    inline = all(len(_listed(group["settings"])) <= 40 for group in groups)
    scores = {"val_loss": "validation loss"}
    if "best_by" in groups[0]:
        scores = {"val_metric": groups[0]["best_by"]} | scores
    rows = []
    for group in groups:
        results = [_with_spread(group[name], group[f"{name}_std"]) for name in scores]
        speed, settings = f"{group['tokens_per_second']:,.0f}", group["settings"].values() if inline else ()
        rows.append(
            ["\n".join(group["runs"]), *settings, len(group["seeds"]), *results, f"{group['parameters']:,}", speed]
        )
    names = groups[0]["settings"] if inline else ()
    show_table(["runs", *names, "seeds", *scores.values(), "parameters", "tokens/s"], rows)
    for group in () if inline else groups:
        show(f"{group['runs'][0]}: {_listed(group['settings'])}\n")


def _with_spread(mean: float | None, spread: float | None) -> str:
    if mean is None:
        return ""
    return f"{mean:.4f}" if spread is None else f"{mean:.4f} ± {spread:.4f}"


def _listed(settings: dict[str, object]) -> str:
    return "; ".join(f"{name}={value}" for name, value in settings.items())
