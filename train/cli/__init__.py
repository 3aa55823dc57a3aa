"""The `transformer` command. Each subcommand is a file with `arguments(parser)` and `run(args)`.

They import JAX inside `run`, so that `--help` and a mistyped flag answer at once.
"""

import argparse
import errno
import gc
import importlib.metadata
import io
import logging
import os
import re
import signal
import sys
import warnings
from collections.abc import Collection, Sequence

from train.cli.help import Parser, short_usage, with_examples
from train.garbage import collect_rarely
from train.recipe.unknown_keys import advise_flag
from train.terminal import WarningPrinter, say
from transformer.errors import UserError
from transformer.foreign_names import GENERATE, LOAD, RECIPE, Table
from transformer.unknown_names import plain_name

COMMANDS = (
    *("train", "sweep", "prepare", "generate", "chat", "predict", "eval"),
    *("embed", "export", "compare", "trace", "plan", "bench", "profile"),
)
NOISY_LOGGERS = ("absl", "asyncio", "gcsfs", "huggingface_hub", "concurrent.futures")  # their errors reach us anyway
MACHINE_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO)


def _version() -> str:
    try:
        return importlib.metadata.version("transformer-jax")
    except importlib.metadata.PackageNotFoundError:
        return "(not installed)"


def make_parser(names: Sequence[str] = COMMANDS) -> tuple[Parser, dict[str, Parser]]:
    parser = Parser(prog="transformer", description=with_examples("Train, run and inspect transformers in JAX."))
    parser.add_argument("--version", action="version", version=f"transformer-jax {_version()}")
    group = parser.add_subparsers(title="commands", dest="command", metavar="COMMAND", required=True)
    commands: dict[str, Parser] = {}
    for name in names:
        module = importlib.import_module(f"{__name__}.{name}")
        description = with_examples(module.__doc__ or "", name)
        command = commands[name] = group.add_parser(name, help=module.__doc__, description=description)
        module.arguments(command)
        command.usage = command.usage or short_usage(command)
        command.set_defaults(run=module.run)
    return parser, commands


def _parse(words: Sequence[str]) -> argparse.Namespace:
    if words and words[0] == "profile":  # a script's own flags must not be respelled, nor its start delayed
        return make_parser(["profile"])[0].parse_args(words)
    parser, commands = make_parser()
    flags = {flag for command in commands.values() for flag in command._option_string_actions}
    args, unknown = parser.parse_known_args([_respelled(word, flags) for word in words or ["--help"]])
    if unknown:
        # A command that was written for another library has many, and each gets its answer.
        wrong = [word.partition("=")[0] for word in unknown if re.match(r"--?[A-Za-z]", word)] or unknown[:1]
        raise UserError("\n".join(_unknown(word, args.command, commands[args.command]) for word in wrong))
    return args


def _respelled(word: str, flags: Collection[str]) -> str:
    """Flags take underscores and capitals, as recipe keys do."""
    flag, sign, rest = word.partition("=")
    plain = flag.lower().replace("_", "-")
    return plain + sign + rest if plain in flags else word


def _unknown(word: str, name: str, command: Parser) -> str:
    known = [plain_name(flag) for flag in command._option_string_actions if flag not in ("-h", "--help")]
    see = f"See `transformer {name} --help{'-all' if command.full_help else ''}`."
    if not word.startswith("-"):
        return f"Unknown argument {word!r}. A text with spaces needs quotes. {see}"
    table: Table = RECIPE
    if not command.full_help:  # it takes no recipe, but shares some of its keys
        table = (*(GENERATE if name in ("generate", "chat") else ()), *LOAD, *(row for row in RECIPE if row.ours))
    return f"Unknown argument {word!r}. {advise_flag(word, known, table, see)}"


def _report_unraisable(report: "sys.UnraisableHookArgs") -> None:
    """When one write of a save fails, Orbax closes its event loop, and each write still on its way complains."""
    if str(report.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(report)


def program() -> int:
    """The command in a process of its own, which need not collect its garbage on the way out."""
    collect_rarely()
    status = main()
    gc.freeze()
    return status


def main(words: Sequence[str] | None = None) -> int:
    """A user's mistake gives one message and status 2. A fault of the machine gives status 1."""
    for noisy in NOISY_LOGGERS:
        logging.getLogger(noisy).setLevel(logging.CRITICAL)
    sys.unraisablehook = _report_unraisable
    if isinstance(sys.stdout, io.TextIOWrapper):  # a narrow locale must not lose a result
        sys.stdout.reconfigure(errors="backslashreplace")
    with warnings.catch_warnings():
        warnings.simplefilter("always", UserWarning)
        warnings.showwarning = WarningPrinter()
        try:
            args = _parse(sys.argv[1:] if words is None else words)
            return args.run(args) or 0
        except UserError as error:
            say(f"error: {error}")
            return 2
        except BrokenPipeError:  # the reader, such as `head`, has seen enough
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 128 + signal.SIGPIPE
        except OSError as error:
            say(f"error: {error.strerror or error}{f': {error.filename}' if error.filename else ''}")
            return 1 if error.errno in MACHINE_FAULTS else 2
        except KeyboardInterrupt:
            say("Interrupted.")
            return 128 + signal.SIGINT
