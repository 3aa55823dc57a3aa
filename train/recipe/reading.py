"""Recipes as people type them, in TOML or as flags."""

import contextlib
import dataclasses
import os
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from train.data.files import open_text
from train.recipe.mix import typed_weights
from train.recipe.objectives import FINE_TUNING
from train.recipe.sections import SECTIONS, SHAPE
from train.recipe.unknown_keys import advise_key
from transformer.config import CODE
from transformer.errors import UserError, suggest
from transformer.settings import Settings, choices, is_listing, is_per_layer, kinds, mark_given, settings_of
from transformer.storage.files import any_path
from transformer.trees import flatten, unflatten

MAX_RECIPE_CHARS = 2**20
BOOLEANS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
Fields = Mapping[str, dataclasses.Field[Any]]  # by dotted key
# For fields of Config that hold code, the name that was typed, or one for each layer. None clears one.
PartNames = dict[str, str | tuple[str | None, ...] | None]
CODE_KEYS = tuple(f"model.{name}" for name in CODE)
# What the recipe.toml of any release holds outside [model]. A newer key does not belong here: older files lack it.
ALWAYS_WRITTEN = """
    data val_data val_fraction data_format objective mask_rate lora_rank lora_alpha batch_size micro_batches seed
    dtype log_every eval_every eval_batches checkpoint_every keep_checkpoints profile mesh.fsdp mesh.tensor
    optimizer.name optimizer.learning_rate optimizer.weight_decay optimizer.beta1 optimizer.beta2 optimizer.clip
    optimizer.schedule optimizer.warmup_steps optimizer.decay_fraction optimizer.final_fraction
""".split()  # noqa: SIM905
# A task has defaults of its own for these, so in a run's recipe even the usual default is a choice.
SETTLED_BY_TASK = """
    steps batch_size checkpoint_every log_every model.max_len model.dropout model.attention_dropout model.mlp_dropout
    optimizer.learning_rate optimizer.weight_decay optimizer.warmup_steps
""".split()  # noqa: SIM905
S = TypeVar("S", bound=Settings)


def fields_of(recipe_class: type) -> Fields:
    fields = dict(settings_of(recipe_class))
    for section, cls in SECTIONS.items():
        fields |= {f"{section}.{name}": field for name, field in settings_of(cls).items()}
    return fields


def built_in() -> dict[str, Path]:
    """The recipes in the wheel, or in the checkout when it is installed in place."""
    here = Path(__file__).parents[1]
    folder = here / "configs" if (here / "configs").is_dir() else here.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.toml"))}


def _word(text: str) -> str:
    return text.strip().lower().replace("-", "_")


def _per_layer(typed: Any, field: dataclasses.Field[Any]) -> Any:
    """`[1024, "none"]` in TOML, which has no null, or `1024,none` as a flag."""
    if isinstance(typed, str):
        if re.fullmatch(r"\d\d?(,\d{3})+", typed.strip()):
            raise UserError(
                f"{field.name}={typed} could be one number, or one for each layer. "
                f"Write {typed.replace(',', '')} or [{typed}]."
            )
        items = [item.strip(" '\"") for item in typed.strip(" []()").rstrip(",").split(",")]
        typed = items if len(items) > 1 else items[0]
    return [_value(item, field) for item in typed] if isinstance(typed, list) else _value(typed, field)


def _part_names(key: str, typed: Any) -> str | tuple[str | None, ...] | None:
    """One name, a TOML list, or `delta(heads=4, size=8),attention` as a flag."""
    if key == "model.score_mod":
        return _part_name(key, typed)
    if isinstance(typed, str):
        listed = typed.strip()[1:-1] if re.fullmatch(r"\[.*\]", typed.strip()) else typed
        typed = [item.strip(" '\"") for item in _split_outside_brackets(listed)]
    if not isinstance(typed, list) or not typed:
        return _part_name(key, typed)
    names = tuple(_part_name(key, item) for item in typed)
    return names if len(names) > 1 else names[0]


def _split_outside_brackets(text: str) -> list[str]:
    items, depth = [""], 0
    for character in text:
        depth += (character in "([") - (character in ")]")
        if character == "," and not depth:
            items.append("")
        else:
            items[-1] += character
    return items


def _part_name(key: str, typed: Any) -> str | None:
    if not isinstance(typed, str):
        raise UserError(f"{key} must name a built-in part, or one that the --parts file defines. Got {typed!r}.")
    return None if _word(typed) in ("none", "null") else typed.strip()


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


def parse(typed: Mapping[str, Any], fields: Fields) -> dict[str, Any]:
    """What typed keys and values mean, under dotted keys."""
    values: dict[str, Any] = {}
    keys = [*fields, *CODE_KEYS]
    for spelling, value in typed.items():
        key = _word(spelling)
        if key in SECTIONS:
            raise UserError(
                f"{key} is a section of the recipe. Write [{key}] above its keys, as in "
                f"{key}.{next(iter(settings_of(SECTIONS[key])))}."
            )
        if key not in keys:
            raise UserError(f"Unknown recipe key {spelling!r}. {advise_key(key, keys)}")
        if key in values:
            raise UserError(f"The recipe sets {key} twice.")
        if key in CODE_KEYS:
            values[key] = _part_names(key, value)
        elif key == "mix":
            values[key] = typed_weights(value)
        elif is_per_layer(fields[key]):
            values[key] = _per_layer(value, fields[key])
        else:
            values[key] = _value(value, fields[key])
    return values


def find_recipe(source: str | os.PathLike[str]) -> Path:
    path = any_path(source)
    named = built_in().get(str(source).lower().replace("_", "-"))
    for candidate in (path, named, path / "recipe.toml"):
        if candidate is not None and candidate.is_file():
            return candidate
    raise UserError(
        f"{source} is not a recipe file, a run directory or a built-in recipe. {suggest(str(source), built_in())}"
    )


def _read_file(path: Path, fields: Fields) -> dict[str, Any]:
    """A TOML file's values, under their dotted keys."""
    with open_text(path, advice="Save the recipe as UTF-8.") as file:
        text = file.read(MAX_RECIPE_CHARS + 1)
    if len(text) > MAX_RECIPE_CHARS:
        raise UserError(f"{path} is over {MAX_RECIPE_CHARS:,} characters, too long for a recipe. Corpora go in --data.")
    if not text.strip():
        raise UserError(f"{path} is empty. Write a setting in it, or name a built-in recipe: {', '.join(built_in())}.")
    try:
        table = tomllib.loads(text)
        if isinstance(section := table.get("optimizer"), dict) and isinstance(section.get("multipliers"), dict):
            section["multipliers"] = [f"{name}={x}" for name, x in flatten(section["multipliers"]).items()]
        return parse(flatten(table, separator="."), fields)
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    except (ValueError, RecursionError) as error:
        # Quoted, so that a no-break space or a curly quote shows.
        place = re.search(r"at line (\d+)", str(error))
        line = "" if place is None else " in " + ascii(text.split("\n")[int(place[1]) - 1][:80])
        advice = "" if path.suffix.lower() == ".toml" else f" To train on it, use --data {path}."
        raise UserError(f"{path} is not valid TOML: {error}{line}.{advice}") from None


def built_in_values(name: str, fields: Fields) -> dict[str, Any]:
    return _read_file(built_in()[name], fields)


def _settled(values: Mapping[str, Any]) -> set[str]:
    if values.get("objective") not in FINE_TUNING:  # the data would choose the steps of a fine-tune
        return values.keys() & {"steps"} if values.get("init") else set()
    validates = values.get("val_data") or values.get("val_fraction")
    return values.keys() & {*SETTLED_BY_TASK, *(("eval_every", "eval_batches") if validates else ())}


def _chosen(path: Path, values: Mapping[str, Any], fields: Fields) -> set[str]:
    """The keys of a recipe file that count as given by the user."""
    settled = _settled(values)
    if path.name == "recipe.toml" and path.with_name("run.json").exists():
        return settled
    if path in built_in().values():  # whoever names one asks for its shape, and may overrule the rest
        return {f"model.{name}" for name in SHAPE} & values.keys()
    if is_listing(values, ALWAYS_WRITTEN):  # a copy of a run's recipe
        return settled | {key for key, value in values.items() if value not in (fields[key].default, [])}
    return set(values)


def require_one_duration(values: Mapping[str, Any]) -> None:
    if "steps" in values and values.get("epochs") is not None:
        raise UserError(
            f"steps={values['steps']} and epochs={values['epochs']} both say how long to train. Give one of them."
        )


def _take_part_names(values: dict[str, Any]) -> PartNames:
    return {name: values.pop(key) for name, key in zip(CODE, CODE_KEYS, strict=True) if key in values}


def read_typed(recipe_class: type[S], source: str | os.PathLike[str], flags: Mapping[str, Any]) -> tuple[S, PartNames]:
    """A recipe file with `flags` on top, and the parts that they name. A flag can mend the file."""
    path, fields = find_recipe(source), fields_of(recipe_class)
    values, changes = _read_file(path, fields), parse(flags, fields)
    part_names = _take_part_names(values) | _take_part_names(changes)
    chosen = _chosen(path, values, fields)
    # Either spelling of dtype, as a flag, overrules both in the file.
    if "model.dtype" in changes:
        values.pop("dtype", None)
    if "dtype" in changes:
        chosen.discard("model.dtype")
    # So does either way to say how long the run is.
    if "steps" in changes or changes.get("epochs") is not None:
        for key in ("steps", "epochs"):
            values.pop(key, None)
            chosen.discard(key)
    values, chosen = values | changes, chosen | changes.keys()
    require_one_duration(values)
    nested = unflatten(values, ".")
    for section, cls in SECTIONS.items():
        names = [key.removeprefix(f"{section}.") for key in chosen if key.startswith(f"{section}.")]
        nested[section] = mark_given(cls(**nested.get(section, {})), names)
    if "dtype" not in nested and "model.dtype" in values:
        nested["dtype"] = nested["model"].dtype
    return mark_given(recipe_class(**nested), (key for key in chosen if "." not in key)), part_names
