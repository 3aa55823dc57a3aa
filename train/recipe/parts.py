"""A user's file of parts, and the names by which flags, recipes and stored runs choose from it."""

import importlib.util
import sys
import traceback
from collections.abc import Iterable, Mapping
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Any

from transformer.errors import UserError, suggest
from transformer.part_records import Code, name_of, suits
from transformer.parts import Part


def read_parts(paths: Iterable[str]) -> dict[str, Code]:
    """Run these files, and return their Parts and functions by name. Only for paths that the user typed."""
    found: dict[str, Code] = {}
    for path in paths:
        variables = _run(Path(path).expanduser())
        for name in variables.get("__all__", variables):
            for label, code in _candidates(name, variables.get(name)).items():
                clashes = found.get(label, code) is not code
                found[f"{path}:{label}" if clashes else label] = code
    return found


def _run(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise UserError(f"--parts {path} is not a file. Give the Python file that defines the parts.")
    name = f"_parts_{path.stem}"  # not __main__, so that a training script may serve as it is
    loader = SourceFileLoader(name, str(path))
    module = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(name, loader, origin=str(path)))
    module.__file__ = str(path)
    sys.modules[name] = module  # dataclasses look for it there
    beside = str(path.resolve().parent)
    if beside not in sys.path:
        sys.path.append(beside)  # last, so that a train.py beside it hides nothing
    try:
        exec(loader.source_to_code(path.read_bytes(), str(path)), vars(module))  # from the source, never a stale .pyc
    except Exception as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        place = f" at line {lines[-1]}" if lines else ""
        raise UserError(f"--parts {path} failed{place}: {type(error).__name__}: {error}") from error
    return vars(module)


def _candidates(name: str, value: Any) -> dict[str, Code]:
    """A variable's value, or the entries of a list or dict of parts."""
    entries = {name: value}
    if isinstance(value, list | tuple):
        entries = {f"{name}[{place}]": entry for place, entry in enumerate(value)}
    elif isinstance(value, dict) and not name.startswith("__"):
        entries = {f"{name}[{key}]": entry for key, entry in value.items()}
    return {
        label: entry
        for label, entry in entries.items()
        if isinstance(entry, Part) or (callable(entry) and not isinstance(entry, type))
    }


def needs_parts(field: str, name: str) -> UserError:
    return UserError(
        f"model.{field} is {name!r}, which is code. Pass --parts FILE.py, a file that defines it, "
        f"or in Python give model={{{field!r}: ...}}."
    )


def choose_part(field: str, name: str, parts: Mapping[str, Code]) -> Code:
    """What a flag or a recipe means by `name`: a variable of the file, or else a Part's own name."""
    if not parts:
        raise needs_parts(field, name)
    suitable = {label: code for label, code in parts.items() if suits(field, code)}
    if name in suitable:
        return suitable[name]
    named = [label for label, code in suitable.items() if name_of(code) == name]
    if not named:
        kind = "function" if field == "score_mod" else "Part"
        advice = suggest(name, suitable) if suitable else "It has none at all."
        raise UserError(f"--parts has no {kind} named {name!r}, for model.{field}. {advice}")
    if any(suitable[label] != suitable[named[0]] for label in named):
        raise UserError(f"Several in --parts are named {name!r}. Set model.{field} to one of: {', '.join(named)}.")
    return suitable[named[0]]
