"""Record: a row of a table, an object of a JSON file or a line of a text, with the place that it came from."""

import ast
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from transformer.errors import UserError

ID = re.compile(r"|#|(.*[\W_])?(id|idx|index|uid|guid|uuid|qid)\d?|unnamed: \d+|__index_level_\d+__")
DECIMAL = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,3})?", re.ASCII)
QUOTED = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""", re.DOTALL)


class NamedClass(int):
    """A class id, with the name that the datasets library stored for it."""

    name: str


def plain(name: str) -> str:
    return name.strip().casefold()


def list_names(names: Iterable[str]) -> str:
    """For a message. A name may be a whole text, if a file has no header."""
    shown = [name.strip()[:40] for name in dict.fromkeys(names) if name.strip()]
    return ", ".join(shown[:20])


def with_nested(fields: dict[str, Any]) -> dict[str, Any]:
    """The fields, and also each field of an object among them under a dotted name, such as "translation.en"."""
    found = dict(fields)
    objects = [(name, value) for name, value in fields.items() if isinstance(value, dict)]
    while objects:
        outer, members = objects.pop(0)
        for name, value in members.items():
            found.setdefault(f"{outer}.{name}", value)
            if isinstance(value, dict):
                objects.append((f"{outer}.{name}", value))
    return found


@dataclass(frozen=True, slots=True)
class Record:
    fields: dict[str, Any]
    where: str  # as in "reviews.csv, line 3"
    is_bare: bool = False  # whether the file has only a value, and the reader named its field

    def _among(self, name: str) -> dict[str, Any]:
        return with_nested(self.fields) if "." in name else self.fields

    def find(self, *names: str) -> str | None:
        """How this record spells the first of these names that it has, in any case. A dot leads into an object."""
        for name in map(plain, names):
            keys = [key for key in self._among(name) if plain(key) == name]
            if len(keys) > 1:
                raise UserError(f"{self.where}: more than one field is named {name!r}. Rename all but one.")
            if keys:
                return keys[0]
        return None

    def get(self, *names: str) -> Any:
        """The value of the first of these fields that it has, or None."""
        if names[0] in self.fields:
            return self.fields[names[0]]
        key = self.find(*names)
        return None if key is None else self._among(key)[key]

    def value(self, name: str) -> Any:
        """The value of a field that every record must have, unless it holds nothing but ids."""
        value = self.get(name)
        if value is None and self.find(name) is None and not all(map(is_id, self.fields)):
            raise UserError(f"{self.where}: the record has no {name!r}. It has: {self.listing}.")
        return value

    def text(self, name: str) -> str:
        return as_text(self.value(name), self.where, name)

    @property
    def is_blank(self) -> bool:
        return all(value is None or (isinstance(value, str) and not value.strip()) for value in self.fields.values())

    @property
    def listing(self) -> str:
        return list_names(with_nested(self.fields))


def is_id(name: str) -> bool:
    return bool(ID.fullmatch(plain(name))) or name.endswith(("Id", "ID"))


def quoted(value: Any) -> str:
    """A user's value for a message, which stays short."""
    text = repr(value)
    return text if len(text) <= 60 else f"{text[:57]}..."


def as_text(value: Any, where: str, name: str) -> str:
    """A number is a text too, such as the title 1984. A missing value is an empty one."""
    if value is None or value != value:
        return ""
    if isinstance(value, int | float) and not isinstance(value, bool):
        return str(value)
    if not isinstance(value, str):
        raise UserError(f"{where}: expected text in {name!r}, and found the {type(value).__name__} {quoted(value)}.")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise UserError(f"{where}: the text holds half of a surrogate pair, which is not valid Unicode.") from None
    return value


def record_of(value: Any, where: str) -> Record:
    """From an item of a JSON file or of a Python list."""
    if isinstance(value, dict):
        return Record(value, where)
    return Record({"messages" if isinstance(value, list) else "text": value}, where, is_bare=True)


def structure(value: Any) -> Any:
    """A list or a dict that a cell holds as text, as JSON, Python or NumPy writes it. Anything else is unchanged."""
    if not isinstance(value, str) or value.strip()[:1] + value.strip()[-1:] not in ("[]", "{}"):
        return value
    text = value.strip()
    try:
        return json.loads(text)
    except (RecursionError, ValueError):
        pass
    # NumPy leaves out a list's commas, and Python would then join its strings into one.
    inside = text[1:-1]
    try:
        if text[0] == "[" and not QUOTED.sub("", inside).strip():
            return [ast.literal_eval(item) for item in QUOTED.findall(inside)]
        if text[0] == "[" and all(map(DECIMAL.fullmatch, inside.split())):
            return inside.split()
        return ast.literal_eval(text)  # this runs no code
    except (MemoryError, RecursionError, SyntaxError, TypeError, ValueError):
        return value
