"""Show one forward pass: attention weights, the residual stream and the logit lens."""

import argparse
from pathlib import Path
from typing import Any

from train.cli import options
from train.terminal import say, show
from transformer.errors import UserError


def arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser, devices=False)
    parser.add_argument("text", metavar="TEXT", help="the text to trace; for an encoder-decoder model, the source")
    parser.add_argument(
        "--layer", type=int, default=0, metavar="N", help="the layer to show, from 0; -1 is the last (default: 0)"
    )
    parser.add_argument("--head", type=int, default=0, metavar="N", help="the head to show (default: 0)")
    parser.add_argument(
        "--token",
        type=int,
        metavar="N",
        help="the position of the token to follow (default: the last that is not special, or a reply's last word)",
    )
    parser.add_argument(
        "--compare", metavar="TEXT", help="a second text: show the cosine similarity of the words that both have"
    )
    parser.add_argument(
        "--target", metavar="TEXT", help="encoder-decoder models: the decoder's text (default: its greedy reply)"
    )
    parser.add_argument("--encoder", action="store_true", help="encoder-decoder models: trace the encoder")
    parser.add_argument("--html", type=Path, metavar="FILE", help="also write an interactive page to this new file")


def run(args: argparse.Namespace) -> None:
    from train.data.special import note_typed_token
    from transformer.storage.files import require_new

    if args.html:
        require_new(args.html)
    model = options.load_model(args)
    if model.tokenizer is not None:
        note_typed_token([args.text, args.compare or "", args.target or ""], model.tokenizer)
    if args.encoder and (args.target is not None or not model.config.encoder_layers):
        raise UserError("--encoder is for an encoder-decoder model, and takes no --target.")
    trace: Any = model.trace(args.text, compare=args.compare, target="" if args.encoder else args.target)
    if args.encoder:
        trace = trace.source
    view = {"layer": args.layer, "head": args.head, "token": args.token}
    show(trace.render(**view))
    if args.html:
        trace.save_html(args.html, **view)
        say(f"Wrote {args.html}")
