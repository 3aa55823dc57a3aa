"""Write an embedding vector for each line or record of a file."""

import argparse

from train.cli import options
from train.terminal import show
from transformer.plurals import counted


def arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    options.add_data(parser)
    text = "which of a sentence-transformers model's prompts to use, such as query (default: the model's own)"
    parser.add_argument("--prompt-name", metavar="NAME", help=text)
    parser.add_argument(
        "--out", required=True, metavar="FILE.npy", help="a new file, which gets a float32 array of [texts, width]"
    )


def run(args: argparse.Namespace) -> None:
    from train.tools.predict import count_texts, embed
    from transformer.storage.files import local_path, new_file

    source, out = options.open_source(args), local_path(args.out)
    with new_file(out) as file:
        total = count_texts(source)
        width = embed(options.load_model(args), source, total, args.prompt_name, file)
    show(f"{out}: {counted(total, '{} vectors')} of width {width}")
