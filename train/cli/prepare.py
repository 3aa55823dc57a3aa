"""Tokenize a corpus once, so that `train --data` can start on it immediately."""

import argparse
import warnings

from train.cli import options
from train.terminal import show
from transformer.errors import UserError


def arguments(parser: argparse.ArgumentParser) -> None:
    options.add_data(parser)
    options.add_settings(parser, ("tokenizer",))
    text = "the size of a new BPE vocabulary (default: 4096)"
    parser.add_argument(
        "--model.vocab-size", dest="set:model.vocab_size", default=argparse.SUPPRESS, metavar="N", help=text
    )
    parser.add_argument("--out", required=True, metavar="DIR", help="a new directory for the token shards")
    parser.add_argument("--masked", action="store_true", help="add a mask token to a new tokenizer, for an encoder")


def run(args: argparse.Namespace) -> None:
    from train.data.corpus import Corpus
    from train.data.read import Reading, warn_of_choices
    from train.data.token_store import read_prepared
    from train.data.tokenizer_choice import choose_tokenizer
    from train.data.vocabulary import KINDS
    from transformer.storage.files import any_path, claim_folder

    chosen, out = options.settings(args), any_path(args.out)
    kind = (chosen.tokenizer or "char").lower()
    if chosen.model.vocab_size is not None and kind != "bpe":
        warnings.warn("--model.vocab-size has no effect: it sets the size of --tokenizer bpe.", stacklevel=2)
    if args.masked and kind not in KINDS:
        warnings.warn(f"--masked has no effect: {chosen.tokenizer} is used as it is.", stacklevel=2)
    with claim_folder(out):
        source = Corpus(chosen.data, Reading.of(chosen))
        source.in_processes = True
        if not source.is_text:
            raise UserError(f"{source.name} is already tokenised. Pass it to `transformer train --data`.")
        warn_of_choices([source])
        tokenizer = choose_tokenizer(chosen.tokenizer, [source], chosen.model.vocab_size, args.masked)
        assert tokenizer is not None
        source.write(out, tokenizer)
    tokens, _ = read_prepared(out)
    show(f"{out}: {tokens.describe()}, vocabulary {tokenizer.vocab_size:,}")
