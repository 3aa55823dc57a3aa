"""Dataclass fields that carry their help text and range, the check of their values, and which were given."""

import dataclasses
import functools
import math
import numbers
import types
import typing
import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, Self, TypeVar

from transformer.errors import UserError
from transformer.foreign_names import VALUES
from transformer.unknown_names import advise

S = TypeVar("S", bound="Settings")
# In a field's type: a tuple that repeats over the layers. The maths sees one layer's Config, which has single values.
if TYPE_CHECKING:
    ByLayer = Any
else:
    ByLayer = tuple[Any, ...]


class Settings:
    """The base of a frozen dataclass that knows which of its fields were given. Equality ignores that."""

    __slots__ = ("_given",)  # kept out of vars(), which people pass back to the constructor

    def __new__(cls, *args: Any, **values: Any) -> Self:
        cls._check_arguments(values)
        return mark_given(super().__new__(cls), _chosen(cls, values))

    @staticmethod
    def _check_arguments(values: Mapping[str, Any]) -> None:
        """For what only the constructor's own arguments show."""

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_given": given(self)}

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        for name, value in state.items():
            object.__setattr__(self, name, value)


def _chosen(cls: type, values: Mapping[str, Any]) -> set[str]:
    defaults = {field.name: field.default for field in dataclasses.fields(cls)}
    if is_listing(values, defaults):
        return {name for name, value in values.items() if not _is_default(value, defaults.get(name))}
    return set(values)


def _is_default(value: Any, default: Any) -> bool:
    return type(value) is type(default) and value == default  # `value` is not checked yet, and may be an array


def is_listing(names: Iterable[str], known: Iterable[str]) -> bool:
    """Whether they name every setting, as `dataclasses.replace` does. A default among them is then no one's choice."""
    return set(names) >= set(known)


def given(owner: Settings) -> frozenset[str]:
    """The fields that the user set, even if to their defaults."""
    return owner._given  # type: ignore[attr-defined]


def mark_given(new: S, names: Iterable[str]) -> S:
    """Say which fields were given. Only for an object that nobody else holds yet."""
    object.__setattr__(new, "_given", frozenset(names))
    return new


def replaced(owner: S, changes: Mapping[str, Any]) -> S:
    """A copy in which `changes` count as given too."""
    new = dataclasses.replace(owner, **changes)  # type: ignore[type-var]
    return mark_given(new, given(owner) | _chosen(type(owner), changes))


def flag(setting: str) -> str:
    return "--" + setting.replace("_", "-")


def warn_idle(reasons: Mapping[str, str]) -> None:
    """Say that these settings have no effect, in one warning for each reason."""
    by_reason = defaultdict(list)
    for name, reason in reasons.items():
        by_reason[reason].append(name)
    for reason, names in by_reason.items():
        verb = "has" if len(names) == 1 else "have"
        warnings.warn(f"{', '.join(names)} {verb} no effect: {reason}.", stacklevel=3)


def setting(default: Any, help: str, low: float | None = None, high: float | None = None) -> Any:
    """Declare a dataclass field with a default, a help text and, for a number, an inclusive range.

    In a `PartWithSettings`, its type and range are checked when the part is made.

    Example:
        >>> import dataclasses, transformer as tj
        >>> @dataclasses.dataclass(frozen=True)
        ... class Pooling(tj.PartWithSettings):
        ...     size: int = tj.ops.setting(4, "the number of tokens to average", 1, 64)
    """
    return dataclasses.field(default=default, metadata={"help": help, "low": low, "high": high})


def kinds(field: dataclasses.Field[Any]) -> tuple[Any, ...]:
    """The alternatives in a field's type."""
    is_union = typing.get_origin(field.type) in (typing.Union, types.UnionType)
    return typing.get_args(field.type) if is_union else (field.type,)


def is_per_layer(field: dataclasses.Field[Any]) -> bool:
    """Whether a field takes one value, or else a tuple of them that repeats over the layers."""
    return any(typing.get_origin(kind) is tuple for kind in kinds(field)[1:])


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
        if isinstance(value, list | tuple) and is_per_layer(field):
            object.__setattr__(owner, name, _checked_layers(prefix + name, value, field))
        elif value is not None or type(None) not in kinds(field):
            object.__setattr__(owner, name, _checked(prefix + name, value, field))


def _checked_layers(name: str, values: Sequence[Any], field: dataclasses.Field[Any]) -> Any:
    """One value stands for layers that are all alike, so that equal models have equal settings."""
    if not values:
        raise UserError(f"{name} is empty. Give one value, or several that repeat over the layers.")
    may_be_none = type(None) in kinds(field)
    checked = tuple(None if value is None and may_be_none else _checked(name, value, field) for value in values)
    return checked if len(set(checked)) > 1 else checked[0]


def _checked(name: str, value: Any, field: dataclasses.Field[Any]) -> Any:
    kind, words = kinds(field)[0], choices(field)
    if words and value not in words:
        raise UserError(f"{name} cannot be {value!r}. {advise(str(value), words, VALUES.get(field.name, ()))}")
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
