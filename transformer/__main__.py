"""`python -m transformer`: the command, also in a directory that has a train.py of its own."""

import importlib
import sys

from transformer.train import PACKAGE


def program() -> int:
    return importlib.import_module(f"{PACKAGE}.cli").program()


if __name__ == "__main__":
    sys.exit(program())
