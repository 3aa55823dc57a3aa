"""Which column or key of a record holds its text."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from transformer.errors import UserError

PAIR = ["prompt", "completion"]
LIKELY = ("content", "body", "document", "sentence")  # these stand in for "text", if there is only one of them


class Record(NamedTuple):
    place: str  # as in "line 3"
    values: list[Any]  # the text, or a prompt and a completion


def plain(name: str) -> str:
    return name.strip().casefold()


def find_fields(names: Sequence[str], wanted: str | None) -> list[str]:
    """The text's field, or the prompt's and the completion's. Nothing, if none stands out."""
    known = set(map(plain, names))
    if wanted is not None:
        return [plain(wanted)] if plain(wanted) in known else []
    if known.issuperset(PAIR):
        return PAIR
    if "text" in known:
        return ["text"]
    likely = [name for name in LIKELY if name in known]
    return likely if len(likely) == 1 else []


def choose_from(names: Sequence[str]) -> str:
    shown = [name.strip()[:40] for name in dict.fromkeys(names) if name.strip()]
    return f"Choose with --text-field from: {', '.join(shown[:20])}."


def text_columns(names: Sequence[str], wanted: str | None, where: str) -> list[int]:
    """Where `find_fields`' fields are, or else the only field."""
    known = [plain(name) for name in names]
    fields = find_fields(names, wanted)
    if not fields and wanted is None and len(names) == 1:
        return [0]
    if not fields:
        problem = "it is not clear which field holds the text" if wanted is None else f"there is no field {wanted!r}"
        raise UserError(f"{where}: {problem}. {choose_from(names)}")
    for field in fields:
        if known.count(field) > 1:
            raise UserError(f"{where}: more than one field is named {field!r}. Rename all but one.")
    return [known.index(field) for field in fields]


def note_half_a_pair(names: Sequence[str], wanted: str | None, path: Path) -> None:
    fields = find_fields(names, wanted)
    halves = [name for name in names if plain(name) in PAIR]
    if wanted is None and halves and fields not in ([], PAIR):
        warnings.warn(
            f"Only {fields[0]!r} is read from {path}, not {halves[0]!r}. A pair's fields are prompt and completion.",
            stacklevel=2,
        )
