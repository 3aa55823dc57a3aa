"""Train one run for each combination of some settings, and compare them. The same command resumes a sweep."""

import argparse
import importlib.util
import itertools
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any
from urllib.parse import quote

from train.cli import compare, options
from train.cli.help import Parser
from train.recipe.reading import find_recipe, read_typed
from train.recipe.schema import Recipe
from train.terminal import say
from train.tools.plots import check_plot
from transformer.errors import UserError

MOST_RUNS = 1000
LISTS = ("data", "val_data", "mix")  # one value of these may have several items, with commas between
STOPS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def arguments(parser: Parser) -> None:
    text = "a recipe key and its values, as in --vary seed 0 1 2; repeat it for a grid"
    parser.add_argument("--vary", nargs="+", action="append", required=True, metavar=("KEY", "VALUE"), help=text)
    parser.add_argument(
        "--plot", type=Path, metavar="FILE", help="where to draw the loss curves (default: curves.png in --out)"
    )
    options.add_json(parser)
    options.add_recipe(parser)


def _combinations(args: argparse.Namespace) -> list[dict[str, str]]:
    varied: dict[str, list[str]] = {}
    for spelling, *values in args.vary:
        key = spelling.lower().replace("-", "_")
        if not values or len(set(values)) < len(values):
            raise UserError(
                f"--vary takes a key and different values, as in --vary seed 0 1 2. Got {spelling} {values}."
            )
        if key == "out" or key in varied or key in options.typed_settings(args):
            raise UserError(f"{key} is set twice. Give each setting once, in --vary or as a flag. out cannot vary.")
        varied[key] = values
    grid = list(itertools.islice(itertools.product(*varied.values()), MOST_RUNS + 1))
    if len(grid) > MOST_RUNS:
        raise UserError(f"A sweep has at most {MOST_RUNS:,} runs. Vary fewer settings.")
    return [dict(zip(varied, values, strict=True)) for values in grid]


def _folder_name(changes: dict[str, str]) -> str:
    """It depends on no other run, so a sweep may grow."""
    return ",".join(f"{key}={quote(value, safe='')}" for key, value in sorted(changes.items()))


def _train(args: argparse.Namespace, settings: dict[str, Any]) -> int:
    """In a process of its own, since some settings hold for a whole process. A stop lets it save."""
    program = f"from {__package__}.tethered import main; main()"  # a user's train.py may have changed our name
    words = [sys.executable, "-P", "-c", program, "train", *filter(None, [args.recipe])]
    words += [f"--parts={path}" for path in args.parts]
    words += [f"--reward={args.reward}"] if args.reward else []
    for key, value in settings.items():
        words += [f"--{key.replace('_', '-')}={item}" for item in (value if isinstance(value, list) else [value])]
    stops: list[int] = []
    # In a group of its own, it hears a Ctrl-C only once: from here.
    with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, process_group=0) as process:

        def pass_on(number: int, frame: Any) -> None:
            stops.append(number)
            process.send_signal(number)

        before = {number: signal.signal(number, pass_on) for number in STOPS}
        try:
            status = process.wait()
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
    return 128 + stops[0] if stops else status


def run(args: argparse.Namespace) -> int:
    from transformer.storage.bucket import is_url
    from transformer.storage.files import any_path

    varies_init = any(key.lower() == "init" for key, *_ in args.vary)
    source, runs = args.recipe or ("finetune" if varies_init else options.recipe_name(args)), {}
    root = options.typed_settings(args).get("out") or f"runs/{find_recipe(source).stem}-sweep"
    for changes in _combinations(args):
        listed = {key: value.split(",") if key in LISTS else value for key, value in changes.items()}
        folder = str(any_path(root) / _folder_name(changes))
        runs[folder] = options.typed_settings(args) | listed | {"out": folder}
        read_typed(Recipe, source, runs[folder])  # a mistake in the last run need not wait for the first
    if args.plot:
        check_plot(args.plot)

    finished = []
    for number, (folder, settings) in enumerate(runs.items(), 1):
        say(f"\nRun {number} of {len(runs)}: {folder}")
        status = _train(args, settings)
        if status - 128 in STOPS:
            say("The sweep has stopped. Run the same command again to resume.")
            return status
        if status == 0:
            finished.append(folder)
    plot = args.plot
    if plot is None and not is_url(root):
        plot = Path(root, "curves.png")
        if importlib.util.find_spec("matplotlib") is None:
            plot = None
            say("note: For a plot too, pip install matplotlib.")
    if finished:
        if plot is not None and not args.plot:
            plot.unlink(missing_ok=True)  # it belongs to the sweep's folder, as its runs do
        compare.report(finished, plot, args.json)
        if plot is not None:
            say(f"Drew {plot}")
    if failed := [folder for folder in runs if folder not in finished]:
        raise UserError(
            f"{len(failed)} of {len(runs)} runs failed. The comparison leaves out {', '.join(failed)}. See above."
        )
    return 0
