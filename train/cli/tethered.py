"""The command, in a process that saves and ends when its parent does. The parent holds its standard input open."""

import os
import signal
import sys
import threading

from train.cli import program


def _end_with_parent() -> None:
    while os.read(0, 1):
        pass
    os.kill(os.getpid(), signal.SIGTERM)


def main() -> None:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    sys.exit(program())
