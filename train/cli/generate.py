"""Continue a prompt, answer it as a chat, or write a source's target; or do so for each input in a file."""

import argparse
import contextlib
import dataclasses
import json
import warnings
from typing import TYPE_CHECKING, Any

from train.cli import options
from train.terminal import say, show
from transformer.errors import UserError
from transformer.settings import warn_idle

if TYPE_CHECKING:
    from transformer.inference.completions import Completion
    from transformer.model import Model
    from transformer.text.tokenizer import Tokenizer

READING = ("text_field", "encoding", "data_format")
SETTINGS = (
    *("max_new_tokens", "temperature", "top_k", "top_p", "min_p", "seed", "stop", "chat", "slide", "folder_settings"),
    *("beams", "length_penalty", "early_stopping"),
    *("repetition_penalty", "no_repeat_ngram_size", "min_new_tokens", "first_tokens", "last_token"),
)
EARLY_STOPPING = {"true": True, "false": False, "never": "never"}
LINE_BREAKS = {ord(mark): ascii(mark).strip("'") for mark in "\n\r\v\f\x1c\x1d\x1e\x85\u2028\u2029"}


def arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    parser.add_argument("--prompt", action="append", metavar="TEXT", help="repeat it for a batch")
    parser.add_argument(
        "--data",
        nargs="+",
        action="extend",
        dest="set:data",
        default=argparse.SUPPRESS,
        metavar="PATH",
        help="instead, files with a prompt in each line or record",
    )
    options.add_settings(parser, READING)
    parser.add_argument("--out", metavar="FILE", help="a new file for a line per result; JSON if it is FILE.jsonl")
    parser.add_argument("--json", action="store_true", help="print text, tokens and stop_reason, a line per prompt")
    parser.add_argument("--max-new-tokens", type=int, metavar="N", help="default: 128, or what fits the context")
    parser.add_argument("--stop", action="append", metavar="TEXT", help="end before this text; may be repeated")
    text = "wrap the prompt in the model's chat template; default: if it is from a run on chats"
    parser.add_argument("--chat", action=argparse.BooleanOptionalAction, help=text)
    parser.add_argument("--slide", action="store_true", help="when the context is full, forget its older half")

    add_sampling(parser)

    group = parser.add_argument_group("beam search")
    group.add_argument("--beams", type=int, metavar="N", help="search with N beams instead of sampling")
    group.add_argument("--length-penalty", type=float, metavar="X", help="default: 1; more favours longer texts")
    group.add_argument(
        "--early-stopping", nargs="?", const="true", choices=EARLY_STOPPING, help="stop once N texts have ended"
    )

    group = parser.add_argument_group("rules, for both")
    group.add_argument("--repetition-penalty", type=float, metavar="X", help="above 1, seen tokens are less likely")
    group.add_argument("--no-repeat-ngram-size", type=int, metavar="N", help="no N tokens in a row come twice")
    group.add_argument("--min-new-tokens", type=int, metavar="N", help="no end token before that many")
    group.add_argument("--first-tokens", type=int, nargs="+", metavar="ID", help="the reply begins with these")
    group.add_argument("--last-token", type=int, metavar="ID", help="a reply that reaches its limit ends with this")


def add_sampling(parser: argparse.ArgumentParser) -> None:
    text = "take what no flag sets from generation_config.json; default: yes, but our own language models sample"
    parser.add_argument("--folder-settings", action=argparse.BooleanOptionalAction, help=text)
    group = parser.add_argument_group("sampling")
    group.add_argument(
        "--temperature", type=float, metavar="X", help="0 draws nothing at random; default: the model's own, or 1"
    )
    group.add_argument("--top-k", type=int, metavar="N", help="sample among the N likeliest tokens")
    group.add_argument("--top-p", type=float, metavar="X", help="sample among the likeliest that sum to X")
    group.add_argument("--min-p", type=float, metavar="X", help="sample among those with X of the likeliest's chance")
    group.add_argument("--seed", type=int, metavar="N", help="default: 0")


def note_idle_sampling(args: argparse.Namespace) -> None:
    if args.temperature == 0:
        sampling = {"--top-k": args.top_k, "--top-p": args.top_p, "--min-p": args.min_p, "--seed": args.seed}
        given = [flag for flag, value in sampling.items() if value is not None]
        warn_idle(dict.fromkeys(given, "--temperature 0 takes the likeliest token"))


def note_idle_devices(args: argparse.Namespace) -> None:
    typed = options.typed_settings(args)
    if "cpu_devices" in typed and not any(key.startswith("mesh.") for key in typed):
        warn_idle({"--cpu-devices": f"without a --mesh flag, {args.command} uses one device"})


def _check_flags(args: argparse.Namespace) -> None:
    typed = options.typed_settings(args)
    if ("data" in typed) == (args.prompt is not None):
        raise UserError("Give --prompt TEXT or --data FILE, one and not both.")
    if args.prompt is not None:
        warn_idle({f"--{key.replace('_', '-')}": "it is for --data" for key in READING if key in typed})
    if (args.beams or 1) > 1:
        warn_idle({} if args.seed is None else {"--seed": "a beam search draws nothing"})
    else:
        note_idle_sampling(args)
    note_idle_devices(args)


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


def _read(args: argparse.Namespace) -> list[str]:
    from train.data.prompts import field_of_run, read_prompts
    from train.data.records import reading_of

    if args.prompt is not None:
        return args.prompt
    chosen = options.settings(args)
    return read_prompts(chosen.data, reading_of(chosen), field_of_run(args.model))


def _load(args: argparse.Namespace, prompts: list[str]) -> "Model":
    from train.data.special import note_typed_token

    model = options.load_model(args)
    if args.chat is None:
        args.chat = bool(model.details.get("chats"))
        if not args.chat and model.tokenizer is not None and model.tokenizer.settings.get("chat_template"):
            say("note: This model has a chat template, and the prompt is read as raw text. For an answer, add --chat.")
    if model.tokenizer is not None and not args.chat:
        for prompt in prompts:
            model.tokenizer.check_characters(prompt)
        note_typed_token(prompts, model.tokenizer)
        if not model.config.encoder_layers:
            _note_last_space(prompts, model.tokenizer)
    return model


def _settings(args: argparse.Namespace) -> dict[str, Any]:
    given = vars(args) | {"early_stopping": EARLY_STOPPING.get(args.early_stopping)}
    return {name: given[name] for name in SETTINGS if given[name] is not None}


def _complete(model: "Model", prompts: list[str], args: argparse.Namespace) -> list["Completion"]:
    """A file's blank input gets an empty result. Another stands in for it, so that the rest keep their numbers."""
    from transformer.inference.completions import Completion

    blank = set() if args.prompt else {index for index, prompt in enumerate(prompts) if not prompt.strip()}
    if blank:
        message = f"{len(blank):,} inputs are blank and get an empty result; the first is input {min(blank) + 1}."
        warnings.warn(message, stacklevel=2)
    stand_in = min((prompt for index, prompt in enumerate(prompts) if index not in blank), key=len)
    filled = [stand_in if index in blank else prompt for index, prompt in enumerate(prompts)]
    completions = model.generate(filled, **_settings(args))
    if args.max_new_tokens is None and (cut := sum(result.stop_reason == "length" for result in completions)):
        say(f"note: {cut:,} of {len(completions):,} replies did not end by themselves. Raise --max-new-tokens.")
    return [Completion("", [], "eos") if index in blank else result for index, result in enumerate(completions)]


def _lines(completions: list["Completion"], as_json: bool) -> list[str]:
    """Exactly one for each result."""
    if as_json:
        return [json.dumps(dataclasses.asdict(completion)) for completion in completions]
    lines = [completion.text.translate(LINE_BREAKS) for completion in completions]
    if changed := sum(line != completion.text for line, completion in zip(lines, completions, strict=True)):
        warnings.warn(
            f"{changed:,} results have line breaks, written as \\n. --json keeps the text exact.", stacklevel=2
        )
    return lines


def _show_for_reading(model: "Model", prompts: list[str], args: argparse.Namespace) -> None:
    """A continuation follows its prompt, and a single one appears as it is written."""
    continues = not args.chat and not model.config.encoder_layers
    if len(prompts) == 1:
        pieces = model.stream(prompts[0], **_settings(args))
        show(prompts[0] if continues else "", end="")
        for piece in pieces:
            show(piece, end="")
        show("")
        return
    for number, (prompt, completion) in enumerate(zip(prompts, _complete(model, prompts, args), strict=True)):
        show("\n" * (number > 0) + (prompt if continues else "") + completion.text)


def run(args: argparse.Namespace) -> None:
    from transformer.storage.files import local_path, new_file

    _check_flags(args)
    out = None if args.out is None else local_path(args.out)
    as_json = args.json or (out is not None and out.suffix.lower() == ".jsonl")
    with contextlib.nullcontext() if out is None else new_file(out) as file:
        prompts = _read(args)
        model = _load(args, prompts)
        if args.prompt and file is None and not as_json:
            _show_for_reading(model, prompts, args)
            return
        lines = _lines(_complete(model, prompts, args), as_json)
        if file is not None:
            file.writelines(f"{line}\n".encode() for line in lines)
    show("\n".join(lines) if out is None else f"{out}: {len(lines):,} results")
