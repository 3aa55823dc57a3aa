"""Measure loss, perplexity and bits per byte on a file, or accuracy on last words."""

import argparse
import json

from train.cli import options
from train.terminal import show


def arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    options.add_settings(parser, ("data", *options.READING), required=["data"])
    parser.add_argument("--window", type=int, metavar="N", help="tokens of context; default: the model's, up to 1,024")
    parser.add_argument("--stride", type=int, metavar="N", help="tokens between windows; default: half a window")
    parser.add_argument("--last-word", action="store_true", help="predict each record's last word, as in LAMBADA")
    options.add_json(parser)


def run(args: argparse.Namespace) -> None:
    from train.data.corpus import Source
    from train.data.records import reading_of
    from train.evaluate import evaluate, last_word, read_texts

    chosen = options.settings(args)
    if args.last_word:
        texts = read_texts(chosen.data, reading_of(chosen))
        result = last_word(options.load_model(args), texts)
    else:
        source = Source(chosen.data, reading_of(chosen))
        result = evaluate(options.load_model(args), source, args.window, args.stride, chosen.mesh)
    lines = (
        f"{name:<14}{value:{',' if isinstance(value, int) else '.4f'}}"
        for name, value in result.items()
        if value is not None
    )
    show(json.dumps(result) if args.json else "\n".join(lines))
