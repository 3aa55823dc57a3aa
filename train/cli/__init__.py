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
import signal
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

from train.garbage import collect_rarely
from train.terminal import WarningPrinter, say
from transformer.errors import UserError, suggest

COMMANDS = (
    *("train", "sweep", "prepare", "generate", "chat", "predict", "eval"),
    *("embed", "export", "compare", "trace", "plan", "bench", "profile"),
)
SHORTHANDS = {"lr": "learning-rate", "wd": "weight-decay", "layers": "num-layers", "heads": "num-heads"}
NOISY_LOGGERS = ("absl", "asyncio", "gcsfs", "huggingface_hub", "concurrent.futures")  # their errors reach us anyway
MACHINE_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO)


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `{self.prog} --help`.")


def _version() -> str:
    try:
        return importlib.metadata.version("transformer-jax")
    except importlib.metadata.PackageNotFoundError:
        return "(not installed)"


def make_parser(names: Sequence[str] = COMMANDS) -> tuple[Parser, dict[str, argparse.ArgumentParser]]:
    parser = Parser(prog="transformer", description="Train, run and inspect transformers in JAX.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"transformer-jax {_version()}")
    group = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    commands: dict[str, argparse.ArgumentParser] = {}
    for name in names:
        module = importlib.import_module(f"train.cli.{name}")
        commands[name] = group.add_parser(name, help=module.__doc__, description=module.__doc__, allow_abbrev=False)
        module.arguments(commands[name])
        if name in ("train", "sweep", "plan"):  # their flags would fill a screen
            commands[name].usage = "%(prog)s [RECIPE] [--KEY VALUE ...]"
        commands[name].set_defaults(run=module.run)
    return parser, commands


def _parse(words: Sequence[str]) -> argparse.Namespace:
    if words and words[0] == "profile":  # a script's own flags must not be respelled, nor its start delayed
        return make_parser(["profile"])[0].parse_args(words)
    parser, commands = make_parser()
    # Flags take underscores and capitals, as recipe keys do.
    flags = {flag for command in commands.values() for flag in command._option_string_actions}
    split = (word.partition("=") for word in words or ["--help"])
    spelled = [
        (plain if (plain := flag.lower().replace("_", "-")) in flags else flag) + sign + rest
        for flag, sign, rest in split
    ]
    args, unknown = parser.parse_known_args(spelled)
    if unknown:
        known = commands[args.command]._option_string_actions
        word = unknown[0].partition("=")[0]
        name = word.lstrip("-").replace("_", "-")
        misplaced = [flag for flag in known if flag.endswith("." + SHORTHANDS.get(name, name))]
        advice = f"Did you mean {misplaced[0]!r}?" if misplaced else suggest(word, known.keys() - {"-h", "--help"})
        raise UserError(
            f"Unknown argument {word!r}. {advice if len(advice) < 80 else f'See `transformer {args.command} --help`.'}"
        )
    return args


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
