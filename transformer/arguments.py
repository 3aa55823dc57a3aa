"""Checks of the plain values that callers pass: texts, choices and whole numbers."""

import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from transformer.errors import UserError


def one_of(name: str, given: Any, choices: Sequence[Any]) -> Any:
    if given not in choices:
        raise UserError(f"{name} must be one of {', '.join(map(repr, choices))}, got {given!r}.")
    return given


def as_list(name: str, given: Any) -> list[Any]:
    """A bare string is one item. A dict is refused, since it would give its keys."""
    if isinstance(given, str):
        return [given]
    if isinstance(given, Mapping | bytes) or not isinstance(given, Iterable):
        raise UserError(f"{name} must be a text or a list, got a {type(given).__name__}.")
    return list(given)


def as_texts(name: str, given: Any) -> list[str]:
    texts = as_list(name, given)
    for index, text in enumerate(texts):
        if not isinstance(text, str):
            raise UserError(f"Expected text, got a {type(text).__name__} as {name}[{index}].")
    return texts


def whole_number(name: str, given: Any, least: int | None = None) -> int:
    """An int, from any scalar that equals one."""
    is_scalar_array = getattr(given, "shape", None) == () and getattr(given.dtype, "kind", "") in tuple("iufV")
    value = given.item() if is_scalar_array else given
    is_whole = isinstance(value, numbers.Real) and value % 1 == 0
    if not is_whole or (least is not None and value < least):
        bound = "" if least is None else f" from {least} up"
        raise UserError(f"{name} must be a whole number{bound}, got {given!r}.")
    return int(value)  # type: ignore[call-overload]
