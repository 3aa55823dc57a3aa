"""Which column or key of a record holds its text."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from train.data.chats import CHATS, note_unread_chat
from transformer.errors import UserError

PAIR = ["prompt", "completion"]
SIDES = ["source", "target"]
LIKELY = ("content", "body", "document", "sentence")  # these stand in for "text", if there is only one of them


class Record(NamedTuple):
    place: str  # as in "line 3"
    values: list[Any]  # the text, or a prompt and a completion


class PairFields(NamedTuple):
    """An encoder-decoder's two fields. None stands for the usual name."""

    source: str | None = None
    target: str | None = None

    @property
    def options(self) -> list[list[str]]:
        """The names to look for, the best first."""
        return [[plain(self.source or first), plain(self.target or second)] for first, second in (SIDES, PAIR)]

    @property
    def flags(self) -> dict[str, str]:
        """Those that are named, as they would be typed."""
        return {f"--{side}-field": name for side, name in zip(SIDES, self, strict=True) if name is not None}


class AnyField(NamedTuple):
    """Whole records are wanted. Any one of these names shows which row of a table is its header."""

    names: tuple[str, ...]


Wanted = str | PairFields | AnyField | None  # None is whichever field stands out as the text


def plain(name: str) -> str:
    return name.strip().casefold()


def with_nested(record: dict[str, Any]) -> dict[str, Any]:
    """The record, and also each field of an object in it under a dotted name, such as "translation.en"."""
    fields = dict(record)
    objects = [(name, value) for name, value in record.items() if isinstance(value, dict)]
    while objects:
        outer, members = objects.pop(0)
        for name, value in members.items():
            fields.setdefault(f"{outer}.{name}", value)
            if isinstance(value, dict):
                objects.append((f"{outer}.{name}", value))
    return fields


def find_fields(names: Sequence[str], wanted: Wanted) -> list[str]:
    """The text's field, or the two of a pair. Nothing, if none stands out."""
    known = set(map(plain, names))
    if isinstance(wanted, PairFields):
        return next((fields for fields in wanted.options if len(known.intersection(fields)) == 2), [])
    if isinstance(wanted, AnyField):
        return [name for name in map(plain, wanted.names) if name in known][:1]
    if wanted is not None:
        return [plain(wanted)] if plain(wanted) in known else []
    if known.issuperset(PAIR):
        return PAIR
    if "text" in known:
        return ["text"]
    likely = [name for name in LIKELY if name in known]
    if len(likely) == 1:
        return likely
    return [name for name in CHATS if name in known][:1]


def why_no_field(names: Sequence[str], wanted: Wanted) -> str:
    known = set(map(plain, names))
    if isinstance(wanted, PairFields):
        return f"there is no field {next(field for field in wanted.options[0] if field not in known)!r}"
    if wanted is not None:
        return f"there is no field {wanted!r}"
    if known.issuperset(SIDES):
        return (
            "these are sources and targets, which only `train` and `eval` of an encoder-decoder read, with no "
            "`prepare` first (see the translate recipe). Anything else takes a prompt and a completion, or one field"
        )
    return "it is not clear which field holds the text"


def choose_from(names: Sequence[str], wanted: Wanted = None) -> str:
    flags = "--source-field and --target-field" if isinstance(wanted, PairFields) else "--text-field"
    shown = [name.strip()[:40] for name in dict.fromkeys(names) if name.strip()]
    return f"Choose with {flags} from: {', '.join(shown[:20])}."


def text_columns(names: Sequence[str], wanted: Wanted, where: str) -> list[int]:
    """Where `find_fields`' fields are, or else the only field."""
    known = [plain(name) for name in names]
    fields = find_fields(names, wanted)
    if not fields and wanted is None and len(names) == 1:
        return [0]
    if not fields:
        raise UserError(f"{where}: {why_no_field(names, wanted)}. {choose_from(names, wanted)}")
    for field in fields:
        if known.count(field) > 1:
            raise UserError(f"{where}: more than one field is named {field!r}. Rename all but one.")
    return [known.index(field) for field in fields]


def note_half_a_pair(names: Sequence[str], wanted: Wanted, path: Path) -> None:
    fields = find_fields(names, wanted)
    if wanted is None:
        note_unread_chat(names, fields, path)
    halves = [name for name in names if plain(name) in PAIR]
    if wanted is None and halves and fields not in ([], PAIR) and fields[0] not in CHATS:
        warnings.warn(
            f"Only {fields[0]!r} is read from {path}, not {halves[0]!r}. A pair's fields are prompt and completion.",
            stacklevel=2,
        )
