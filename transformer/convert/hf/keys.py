"""Reading one key of a folder's JSON files, which people edit by hand."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from transformer.errors import UserError
from transformer.storage.files import read_json

KINDS = {
    bool: "true or false, without quotes",
    int: "a whole number, without quotes",
    str: "a text in quotes",
    list: "a list",
    dict: "an object",
}


def read_optional(file: Path) -> dict[str, Any]:
    return read_json(file) if file.is_file() else {}


def checked(value: Any, kind: type, key: str, file: Path | str) -> Any:
    if type(value) is not kind:
        raise UserError(f"{key} in {file} must be {KINDS[kind]}. It is {value!r}.")
    return value


def optional(settings: Mapping[str, Any], key: str, kind: type, file: Path | str) -> Any:
    """A key's value, or None if it is absent or null."""
    value = settings.get(key)
    return None if value is None else checked(value, kind, key, file)


def positive(settings: Mapping[str, Any], key: str, file: Path | str) -> int | None:
    value = optional(settings, key, int, file)
    if value is not None and value < 1:
        raise UserError(f"{key} in {file} must be at least 1. It is {value}.")
    return value
