"""What `--help` shows: examples first, then the flags in groups. `--help-all` adds those that few people need."""

import argparse
import functools
import textwrap
from collections.abc import Iterable
from typing import Any, NoReturn

from transformer.errors import UserError

SHARED_GROUPS = ("loading the model", "sharding over devices")
EXAMPLES = {
    "": """
        transformer train --data book.txt --out runs/book
        transformer generate runs/book --prompt "Once upon a time"
        transformer train --help
    """,
    "train": """
        transformer train --data book.txt --out runs/book       # a small model from scratch
        transformer train --init HuggingFaceTB/SmolLM2-135M-Instruct --data chats.jsonl --lora-rank 8
        transformer train runs/book                             # resume
    """,
    "sweep": "transformer sweep --data book.txt --vary optimizer.learning-rate 3e-3 1e-2 --vary seed 0 1 2",
    "prepare": "transformer prepare --data corpus/ --tokenizer bpe --model.vocab-size 8192 --out tokens",
    "generate": """
        transformer generate runs/book --prompt "Once upon a time" --temperature 0.8
        transformer generate HuggingFaceTB/SmolLM2-135M-Instruct --chat --data questions.txt --out answers.jsonl
    """,
    "chat": 'transformer chat HuggingFaceTB/SmolLM2-135M-Instruct --system "Answer briefly."',
    "predict": "transformer predict runs/sentiment --data reviews.csv --out labelled.csv",
    "eval": "transformer eval runs/book --data test.txt",
    "embed": "transformer embed sentence-transformers/all-MiniLM-L6-v2 --data texts.txt --out vectors.npy",
    "export": """
        transformer export runs/chat --out my-model
        transformer export runs/chat --adapter --out my-adapter
    """,
    "compare": "transformer compare runs/a runs/b --plot curves.png",
    "trace": 'transformer trace runs/book "The cat sat on the" --html trace.html',
    "plan": """
        transformer plan gpt2-124m
        transformer plan llama-1b --target h100-8 --mesh.fsdp 8
    """,
    "bench": """
        transformer bench compile
        transformer bench decode --help
    """,
    "bench compile": "transformer bench compile openai-community/gpt2 --lengths 64 256 --plot compile.png",
    "bench train": "transformer bench train --shape small medium --peers",
    "bench decode": "transformer bench decode openai-community/gpt2 --batch-size 1 8 --peers",
    "bench encode": "transformer bench encode --quantize int8 --peers",
    "profile": "transformer profile --html compile.html script.py --steps 10",
}


class Formatter(argparse.HelpFormatter):
    """It wraps each paragraph, but leaves an indented one, such as the examples, as it is."""

    def __init__(self, prog: str) -> None:
        super().__init__(prog, max_help_position=32)

    def _fill_text(self, text: str, width: int, indent: str) -> str:
        fill = functools.partial(textwrap.fill, width=width, initial_indent=indent, subsequent_indent=indent)
        return "\n\n".join(
            part if "\n  " in part else fill(part, break_on_hyphens=False) for part in text.split("\n\n")
        )

    def _split_lines(self, text: str, width: int) -> list[str]:
        return textwrap.wrap(text, width, break_on_hyphens=False)  # so that a flag stays in one piece


class Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        settings.setdefault("formatter_class", Formatter)
        settings.setdefault("allow_abbrev", False)
        super().__init__(**settings)
        self.full_help: dict[argparse.Action, str] = {}  # for the flags of which --help-all says more than --help

    def show_only_in_full(self, actions: Iterable[argparse.Action]) -> None:
        for action in actions:
            self.full_help[action], action.help = action.help or "", argparse.SUPPRESS

    def format_help(self) -> str:
        """Groups that many commands share come last, though they are added first."""
        self._action_groups.sort(key=lambda group: group.title in SHARED_GROUPS)
        return super().format_help()

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `{self.prog} --help`.")


class ShowAll(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        assert isinstance(parser, Parser)
        for action, text in parser.full_help.items():
            action.help = text
        parser.epilog = (parser.epilog or "").partition(" `")[0]  # without the pointer to this flag
        parser.print_help()
        parser.exit()


def with_examples(summary: str, command: str = "") -> str:
    lines = textwrap.dedent(EXAMPLES[command]).strip().splitlines()
    return "\n  ".join([f"{summary}\n\nexample{'s' * (len(lines) > 1)}:", *lines])


def short_usage(parser: argparse.ArgumentParser) -> str:
    """The positional arguments, and then only the flags that must be given. argparse's own lists every flag."""
    positional = [action for action in parser._actions if not action.option_strings]
    required = [action for action in parser._actions if action.option_strings and action.required]
    words = ["%(prog)s"]
    for action in (*positional, *required):
        formatter = argparse.HelpFormatter("")
        formatter.add_usage(None, [action], [], prefix="")
        words.append(formatter.format_help().strip())
    return " ".join([*words, "[options]"])
