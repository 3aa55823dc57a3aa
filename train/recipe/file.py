"""A Recipe from a file and flags, and back to flat settings and TOML."""

import os
from collections.abc import Mapping
from typing import Any

import tomli_w

from train.data.memory import MemoryTable
from train.recipe.parts import choose_parts, spelling
from train.recipe.reading import read_typed
from train.recipe.schema import FIELDS, Recipe
from train.recipe.sections import SHAPE
from transformer.config import CODE_SETTINGS, code_of
from transformer.part_records import describe, is_built_in, name_of, own_settings
from transformer.storage.files import absolute
from transformer.trees import unflatten

PLACES = ("out", "branch", "branch_step")  # a run directory may be moved, and its recipe copied for another run


def read_recipe(source: str | os.PathLike[str], flags: Mapping[str, Any] | None = None) -> Recipe:
    """A recipe file with `flags` on top, where any part that they name is built in."""
    recipe, names = read_typed(Recipe, source, flags or {})
    chosen = {field: choose_parts(field, name, {}) for field, name in names.items() if name is not None}
    return recipe.replace(model=chosen) if chosen else recipe


def to_flat(recipe: Recipe) -> dict[str, Any]:
    """Each setting under its dotted key."""
    return {
        key: getattr(getattr(recipe, key.split(".")[0]) if "." in key else recipe, field.name)
        for key, field in FIELDS.items()
    }


def by_name(stored: Mapping[str, Any]) -> dict[str, Any]:
    """A run's stored settings, with each of a part's own under a key such as `model.score_mod.strength`."""
    settings = dict(stored)
    for field, key in CODE_SETTINGS.items():
        own = settings.pop(f"model.{key}", {})
        places = {f"[{place}]": each for place, each in enumerate(own)} if isinstance(own, list) else {"": own}
        for place, each in places.items():
            for name, value in each.items():  # None would read as left out
                settings[f"model.{field}{place}.{name}"] = "none" if value is None else value
    return settings


def to_toml(recipe: Recipe) -> str:
    """Every setting that has a value, but for PLACES and a shape that `init` sets."""
    values = {key: value for key, value in to_flat(recipe).items() if value is not None and key not in PLACES}
    for key in ("mix", "optimizer.multipliers"):
        if not values[key]:
            del values[key]
    for key in ("tracker", "quantize"):
        if values[key] == "none":
            del values[key]
    if recipe.epochs is not None:
        del values["steps"]
    if recipe.init is not None:
        for name in SHAPE:
            if getattr(recipe.model, name) == FIELDS[f"model.{name}"].default:
                values.pop(f"model.{name}", None)
    for key in ("data", "val_data"):
        values[key] = [str(path) if isinstance(path, MemoryTable) else absolute(path) for path in values[key]]
    for key in ("init", "teacher", "tokenizer"):
        if values.get(key, "char") not in ("char", "byte", "bpe") and os.path.exists(values[key]):
            values[key] = os.path.abspath(values[key])
    for field, code in code_of(recipe.model).items():
        if is_built_in(code):
            each = isinstance(code, tuple)
            values[f"model.{field}"] = tuple(part and spelling(part) for part in code) if each else spelling(code)
    for key, value in values.items():
        if isinstance(value, tuple):  # TOML has no null
            values[key] = ["none" if item is None else item for item in value]
    return _code_comments(recipe) + tomli_w.dumps(unflatten(values, "."))


def _code_comments(recipe: Recipe) -> str:
    """run.json identifies a run's parts. Whoever copies the recipe should know of them too."""
    lines = []
    for field, code in code_of(recipe.model).items():
        if is_built_in(code):
            continue
        parts = code if isinstance(code, tuple) else (code,)
        described = ", ".join(ascii(describe(name_of(part), own_settings(part))) if part else "none" for part in parts)
        lines.append(f"# model.{field} is {described}, from --parts. A copy of this file must name it.\n")
    return "".join(lines)
