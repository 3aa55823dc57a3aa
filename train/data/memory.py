"""Tables in memory: a list of dicts, a dict of columns, a DataFrame, an Arrow table or a datasets.Dataset."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

from train.data.arrow import column_records
from train.data.record import Record, record_of
from transformer.errors import UserError

FORMS = "Give a path, a list of paths, a list of dicts, a DataFrame or a datasets.Dataset."


class MemoryTable(str):
    """It stands among a recipe's paths as its name, so that messages and recipe.toml never hold the data."""

    table: Any

    @classmethod
    def of(cls, table: Any, setting: str) -> Self:
        if isinstance(table, Mapping):
            table = _rows_of_columns(table, setting)
        elif isinstance(table, Iterator):  # data is read more than once
            table = list(table)
        elif isinstance(table, bytes) or not (isinstance(table, Iterable) or hasattr(table, "to_pylist")):
            raise UserError(f"{setting} is a {type(table).__name__}. {FORMS}")
        named = cls(f"<{setting} in memory>")
        named.table = table
        return named

    def records(self) -> Iterator[Record]:
        table = self.table
        if hasattr(table, "features") and hasattr(table, "with_format"):  # a datasets.Dataset
            if table.features is not None:
                return column_records(table.with_format(None), table.features.arrow_schema, self)
        elif hasattr(table, "to_pylist"):
            return column_records(table.to_pylist(), table.schema, self)
        elif hasattr(table, "to_dicts"):  # polars
            table = table.to_dicts()
        elif hasattr(table, "columns"):  # pandas
            table = table.to_dict("records")
        return (record_of(_as_json(row), f"{self}, row {number}") for number, row in enumerate(table, 1))


def _rows_of_columns(columns: Mapping[Any, Any], setting: str) -> list[dict[str, Any]]:
    names = ", ".join(str(name)[:40] for name in list(columns)[:20])
    if any(hasattr(column, "features") for column in columns.values()):
        raise UserError(f"{setting} holds the splits {names}. Pass one of them, as in dataset['train'].")
    are_lists = all(hasattr(column, "__len__") and not isinstance(column, str | Mapping) for column in columns.values())
    if not are_lists or len({len(column) for column in columns.values()}) != 1:
        raise UserError(f"{setting} is a dict, so {names} must be lists of one length. {FORMS}")
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _as_json(value: Any) -> Any:
    """With the types that a JSON file would give. pandas marks a gap with NaN, NaT or NA."""
    if isinstance(value, Mapping):
        return {str(key): _as_json(item) for key, item in value.items()}
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [_as_json(item) for item in value]
    return None if type(value).__name__ == "NAType" or value != value else value
