"""Which row of a table is its header.

It is the first row, unless a later one names a field and is set apart from the title above it. Where the rule does not
decide, the user is asked. It never depends on the command, so all commands read the same records.
"""

import re
import warnings
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from train.data.record import DECIMAL, list_names, plain
from transformer.errors import UserError

HEADER_LINES = 30  # a title and notes may stand above the header
NAME = re.compile(r"[^\W\d][\w .-]{0,30}")
NUMBER = re.compile(r"[a-z]{0,3}[-+]?\d[\d.,:/ -]*")  # also a date, or an id such as "r17"
NO_VALUE = ("", "na", "n/a", "#n/a", "nan", "none", "null", "unknown", "-", "?")  # stand in for a missing number
USUAL_FIELDS = {
    *("id", "text", "content", "body", "document", "sentence", "messages", "conversations", "conversation"),
    *("prompt", "completion", "response", "instruction", "input", "output", "source", "target", "chosen", "rejected"),
    *("label", "labels", "tokens", "words", "tags", "ner_tags", "question", "context", "answer", "answers", "score"),
    *("anchor", "query", "premise", "hypothesis", "sentence1", "sentence_1", "sentence_a", "question1"),
    *("text1", "text_1", "text_a"),
}


@dataclass(frozen=True, slots=True)
class Cells:
    """A row of a table, before it has names."""

    line: int  # from 1
    values: list[str]
    source: str = "\n"  # as a text file has it

    @property
    def width(self) -> int:
        """Without the empty cells that a spreadsheet pads a row with."""
        return max((number for number, cell in enumerate(self.values, 1) if cell.strip()), default=0)

    @property
    def names(self) -> list[str]:
        return [plain(cell) for cell in self.values[: self.width]]

    def cell(self, column: int) -> str:
        return plain(self.values[column]) if column < len(self.values) else ""

    def fits(self, header: "Cells") -> bool:
        if len(header.values) == 1:  # a comma at the end of a row may be the text's own
            return len(self.values) == 1
        return len(self.values) >= header.width and self.width <= len(header.values)

    def has_gap_before(self, below: "Cells") -> bool:
        return below.line > self.line + self.source.count("\n")


class Naming(IntEnum):
    """How surely a row names fields."""

    NONE = 0
    USUAL = 1  # one usual name, which may also begin a title, as "Document" does
    SURE = 2
    TYPED = 3  # the user named one of its cells


def naming(row: Cells, typed: Collection[str]) -> Naming:
    usual = USUAL_FIELDS.intersection(row.names)
    if any(name in typed and not name.isdigit() for name in row.names):
        return Naming.TYPED
    if "text" in usual or len(usual) > 1:
        return Naming.SURE
    return Naming.USUAL if usual else Naming.NONE


def heads_numbers(row: Cells, below: Sequence[Cells]) -> bool:
    """Whether a column of numbers begins under a word of this row."""
    words = [column for column, name in enumerate(row.names) if name not in NO_VALUE and not NUMBER.fullmatch(name)]
    return len(below) > 1 and any(all(NUMBER.fullmatch(each.cell(column)) for each in below) for column in words)


class Header(NamedTuple):
    row: Cells
    below: Sequence[Cells]
    has_title: bool = False
    rival: Cells | None = None  # a later row that could as well be the header


def find_header(rows: Sequence[Cells], typed: Collection[str]) -> Header:
    """`rows` are a table's first rows, without the blank ones. `typed` are the fields that the user named."""
    first, rival = rows[0], None
    first_naming, first_is_words = naming(first, typed), all(name.isidentifier() for name in first.names)
    for place, row in enumerate(rows[1:-1], 1):
        above, below, own = rows[:place], rows[place + 1 :], naming(row, typed)
        if not own or not _could_be_names(row, below) or row.names == first.names or first_naming == Naming.TYPED > own:
            continue
        is_wider = all(each.width < row.width or each.source.startswith("# ") for each in above)
        has_gap = above[-1].has_gap_before(row) and not row.has_gap_before(below[0])
        has_numbers = heads_numbers(row, below) and not heads_numbers(first, rows[1:])
        if row.width == 1 and place > 1 and not (has_gap and own >= Naming.SURE):  # a list may hold any word
            continue
        if not is_wider and not has_numbers and (first_naming >= Naming.SURE or _name_recurs(row, rows[1:], typed)):
            continue
        is_set_apart = is_wider or has_gap or (not first_is_words and (has_numbers or row.width == 1))
        if own > first_naming and (is_set_apart or own == Naming.TYPED):
            return Header(row, below, has_title=True)
        rival = rival or row
    return Header(first, rows[1:], rival=rival)


def _could_be_names(row: Cells, below: Sequence[Cells]) -> bool:
    names = [name for name in row.names if name]
    are_names = len(set(names)) == len(names) and not any(len(name) > 80 or name.isdigit() for name in names)
    return row.line <= HEADER_LINES and are_names and below[0].fits(row)


def _name_recurs(row: Cells, rows: Sequence[Cells], typed: Collection[str]) -> bool:
    """Whether a word that would name a field turns up again in its column, as a value does."""
    known = [(column, name) for column, name in enumerate(row.names) if name in USUAL_FIELDS or name in typed]
    return any(each.cell(column) == name and each.names != row.names for column, name in known for each in rows)


def column_names(header: Header, file: str, typed: Collection[str]) -> list[str] | None:
    """None if the table has no header, and `header.row` is its first record."""
    row = header.row
    if header.rival is not None:
        raise UserError(
            f"{file}: the header could be line {row.line} or line {header.rival.line}. Remove any lines above it, or "
            f"name a column that only it has, with --text-field from: {list_names(row.values + header.rival.values)}."
        )
    if header.has_title:
        warnings.warn(f"The header of {file} is line {row.line}; what is above it is skipped.", stacklevel=1)
    elif _is_record(header, file, typed):
        warnings.warn(f"{file} has no header, so its columns are named by number, from 1.", stacklevel=1)
        return None
    elif row.width == 1 and not naming(row, typed):
        warnings.warn(f"{row.values[0]!r}, in line {row.line} of {file}, is taken as the column's name.", stacklevel=1)
    names: list[str] = []
    for number, name in enumerate(row.values[: row.width], 1):
        if name.strip() and plain(name) in map(plain, names):
            raise UserError(f"{file}: more than one field is named {name!r}. Rename all but one.")
        names.append(f"Unnamed: {number}" if name in names else name)
    return names


def _is_record(header: Header, file: str, typed: Collection[str]) -> bool:
    """Whether a first row holds a number or a sentence. One of single words is a header."""
    row, own = header.row, naming(header.row, typed)
    counting = [str(number) for number in range(row.width)]
    is_from_pandas = row.names in (counting, ["", *counting[:-1]])  # its names for columns that had none
    if own >= Naming.SURE or is_from_pandas or heads_numbers(row, header.below):
        return False
    if any(len(name.split()) > 3 and not NAME.fullmatch(name) for name in row.names):
        return True
    if own:
        return False
    if any(len(name.split()) > 2 and name.endswith((".", "!")) for name in row.names):
        return True
    if any(map(DECIMAL.fullmatch, row.names)) or any(name.isdigit() for name in typed):
        return True
    if any(" " in name for name in row.names):
        raise UserError(
            f"{file}: line {row.line} could be the header or the first record. If it is the header, name the text's "
            f"column with --text-field from: {list_names(row.values)}. If not, give its number, as in --text-field 1."
        )
    return False
