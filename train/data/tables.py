"""The records of CSV and TSV files, and of workbooks."""

import contextlib
import csv
import itertools
import re
import warnings
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from train.data import files
from train.data.files import MARK
from train.data.header import (
    HEADER_LINES,
    NAME,
    NUMBER,
    Cells,
    Header,
    Naming,
    column_names,
    find_header,
    heads_numbers,
    naming,
)
from train.data.record import Record, list_names, plain
from transformer.errors import UserError
from transformer.plurals import counted

SEPARATORS = ",\t;|"
SAMPLE_LINES, SAMPLE_CHARACTERS = 60, 2**20


class RowError(UserError):
    """A row that does not fit its table."""


def _sample_rows(lines: list[str], separator: str) -> list[Cells]:
    """Those that are not blank."""
    csv.field_size_limit(files.MAX_RECORD)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    rows: list[Cells] = []
    done = 0
    with contextlib.suppress(csv.Error):  # reading the table reports it
        for cells in reader:
            row = Cells(done + 1, cells, "".join(lines[done : reader.line_num]))
            if row.width and (rows or row.source.strip(SEPARATORS + ' "\n')):
                rows.append(row)
            done = reader.line_num
    if len(rows) > 2 and rows[-1].source.count('"') % 2:
        rows.pop()  # the sample may end inside it
    return rows


def _best_header(lines: list[str], separators: str, typed: Collection[str]) -> tuple[Header, str] | None:
    """With the separator under which it names a field and has the most cells. None if all lines are blank."""

    def merit(choice: tuple[Header, str]) -> tuple[Any, ...]:
        row, rival = choice[0].row, choice[0].rival
        names_field = bool(naming(row, typed))
        return names_field, row.width > 1, -row.line, row.width, len(row.values), rival is not None

    samples = {separator: _sample_rows(lines, separator) for separator in separators}
    choices = [(find_header(rows, typed), separator) for separator, rows in samples.items() if rows]
    return max(choices, key=merit, default=None)


def looks_like_table(path: Path, head: str, typed: Collection[str]) -> bool:
    """Whether a file with another extension opens with short names, over rows of as many cells."""
    lines = [f"{line}\n" for line in head.split("\n", SAMPLE_LINES)[:SAMPLE_LINES] if line.strip()][:12]
    found = _best_header(lines, SEPARATORS, typed)
    if found is None:
        return False
    (row, below, has_title, _), separator = found
    if row.width < 2 or not below or not below[0].fits(row):
        return False
    own, has_numbers = naming(row, typed), heads_numbers(row, below)
    is_even = all(len(each.values) == len(row.values) for each in below)
    is_tight = f"{separator} " not in row.source  # prose has a space after a comma
    are_names = all(NAME.fullmatch(name) or not name for name in row.names) or (own >= Naming.SURE and is_even)
    if own:
        is_table = (is_tight and not has_title) or (is_even and (is_tight or has_numbers or own == Naming.TYPED))
    else:
        is_table = is_tight and is_even and len(below) > 1 and all(each.values != row.values for each in below)
    if are_names and not is_table and own and is_even:
        warnings.warn(f"{path} is read as prose. If it is a table, pass --data-format csv.", stacklevel=1)
    return are_names and is_table


@dataclass(frozen=True)
class _Csv:
    path: Path
    encoding: str | None
    first: Cells  # the header, or else the first record
    separator: str

    def _lines(self) -> Iterator[str]:
        """From the header on. Where files were joined, the next header loses its byte-order mark."""
        heading = self.first.source
        for line in itertools.islice(files.read_lines(self.path, self.encoding), self.first.line - 1, None):
            if MARK in line and line.endswith(MARK + heading):
                line = line.removesuffix(MARK + heading) + "\n"  # the file before may lack its last line break
                if line == "\n":
                    line = MARK + "\n"
            yield line

    def rows(self, quoted: bool) -> Iterator[Cells]:
        """Each row, checked against the first. An empty line is one only in a table of one column."""
        first, separator, width = self.first, self.separator, self.first.width
        source: list[str] = []

        def remembered() -> Iterator[str]:
            for line in self._lines():
                source.append(line)
                yield line

        spaced = width > 1 and first.source.count(separator) == first.source.count(f"{separator} ")
        quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
        reader = csv.reader(remembered(), delimiter=separator, skipinitialspace=spaced, quoting=quoting, strict=True)
        line = first.line
        try:
            for cells in reader:
                row = Cells(line, cells, "".join(source))
                line += len(source)
                source.clear()
                if row.source == MARK + "\n" or (width > 1 and not row.source.strip(" \n")):
                    continue
                is_padding = not cells or (len(first.values) > 1 and len(cells) != len(first.values) and not row.width)
                if len(cells) != len(first.values) and not is_padding and not row.fits(first):
                    raise RowError(
                        f"{self.path}, line {row.line}: the row has {counted(len(cells), '{} cells')}, "
                        f"and line {first.line} has "
                        f"{len(first.values)}. Quote any text that holds {separator!r} or a line break. If line "
                        f"{first.line} is a title, remove it, or name a column of the header with --text-field."
                    )
                yield row
        except csv.Error as error:
            cause = "a quote is never closed" if "end of data" in str(error) else error
            raise RowError(f"{self.path}, line {line}: broken row ({cause}). Check its quotes.") from None

    def count_rows(self, quoted: bool) -> int | None:
        """None if they do not all fit."""
        try:
            return sum(1 for _ in self.rows(quoted))
        except RowError:
            return None

    def uses_quotes(self) -> bool:
        """Spreadsheets quote a TSV's cells. Most programs do not, and then a quotation mark is part of the text."""
        opens_quote = (line.startswith('"') or '\t"' in line for line in self._lines())
        if self.separator != "\t" or self.first.source.startswith('"') or not any(opens_quote):
            return True
        quoted, raw = self.count_rows(quoted=True), self.count_rows(quoted=False)
        if quoted is None or raw is None:
            return quoted is not None
        # Both readings fit. A spreadsheet quotes a cell only for a quotation mark, a comma or a line break in it.
        doubtful, has_doubled = None, False
        for row in self.rows(quoted=True):
            for cell in row.values:
                is_wrapped = '"' + cell.replace('"', '""') + '"' in row.source
                if ('"' in cell and not is_wrapped) or (quoted != raw and _is_several_rows(row)):
                    warnings.warn(
                        f"The cells of {self.path} are not quoted, so quotation marks are text.", stacklevel=1
                    )
                    return False
                has_doubled = has_doubled or '"' in cell
                if is_wrapped and not re.search('[",;]', cell):
                    doubtful = doubtful or row
        if has_doubled:
            return True
        if doubtful is not None:
            raise UserError(
                f"{self.path}, line {doubtful.line}: the quotation marks could be part of the text, or only enclose "
                "a cell. Save the table as CSV or JSONL."
            )
        warnings.warn(f"Quotation marks around a whole cell of {self.path} are not read as its text.", stacklevel=1)
        return True


def _is_several_rows(merged: Cells) -> bool:
    """Whether its lines, each with as many tabs as the header, are too regular to be one cell's."""
    lines = [line.split("\t") for line in merged.source.split("\n") if line.strip()]
    if len(lines) < 2 or len(lines[0]) == 1 or not all(cell.strip(' "') for line in lines for cell in line):
        return False
    return len(lines) > 2 or any(all(map(NUMBER.fullmatch, column)) for column in zip(*lines, strict=False))


def read_csv(path: Path, encoding: str | None, typed: Collection[str]) -> Iterator[Record]:
    lines: list[str] = []
    for line in files.read_lines(path, encoding):
        lines.append(line)
        if len(lines) == SAMPLE_LINES or sum(map(len, lines)) > SAMPLE_CHARACTERS:
            break
    found = _best_header(lines, "\t,;|" if files.suffix(path) == ".tsv" else SEPARATORS, typed)
    if found is None and any(line.strip(SEPARATORS + ' "\n') for line in files.read_lines(path, encoding)):
        raise UserError(f"{path} has no header in its first {HEADER_LINES} lines.")
    if found is not None:
        header, separator = found
        names = column_names(header, str(path), typed)
        table = _Csv(path, encoding, header.row, separator)
        yield from _records(table.rows(table.uses_quotes()), names, f"{path}, line")


def read_workbook(path: Path, sheet: str | None, typed: Collection[str]) -> Iterator[Record]:
    """Cells are read as the text that saving them as CSV would give."""
    import python_calamine

    try:
        with path.open("rb") as file:
            book = python_calamine.CalamineWorkbook.from_filelike(file)
        chosen = book.get_sheet_by_name(_choose_sheet(book, path, sheet))
    except python_calamine.CalamineError as error:
        raise UserError(f"{path} cannot be read as a workbook: {error}.") from None
    if not chosen.height:
        return

    def rows() -> Iterator[Cells]:
        return (Cells(line, list(map(_cell_text, row))) for line, row in enumerate(chosen.iter_rows(), 1))

    if sample := list(itertools.islice((row for row in rows() if row.width), SAMPLE_LINES)):
        header = find_header(sample, typed)
        names = column_names(header, str(path), typed)
        yield from _records(itertools.islice(rows(), header.row.line - 1, None), names, f"{path}, row")


def _choose_sheet(book: Any, path: Path, wanted: str | None) -> str:
    names = book.sheet_names
    if wanted is None:
        chosen = names if len(names) == 1 else [name for name in names if book.get_sheet_by_name(name).height]
    else:
        chosen = [name for name in names if plain(name) == plain(wanted)]
    if len(chosen) > 1 or (wanted is not None and not chosen):
        problem = "several sheets with cells" if chosen else f"no sheet {wanted!r}"
        raise UserError(f"{path} has {problem}. Choose with --sheet from: {list_names(chosen or names)}.")
    return (chosen or names)[0]


def _cell_text(value: Any) -> str:
    if isinstance(value, bool):
        return str(value).upper()
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _records(rows: Iterable[Cells], names: list[str] | None, place: str) -> Iterator[Record]:
    """`rows` begin with the header, if there are `names`. Blank rows are records, except those that end the table."""
    rows = iter(rows)
    first = next(rows)
    has_header, heading = names is not None, set(first.names)
    if names is None:
        names, rows = [str(number) for number in range(1, len(first.values) + 1)], itertools.chain([first], rows)
    blank: list[int] = []
    repeats = 0
    for row in rows:
        where, cells = f"{place} {row.line}", row.values
        if not any(map(str.strip, cells)) and '"' not in row.source:
            blank.append(row.line)
            continue
        is_suspect = row.source.startswith(MARK) or (len(cells[0]) < 200 and row.cell(0) in heading)
        if has_header and is_suspect and _is_header_again(row, first, where):
            repeats += 1
            continue
        if len(cells) > len(names) and cells[len(names)].startswith(" ") and cells[len(names)].strip():
            raise UserError(
                f"{where}: the text seems to spill into a column with no name. Name that column, or quote the text."
            )
        yield from (Record(dict.fromkeys(names, ""), f"{place} {line}") for line in blank)
        blank.clear()
        yield Record(dict(itertools.zip_longest(names, cells[: len(names)], fillvalue="")), where)
    if repeats:
        warnings.warn(
            f"{counted(repeats, 'Skipped {} rows that repeat the header')}, in {place} {first.line}.", stacklevel=1
        )


def _is_header_again(row: Cells, header: Cells, where: str) -> bool:
    """Joined files repeat their header."""
    if header.width == 1:
        if row.values == header.values:
            raise UserError(
                f"{where}: {row.cell(0)!r} could be a text, or the header of a joined file. "
                "Remove the line, or rename the column."
            )
        return False
    names = [name.removeprefix(MARK) for name in row.names]
    if names == header.names:
        return True
    if set(names) == set(header.names) or (row.source.startswith(MARK) and set(header.names).intersection(names)):
        raise UserError(f"{where}: a table with other columns begins here. Give it as a file of its own.")
    return False
