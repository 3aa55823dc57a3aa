"""Time compiling, training, decoding or encoding, alone or against other libraries (peers) such as PyTorch."""

import argparse
import json
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from train.bench.shapes import DECODERS, ENCODER, EXPERT_SHAPES, OTHER_SHAPES, SHAPES
from train.cli import options
from train.cli.help import with_examples
from train.terminal import say, show
from train.tools.plots import check_plot
from transformer.errors import UserError
from transformer.settings import warn_idle

SUITES = {
    "compile": "Time how long a model takes to compile, and what jit gains. For a script of your own, see `profile`.",
    "train": "Time a training step, or a whole training run.",
    "decode": "Time greedy generation and beam search.",
    "encode": "Time sentence embeddings, from text to vectors.",
}


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_subparsers(dest="suite", metavar="SUITE", required=True)
    compiling, training, decoding, encoding = (
        group.add_parser(name, help=summary, description=with_examples(summary, f"bench {name}"))
        for name, summary in SUITES.items()
    )
    text = "the recipe or the model to compile (default: %(default)s)"
    compiling.add_argument("source", nargs="?", default="shakespeare-baseline", metavar="RECIPE|MODEL", help=text)
    text = "also compile models of these depths, as a loop and as a scan; the flag alone skips this (default: 4 12)"
    compiling.add_argument("--depths", nargs="*", type=_count, default=[4, 12], metavar="N", help=text)
    text = "also compile for these sequence lengths"
    compiling.add_argument("--lengths", nargs="*", type=_count, default=[], metavar="N", help=text)
    text = "the workloads to time, which docs/performance.md describes. Any of: %(choices)s (default: small)"
    training.add_argument("--shape", nargs="+", choices=[*SHAPES, *OTHER_SHAPES], metavar="NAME", help=text)
    training.add_argument("--profile", action="store_true", help="also list the slowest kernels of our step")
    text = "time a whole `transformer train RECIPE` process in place of one step"
    training.add_argument("--whole", metavar="RECIPE", help=text)
    text = f"the model that generates (default: {' and '.join(DECODERS)})"
    decoding.add_argument("source", nargs="?", metavar="MODEL", help=text)
    text = "the batch sizes to time (default: 1 and 8, and then 64 replies of mixed lengths)"
    decoding.add_argument("--batch-size", nargs="+", type=_count, metavar="N", help=text)
    text = "the numbers of beams to time (default: 1, and for an encoder-decoder model also 4)"
    decoding.add_argument("--beams", nargs="+", type=_count, metavar="N", help=text)
    text = "the embedding model (default: %(default)s)"
    encoding.add_argument("source", nargs="?", default=ENCODER, metavar="MODEL", help=text)
    for suite in (decoding, encoding):
        narrower = suite.add_mutually_exclusive_group()
        text = "time the model in int8, and compare it with our float32 and with the peers' int8"
        narrower.add_argument("--quantize", choices=["int8"], help=text)
        text = "time the model in this dtype; bfloat16 is compared with our float32 (default: float32)"
        narrower.add_argument("--dtype", choices=["float32", "bfloat16"], help=text)
    for suite in (training, decoding, encoding):
        text = "leave out a peer that takes more than this many seconds to start"
        suite.add_argument("--peer-seconds", type=_count, metavar="N", help=text)
    for suite in (compiling, training):
        suite.add_argument("--data", nargs="+", default=[], metavar="PATH", help="the recipe's training data")
    for suite, rounds in ((compiling, "1"), (training, "9, or 3 with --whole"), (decoding, "9"), (encoding, "9")):
        suite.add_argument(
            "--rounds", type=_count, metavar="N", help=f"how often to time each library (default: {rounds})"
        )
        suite.add_argument("--peers", action="store_true", help="also time the other libraries that are installed")
        suite.add_argument("--plot", type=Path, metavar="FILE", help="also save a chart, such as speed.png")
        options.add_parts(suite)
        options.add_json(suite)


def _note_idle_flags(args: argparse.Namespace) -> None:
    idle: dict[str, str] = {}
    if args.suite == "train" and args.whole:
        given = [name for name in ("shape", "profile", "peer_seconds") if vars(args)[name]]
        idle |= {f"--{name.replace('_', '-')}": "--whole times a recipe's command" for name in given}
    elif args.suite == "train":
        unread = ("parts",) if "classify" in (args.shape or ()) else ("data", "parts")
        given = [name for name in unread if vars(args)[name]]
        idle |= {f"--{name}": "without --whole, a fixed model is timed on random tokens" for name in given}
    warn_idle(idle)


def _measure(args: argparse.Namespace) -> Iterator[list[dict[str, Any]]]:
    """Each race's rows, as soon as it ends."""
    from train.bench import races

    if args.suite == "train" and args.whole:
        yield from races.whole(args.whole, args.data, args.parts, races.Rules(args.rounds or 3, args.peers))
        return
    rules = races.Rules(args.rounds or 9, args.peers, args.peer_seconds, args.suite == "train" and args.profile)
    if args.suite == "train":
        for shape in args.shape or ["small"]:
            if shape == "classify":
                yield from races.classify(args.data, rules)
            elif shape == "grpo":
                yield from races.grpo(rules)
            elif shape in EXPERT_SHAPES:
                yield from races.experts(shape, rules)
            else:
                yield from races.train(shape, rules)
        return
    form = args.quantize or args.dtype or "float32"
    if args.suite == "decode":
        for name in [args.source] if args.source else DECODERS:
            yield from races.decode(name, args.parts, args.batch_size, args.beams, form, rules)
    else:
        yield from races.encode(args.source, args.parts, form, rules)


def _race(args: argparse.Namespace) -> None:
    """A run that fails or is interrupted has printed its races so far, and still gives their JSON and picture."""
    from train.bench.harness import machine
    from train.bench.report import plot_rows, print_rows

    rows = []
    try:
        for race in _measure(args):
            rows += race
            if not args.json:
                print_rows(race, machine())
    finally:
        if rows and args.json:
            show(json.dumps(machine() | {"results": rows}))
        if rows and args.plot:
            plot_rows(rows, args.plot)


def _compile(args: argparse.Namespace) -> None:
    """An interrupted run has printed its rows, and still gives its JSON and its picture."""
    from train.bench import compile_report, compiling
    from train.bench.harness import machine
    from train.bench.report import describe_machine

    rows, tell = [], say if args.json else show
    sweeps = args.depths, args.lengths
    tell(compile_report.HEADING)
    try:
        for row in compiling.measure_all(args.source, args.data, args.parts, *sweeps, args.rounds or 1, args.peers):
            rows.append(row)
            tell(compile_report.line(row))
    finally:
        if rows:
            tell(describe_machine(machine(), rows[0]["device"]))
            if args.json:
                show(json.dumps(machine() | {"results": rows}))
            if args.plot:
                compile_report.plot(rows, args.source, machine(), args.plot)


def run(args: argparse.Namespace) -> None:
    if args.suite == "compile" and args.source.endswith(".py") and not Path(args.source).is_dir():
        command = f"transformer profile {shlex.quote(args.source)}"
        raise UserError(f"`bench compile` takes a recipe or a model. For a script of your own, run `{command}`.")
    if args.plot:
        check_plot(args.plot)
    _note_idle_flags(args)
    if args.suite == "compile":
        _compile(args)
    else:
        _race(args)
