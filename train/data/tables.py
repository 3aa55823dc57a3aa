"""Tables: which column holds the text, and the rows of CSV, TSV and Parquet files."""

import csv
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from train.data.files import open_text, suffix
from transformer.errors import UserError

MAX_RECORD = 2**26  # characters
OBVIOUS = ("text", "content", "body", "document", "sentence")
SEPARATORS = ",\t;|"
HEADER_LINES = 30  # a title and notes may stand above the header
Record = tuple[str, Any]  # where it stands, and a text or a mapping


def plain(name: str) -> str:
    return name.strip().casefold()


def _find(names: Sequence[str], wanted: str | None) -> list[str]:
    """The text's field, or the prompt's and the completion's. Nothing, if none stands out."""
    known = [plain(name) for name in names]
    if wanted is not None:
        return [plain(wanted)] * (plain(wanted) in known)
    if "prompt" in known and "completion" in known:
        return ["prompt", "completion"]
    obvious = [name for name in OBVIOUS if name in known]
    return obvious[:1] if len(obvious) == 1 or "text" in obvious else []


def text_fields(names: Sequence[str], wanted: str | None, where: str, or_only: bool = False) -> list[str]:
    found = _find(names, wanted) or [plain(name) for name in names if or_only and len(names) == 1 and not wanted]
    if not found:
        problem = f"there is no field {wanted!r}" if wanted else "it is not clear which field holds the text"
        raise UserError(f"{where}: {problem}. Choose with --text-field from: {', '.join(n[:40] for n in names[:20])}.")
    for name in found:
        if sum(plain(other) == name for other in names) > 1:
            raise UserError(f"{where}: more than one field is named {name!r}. Rename all but one.")
    return found


def bounded_lines(file: IO[str], path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_RECORD + 1), ""), 1):
        if len(line) > MAX_RECORD:
            raise UserError(f"{path}, line {number}: a record is limited to {MAX_RECORD:,} characters. Split it.")
        yield line


def _cells(line: str, separator: str) -> list[str]:
    return next(csv.reader([line[:4096]], delimiter=separator, skipinitialspace=True), [])


def looks_like_table(lines: Sequence[str], wanted: str | None) -> bool:
    """Whether a file with another extension starts with a header: short names, over rows of as many cells."""
    for separator in SEPARATORS:
        for start in range(min(5, len(lines) - 1)):
            header, *rows = (_cells(line, separator) for line in lines[start : start + 10])
            if len(header) < 2 or not all(re.fullmatch(r"[^\W\d][\w .-]{0,30}", name) for name in header):
                continue
            tight = f"{separator} " not in lines[start]  # prose puts a space after a comma
            even = len(rows) > 1 and header not in rows and all(len(row) == len(header) for row in rows)
            if (_find(header, wanted) and (tight or even)) or (start == 0 and tight and even):
                return True
    return False


def _header(path: Path, wanted: str | None, encoding: str | None) -> tuple[int, str]:
    """How many lines stand above the header, and the separator."""
    with open_text(path, encoding) as file:
        lines = list(itertools.islice(bounded_lines(file, path), HEADER_LINES))
    separators = sorted(SEPARATORS, key=lambda s: s != "\t") if suffix(path) == ".tsv" else SEPARATORS
    tries = [(number, s, _cells(line, s)) for number, line in enumerate(lines) for s in separators]
    named = [t for t in tries if _find(t[2], wanted)]
    if not named and any(cells for *_, cells in tries):
        widest = max(tries, key=lambda t: len(t[2]) * all(len(cell) < 40 for cell in t[2]) - t[0] / 2 if t[2] else -99)
        where = f"{path} is a table (if not, pass --data-format text), line {widest[0] + 1}"
        text_fields(widest[2], wanted, where)
    return max(named, key=lambda t: (len(t[2]) > 1, -t[0], len(t[2])), default=(0, ",", []))[:2]


def _rows(path: Path, encoding: str | None, skip: int, **dialect: Any) -> Iterator[tuple[int, list[str]]]:
    with open_text(path, encoding) as file:
        reader = csv.reader(itertools.islice(bounded_lines(file, path), skip, None), strict=True, **dialect)
        line = skip + 1
        try:
            for row in reader:
                if any(cell.strip() for cell in row):
                    yield line, row
                line = skip + reader.line_num + 1
        except csv.Error as error:
            raise UserError(f"{path}, line {line}: broken row ({error}). Check its quotes.") from None


def read_csv(path: Path, wanted: str | None, encoding: str | None) -> Iterator[Record]:
    csv.field_size_limit(MAX_RECORD)
    skip, separator = _header(path, wanted, encoding)
    dialect: dict[str, Any] = {"delimiter": separator}
    _, names = next(_rows(path, encoding, skip, **dialect), (0, []))
    dialect["skipinitialspace"] = len(names) > 1 and all(name.startswith(" ") for name in names[1:])
    if separator == "\t":  # spreadsheets quote a TSV's cells, and most programs do not
        try:
            sum(1 for _ in _rows(path, encoding, skip, **dialect))
        except UserError:
            dialect["quoting"] = csv.QUOTE_NONE
    rows = _rows(path, encoding, skip, **dialect)
    _, header = next(rows, (0, []))
    columns = (
        {name: [*map(plain, header)].index(name) for name in text_fields(header, wanted, str(path))} if header else {}
    )
    width = max((n for n, name in enumerate(header, 1) if name.strip()), default=0)
    for line, row in rows:
        if len(row) < width or any(cell.strip() for cell in row[len(header) :]):
            raise UserError(
                f"{path}, line {line}: the row has {len(row)} cells and the header {len(header)}. "
                f"Remove it, or quote any text that holds {separator!r} or a line break."
            )
        if row != header:  # joined files repeat it
            yield f"line {line}", {name: row[column] for name, column in columns.items()}


def read_parquet(path: Path, wanted: str | None) -> Iterator[Record]:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise UserError(f"Reading {path} needs the parquet extra: pip install pyarrow.") from None
    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            names = file.schema_arrow.names
            chosen = text_fields(names, wanted, str(path), or_only=True)
            batches = file.iter_batches(256, columns=[name for name in names if plain(name) in chosen])
            for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
                yield f"row {number}", row
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"{path} is not a whole Parquet file: {error}") from None
