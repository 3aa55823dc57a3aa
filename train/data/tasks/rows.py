"""Whole records, with all their fields, from tables and JSON."""

import ast
import json
import re
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from train.data import tables
from train.data.corpus import Source
from train.data.fields import AnyField, plain, with_nested
from train.data.headers import NAME, Header, find_header
from train.data.json_records import read_values
from train.data.records import Reading, detect_format
from transformer.errors import UserError

DECIMAL = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,3})?", re.ASCII)
QUOTED = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""", re.DOTALL)
RECORD_KEYS = {"context", "text", "tokens", "paragraphs", "chosen", "messages", "conversations"}


class NamedClass(int):
    """A class's number, with the name that the datasets library stored for it in a Parquet file."""

    name: str


@dataclass(frozen=True)
class Row:
    where: str  # as in "reviews.csv, line 3"
    fields: dict[str, Any]

    def _among(self, name: str) -> dict[str, Any]:
        return with_nested(self.fields) if "." in name else self.fields

    def find(self, *names: str) -> str | None:
        """How this record spells the first of these names that it has, in any case. A dot leads into an object."""
        for name in names:
            keys = [key for key in self._among(name) if plain(key) == plain(name)]
            if len(keys) > 1:
                raise UserError(f"{self.where}: more than one field is named {name!r}. Rename all but one.")
            if keys:
                return keys[0]
        return None

    def get(self, name: str) -> Any:
        if name in self.fields:
            return self.fields[name]
        key = self.find(name)
        return None if key is None else self._among(key)[key]

    @property
    def listing(self) -> str:
        return ", ".join(name.strip()[:40] for name in list(with_nested(self.fields))[:20] if name.strip())


def text_paths(source: Source) -> list[Path]:
    if not source.is_text:
        raise UserError(f"{source.name} holds tokens, and this task needs text. Give the files they were made from.")
    return source.paths


def format_of(path: Path, reading: Reading, signs: Sequence[str]) -> str:
    return detect_format(path, reading, AnyField(tuple(signs)))


def read_rows(path: Path, kind: str, encoding: str | None, signs: Sequence[str]) -> list[Row]:
    """`signs` are names that a table's header is likely to have. Without a header, columns are named 1, 2, ..."""
    if kind == "parquet":
        return list(_parquet(path))
    if kind in ("json", "jsonl"):
        return list(_json(path, encoding, by_line=kind == "jsonl"))
    header = find_header(path, AnyField(tuple(signs)), encoding)
    return [] if header is None else list(_table(tables.Table(path, encoding, header)))


def _is_data(header: Header) -> bool:
    """Whether the first row is a record: it has a number over a column of numbers, or a sentence."""
    if header.fields:
        return False
    row = header.row
    has_sentence = any(len(cell.split()) > 3 and not NAME.fullmatch(cell.strip()) for cell in row.cells)
    if row.names in ([str(n) for n in range(row.width)], ["", *(str(n) for n in range(row.width - 1))]):
        return False  # pandas' names for columns that had none
    has_number = any(DECIMAL.fullmatch(cell.strip()) for cell in row.cells)
    return has_number or (has_sentence and not header.heads_numbers)


def _table(table: tables.Table) -> Iterator[Row]:
    path, heading = table.path, table.header.row
    if _is_data(table.header):
        warnings.warn(f"{path} has no header, so its columns are named by number, from 1.", stacklevel=2)
        numbers = [str(number) for number in range(1, len(heading.cells) + 1)]
        for row in tables.table_rows(table):
            if row.width:
                yield Row(f"{path}, line {row.line}", dict(zip(numbers, row.cells, strict=False)))
        return
    names: list[str] = []
    for number, name in enumerate(heading.cells[: heading.width], 1):
        if name.strip() and name in names:
            raise UserError(f"{path}: more than one field is named {name!r}. Rename all but one.")
        names.append(f"Unnamed: {number}" if name in names else name)
    telling = heading.names.index(table.header.fields[0]) if table.header.fields else -1
    for row, cells in tables.read_columns(table, range(len(names)), telling):
        if len(names) == 1 or any(cell.strip() for cell in cells):  # under one column, an empty line is an empty text
            yield Row(f"{path}, line {row.line}", dict(zip(names, cells, strict=True)))


def _json(path: Path, encoding: str | None, by_line: bool) -> Iterator[Row]:
    values = list(read_values(path, encoding, by_line))
    if len(values) == 1 and isinstance(values[0][1], dict):
        values = _unwrapped(values[0][1], path) or values
    for place, value in values:
        if isinstance(value, str):
            value = {"text": value}
        if not isinstance(value, dict):
            raise UserError(f"{path}, {place}: expected a record with named fields, found {str(value)[:40]}.")
        yield Row(f"{path}, {place}", value)


def _unwrapped(whole: dict[str, Any], path: Path) -> list[tuple[str, Any]]:
    """The records of a file like {"version": 1, "data": [...]}. Nothing, if the object is a record itself."""
    lists = [key for key, items in whole.items() if isinstance(items, list) and items and isinstance(items[0], dict)]
    if not lists or RECORD_KEYS.intersection(map(plain, whole)):
        return []
    if len(lists) > 1:
        raise UserError(f"{path} has several lists of records: {', '.join(lists)}. Give each a file of its own.")
    return [(f"record {number}", record) for number, record in enumerate(whole[lists[0]], 1)]


def _class_names(schema: Any) -> dict[str, list[str]]:
    """For each column of classes, or of lists of them, the names that the datasets library recorded."""
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        inner = {column: feature.get("feature", feature) for column, feature in features.items() if "_type" in feature}
        return {column: list(map(str, feature["names"])) for column, feature in inner.items() if "names" in feature}
    except (AttributeError, KeyError, TypeError, ValueError):
        return {}


def _named(value: Any, names: list[str]) -> Any:
    if isinstance(value, list):
        return [_named(item, names) for item in value]
    if not isinstance(value, int) or not 0 <= value < len(names):
        return None  # that library writes -1 for a record with no label
    number = NamedClass(value)
    number.name = names[value]
    return number


def _parquet(path: Path) -> Iterator[Row]:
    with tables.open_parquet(path) as file:
        classes = _class_names(file.schema_arrow)
        records = (record for batch in file.iter_batches(256) for record in batch.to_pylist())
        for number, record in enumerate(records, 1):
            for column in classes.keys() & record.keys():
                record[column] = _named(record[column], classes[column])
            yield Row(f"{path}, row {number}", record)


def structure(value: Any) -> Any:
    """A list or a dict that a table holds as text, as JSON, Python or NumPy writes it. Anything else is unchanged."""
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
        with warnings.catch_warnings(action="ignore"):  # of odd escapes
            if text[0] == "[" and not QUOTED.sub("", inside).strip():
                return [ast.literal_eval(item) for item in QUOTED.findall(inside)]
            if text[0] == "[" and all(map(DECIMAL.fullmatch, inside.split())):
                return inside.split()
            return ast.literal_eval(text)
    except (MemoryError, RecursionError, SyntaxError, TypeError, ValueError):
        return value
