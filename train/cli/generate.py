"""Generate text from a prompt, or from each prompt in a file."""

import argparse
import contextlib
import dataclasses
import itertools
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from train.cli import options
from train.terminal import say, show
from transformer.errors import UserError
from transformer.plurals import counted
from transformer.settings import warn_idle

if TYPE_CHECKING:
    from train.data.read import Source
    from train.data.record import Record
    from transformer.inference.completions import Completion
    from transformer.model import Model

    Result = tuple[Record, Completion]

READING = ("text_field", "encoding", "data_format", "sheet")
RESULT = ("text", "tokens", "stop_reason")
SETTINGS = (
    *("max_new_tokens", "temperature", "top_k", "top_p", "min_p", "seed", "stop", "chat", "slide", "folder_settings"),
    *("beams", "length_penalty", "early_stopping"),
    *("repetition_penalty", "no_repeat_ngram_size", "min_new_tokens", "first_tokens", "last_token"),
)
REPETITION_HELP = "above 1, tokens that have already appeared become less likely (default: the model's, or 1)"
EARLY_STOPPING = {"true": True, "false": False, "never": "never"}
LINE_BREAKS = {ord(mark): ascii(mark).strip("'") for mark in "\n\r\v\f\x1c\x1d\x1e\x85\u2028\u2029"}


def arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    add = parser.add_argument
    add("--prompt", action="append", metavar="TEXT", help="the text to continue or answer; repeat the flag for a batch")
    text = "files with a prompt in each line or record, in place of --prompt"
    add("--data", nargs="+", action="extend", dest="set:data", default=argparse.SUPPRESS, metavar="PATH", help=text)
    add("--out", metavar="FILE", help="a new .jsonl, .json, .csv, .tsv or text file for the results (default: print)")
    add("--json", action="store_true", help="print each result, with its record, as a line of JSON")
    text = "the most tokens to generate (default: 128, or what fits the context)"
    add("--max-new-tokens", type=int, metavar="N", help=text)
    add("--stop", action="append", metavar="TEXT", help="stop before this text; repeatable")
    text = "wrap the prompt in the model's chat template (default: only for a run that was trained on chats)"
    add("--chat", action=argparse.BooleanOptionalAction, help=text)
    add("--slide", action="store_true", help="when the context is full, drop its older half and go on")
    add_template_variables(parser)
    add_sampling(parser)

    add = parser.add_argument_group("beam search").add_argument
    add("--beams", type=int, metavar="N", help="search with N beams instead of sampling (default: the model's, or 1)")
    add("--length-penalty", type=float, metavar="X", help="a higher value favours longer texts (default: 1)")
    text = "true stops as soon as there is a finished text for each beam (default: false)"
    add("--early-stopping", nargs="?", const="true", choices=EARLY_STOPPING, help=text)

    add = parser.add_argument_group("constraints on sampling and beam search").add_argument
    add("--repetition-penalty", type=float, metavar="X", help=REPETITION_HELP)
    add("--no-repeat-ngram-size", type=int, metavar="N", help="never repeat a sequence of N tokens")
    add("--min-new-tokens", type=int, metavar="N", help="forbid the end token until N tokens have been generated")
    add("--first-tokens", type=int, nargs="+", metavar="ID", help="force the reply to begin with these token ids")
    add("--last-token", type=int, metavar="ID", help="force a reply that reaches its limit to end with this token id")
    options.add_settings(parser.add_argument_group("reading --data"), READING)


def add_template_variables(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--tools", metavar="FILE.json", help="a list of JSON schemas of tools that the model may call")
    text = "turn a reasoning model's thinking on or off (default: as its chat template has it)"
    parser.add_argument("--enable-thinking", action=argparse.BooleanOptionalAction, help=text)


def add_sampling(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("sampling").add_argument
    text = "0 is greedy decoding (default: 1 for a decoder trained here; other models follow their own settings)"
    add("--temperature", type=float, metavar="X", help=text)
    add("--top-k", type=int, metavar="N", help="sample from the N likeliest tokens only")
    add("--top-p", type=float, metavar="X", help="sample from the likeliest tokens whose probabilities sum to X")
    add("--min-p", type=float, metavar="X", help="sample from tokens at least X times as likely as the likeliest")
    add("--seed", type=int, metavar="N", help="the random seed (default: 0)")
    text = "use the model's generation_config.json for what the flags leave out (default: on for imported models)"
    add("--folder-settings", action=argparse.BooleanOptionalAction, help=text)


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
        raise UserError("Give either --prompt TEXT or --data FILE.")
    if args.prompt is not None:
        warn_idle({f"--{key.replace('_', '-')}": "it is for --data" for key in READING if key in typed})
    if (args.beams or 1) > 1:
        warn_idle({} if args.seed is None else {"--seed": "beam search does not sample"})
    else:
        note_idle_sampling(args)
    note_idle_devices(args)


def template_variables(args: argparse.Namespace) -> dict[str, Any]:
    from transformer.storage.files import local_path, read_json

    tools = None if args.tools is None else read_json(local_path(args.tools), list)
    return {"tools": tools, "enable_thinking": args.enable_thinking}


def _settings(args: argparse.Namespace, model: "Model") -> dict[str, Any]:
    """The arguments of `Model.generate`."""
    given = {name: getattr(args, name) for name in SETTINGS} | template_variables(args)
    given["early_stopping"] = EARLY_STOPPING.get(args.early_stopping)
    if args.chat is None and (model.details.get("chats") or args.tools or args.enable_thinking is not None):
        given["chat"] = True
    return {name: value for name, value in given.items() if value is not None}


def _hint_at_chat(model: "Model", settings: dict[str, Any]) -> None:
    from transformer.text.tokenizer import has_template

    if "chat" not in settings and has_template(model.tokenizer):
        say("note: This model has a chat template, and the prompt is read as raw text. For an answer, add --chat.")


def _answer_prompts(args: argparse.Namespace, model: "Model", is_for_reading: bool) -> Iterator["Result"]:
    """For reading, a continuation follows its prompt, and a single one appears as it is written."""
    from train.data.record import Record
    from train.tools.generate import check_raw_prompts

    settings, prompts = _settings(args, model), args.prompt
    _hint_at_chat(model, settings)
    if not settings.get("chat"):
        check_raw_prompts(model, prompts)
    continues = not settings.get("chat") and not model.config.encoder_layers
    if is_for_reading and len(prompts) == 1:
        pieces = model.stream(prompts[0], **settings)
        for piece in itertools.chain([prompts[0] if continues else ""], pieces, ["\n"]):
            show(piece, end="")
        return
    completions = model.generate(prompts, **settings)
    if args.max_new_tokens is None and (cut := sum(each.stop_reason == "length" for each in completions)):
        say(f"note: The token limit cut {cut:,} of {counted(len(completions), '{} replies')}. Raise --max-new-tokens.")
    for number, (prompt, completion) in enumerate(zip(prompts, completions, strict=True)):
        if is_for_reading:
            show("\n" * (number > 0) + (prompt if continues else "") + completion.text)
        else:
            yield Record({}, f"prompt {number + 1}"), completion


def _answer_records(args: argparse.Namespace, source: "Source") -> tuple[list[str], Iterator["Result"]]:
    """The file is read twice, so that a fault in its last line shows before the model is loaded."""
    from train.data.documents import read_prompts
    from train.tools.generate import complete
    from train.tools.record_files import columns_of
    from transformer.text.tokenizer import has_template

    kinds: set[type] = set()

    def fields() -> Iterator[dict[str, Any]]:
        for record, prompt in read_prompts(source.tables(), has_template=True):
            kinds.update([type(prompt)] if not isinstance(prompt, str) or prompt.strip() else [])
            yield _kept_fields(record)

    columns, total = columns_of(fields())
    if not kinds:
        raise UserError(f"{source.name} holds no text: it is empty, or its text field is.")
    model = options.load_model(args)
    settings = _settings(args, model)
    if str in kinds:
        _hint_at_chat(model, settings)
    prompts = read_prompts(source.tables(), has_template(model.tokenizer) and args.chat is not False)
    return columns, complete(model, prompts, total, settings)


def _kept_fields(record: "Record") -> dict[str, Any]:
    """The result's own fields keep their names, so the record's `text` becomes `input_text`."""
    if record.is_bare and "text" in record.fields:
        return {"prompt": record.fields["text"]}
    return {f"input_{name}" if name in RESULT else name: value for name, value in record.fields.items()}


def _lines(results: Iterable["Result"]) -> Iterator[str]:
    """Exactly one for each result."""
    from train.data.tally import tally

    with tally() as note:
        for record, completion in results:
            if (line := completion.text.translate(LINE_BREAKS)) != completion.text:
                note("{} results have line breaks, written as \\n. --json keeps the text exact", record.where)
            yield line


def run(args: argparse.Namespace) -> None:
    from train.tools import record_files
    from transformer.storage.files import local_path, new_file

    _check_flags(args)
    source, out = (
        None if args.prompt else options.open_source(args, fixed=["parse_special"]),
        args.out and local_path(args.out),
    )
    suffix = out.suffix.lower() if out else ""
    with new_file(out) if out else contextlib.nullcontext() as file:
        if source is None:
            columns: list[str] = []
            results = _answer_prompts(args, options.load_model(args), is_for_reading=not out and not args.json)
        else:
            columns, results = _answer_records(args, source)
        records = (_kept_fields(record) | dataclasses.asdict(completion) for record, completion in results)
        if file is not None and suffix in record_files.SUFFIXES and not (args.json and suffix != ".jsonl"):
            count = record_files.write_records(file, out, [*columns, *RESULT], records, source)
        else:
            count = 0
            for line in map(record_files.as_json, records) if args.json else _lines(results):
                if file is None:
                    show(line)
                else:
                    file.write(f"{line}\n".encode(errors="backslashreplace"))
                count += 1
    if out:
        show(f"{out}: {counted(count, '{} results')}")
