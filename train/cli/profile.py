"""Run any JAX script, and report where its compile time goes and why it compiles again."""

import argparse
import json
import os
import shlex
import signal
import sys
from pathlib import Path

from train.terminal import say
from transformer.errors import UserError


def _limit(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 0 or more")
    return int(text)


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [--json FILE] [--html FILE] [--max-compiles N] [-m] SCRIPT.py [ARGS ...]"
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the report as JSON, to a new file")
    parser.add_argument("--html", type=Path, metavar="FILE", help="also write a new page with a timeline")
    text = "exit with status 1 if the script compiles more than N programs in all"
    parser.add_argument("--max-compiles", type=_limit, metavar="N", help=text)
    parser.add_argument("-m", dest="is_module", action="store_true", help="SCRIPT is a module, as in `python -m`")
    text = "the script, and its own arguments: all that follows it goes to it unchanged"
    parser.add_argument("script", nargs=argparse.REMAINDER, metavar="SCRIPT.py [ARGS ...]", help=text)


def _check_outputs(paths: list[Path]) -> None:
    """Before the script runs, since that may take hours."""
    from transformer.storage.files import require_new

    if len({path.resolve() for path in paths}) < len(paths):
        raise UserError("--json and --html name the same file. Give each its own.")
    for path in paths:
        require_new(path)
        folder = next(parent for parent in path.absolute().parents if parent.exists())
        if not folder.is_dir() or not os.access(folder, os.W_OK):
            raise UserError(f"{path} cannot be written, because {folder} is not a writable directory.")


def run(args: argparse.Namespace) -> int:
    from transformer.compilation.script import profile_script

    words = args.script[1:] if args.script[:1] == ["--"] else args.script
    if not words:
        raise UserError("Name the script to run: transformer profile SCRIPT.py [ARGS ...]")
    if not args.is_module and not os.path.exists(words[0]):
        raise UserError(f"There is no script {words[0]}. For a module, put -m before its name.")
    if outputs := [path for path in (args.json, args.html) if path]:
        _check_outputs(outputs)
    report, status = profile_script([sys.executable, "-m" if args.is_module else "--", *words], shlex.join(words))
    say(f"\n{report}")
    if args.json:
        from transformer.storage.files import write_new_text

        write_new_text(args.json, json.dumps(report.to_json(), indent=2) + "\n")
    if args.html:
        report.save_html(args.html)
    for path in outputs:
        say(f"Wrote {path}")
    if status < 0:
        say(f"The script was ended by a signal: {signal.strsignal(-status)}.")
        return 128 - status
    if args.max_compiles is not None and report.compiles > args.max_compiles:
        say(f"error: --max-compiles allows {args.max_compiles:,}, and the script compiled {report.compiles:,}.")
        return status or 1
    return status
