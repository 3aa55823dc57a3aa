"""Which row of a table is its header, and what separates its cells.

The first row is, unless a later one that names the text is set apart from a title. If either could be, we ask.
"""

import contextlib
import csv
import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal, NamedTuple

from train.data import files
from train.data.chats import CHATS
from train.data.fields import LIKELY, AnyField, Wanted, choose_from, find_fields, plain, why_no_field
from transformer.errors import UserError

SEPARATORS = ",\t;|"
HEADER_LINES = 30  # a title and notes may stand above the header
SAMPLE_LINES = 60
SAMPLE_CHARACTERS = 2**20
LONGEST_NAME = 31
NAME = re.compile(rf"[^\W\d][\w .-]{{0,{LONGEST_NAME - 1}}}")
NUMBER = re.compile(r"[a-z]{0,3}[-+]?\d[\d.,:/ -]*")  # also a date, or an id such as "r17"
NO_VALUE = ("", "na", "n/a", "#n/a", "nan", "none", "null", "unknown", "-", "?")  # stand in for a missing number
ASK_FOR_TEXT = "If this is not a table, pass --data-format text."
Role = Literal["header", "data", "either"]


@dataclass(frozen=True)
class Row:
    line: int  # from 1
    cells: list[str]
    source: str  # as the file has it

    @cached_property
    def width(self) -> int:
        """Without the empty cells that a spreadsheet pads a row with."""
        return max((number for number, cell in enumerate(self.cells, 1) if cell.strip()), default=0)

    @property
    def names(self) -> list[str]:
        return [plain(cell) for cell in self.cells[: self.width]]

    def cell(self, column: int) -> str:
        return plain(self.cells[column]) if column < len(self.cells) else ""

    def fits(self, header: "Row") -> bool:
        if len(header.cells) == 1:  # a comma at the end of a row may be the text's own
            return len(self.cells) == 1
        return len(self.cells) >= header.width and self.width <= len(header.cells)


@dataclass(frozen=True)
class Header:
    """A row as it would be if it were the header. Blank rows are left out of those around it."""

    row: Row
    separator: str
    above: list[Row]
    below: list[Row]
    wanted: Wanted

    @cached_property
    def fields(self) -> list[str]:
        return find_fields(self.row.cells, self.wanted)

    @property
    def is_sure(self) -> bool:
        """Whether it names the text outright. "Document" or "Content" may well begin a title."""
        return bool(self.fields) and (self.wanted is not None or self.fields[0] not in (*LIKELY, *CHATS))

    @property
    def word_recurs(self) -> bool:
        """Whether its word for the text turns up again in that column, as a value would."""
        names = self.row.names
        column = names.index(self.fields[-1])
        return any(row.cell(column) == names[column] and row.names != names for row in self.below)

    @property
    def fits(self) -> bool:
        return all(row.fits(self.row) for row in self.below)

    @cached_property
    def heads_numbers(self) -> bool:
        """Whether a column of numbers begins right under it."""
        return len(self.below) > 1 and any(map(self._heads_numbers_in, range(self.row.width)))

    def _heads_numbers_in(self, column: int) -> bool:
        numbers_below = all(NUMBER.fullmatch(row.cell(column)) for row in self.below)
        numbers_above = any(row.cell(column).isdigit() for row in self.above)
        cell = self.row.cell(column)
        return numbers_below and not numbers_above and not NUMBER.fullmatch(cell) and cell not in NO_VALUE

    @property
    def is_one_word(self) -> bool:
        return self.row.width == 1 and self.row.cell(0).isidentifier() and self.fits


def _sample(path: Path, encoding: str | None) -> list[str]:
    lines: list[str] = []
    size = 0
    for line in files.read_lines(path, encoding):
        lines.append(line)
        size += len(line)
        if len(lines) == SAMPLE_LINES or size > SAMPLE_CHARACTERS:
            break
    return lines


def _candidates(lines: Sequence[str], separator: str, wanted: Wanted) -> list[Header]:
    csv.field_size_limit(files.MAX_RECORD)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    rows: list[Row] = []
    done = 0
    with contextlib.suppress(csv.Error):  # reading the table reports it
        for cells in reader:
            source = "".join(lines[done : reader.line_num])
            row = Row(done + 1, cells, source)
            if row.width and (rows or source.strip(SEPARATORS + ' "\n')):
                rows.append(row)
            done = reader.line_num
    if len(rows) > 2 and rows[-1].source.count('"') % 2:
        rows.pop()  # the sample may end inside it
    return [
        Header(row, separator, rows[:place], rows[place + 1 :], wanted)
        for place, row in enumerate(rows)
        if row.line <= HEADER_LINES
    ]


def _role(later: Header, first: Header) -> Role:
    """What a later row is. A cell may hold any word, so the word "text" alone never makes it the header."""
    row, names = later.row, later.row.names
    is_names = len(set(names)) == len(names) and not any(len(name) > 80 or name.isdigit() for name in names)
    if not is_names or names == first.row.names or not later.below or not later.below[0].fits(row):
        return "data"
    if not later.fields:  # as in "Document,Q3" over "id,review" over "1,good"
        is_rival = first.fields and not first.is_sure and row.width > 1 and later.heads_numbers
        return "either" if is_rival else "data"
    is_wider = all(above.width < row.width or above.source.startswith("# ") for above in later.above)
    has_gap = _gap(later.above[-1], row) and not _gap(row, later.below[0])
    if not is_wider and not later.heads_numbers and (first.is_sure or later.word_recurs):
        return "data"
    if first.fields:  # only a plainly better row replaces one that would serve
        first_could_be_names = not is_wider and all(name.isidentifier() for name in first.row.names)
        is_set_apart = has_gap or (later.heads_numbers and not first_could_be_names) or (is_wider and not first.fits)
        is_better = later.is_sure and not first.is_sure and not later.word_recurs and all(map(NAME.fullmatch, names))
        return "header" if is_set_apart and is_better and row.width > 1 else "either"
    if is_wider or later.wanted is not None:
        return "header"
    if row.width > 1:
        return "header" if has_gap or (later.heads_numbers and not later.word_recurs) else "either"
    return _role_in_one_column(later, first, has_gap)


def _role_in_one_column(later: Header, first: Header, has_gap: bool) -> Role:
    """Any line could be a row of such a table, so the look of the first must tell."""
    is_second = len(later.above) == 1
    if first.is_one_word and all(row.cell(0).isidentifier() for row in first.below):  # a list may hold any word
        if is_second and has_gap:
            return "header"
        return "either" if later.is_sure and (is_second or has_gap) else "data"
    title = first.row.cell(0)
    is_title = first.row.width == 1 and (len(title.split()) > 2 or not NAME.fullmatch(title))
    follows_title = is_second and (is_title or has_gap)
    stands_apart = has_gap and later.is_sure
    return "header" if follows_title or stands_apart else "either"


def _gap(row: Row, below: Row) -> bool:
    return below.line > row.line + row.source.count("\n")


def find_header(path: Path, wanted: Wanted, encoding: str | None) -> Header | None:
    """None for a file with nothing in it."""
    lines = _sample(path, encoding)
    separators = "\t,;|" if files.suffix(path) == ".tsv" else SEPARATORS
    by_separator = [_candidates(lines, separator, wanted) for separator in separators]
    readings = [reading for reading in by_separator if reading]
    if not readings:
        if any(line.strip(SEPARATORS + ' "\n') for line in files.read_lines(path, encoding)):
            raise UserError(f"{path} has no header in its first {HEADER_LINES} lines.")
        return None
    best = max(readings, key=lambda reading: _suitability(reading[0]))
    first = best[0]
    if first.row.width > 1 and first.fits:
        readings = [best]
    others = sorted((later for reading in readings for later in reading[1:]), key=_suitability, reverse=True)
    others.sort(key=lambda later: later.row.line)
    roles = [_role(later, first) for later in others]
    if "header" in roles:
        header = others[roles.index("header")]
        warnings.warn(f"The header of {path} is line {header.row.line}; what is above it is skipped.", stacklevel=2)
        return header
    if "either" in roles:
        rival = others[roles.index("either")].row
        raise UserError(
            f"{path}: the header could be line {first.row.line} or line {rival.line}. Remove any lines above it, or "
            f"name a column that only it has. {choose_from([*first.row.cells, *rival.cells], wanted)}"
        )
    if not first.fields and not isinstance(wanted, AnyField):
        _accept_only_column(first, path)
    return first


class Suitability(NamedTuple):
    """Of one line's separators, the best is the greatest in this order."""

    names_the_text: bool
    filled_cells: int
    cells: int


def _suitability(header: Header) -> Suitability:
    return Suitability(bool(header.fields), header.row.width, len(header.row.cells))


def _accept_only_column(header: Header, path: Path) -> None:
    """One word right over one column is its name. Any other header must name the text."""
    row, wanted = header.row, header.wanted
    if wanted is None and header.is_one_word and header.below and not _gap(row, header.below[0]):
        warnings.warn(f"{row.cells[0]!r}, in line {row.line} of {path}, is taken as the column's name.", stacklevel=2)
        return
    problem = why_no_field(row.cells, wanted)
    widest = max([row, *header.below[:HEADER_LINES]], key=lambda each: each.width)  # `row` may be a title
    choices = choose_from(row.cells + widest.cells, wanted)
    raise UserError(f"{path} is a table, and in line {row.line} {problem}. {choices} {ASK_FOR_TEXT}")


def looks_like_table(path: Path, head: str, wanted: Wanted) -> bool:
    """Whether a file with another extension starts with short names, over rows of as many cells."""
    sample = head.split("\n", SAMPLE_LINES)[:SAMPLE_LINES]
    lines = [f"{line}\n" for line in sample if line.strip()][:15]
    for separator in SEPARATORS:
        for header in _candidates(lines, separator, wanted)[:5]:
            row, below = header.row, header.below[:9]
            names = row.names[1:] if not row.cell(0) and header.heads_numbers else row.names  # pandas' unnamed index
            if row.width < 2 or not below or not below[0].fits(row):
                continue
            is_even = all(len(each.cells) == len(row.cells) for each in below)
            is_tight = f"{separator} " not in row.source  # prose has a space after a comma
            opens_tight = is_tight and not header.above
            # Beside a column that names the text outright, the others may be called "#" or "price ($)".
            is_plain_table = header.is_sure and opens_tight and is_even and max(map(len, names)) <= LONGEST_NAME
            if not is_plain_table and not all(map(NAME.fullmatch, names)):
                continue
            if not header.fields:
                if opens_tight and is_even and len(below) > 1 and all(each.cells != row.cells for each in below):
                    return True  # `find_header` then asks for the field
            elif opens_tight or (is_even and (is_tight or wanted is not None or header.heads_numbers)):
                warnings.warn(f"{path} is read as a table, for its {header.fields[-1]!r}. {ASK_FOR_TEXT}", stacklevel=2)
                return True
            elif is_even:
                warnings.warn(f"{path} is read as prose. If it is a table, pass --data-format csv.", stacklevel=2)
                return False
    return False
