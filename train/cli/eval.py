"""Measure loss, perplexity and bits per byte on a file, or accuracy on last words."""

import argparse
import dataclasses
import json
import warnings

from train.cli import options
from train.terminal import show
from transformer.settings import warn_idle


def arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    options.add_settings(parser, ("data", *options.READING), required=["data"])
    parser.add_argument("--window", type=int, metavar="N", help="tokens of context; default: the model's, up to 1,024")
    parser.add_argument("--stride", type=int, metavar="N", help="tokens between windows; default: half a window")
    parser.add_argument("--last-word", action="store_true", help="predict each record's last word, as in LAMBADA")
    options.add_json(parser)


def _note_idle_flags(args: argparse.Namespace, parse_special: bool) -> None:
    given = {"--window": args.window is not None, "--stride": args.stride is not None, "--parse-special": parse_special}
    warn_idle({flag: "--last-word reads each text whole, and as plain text" for flag in given if given[flag]})


def run(args: argparse.Namespace) -> None:
    from train.data.corpus import Source
    from train.data.records import reading_of
    from train.data.texts import read_texts
    from train.tools.eval_reading import reading_for
    from train.tools.evaluate import evaluate, last_word

    chosen = options.settings(args)
    reading, typed = reading_of(chosen), set(options.typed_settings(args))
    if args.last_word:
        _note_idle_flags(args, chosen.parse_special)
        reading = dataclasses.replace(reading, parse_special=False)
        texts = read_texts(chosen.data, reading_for(args.model, chosen.data, reading, typed | {"parse_special"}))
        result = last_word(options.load_model(args), texts)
    else:
        source = Source(chosen.data, reading_for(args.model, chosen.data, reading, typed))
        result = evaluate(options.load_model(args), source, args.window, args.stride, chosen.mesh)
        if args.stride not in (None, result["stride"]):
            warnings.warn(f"--stride is cut to {result['stride']}, for the tokenizer's own tokens.", stacklevel=2)
    lines = (
        f"{name:<14}{value:{',' if isinstance(value, int) else '.4f'}}"
        for name, value in result.items()
        if value is not None
    )
    show(json.dumps(result) if args.json else "\n".join(lines))
