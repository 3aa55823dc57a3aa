"""Recipes as people type them, in TOML or as flags, and back to TOML."""

import contextlib
import dataclasses
import json
import os
import re
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import tomli_w

from train.data.files import open_text
from train.recipe.schema import SECTIONS, SHAPE, Recipe
from transformer.errors import UserError, suggest
from transformer.settings import choices, is_listing, kinds, mark_given, settings_of
from transformer.trees import flatten, unflatten

MAX_RECIPE_CHARS = 2**20
BOOLEANS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
FIELDS: dict[str, dataclasses.Field[Any]] = settings_of(Recipe) | {
    f"{section}.{name}": field for section, cls in SECTIONS.items() for name, field in settings_of(cls).items()
}


def built_in() -> dict[str, Path]:
    """The recipes in the wheel, or in the checkout when it is installed in place."""
    here = Path(__file__).parents[1]
    folder = here / "configs" if (here / "configs").is_dir() else here.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.toml"))}


def _word(text: str) -> str:
    return text.strip().lower().replace("-", "_")


def _value(typed: Any, field: dataclasses.Field[Any]) -> Any:
    """What a typed value means for this field. One that means nothing is left for the field's own check."""
    kind = kinds(field)[0]
    if isinstance(typed, str):
        word = _word(typed)
        means_none = word in ("none", "null") or (word == "auto" and kind is not str)
        if means_none and type(None) in kinds(field):
            return None
        if choices(field):
            return BOOLEANS.get(word, word) if field.name == "remat" else word
        if field.name == "tokenizer" and word in ("char", "byte", "bpe"):
            return word
        if kind is bool:
            return BOOLEANS.get(word, typed)
        if kind in (int, float):
            with contextlib.suppress(ValueError):
                typed = float(typed)
    return int(typed) if kind is int and isinstance(typed, float) and typed.is_integer() else typed


def parse(typed: Mapping[str, Any]) -> dict[str, Any]:
    """Dotted keys and typed values, as arguments for `Recipe.replace`."""
    values = {}
    for spelling, value in typed.items():
        key = _word(spelling)
        if key in SECTIONS:
            raise UserError(
                f"{key} is a section. Write [{key}] above its keys, as in "
                f"{key}.{next(iter(settings_of(SECTIONS[key])))}."
            )
        if key not in FIELDS:
            misplaced = [known for known in FIELDS if known.split(".")[-1] == key.split(".")[-1]]
            advice = f"Did you mean {misplaced[0]!r}?" if misplaced else suggest(key, FIELDS)
            raise UserError(f"Unknown recipe key {spelling!r}. {advice}")
        if key in values:
            raise UserError(f"The recipe sets {key} twice.")
        values[key] = _value(value, FIELDS[key])
    return unflatten(values, ".")


def find_recipe(source: str | os.PathLike[str]) -> Path:
    path = Path(source).expanduser()
    named = built_in().get(str(source).lower().replace("_", "-"))
    for candidate in (path, named, path / "recipe.toml"):
        if candidate is not None and candidate.is_file():
            return candidate
    raise UserError(f"{source} is neither a file nor a built-in recipe. {suggest(str(source), built_in())}")


def _read_file(path: Path) -> dict[str, Any]:
    """A TOML file's values, under their dotted keys."""
    with open_text(path, advice="Save the recipe as UTF-8.") as file:
        text = file.read(MAX_RECIPE_CHARS + 1)
    if len(text) > MAX_RECIPE_CHARS:
        raise UserError(f"{path} is over {MAX_RECIPE_CHARS:,} characters, too long for a recipe. Corpora go in --data.")
    if not text.strip():
        raise UserError(f"{path} is empty. Write a setting in it, or name a built-in recipe: {', '.join(built_in())}.")
    try:
        return flatten(parse(flatten(tomllib.loads(text), separator=".")), separator=".")
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    except (ValueError, RecursionError) as error:
        # Quoted, so that a no-break space or a curly quote shows.
        place = re.search(r"at line (\d+)", str(error))
        line = "" if place is None else " in " + ascii(text.split("\n")[int(place[1]) - 1][:80])
        advice = "" if path.suffix.lower() == ".toml" else f" To train on it, use --data {path}."
        raise UserError(f"{path} is not valid TOML: {error}{line}.{advice}") from None


def _chosen(path: Path, values: Mapping[str, Any]) -> set[str]:
    """The keys of a recipe file that count as given by the user."""
    if path.name == "recipe.toml" and path.with_name("run.json").exists():
        return set()
    if path in built_in().values():  # whoever names one asks for its shape, and may overrule the rest
        return {f"model.{name}" for name in SHAPE} & values.keys()
    always_written = [key for key, field in FIELDS.items() if field.default is not None and "model." not in key]
    if is_listing(values, always_written):  # a copy of a run's recipe
        return {key for key, value in values.items() if value not in (FIELDS[key].default, [])}
    return set(values)


def read_recipe(source: str | os.PathLike[str], flags: Mapping[str, Any] | None = None) -> Recipe:
    """A recipe file with `flags` on top. They are checked together, so a flag can mend the file."""
    path = find_recipe(source)
    values, changes = _read_file(path), flatten(parse(flags or {}), separator=".")
    chosen = _chosen(path, values)
    # Either spelling of dtype, as a flag, overrules both in the file.
    if "model.dtype" in changes:
        values.pop("dtype", None)
    if "dtype" in changes:
        chosen.discard("model.dtype")
    values, chosen = values | changes, chosen | changes.keys()
    nested = unflatten(values, ".")
    for section, cls in SECTIONS.items():
        names = [key.removeprefix(f"{section}.") for key in chosen if key.startswith(f"{section}.")]
        nested[section] = mark_given(cls(**nested.get(section, {})), names)
    if "dtype" not in nested and "model.dtype" in values:
        nested["dtype"] = nested["model"].dtype
    return mark_given(Recipe(**nested), (key for key in chosen if "." not in key))


def to_flat(recipe: Recipe) -> dict[str, Any]:
    """Each setting under its dotted key."""
    return {
        key: getattr(getattr(recipe, key.split(".")[0]) if "." in key else recipe, field.name)
        for key, field in FIELDS.items()
    }


def with_defaults(stored: Mapping[str, Any], keys: Iterable[str]) -> dict[str, Any]:
    """A run's stored settings. One of `keys` that it lacks is newer than the run, and so had its default."""
    defaults = {key: FIELDS[key].default for key in keys if key in FIELDS}
    return json.loads(json.dumps(defaults)) | dict(stored)


def to_toml(recipe: Recipe) -> str:
    """Every setting that has a value, but for `out`, since a run folder may be moved, and a shape that `init` sets."""
    values = {key: value for key, value in to_flat(recipe).items() if value is not None and key != "out"}
    if recipe.init is not None:
        for name in SHAPE:
            if getattr(recipe.model, name) == FIELDS[f"model.{name}"].default:
                values.pop(f"model.{name}", None)
    for key in ("data", "val_data"):
        values[key] = [os.path.abspath(os.path.expanduser(path)) for path in values[key]]
    for key in ("init", "tokenizer"):
        if values.get(key, "char") not in ("char", "byte", "bpe") and os.path.exists(values[key]):
            values[key] = os.path.abspath(values[key])
    return tomli_w.dumps(unflatten(values, "."))
