"""Write one vector for each line or record of a file."""

import argparse

from train.cli import options
from train.terminal import show
from transformer.errors import UserError


def arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    options.add_settings(parser, ("data", *options.READING), required=["data"])
    parser.add_argument(
        "--out", required=True, metavar="FILE.npy", help="a new file, for a float32 array [texts, width]"
    )


def run(args: argparse.Namespace) -> None:
    import numpy as np

    from train.data.records import reading_of
    from train.evaluate import read_texts
    from transformer.formats.files import local_path, replacing

    chosen, out = options.settings(args), local_path(args.out)
    if out.exists():
        raise UserError(f"{out} already exists. Choose a new name; nothing was overwritten.")
    texts = read_texts(chosen.data, reading_of(chosen))
    out.parent.mkdir(parents=True, exist_ok=True)
    with replacing(out) as file:
        vectors = options.load_model(args).embed(texts)
        np.save(file, vectors)
    show(f"{out}: {len(vectors):,} vectors of width {vectors.shape[1]}")
