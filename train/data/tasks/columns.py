"""Which fields of a file's records hold the texts, and which the label."""

import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from train.data.fields import LIKELY, plain
from train.data.records import checked_text
from train.data.tasks.rows import DECIMAL, Row
from transformer.errors import UserError

LABELS = ("label", "labels")
PAIRS = (
    ("sentence1", "sentence2"),
    ("sentence_1", "sentence_2"),
    ("sentence_a", "sentence_b"),
    ("premise", "hypothesis"),
    ("question1", "question2"),
    ("text1", "text2"),
    ("text_1", "text_2"),
    ("text_a", "text_b"),
    ("text", "text_pair"),
    ("question", "sentence"),
    ("question", "passage"),
    ("query", "passage"),
    ("query", "document"),
    ("query", "text"),
)
TEXTS = ("text", *LIKELY)
ID = re.compile(r"|#|(.*[\W_])?(id|idx|index|uid|guid|uuid|qid)\d?|unnamed: \d+|__index_level_\d+__")


class NoFieldError(UserError):
    """A field that the records do not have."""


def named_texts(text_field: str | None) -> list[str]:
    """The names in `--text-field a,b`, after the whole of it, which may be one field's name."""
    return [] if text_field is None else [text_field, *text_field.split(",")]


def signs(text_field: str | None, label_field: str | None) -> list[str]:
    """Names by which a table's header may be known. A column's number is not one."""
    typed = [name for name in (label_field, *named_texts(text_field)) if name and not name.strip().isdigit()]
    return [*typed, *LABELS, *TEXTS, *(first for first, _ in PAIRS)]


def has_no_header(rows: Sequence[Row]) -> bool:
    return list(rows[0].fields) == [str(number) for number in range(1, len(rows[0].fields) + 1)]


def _is_number(value: Any) -> bool:
    if isinstance(value, str):
        return bool(DECIMAL.fullmatch(value.strip().replace(",", ".")))
    return isinstance(value, int | float)


def _filled(rows: Sequence[Row], name: str) -> list[Any]:
    return [value for row in rows if (value := row.fields.get(name)) not in (None, "")]


def _holds_text(rows: Sequence[Row], name: str) -> bool:
    values = _filled(rows[:1000], name)
    is_id = ID.fullmatch(plain(name)) or name.endswith(("Id", "ID"))
    return not is_id and any(isinstance(value, str) and not _is_number(value) for value in values)


def _only_numbers(rows: Sequence[Row]) -> str | None:
    """In a table with no header, the one column of numbers that is not a count of the rows."""
    found = []
    for name in rows[0].fields:
        values = _filled(rows, name)
        counts_rows = len(values) > 2 and len(set(values)) == len(values) and all(str(v).isdigit() for v in values)
        if values and all(map(_is_number, values)) and not counts_rows:
            found.append(name)
    return found[0] if len(found) == 1 else None


def find_label(rows: Sequence[Row], label_field: str | None, usual: Sequence[str] = LABELS) -> str | None:
    """The label's field. It is an error if it was named and is not there."""
    wanted = usual if label_field is None else [label_field]
    found = next(filter(None, (row.find(*wanted) for row in rows[:100])), None)
    if found is None and label_field is not None:
        raise no_label(rows, label_field)
    if found is None and has_no_header(rows):
        return _only_numbers(rows)
    return found


def no_label(rows: Sequence[Row], name: str = "label") -> UserError:
    first = rows[0]
    return NoFieldError(f"{first.where}: there is no field {name!r}. Choose with --label-field from: {first.listing}.")


def typed_texts(first: Row, text_field: str, widths: Sequence[int]) -> list[str]:
    names = [text_field] if first.find(text_field) is not None else text_field.split(",")
    found = []
    for name in names:
        key = first.find(name)
        if key is None:
            raise NoFieldError(
                f"{first.where}: there is no field {name!r}. Choose with --text-field from: {first.listing}."
            )
        found.append(key)
    if len(set(found)) != len(found) or len(found) not in widths:
        counts = " or ".join(map(str, widths))
        raise UserError(f"--text-field must name {counts} different fields, with commas between. It is {text_field!r}.")
    return found


def text_candidates(rows: Sequence[Row], label: str | None) -> list[str]:
    return [name for name in rows[0].fields if name != label and _holds_text(rows, name)]


def find_named(first: Row, groups: Sequence[Sequence[str]], label: str | None) -> list[str]:
    """The first group of names that the record has in full."""
    for group in groups:
        keys = [key for name in group if (key := first.find(name)) not in (None, label)]
        if len(keys) == len(group):
            return [str(key) for key in keys]
    return []


def find_texts(rows: Sequence[Row], path: Path, text_field: str | None, label: str | None) -> list[str]:
    """The field of a single text, or the two of a pair."""
    first = rows[0]
    if text_field is not None:
        named = typed_texts(first, text_field, (1, 2))
        if label in named:
            raise UserError(f"The field {label!r} is both the text and the label. Name two.")
        return named
    if known := find_named(first, [*PAIRS, ["text"]], label):
        return known
    candidates = text_candidates(rows, label)
    likely = [name for name in candidates if plain(name) in LIKELY]
    if len(likely) == 1:
        return likely
    if len(candidates) == 1:
        return candidates
    # Beside a column of sentences, those of single words are dates, user names and the like.
    prose = [name for name in candidates if any(" " in str(value).strip() for value in _filled(rows[:1000], name))]
    if len(prose) == 1 or (len(prose) == 2 and has_no_header(rows)):
        warnings.warn(f"The text of {path} is read from {' and '.join(map(repr, prose))}.", stacklevel=2)
        return prose
    raise UserError(
        f"{path}: it is not clear which field holds the text. Choose with --text-field, or for a pair with "
        f"--text-field A,B, from: {first.listing}."
    )


def text_in(row: Row, name: str) -> str:
    if name not in row.fields and row.find(name) is None:
        raise UserError(f"{row.where}: the record has no {name!r}. It has: {row.listing}.")
    value = row.get(name)
    if isinstance(value, int | float) and not isinstance(value, bool):  # a text such as 10, as a spreadsheet exports it
        return "" if value != value else str(value)
    path, _, place = row.where.rpartition(", ")
    return checked_text(value, Path(path), place)
