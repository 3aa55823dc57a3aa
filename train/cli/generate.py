"""Continue a prompt, or answer it as a chat."""

import argparse
import dataclasses
import json

from train.cli import options
from train.terminal import show


def arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    parser.add_argument("--prompt", action="append", required=True, metavar="TEXT", help="repeat it for a batch")
    parser.add_argument("--max-new-tokens", type=int, metavar="N", help="default: 128, or what fits the context")
    parser.add_argument("--temperature", type=float, default=1.0, metavar="X", help="default: 1; 0 is greedy")
    parser.add_argument("--top-k", type=int, metavar="N", help="sample among the N likeliest tokens")
    parser.add_argument("--top-p", type=float, metavar="X", help="sample among the likeliest that sum to X")
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="default: 0")
    parser.add_argument("--stop", action="append", metavar="TEXT", help="end before this text; may be repeated")
    parser.add_argument("--chat", action="store_true", help="wrap the prompt in the model's chat template")
    parser.add_argument("--slide", action="store_true", help="when the context is full, forget its older half")
    parser.add_argument("--json", action="store_true", help="print text, tokens and stop_reason, a line per prompt")


def run(args: argparse.Namespace) -> None:
    model = options.load_model(args)
    names = ("max_new_tokens", "temperature", "top_k", "top_p", "seed", "stop", "chat", "slide")
    settings = {name: getattr(args, name) for name in names}
    if len(args.prompt) == 1 and not args.json:
        pieces = model.stream(args.prompt[0], **settings)
        show("" if args.chat else args.prompt[0], end="")
        for piece in pieces:
            show(piece, end="")
        show("")
        return
    for number, (prompt, completion) in enumerate(
        zip(args.prompt, model.generate(args.prompt, **settings), strict=True)
    ):
        if args.json:
            show(json.dumps(dataclasses.asdict(completion)))
        else:
            show("\n" * (number > 0) + ("" if args.chat else prompt) + completion.text)
