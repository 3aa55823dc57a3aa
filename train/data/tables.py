"""The records of CSV, TSV and Parquet files."""

import contextlib
import csv
import itertools
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from train.data.chats import BESIDE, as_chat
from train.data.fields import Record, Wanted, find_fields, note_half_a_pair, plain, text_columns, with_nested
from train.data.files import MARK, read_lines
from train.data.headers import NUMBER, Header, Row, find_header
from transformer.errors import UserError


class RowError(UserError):
    """A row that does not fit its table."""


@dataclass(frozen=True)
class Table:
    path: Path
    encoding: str | None
    header: Header

    def _lines(self) -> Iterator[str]:
        """From the header on. Where files were joined, the next header loses its byte-order mark."""
        heading = self.header.row.source
        for line in itertools.islice(read_lines(self.path, self.encoding), self.header.row.line - 1, None):
            if MARK in line and line.endswith(MARK + heading):
                line = line.removesuffix(MARK + heading) + "\n"  # the file before may lack its last line break
                if line == "\n":
                    line = MARK + "\n"
            yield line

    def rows(self, quoted: bool) -> Iterator[Row]:
        """The header, then each row that is not an empty line, checked against it."""
        separator, heading = self.header.separator, self.header.row
        source: list[str] = []

        def remembered() -> Iterator[str]:
            for line in self._lines():
                source.append(line)
                yield line

        spaced = heading.width > 1 and heading.source.count(separator) == heading.source.count(f"{separator} ")
        quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
        reader = csv.reader(remembered(), delimiter=separator, skipinitialspace=spaced, quoting=quoting, strict=True)
        line, width = heading.line, heading.width
        try:
            for cells in reader:
                row = Row(line, cells, "".join(source))
                line += len(source)
                source.clear()
                if row.source == MARK + "\n" or (width > 1 and not row.source.strip(" \n")):
                    continue
                if len(cells) != len(heading.cells) and not row.fits(heading) and not self._is_filler(row):
                    raise RowError(
                        f"{self.path}, line {row.line}: the row has {len(cells)} cells and the header "
                        f"{len(heading.cells)}. Remove it, or quote any text that holds {separator!r} or a line break."
                    )
                yield row
        except csv.Error as error:
            raise RowError(f"{self.path}, line {line}: broken row ({error}). Check its quotes.") from None

    def _is_filler(self, row: Row) -> bool:
        """An empty line, or a spreadsheet's row of bare separators."""
        return not row.cells or (len(self.header.row.cells) > 1 and not row.width)

    def fits(self, quoted: bool) -> bool:
        try:
            for _ in self.rows(quoted):
                pass
        except RowError:
            return False
        return True


def _uses_quotes(table: Table) -> bool:
    """Spreadsheets quote a TSV's cells. Most programs do not, and then a quotation mark is part of the text."""
    if table.header.row.source.startswith('"'):
        return True
    if not table.fits(quoted=True):
        return False
    rows = (row for row in table.rows(quoted=True) if row.source.startswith('"') or '\t"' in row.source)
    first = next(rows, None)
    if first is None or first.line == table.header.row.line or not table.fits(quoted=False):
        return True
    # Both readings fit. Is the file as a spreadsheet would have written it?
    merged: Row | None = None
    doubled = stray = False
    for row in table.rows(quoted=True):
        if merged is None and "\n" in row.source.rstrip("\n"):
            merged = row
        for cell in row.cells:
            wrapped = '"' + cell.replace('"', '""') + '"' in row.source
            doubled = doubled or (wrapped and '"' in cell)
            stray = stray or (not wrapped and '"' in cell)
    if doubled and not stray:
        return True
    if stray or (merged is not None and _is_several_rows(merged)):
        warnings.warn(f"The cells of {table.path} are not quoted, so its quotation marks are text.", stacklevel=2)
        return False
    if merged is None and _wraps_as_needed(table):
        warnings.warn(f"Quotation marks around a whole cell of {table.path} are not read as its text.", stacklevel=2)
        return True
    raise UserError(
        f"{table.path}, line {(merged or first).line}: the quotation marks could be part of the text, or only "
        "enclose a cell. Save the table as CSV or JSONL."
    )


def _wraps_as_needed(table: Table) -> bool:
    """Whether only cells with a comma or a semicolon are in quotes, as Excel has them."""
    cells = (cell for row in table.rows(quoted=False) for cell in row.cells)
    return all("," in cell or ";" in cell for cell in cells if cell.startswith('"'))


def _is_several_rows(merged: Row) -> bool:
    """Whether its lines, each with as many tabs as the header, are too regular to be one cell's."""
    lines = [line.split("\t") for line in merged.source.split("\n") if line.strip()]
    if len(lines[0]) == 1 or not all(cell.strip(' "') for line in lines for cell in line):
        return False
    return len(lines) > 2 or any(all(map(NUMBER.fullmatch, column)) for column in zip(*lines, strict=False))


def _is_header_again(row: Row, table: Table, names: set[str]) -> bool:
    """Joined files repeat their header."""
    heading, where = table.header.row, f"{table.path}, line {row.line}"
    if heading.width == 1:
        if row.cells == heading.cells:
            raise UserError(
                f"{where}: {row.cell(0)!r} could be a text, or the header of a joined file. "
                "Remove the line, or rename the column."
            )
        return False
    cells = [cell.removeprefix(MARK) for cell in row.names]
    if cells == heading.names:
        return True
    if set(cells) == names or (row.source.startswith(MARK) and names.intersection(cells)):
        raise UserError(f"{where}: a table with other columns begins here. Give it as a file of its own.")
    return False


def table_rows(table: Table) -> Iterator[Row]:
    """The header and each row, with quotation marks read as the file means them."""
    return table.rows(quoted=table.header.separator != "\t" or _uses_quotes(table))


def read_csv(path: Path, wanted: Wanted, encoding: str | None) -> Iterator[Record]:
    header = find_header(path, wanted, encoding)
    if header is None:
        return
    names = header.row.cells[: header.row.width]
    columns = text_columns(names, wanted, str(path))
    note_half_a_pair(names, wanted, path)
    for row, values in read_columns(Table(path, encoding, header), columns):
        values[-1] = as_chat(names[columns[-1]], values[-1], zip(names, row.cells, strict=False))
        yield Record(f"line {row.line}", values)


def read_columns(table: Table, columns: Sequence[int], telling: int = -1) -> Iterator[tuple[Row, list[Any]]]:
    """Each row below the header, with these cells. A name in the `telling` one of them may be the header again."""
    path, header = table.path, table.header
    names = header.row.cells[: header.row.width]
    rows = table_rows(table)
    next(rows, None)
    known, repeats = set(map(plain, names)), 0
    for row in rows:
        if row.width > len(names) == columns[-1] + 1 and row.cells[len(names)].startswith(" "):
            raise UserError(
                f"{path}, line {row.line}: the text seems to run on into a column with no name. "
                f"Name that column, or quote any text that holds {header.separator!r}."
            )
        values = [row.cells[column] if column < len(row.cells) else "" for column in columns]
        suspect = row.source.startswith(MARK) or (len(values[telling]) < 200 and plain(values[telling]) in known)
        if suspect and _is_header_again(row, table, known):
            repeats += 1
        else:
            yield row, values
    if repeats:
        warnings.warn(f"Skipped {repeats:,} rows that repeat the header of {path}.", stacklevel=2)


@contextlib.contextmanager
def open_parquet(path: Path) -> Iterator[Any]:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise UserError(f"Reading {path} needs the parquet extra: pip install pyarrow.") from None
    try:
        # A pre-buffer would keep all that was read.
        with path.open("rb") as raw, pyarrow.parquet.ParquetFile(raw, pre_buffer=False) as file:
            yield file
    except UnicodeDecodeError as error:
        near = error.object[: error.end + 20][-50:].decode(errors="replace")
        raise UserError(f"{path} holds text that is not UTF-8, near {near!r}. Write it again as UTF-8.") from None
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"{path} is not a whole Parquet file: {error}") from None


def _outline(fields: Any) -> dict[str, Any]:
    """An empty record with the fields of an Arrow schema, and of each struct in it."""
    from pyarrow.types import is_struct

    return {field.name: _outline(field.type) if is_struct(field.type) else None for field in fields}


def read_parquet(path: Path, wanted: Wanted) -> Iterator[Record]:
    number = 0
    with open_parquet(path) as file:
        names = file.schema_arrow.names
        is_nested = not find_fields(names, wanted)
        if is_nested:
            names = list(with_nested(_outline(file.schema_arrow)))
        chosen = [names[column] for column in text_columns(names, wanted, str(path))]
        note_half_a_pair(names, wanted, path)
        beside = [name for name in names if plain(name) in BESIDE]
        for batch in file.iter_batches(256, columns=list(dict.fromkeys(chosen + beside))):
            for row in map(with_nested, batch.to_pylist()) if is_nested else batch.to_pylist():
                number += 1
                yield Record(f"row {number}", [as_chat(name, row.get(name), row.items()) for name in chosen])
