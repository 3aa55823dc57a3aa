"""Write one vector for each line or record of a file."""

import argparse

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
    from train.tools.predict import count_texts, embed
    from transformer.storage.files import local_path, new_file

    source, out = options.open_source(args), local_path(args.out)
    with new_file(out) as file:
        total = count_texts(source)
        width = embed(options.load_model(args), source, total, args.prompt_name, file)
    show(f"{out}: {total:,} vectors of width {width}")
