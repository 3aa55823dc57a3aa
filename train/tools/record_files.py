"""Writing records as CSV, TSV, JSONL or JSON."""

import csv
import io
import json
import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from train.data import files
from train.data.labels import as_number
from train.data.read import Source
from transformer.errors import UserError

SEPARATORS = {".csv": ",", ".tsv": "\t"}
SUFFIXES = (*SEPARATORS, ".jsonl", ".json")
FORMULA_STARTS = ("=", "+", "-", "@", "\uff1d", "\uff0b", "\uff0d", "\uff20")  # and their full-width forms
LINE_BREAKS = {
    code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)
}  # JSON allows these, but `splitlines` cuts there
Fields = dict[str, Any]


def check_suffix(path: Path) -> None:
    if path.suffix.lower() not in SUFFIXES:
        raise UserError(f"The name {path} must end in one of {', '.join(SUFFIXES)}, which says how to write it.")


def _finite(value: Any) -> Any:
    """JSON has no NaN, which is how tables mark a gap."""
    if isinstance(value, dict):
        return {name: _finite(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def as_json(value: Any) -> str:
    return json.dumps(_finite(value), ensure_ascii=False, default=str).translate(LINE_BREAKS)


def columns_of(records: Iterable[Fields]) -> tuple[list[str], int]:
    """All the records' fields, each after the one that it first followed, and how many records there are."""
    columns: list[str] = []
    count = 0
    for record in records:
        count += 1
        if (names := list(record)) != columns:
            place = 0
            for name in names:
                if name not in columns:
                    columns.insert(place, name)
                place = columns.index(name) + 1
    return columns, count


def as_cell(value: Any) -> str:
    if isinstance(value, dict | list | tuple):
        return as_json(value)
    return "" if _finite(value) is None else str(value)


def _inert(cell: str) -> str:
    """A spreadsheet runs a cell that begins like a formula, unless an apostrophe marks it as text."""
    is_formula = cell.lstrip().startswith(FORMULA_STARTS) or cell.startswith(("\t", "\r"))
    return f"'{cell}" if is_formula and as_number(cell) is None else cell


def _table_line(cells: Sequence[str], separator: str) -> str:
    # A spreadsheet that splits at semicolons would otherwise find a formula after one.
    hides_formula = any(";" in cell and any(start in cell for start in FORMULA_STARTS) for cell in cells)
    quoting: Any = csv.QUOTE_ALL if hides_formula and separator == "," else csv.QUOTE_MINIMAL
    text = io.StringIO()
    csv.writer(text, delimiter=separator, quoting=quoting).writerow(map(_inert, cells))
    return text.getvalue()


def write_records(
    file: BinaryIO, path: Path, columns: Sequence[str], records: Iterable[Fields], source: Source | None
) -> int:
    """In the format that `path` names. Returns how many there were."""
    suffix, count = path.suffix.lower(), 0

    def write(text: str) -> None:
        file.write(text.encode(errors="backslashreplace"))

    if suffix in SEPARATORS:
        first = None if source is None else source.paths[0]
        if first is not None and files.suffix(first) not in files.ARROW_SUFFIXES and files.states_its_encoding(first):
            write(files.MARK)  # the input is from Excel, which knows UTF-8 only by this
        write(_table_line(columns, SEPARATORS[suffix]))
    for record in records:
        if suffix in SEPARATORS:
            write(_table_line([as_cell(record.get(name)) for name in columns], SEPARATORS[suffix]))
        elif suffix == ".json":
            write((",\n" if count else "[\n") + as_json(record))
        else:
            write(as_json(record) + "\n")
        count += 1
    write("\n]\n" if suffix == ".json" else "")
    return count
