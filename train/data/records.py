"""The one reader: documents from text, JSONL, JSON, CSV, TSV and Parquet files."""

import json
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from train.data import tables
from train.data.files import open_text, suffix
from train.data.tables import MAX_RECORD, Record, bounded_lines, text_fields
from train.recipe import Recipe
from transformer.errors import UserError

BLOCK = 2**16  # characters of a text file read at a time
FORMATS = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "json", ".csv": "csv", ".tsv": "csv", ".parquet": "parquet"}


@dataclass(frozen=True)
class Reading:
    """The user's choices about how files are read."""

    text_field: str | None = None
    encoding: str | None = None
    data_format: str = "auto"


def reading_of(recipe: Recipe) -> Reading:
    return Reading(recipe.text_field, recipe.encoding, recipe.data_format)


@dataclass(frozen=True)
class Document:
    """A text file or a record. With a `prompt`, `blocks` is its completion."""

    path: Path
    blocks: Iterable[str]
    prompt: str | None = None


def read_documents(paths: Sequence[Path], reading: Reading, by_line: bool = False) -> Iterator[Document]:
    """Each record is a document. So is each text file, or with `by_line` each of its lines."""
    found = False
    for path in paths:
        kind = detect_format(path, reading)
        if kind == "text" and not by_line:
            documents: Iterable[Document] = [Document(path, _blocks(path, reading))] if _has_text(path, reading) else []
        else:
            documents = _from_records(path, READERS[kind](path, reading), reading)
        for document in documents:
            found = True
            yield document
    if not found:
        raise UserError(f"{', '.join(map(str, paths[:3]))} holds no text: it is empty, or its text field is.")


def detect_format(path: Path, reading: Reading) -> str:
    """By name, and then by content, so that a table is never silently read as prose."""
    kind = FORMATS.get(suffix(path)) if reading.data_format == "auto" else reading.data_format
    if kind not in (None, "json", "jsonl"):
        return str(kind)
    with open_text(path, reading.encoding) as file:
        head = file.read(BLOCK).lstrip()
    lines = [line for line in head.split("\n", 21)[:20] if line.strip()]
    whole_line = bool(lines) and re.fullmatch(r"\{.*\}\s*", lines[0]) is not None
    if kind is not None:  # people mix up the two extensions
        return "jsonl" if whole_line or (kind == "jsonl" and not re.match(r"\[|\{\s*\n", head)) else "json"
    if re.match(r'\{\s*"[^"\n]*"\s*:', head):
        return "jsonl" if whole_line or len(lines) == 1 else "json"
    if re.match(r'\[\s*(\{\s*"[^"\n]*"\s*:|"[^"\n]*"\s*,)', head):
        return "json"
    return "csv" if tables.looks_like_table(lines, reading.text_field) else "text"


def _blocks(path: Path, reading: Reading) -> Iterator[str]:
    with open_text(path, reading.encoding) as file:
        yield from iter(lambda: file.read(BLOCK), "")


def _has_text(path: Path, reading: Reading) -> bool:
    return any(block.strip() for block in _blocks(path, reading))


def _from_records(path: Path, records: Iterable[Record], reading: Reading) -> Iterator[Document]:
    chosen, blank = None, 0
    for place, record in records:
        where = f"{path}, {place}"
        values = [record]
        if isinstance(record, Mapping):
            if not record:
                continue
            # The first record settles the field, so that a later one cannot switch to another.
            chosen = chosen or text_fields(list(record), reading.text_field, where, or_only=True)
            named = {tables.plain(key): value for key, value in record.items()}
            if missing := [name for name in chosen if name not in named]:
                raise UserError(f"{where}: the record has no {missing[0]!r}. It has: {', '.join(record)}.")
            values = [named[name] for name in chosen]
        for value in values:
            if not isinstance(value, str | None):
                chat = isinstance(value, list) and value and isinstance(value[0], dict)
                fix = "Write chats as records with a prompt and a completion" if chat else "See --text-field"
                raise UserError(f"{where}: expected text, found {type(value).__name__} {str(value)[:40]}. {fix}.")
            if value and not value.isascii() and re.search("[\ud800-\udfff]", value):
                raise UserError(f"{where}: the text holds half of a surrogate pair, which is not valid Unicode.")
        if values[-1] and values[-1].strip():
            yield Document(path, [values[-1]], (values[0] or "") if len(values) == 2 else None)
        else:
            blank += 1
    if blank:
        warnings.warn(f"Skipped {blank:,} records with no text in {path}.", stacklevel=2)


def _parse_json(text: str, path: Path, line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        near = text[max(0, error.pos - 20) : error.pos + 20]
        raise UserError(
            f"{path}, line {line + error.lineno - 1}: not valid JSON ({error.msg}, column {error.colno}) near {near!r}."
        ) from None
    except (RecursionError, ValueError):
        raise UserError(f"{path}, line {line}: the JSON is nested too deeply, or a number is too long.") from None


def _lines(path: Path, reading: Reading) -> Iterator[tuple[int, str]]:
    with open_text(path, reading.encoding) as file:
        for number, line in enumerate(bounded_lines(file, path), 1):
            if line.strip():
                yield number, line.rstrip("\n")


def _text_lines(path: Path, reading: Reading) -> Iterator[Record]:
    return ((f"line {number}", line) for number, line in _lines(path, reading))


def _jsonl(path: Path, reading: Reading) -> Iterator[Record]:
    # Files joined with `cat` keep their byte-order marks.
    return ((f"line {n}", _parse_json(line.lstrip("\ufeff"), path, n)) for n, line in _lines(path, reading))


def _json(path: Path, reading: Reading) -> Iterator[Record]:
    with open_text(path, reading.encoding) as file:
        text = file.read(4 * MAX_RECORD + 1)
    if len(text) > 4 * MAX_RECORD:
        raise UserError(f"{path} is over {4 * MAX_RECORD:,} characters, and JSON is read whole. Use JSONL.")
    value = _parse_json(text, path, 1) if text.strip() else []
    if isinstance(value, dict):  # perhaps {"data": [...]}
        lists = [v for v in value.values() if isinstance(v, list) and v and isinstance(v[0], dict)]
        own = any(
            tables.plain(key) in (*tables.OBVIOUS, "prompt", reading.text_field)
            for key in value
            if isinstance(value[key], str)
        )
        value = lists[0] if len(lists) == 1 and not own else [value]
    return ((f"record {n}", record) for n, record in enumerate(value if isinstance(value, list) else [value], 1))


READERS: dict[str, Callable[[Path, Reading], Iterator[Record]]] = {
    "text": _text_lines,
    "jsonl": _jsonl,
    "json": _json,
    "csv": lambda path, reading: tables.read_csv(path, reading.text_field, reading.encoding),
    "parquet": lambda path, reading: tables.read_parquet(path, reading.text_field),
}
