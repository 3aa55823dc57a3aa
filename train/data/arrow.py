"""The records of Parquet and Arrow files, with the class names that the datasets library stores in them."""

import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from train.data import files
from train.data.record import NamedClass, Record
from transformer.errors import UserError

ROWS = 256  # that become Python objects at a time


def read_arrow(path: Path) -> Iterator[Record]:
    try:
        import pyarrow.ipc
        import pyarrow.parquet
    except ImportError:
        raise UserError(f"Reading {path} needs the parquet extra: pip install pyarrow.") from None
    kind = "Parquet" if files.suffix(path) == ".parquet" else "Arrow"
    try:
        with path.open("rb") as file:
            if kind == "Parquet":
                parquet = pyarrow.parquet.ParquetFile(file, pre_buffer=False, buffer_size=2**20)  # or it holds all
                schema, batches = parquet.schema_arrow, parquet.iter_batches(ROWS, use_threads=False)
            else:
                batches = pyarrow.ipc.open_stream(file)
                schema = batches.schema
            rows = (row for batch in batches for row in batch.to_pylist())
            yield from column_records(rows, schema, str(path))
    except UnicodeDecodeError as error:
        near = error.object[: error.end + 20][-50:].decode(errors="replace")
        raise UserError(f"{path} holds text that is not UTF-8, near {near!r}. Write it again as UTF-8.") from None
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"{path} is a truncated or damaged {kind} file: {error}") from None


def column_records(rows: Iterable[dict[str, Any]], schema: Any, name: str) -> Iterator[Record]:
    """From the rows of an Arrow table."""
    classes = _class_names(schema)
    lists = [field.name for field in schema if "struct" in str(field.type) and "list" in str(field.type)]
    for number, row in enumerate(rows, 1):
        for column in classes.keys() & row.keys():
            row[column] = _named(row[column], classes[column])
        for column in row.keys() & lists:
            row[column] = _without_nulls(row[column])
        yield Record(row, f"{name}, row {number}")


def _class_names(schema: Any) -> dict[str, list[str]]:
    """For each column of classes, or of lists of them."""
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


def _without_nulls(value: Any) -> Any:
    """Arrow gives every object in a column the keys of all. A tool call must not gain the arguments of others."""
    if isinstance(value, Mapping):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
