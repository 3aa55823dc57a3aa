"""Continue a prompt, or answer it as a chat."""

import argparse
import dataclasses
import json
import warnings
from typing import TYPE_CHECKING

from train.cli import options
from train.terminal import show
from transformer.settings import warn_idle

if TYPE_CHECKING:
    from transformer.text.tokenizer import Tokenizer


def arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    parser.add_argument("--prompt", action="append", required=True, metavar="TEXT", help="repeat it for a batch")
    parser.add_argument("--max-new-tokens", type=int, metavar="N", help="default: 128, or what fits the context")
    parser.add_argument("--temperature", type=float, default=1.0, metavar="X", help="default: 1; 0 is greedy")
    parser.add_argument("--top-k", type=int, metavar="N", help="sample among the N likeliest tokens")
    parser.add_argument("--top-p", type=float, metavar="X", help="sample among the likeliest that sum to X")
    parser.add_argument("--seed", type=int, metavar="N", help="default: 0")
    parser.add_argument("--stop", action="append", metavar="TEXT", help="end before this text; may be repeated")
    parser.add_argument("--chat", action="store_true", help="wrap the prompt in the model's chat template")
    parser.add_argument("--slide", action="store_true", help="when the context is full, forget its older half")
    parser.add_argument("--json", action="store_true", help="print text, tokens and stop_reason, a line per prompt")


def _note_idle_flags(args: argparse.Namespace) -> None:
    if args.temperature == 0:
        sampling = {"--top-k": args.top_k, "--top-p": args.top_p, "--seed": args.seed}
        given = [flag for flag, value in sampling.items() if value is not None]
        warn_idle(dict.fromkeys(given, "--temperature 0 takes the likeliest token"))
    typed = options.typed_settings(args)
    if "cpu_devices" in typed and not any(key.startswith("mesh.") for key in typed):
        warn_idle({"--cpu-devices": "without a --mesh flag, generate uses one device"})


def _note_last_space(prompts: list[str], tokenizer: "Tokenizer") -> None:
    """A model has seen the space as part of the next word's token, so it seldom writes a word after it."""
    from transformer.text.joins import encode_joins

    spaced = [prompt for prompt in prompts if prompt.endswith(" ") and prompt.strip()]
    joins = encode_joins([(prompt, "the") for prompt in spaced], tokenizer.encode_batch)
    if [context for context, _ in joins] != tokenizer.encode_batch(spaced):
        warnings.warn(
            "The prompt ends in a space, which this tokenizer joins to the next word. "
            "Leave it out, and the model will write it.",
            stacklevel=2,
        )


def run(args: argparse.Namespace) -> None:
    from train.data.special import note_typed_token

    _note_idle_flags(args)
    model = options.load_model(args)
    if model.tokenizer is not None and not args.chat:
        for prompt in args.prompt:
            model.tokenizer.check_characters(prompt)
        note_typed_token(args.prompt, model.tokenizer)
        _note_last_space(args.prompt, model.tokenizer)
    names = ("max_new_tokens", "temperature", "top_k", "top_p", "seed", "stop", "chat", "slide")
    settings = {name: getattr(args, name) for name in names if getattr(args, name) is not None}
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
