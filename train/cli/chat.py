"""Chat with a model in the terminal."""

import argparse
import contextlib
import io
import signal
import sys
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING

from train.cli import generate, options
from train.terminal import say, show
from transformer.errors import UserError

if TYPE_CHECKING:
    from transformer.inference.conversation import Conversation

SETTINGS = (
    *("max_new_tokens", "stop", "repetition_penalty", "folder_settings"),
    *("temperature", "top_k", "top_p", "min_p", "seed"),
)


def arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    parser.add_argument("--system", metavar="TEXT", help="the system prompt (default: the chat template's own)")
    text = "the most tokens in each reply (default: 512, or what fits the context)"
    parser.add_argument("--max-new-tokens", type=int, metavar="N", help=text)
    parser.add_argument("--stop", action="append", metavar="TEXT", help="end a reply before this text; repeatable")
    parser.add_argument("--repetition-penalty", type=float, metavar="X", help=generate.REPETITION_HELP)
    generate.add_template_variables(parser)
    generate.add_sampling(parser)


def _note(message: str) -> None:
    """Unlike a warning, it is said each time."""
    say(f"note: {message}")


def _show_reply(conversation: "Conversation", text: str, stopped: threading.Event) -> None:
    with contextlib.closing(conversation.reply(text)) as pieces:
        for piece in pieces:
            show(piece, end="")
            if stopped.is_set():
                break
    show("")
    if conversation.was_cut:
        _note("The reply was cut short by --max-new-tokens or by the model's context.")


@contextlib.contextmanager
def _stoppable() -> Iterator[threading.Event]:
    """Ctrl-C sets the event, so that a reply stops between two tokens with its cache whole. A second one leaves."""
    stopped = threading.Event()

    def stop(*_: object) -> None:
        if stopped.is_set():
            raise KeyboardInterrupt
        stopped.set()

    earlier = signal.signal(signal.SIGINT, stop)
    try:
        yield stopped
    finally:
        signal.signal(signal.SIGINT, earlier)


def _ask() -> str:
    if sys.stdout.isatty():
        return input("\n> ")
    print("> ", end="", file=sys.stderr, flush=True)  # the replies are going to a file
    return input()


def _at_terminal(conversation: "Conversation") -> None:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  (gives `input` line editing and a history)

    say("Ctrl-C stops a reply, and Ctrl-D leaves.")
    while True:
        try:
            text = _ask()
        except EOFError:
            say("")
            return
        if not text.strip():
            continue
        try:
            with _stoppable() as stopped:
                _show_reply(conversation, text, stopped)
        except UserError as error:  # one bad message must not lose the conversation
            _note(str(error))


def _from_pipe(conversation: "Conversation") -> None:
    for number, line in enumerate(sys.stdin, 1):
        text = line.removeprefix("\ufeff").rstrip("\r\n")
        if not text.strip():
            continue
        if any("\udc80" <= character <= "\udcff" for character in text):
            raise UserError(f"Line {number} of the input is not {sys.stdin.encoding} text. Save it as that.")
        try:
            _show_reply(conversation, text, threading.Event())
        except UserError as error:
            raise UserError(f"Line {number} of the input: {error}") from None


def run(args: argparse.Namespace) -> None:
    from transformer.inference.conversation import Conversation

    generate.note_idle_sampling(args)
    generate.note_idle_devices(args)
    model = options.load_model(args)
    given = {name: getattr(args, name) for name in SETTINGS if getattr(args, name) is not None}
    conversation = Conversation(model.decoder(**given), args.system, _note, **generate.template_variables(args))
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="surrogateescape")  # a stray byte then gets a message
    if sys.stdin.isatty():
        _at_terminal(conversation)
    else:
        _from_pipe(conversation)
