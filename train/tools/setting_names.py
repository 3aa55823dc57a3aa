"""A run's settings as a reader knows them: data and tokenizers by their names, where run.json has hashes."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from train.recipe.of_run import recipe_of_run
from train.recipe.parts import SHORT_NAMES
from train.recipe.schema import Recipe
from transformer.part_records import OURS

HASHED = re.compile(r"\bhash [0-9a-f]{16}")


def typed_names(run: str) -> dict[str, str]:
    """What the user typed for those settings that are recorded by their content."""
    recipe = recipe_of_run(run) or Recipe()
    names = {key: " ".join(map(_last_part, getattr(recipe, key))) for key in ("data", "val_data")}
    names["data"] = names["data"] or "Python's library"
    return names | {"tokenizer": _last_part(recipe.tokenizer or recipe.init or "char")}


def _last_part(path: str) -> str:
    *folders, last = path.rstrip("/").split("/")
    is_vague = "*" in last or last == "tokenizer.json"
    return f"{folders[-1]}/{last}" if is_vague and folders else last


def readable(key: str, values: Sequence[Any], typed: Sequence[Mapping[str, str]]) -> list[Any]:
    """One setting's value in each group. Different contents under one name are numbered."""
    shown: list[Any] = []
    name_of: dict[str, str] = {}
    for value, names in zip(values, typed, strict=True):
        content = json.dumps(value)
        if HASHED.search(content) and content not in name_of:
            stem = name = names.get(key) or "version"
            number = 1
            while name in name_of.values():
                number += 1
                name = f"{stem} ({number})"
            name_of[content] = name
        shown.append(name_of.get(content, _as_typed(value) if key.endswith("_part") else value))
    return shown


def _as_typed(part: Any) -> Any:
    """A built-in part's name as a flag gives it, for one layer or for each."""
    if isinstance(part, list):
        return list(map(_as_typed, part))
    if not isinstance(part, str) or not part.startswith(OURS):
        return part
    name = part.removeprefix(OURS)
    return next((short for short, full in SHORT_NAMES.items() if full == name), name)


def short_keys(keys: Sequence[str]) -> dict[str, str]:
    """Without their section, where that is clear enough."""
    ends = [key.partition(".")[2] or key for key in keys]
    return {key: end if ends.count(end) == 1 and end != "name" else key for key, end in zip(keys, ends, strict=True)}


def as_text(value: Any) -> str:
    if isinstance(value, list):
        return ",".join(map(as_text, value))
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)
