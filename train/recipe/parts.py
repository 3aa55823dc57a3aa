"""A user's file of parts, and the names by which flags, recipes and stored runs choose from it."""

import ast
import importlib.util
import sys
import traceback
from collections.abc import Iterable, Mapping
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Any

from transformer.errors import UserError, suggest
from transformer.part_records import BUILT_IN, Code, built_in_part, name_of, own_settings, suits
from transformer.parts import Part

SHORT_NAMES = {"attention": "multi_head_attention"}


def read_parts(paths: Iterable[str]) -> dict[str, Code]:
    """Run these files, and return their Parts and functions by name. Only for paths that the user typed."""
    found: dict[str, Code] = {}
    for path in paths:
        variables = _run("--parts", path)
        for name in variables.get("__all__", variables):
            for label, code in _candidates(name, variables.get(name)).items():
                clashes = found.get(label, code) is not code
                found[f"{path}:{label}" if clashes else label] = code
    return found


def read_reward(path: str | None) -> Any:
    """Run this file, and return its function `reward`. Only for a path that the user typed."""
    if path is None:
        return None
    if not callable(reward := _run("--reward", path).get("reward")):
        raise UserError(f"--reward {path} defines no function reward(prompts, completions, **fields).")
    return reward


def _run(flag: str, typed: str) -> dict[str, Any]:
    path, what = Path(typed).expanduser(), flag.removeprefix("--")
    if not path.is_file():
        raise UserError(f"{flag} {path} is not a file. Give the Python file that defines the {what}.")
    name = f"_{what}_{path.stem}"  # not __main__, so that a training script may serve as it is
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
        raise UserError(f"{flag} {path} failed{place}: {type(error).__name__}: {error}") from error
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
        + ("" if field == "score_mod" else f" The built-in parts are: {', '.join([*SHORT_NAMES, *BUILT_IN])}.")
    )


def choose_parts(field: str, names: str | tuple[str | None, ...], parts: Mapping[str, Code]) -> Any:
    if isinstance(names, str):
        return choose_part(field, names, parts)
    return tuple(None if name is None else choose_part(field, name, parts) for name in names)


def spelling(part: Part) -> str:
    """How a recipe names a built-in part with these settings."""
    settings = ", ".join(f"{key}={value!r}" for key, value in own_settings(part).items())
    return f"{part.name}({settings})"


def _built_in(field: str, typed: str) -> Part | None:
    """`name`, or `name(setting=value, ...)`. The values are read as literals, and are never run."""
    name = typed.partition("(")[0].strip()
    name = SHORT_NAMES.get(name, name)
    if field == "score_mod" or name not in BUILT_IN:
        return None
    try:
        call = ast.parse(typed if "(" in typed else f"{typed}()", mode="eval").body
        if not isinstance(call, ast.Call) or not isinstance(call.func, ast.Name) or call.args:
            raise ValueError(typed)
        settings = {str(keyword.arg): _literal(keyword.value) for keyword in call.keywords}
    except (SyntaxError, ValueError, TypeError):
        raise UserError(f"model.{field} is {typed!r}. Write a part's settings as {name}(setting=value, ...).") from None
    return built_in_part(name, settings)


def _literal(node: ast.expr) -> Any:
    """As in other flags, a bare word is text, or true, false or none."""
    if isinstance(node, ast.Name):
        return {"true": True, "false": False, "none": None}.get(node.id, node.id)
    return ast.literal_eval(node)


def choose_part(field: str, name: str, parts: Mapping[str, Code]) -> Code:
    """What a flag or a recipe means by `name`: a variable of the file, a Part's own name, or else a built-in part."""
    suitable = {label: code for label, code in parts.items() if suits(field, code)}
    if name in suitable:
        return suitable[name]
    named = [label for label, code in suitable.items() if name_of(code) == name]
    if not named:
        if built_in := _built_in(field, name):
            return built_in
        if not parts:
            raise needs_parts(field, name)
        kind = "function" if field == "score_mod" else "Part"
        advice = suggest(name, suitable) if suitable else "It has none at all."
        raise UserError(f"--parts has no {kind} named {name!r}, for model.{field}. {advice}")
    if any(suitable[label] != suitable[named[0]] for label in named):
        raise UserError(f"Several in --parts are named {name!r}. Set model.{field} to one of: {', '.join(named)}.")
    return suitable[named[0]]
