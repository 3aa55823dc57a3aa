"""Tokenise a corpus once, into shards that `train --data` reads at once."""

import argparse

from train.cli import options
from train.terminal import show
from transformer.errors import UserError


def arguments(parser: argparse.ArgumentParser) -> None:
    options.add_settings(parser, ("data", "tokenizer", *options.READING, "model.vocab_size"), required=["data"])
    parser.add_argument("--out", required=True, metavar="DIR", help="a new folder")
    parser.add_argument("--masked", action="store_true", help="give a new tokenizer the mask token that encoders need")


def run(args: argparse.Namespace) -> None:
    from train.data.corpus import Source, choose_tokenizer
    from train.data.records import reading_of
    from train.data.shards import read_prepared
    from transformer.formats.files import local_path, require_empty

    chosen, out = options.settings(args), local_path(args.out)
    require_empty(out)
    source = Source(chosen.data, reading_of(chosen))
    tokenizer = choose_tokenizer(chosen.tokenizer, [source], chosen.model.vocab_size, args.masked)
    if source.ready is not None or tokenizer is None:
        raise UserError(f"{source.name} is already tokenised. Pass it to `transformer train --data`.")
    source.write(out, tokenizer)
    show(f"{out}: {read_prepared(out)[0].describe()}, vocabulary {tokenizer.vocab_size:,}")
