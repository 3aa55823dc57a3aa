"""Dataclass fields that carry their help text and range, and the one check of their values."""

import dataclasses
import functools
import math
import numbers
import types
import typing
from typing import Any, Literal

from transformer.errors import UserError, suggest


def setting(default: Any, help: str, low: float | None = None, high: float | None = None) -> Any:
    """A field that is also a recipe key and a flag. `low` and `high` are inclusive."""
    return dataclasses.field(default=default, metadata={"help": help, "low": low, "high": high})


def kinds(field: dataclasses.Field[Any]) -> tuple[Any, ...]:
    """The alternatives in a field's type."""
    is_union = typing.get_origin(field.type) in (typing.Union, types.UnionType)
    return typing.get_args(field.type) if is_union else (field.type,)


def choices(field: dataclasses.Field[Any]) -> tuple[str, ...]:
    """The words that a field accepts, if it is a choice."""
    return next((typing.get_args(k) for k in kinds(field) if typing.get_origin(k) is Literal), ())


@functools.cache
def settings_of(cls: type) -> dict[str, dataclasses.Field[Any]]:
    """The fields of `cls` that were made by `setting`."""
    return {field.name: field for field in dataclasses.fields(cls) if "help" in field.metadata}


def check_settings(owner: Any, prefix: str = "") -> None:
    """Check the type and range of each setting of a frozen dataclass, and store numbers as plain ones."""
    for name, field in settings_of(owner.__class__).items():
        value = getattr(owner, name)
        if value is not None or type(None) not in kinds(field):
            object.__setattr__(owner, name, _checked(prefix + name, value, field))


def _checked(name: str, value: Any, field: dataclasses.Field[Any]) -> Any:
    kind, words = kinds(field)[0], choices(field)
    if words and value not in words:
        raise UserError(f"{name} cannot be {value!r}. {suggest(str(value), words)}")
    if kind is bool and not isinstance(value, bool):
        raise UserError(f"{name} must be true or false, got {value!r}.")
    if kind is str and not isinstance(value, str):
        raise UserError(f"{name} must be text, got {value!r}.")
    if kind not in (int, float):
        return value
    if isinstance(value, bool) or not isinstance(value, numbers.Integral if kind is int else numbers.Real):
        raise UserError(f"{name} must be a {'whole ' if kind is int else ''}number, got {value!r}.")
    low, high = field.metadata["low"], field.metadata["high"]
    if not low <= value <= (math.inf if high is None else high):  # false for NaN too
        raise UserError(f"{name} must be between {low:,} and {high:,}, got {value}.")
    return kind(value)
