"""The first release's reading rules, only for resuming the runs that it began. Never change them.

They misread some files, and such a run must go on with the same tokens. Its run.json has a hash of those, which
catches any change to the data. So nothing is checked here.
"""

import csv
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from train.data.files import TOKEN_SUFFIXES, BinaryFileError, matches, open_text
from train.data.records import Document, Reading
from transformer.errors import UserError
from transformer.storage.files import any_path

FORMATS = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "json", ".csv": "csv", ".tsv": "csv", ".parquet": "parquet"}
BINARY_STARTS = (b"PK\x03\x04", b"\x89PNG", b"\xff\xd8\xff", b"GIF87a", b"GIF89a", b"\xfd7zXZ")
OBVIOUS = ("text", "content", "body", "document", "sentence")
SEPARATORS = ",\t;|"
CHANGED = "The data has changed since this run began. Restore it, or choose another --out"


def _suffix(path: Path) -> str:
    bare = path.with_suffix("") if path.suffix.lower() in (".gz", ".gzip", ".zst", ".zstd") else path
    return bare.suffix.lower()


def _is_text(path: Path, encoding: str | None) -> bool:
    if _suffix(path) == ".parquet":
        return True
    with path.open("rb") as file:
        if _suffix(path) in (*TOKEN_SUFFIXES, ".bz2") or file.read(8).startswith(BINARY_STARTS):
            return False
    try:
        with open_text(path, encoding):
            return True
    except BinaryFileError:
        return False


def find_files(patterns: Sequence[str], encoding: str | None) -> list[Path]:
    found = []
    for path in map(any_path, patterns):
        if path.is_file():
            found.append(path)
            continue
        members = matches(path)
        if not members:
            raise UserError(f"{path} does not exist, or holds no files.")
        texts = [file for file in members if _is_text(file, encoding)]
        found += texts or [file for file in members if _suffix(file) in TOKEN_SUFFIXES]
    return found


def read_documents(paths: Sequence[Path], reading: Reading) -> Iterator[Document]:
    for path in paths:
        try:
            kind = _format(path, reading)
            if kind != "text":
                yield from _documents(path, READERS[kind](path, reading), reading.text_field)
            elif any(block.strip() for block in _blocks(path, reading)):
                yield Document(path, _blocks(path, reading))
        except UserError:
            raise
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError, csv.Error) as error:
            raise UserError(f"{CHANGED}: {path} cannot be read as it was then ({error!r:.100}).") from None


def _blocks(path: Path, reading: Reading) -> Iterator[str]:
    with open_text(path, reading.encoding) as file:
        yield from iter(lambda: file.read(2**16), "")


def _lines(path: Path, reading: Reading) -> Iterator[str]:
    with open_text(path, reading.encoding) as file:
        yield from file


def _plain(name: str) -> str:
    return name.strip().casefold()


def _fields(names: Sequence[str], wanted: str | None) -> list[str]:
    known = [_plain(name) for name in names]
    if wanted is not None:
        return [_plain(wanted)] if _plain(wanted) in known else []
    if "prompt" in known and "completion" in known:
        return ["prompt", "completion"]
    obvious = [name for name in OBVIOUS if name in known]
    return obvious[:1] if len(obvious) == 1 or "text" in obvious else []


def _cells(line: str, separator: str) -> list[str]:
    return next(csv.reader([line[:4096]], delimiter=separator, skipinitialspace=True), [])


def _format(path: Path, reading: Reading) -> str:
    kind = FORMATS.get(_suffix(path)) if reading.data_format == "auto" else reading.data_format
    if kind not in (None, "json", "jsonl"):
        return str(kind)
    head = next(_blocks(path, reading), "").lstrip()
    lines = [line for line in head.split("\n", 21)[:20] if line.strip()]
    whole_line = bool(lines) and re.fullmatch(r"\{.*\}\s*", lines[0]) is not None
    if kind is not None:
        return "jsonl" if whole_line or (kind == "jsonl" and not re.match(r"\[|\{\s*\n", head)) else "json"
    if re.match(r'\{\s*"[^"\n]*"\s*:', head):
        return "jsonl" if whole_line or len(lines) == 1 else "json"
    if re.match(r'\[\s*(\{\s*"[^"\n]*"\s*:|"[^"\n]*"\s*,)', head):
        return "json"
    for separator, start in itertools.product(SEPARATORS, range(min(5, len(lines) - 1))):
        header, *rows = (_cells(line, separator) for line in lines[start : start + 10])
        if len(header) > 1 and all(re.fullmatch(r"[^\W\d][\w .-]{0,30}", name) for name in header):
            tight = f"{separator} " not in lines[start]
            even = len(rows) > 1 and header not in rows and all(len(row) == len(header) for row in rows)
            if (_fields(header, reading.text_field) and (tight or even)) or (start == 0 and tight and even):
                return "csv"
    return "text"


def _documents(path: Path, records: Iterator[Any], wanted: str | None) -> Iterator[Document]:
    fields: list[str] = []
    for record in filter(None, records):
        values = [record]
        if isinstance(record, dict):
            named = {_plain(key): value for key, value in record.items()}
            fields = fields or _fields(list(record), wanted) or list(named)[:1]
            values = [named[field] for field in fields]
        texts = [value or "" for value in values]
        "".join(texts).encode()  # fails unless they are valid text
        if texts[-1].strip():
            yield Document(path, [texts[-1]], texts[0] if len(texts) == 2 else None)


def _jsonl(path: Path, reading: Reading) -> Iterator[Any]:
    return (json.loads(line.lstrip("\ufeff")) for line in _lines(path, reading) if line.strip())


def _json(path: Path, reading: Reading) -> Iterator[Any]:
    value = json.loads("".join(_blocks(path, reading)).strip() or "[]")
    if isinstance(value, dict):
        lists = [item for item in value.values() if isinstance(item, list) and item and isinstance(item[0], dict)]
        texts = {_plain(key) for key, item in value.items() if isinstance(item, str)}
        if len(lists) == 1 and texts.isdisjoint([*OBVIOUS, "prompt", reading.text_field]):
            value = lists[0]
    return iter(value if isinstance(value, list) else [value])


def _csv(path: Path, reading: Reading) -> Iterator[Any]:
    csv.field_size_limit(2**26)
    separators = "\t,;|" if _suffix(path) == ".tsv" else SEPARATORS
    best, skip, dialect = None, 0, dict[str, Any]()
    for number, line in enumerate(itertools.islice(_lines(path, reading), 30)):
        for separator in separators:
            cells = _cells(line, separator)
            rank = (len(cells) > 1, -number, len(cells))  # several columns, then the earliest, then the widest
            if _fields(cells, reading.text_field) and (best is None or rank > best):
                best, skip, dialect = rank, number, {"delimiter": separator}

    def rows() -> Iterator[list[str]]:
        reader = csv.reader(itertools.islice(_lines(path, reading), skip, None), strict=True, **dialect)
        return (row for row in reader if any(cell.strip() for cell in row))

    names = next(rows(), [])
    dialect["skipinitialspace"] = len(names) > 1 and all(name.startswith(" ") for name in names[1:])
    if dialect.get("delimiter") == "\t":
        try:
            sum(1 for _ in rows())
        except csv.Error:
            dialect["quoting"] = csv.QUOTE_NONE
    header = next(rows(), [])
    columns = {field: [*map(_plain, header)].index(field) for field in _fields(header, reading.text_field)}
    return ({field: row[column] for field, column in columns.items()} for row in rows() if row != header)


def _parquet(path: Path, reading: Reading) -> Iterator[Any]:
    from train.data.tables import read_parquet  # whose rules are still the same

    for _, values in read_parquet(path, reading.text_field):
        yield dict(zip(("prompt", "completion"), values, strict=True)) if len(values) == 2 else values[0]


READERS = {"jsonl": _jsonl, "json": _json, "csv": _csv, "parquet": _parquet}
