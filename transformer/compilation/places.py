"""Places in the source: where a function is defined, and which line of the user's called it."""

import functools
import os
import re
import sysconfig
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax

from transformer.compilation.jax_state import stack

_JAX = os.path.dirname(jax.__file__) + os.sep
_ROOT = Path(__file__).parents[2]
_OURS = tuple(f"{_ROOT / name}{os.sep}" for name in ("transformer", "train"))  # an editable install is a library too
_PYTHON = (sysconfig.get_path("stdlib") + os.sep, "<frozen ")
_MOST_WRAPPERS = 32  # a mock object has a __wrapped__ without end


class Place(NamedTuple):
    name: str
    file: str = ""
    line: int = 0

    def __str__(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line}"


def is_in_jax(file: str) -> bool:
    return file.startswith(_JAX)


def is_installed(file: str) -> bool:
    return file.startswith((_JAX, *_OURS, *_PYTHON)) or "site-packages" in file or "dist-packages" in file


def calling_line() -> Place:
    """The innermost line of the user's own code; failing that, of a library other than JAX."""
    frames = list(stack())
    outside = [frame for frame in frames if not is_in_jax(frame.f_code.co_filename)] or frames
    frame = next((frame for frame in outside if not is_installed(frame.f_code.co_filename)), outside[0])
    return Place(frame.f_code.co_name, frame.f_code.co_filename, frame.f_lineno or 0)


def wrappers(function: Callable[..., Any]) -> list[Any]:
    """The function, what that wraps, and so on to the one that the user wrote."""
    chain: list[Any] = [function]
    while len(chain) < _MOST_WRAPPERS:
        last = chain[-1]
        inner = last.func if isinstance(last, functools.partial) else getattr(last, "__wrapped__", None)
        if inner is None:
            break
        chain.append(inner)
    return chain


def definition(function: Callable[..., Any]) -> Place:
    inner = wrappers(function)[-1]
    name = getattr(inner, "__name__", type(inner).__name__)
    code = getattr(inner, "__code__", None) or getattr(wrappers(type(inner).__call__)[-1], "__code__", None)
    return Place(name) if code is None else Place(name, code.co_filename, code.co_firstlineno)


def parse_source(source: str) -> Place:
    """From JAX's "name at file:line"."""
    match = re.fullmatch(r"(.*?) at (.*):(\d+)", source)
    return Place(match[1], match[2], int(match[3])) if match else Place(source)
