"""Write one vector for each line or record of a file."""

import argparse
import dataclasses
import warnings

from train.cli import options
from train.terminal import show


def arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    options.add_settings(parser, ("data", *options.READING), required=["data"])
    parser.add_argument("--prompt-name", metavar="NAME", help="one of a sentence model's prompts, such as query")
    parser.add_argument(
        "--out", required=True, metavar="FILE.npy", help="a new file, for a float32 array [texts, width]"
    )


def run(args: argparse.Namespace) -> None:
    import numpy as np

    from train.data.records import reading_of
    from train.data.texts import read_texts
    from train.tools.eval_reading import reading_for
    from transformer.storage.files import local_path, new_file

    chosen, out = options.settings(args), local_path(args.out)
    if chosen.parse_special:
        warnings.warn("--parse-special has no effect: embed reads a special token as plain text.", stacklevel=2)
    reading = dataclasses.replace(reading_of(chosen), parse_special=False)
    reading = reading_for(args.model, chosen.data, reading, {*options.typed_settings(args), "parse_special"})
    with new_file(out) as file:
        texts = read_texts(chosen.data, reading, keep_blank=True)
        vectors = options.load_model(args).embed(texts, prompt_name=args.prompt_name)
        np.save(file, vectors)
    show(f"{out}: {len(vectors):,} vectors of width {vectors.shape[1]}")
