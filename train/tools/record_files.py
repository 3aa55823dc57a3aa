"""Writing records as CSV, TSV, JSONL or JSON."""

import csv
import io
import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from train.data.tasks.names import as_number
from transformer.errors import UserError

SEPARATORS = {".csv": ",", ".tsv": "\t"}
SUFFIXES = (*SEPARATORS, ".jsonl", ".json")
FORMULA_STARTS = ("=", "+", "-", "@", "\uff1d", "\uff0b", "\uff0d", "\uff20")  # and their full-width forms
Records = Sequence[dict[str, Any]]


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
    return json.dumps(_finite(value), ensure_ascii=False, default=str)


def columns_of(records: Records) -> list[str]:
    """All the records' fields. The last ones of the first record stay last."""
    columns = list(records[0])
    for record in records:
        names = list(record)
        if names == columns:
            continue
        place = len(columns)
        for name in reversed(names):
            if name in columns:
                place = columns.index(name)
            else:
                columns.insert(place, name)
    return columns


def as_cell(value: Any) -> str:
    if isinstance(value, dict | list | tuple):
        return as_json(value)
    return "" if _finite(value) is None else str(value)


def _inert(cell: str) -> str:
    """A spreadsheet runs a cell that begins like a formula, unless an apostrophe marks it as text."""
    is_formula = cell.lstrip().startswith(FORMULA_STARTS) or cell.startswith(("\t", "\r"))
    return f"'{cell}" if is_formula and as_number(cell) is None else cell


def _table(records: Records, separator: str) -> str:
    columns = columns_of(records)
    text = io.StringIO()
    for cells in (columns, *([as_cell(record.get(name)) for name in columns] for record in records)):
        # A spreadsheet that splits at semicolons would otherwise find a formula after one.
        hides_formula = any(";" in cell and any(start in cell for start in FORMULA_STARTS) for cell in cells)
        quoting: Any = csv.QUOTE_ALL if hides_formula and separator == "," else csv.QUOTE_MINIMAL
        csv.writer(text, delimiter=separator, quoting=quoting).writerow(map(_inert, cells))
    return text.getvalue()


def encode_records(records: Records, path: Path, marked: bool = False) -> bytes:
    """In the format that `path` names. A `marked` table has the byte-order mark by which Excel knows UTF-8."""
    suffix = path.suffix.lower()
    if suffix in SEPARATORS:
        return _table(records, SEPARATORS[suffix]).encode("utf-8-sig" if marked else "utf-8", "backslashreplace")
    lines = [as_json(record) for record in records]
    text = "[\n" + ",\n".join(lines) + "\n]" if suffix == ".json" else "\n".join(lines)
    return f"{text}\n".encode(errors="backslashreplace")
