"""Write a folder that Hugging Face transformers loads. LoRA adapters are merged."""

import argparse

from train.cli import options
from train.terminal import say


def arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser, devices=False)
    parser.add_argument("--out", required=True, metavar="DIR", help="a new or empty folder")
    parser.add_argument("--format", choices=("hf", "orbax"), default="hf", type=str.lower, help="orbax fits any model")


def run(args: argparse.Namespace) -> None:
    from transformer.storage.files import claim_folder, local_path

    with claim_folder(local_path(args.out)):
        options.load_model(args).save(args.out, format=args.format)
    say(f"Wrote {args.out}")
