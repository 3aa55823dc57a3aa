"""The one reader. Every command gets its records from a Source, so all of them see the same ones."""

import dataclasses
import functools
import hashlib
import itertools
import json
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from train.data import files, tables
from train.data.arrow import read_arrow
from train.data.json_files import JSON_START, read_json
from train.data.memory import MemoryTable
from train.data.record import Record, list_names, plain, with_nested
from train.recipe.schema import Recipe
from transformer.errors import UserError
from transformer.settings import flag, warn_idle
from transformer.storage.files import any_path, sha256
from transformer.storage.transfer import at_once

FORMATS = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "json", ".csv": "csv", ".tsv": "csv"}
FORMATS |= dict.fromkeys(files.ARROW_SUFFIXES, "arrow") | dict.fromkeys(files.WORKBOOK_SUFFIXES, "workbook")
FIELD_SETTINGS = ("text_field", "label_field", "source_field", "target_field")
SAMPLE = 100  # records that show which fields a file has


@dataclass(frozen=True)
class Reading:
    """The user's choices about how files are read. Each is the recipe's setting of that name."""

    text_field: str | None = None
    label_field: str | None = None
    source_field: str | None = None
    target_field: str | None = None
    encoding: str | None = None
    data_format: str = "auto"
    sheet: str | None = None
    parse_special: bool = False
    inherited: frozenset[str] = frozenset()  # those taken from a run. Such a field is read only where it exists

    @classmethod
    def of(cls, recipe: Recipe) -> "Reading":
        return cls(**{name: getattr(recipe, name) for name in CHOICES})

    @property
    def given(self) -> list[str]:
        changed = [name for name in CHOICES if getattr(self, name) != getattr(Reading, name)]
        return [name for name in changed if name not in self.inherited]

    @property
    def typed_fields(self) -> set[str]:
        """All the names that were given. One with a comma may be a single name, or several."""
        values = filter(None, (getattr(self, setting) for setting in FIELD_SETTINGS))
        return {plain(name) for value in values for name in (value, *value.split(","))}


CHOICES = tuple(field.name for field in dataclasses.fields(Reading) if field.name != "inherited")


def detect_format(path: Path, reading: Reading) -> str:
    """By name, and then by content, so that records are never silently read as prose."""
    named = FORMATS.get(files.suffix(path))
    if reading.data_format != "auto" and named not in ("arrow", "workbook"):
        return reading.data_format
    if named is not None:
        return named
    with files.open_text(path, reading.encoding) as file:
        head = file.read(files.BLOCK)
    if JSON_START.match(head):
        return "json"
    return "csv" if tables.looks_like_table(path, head, reading.typed_fields) else "text"


class Table:
    """One file's records, which can be iterated once. Each line of a text file is a record with the field `text`."""

    def __init__(self, path: Any, reading: Reading) -> None:
        self.path, self.reading = path, reading
        self.format = "memory" if isinstance(path, MemoryTable) else detect_format(path, reading)

    @functools.cached_property
    def _records(self) -> Iterator[Record]:
        path, reading = self.path, self.reading
        match self.format:
            case "memory":
                return path.records()
            case "arrow":
                return read_arrow(path)
            case "workbook":
                return tables.read_workbook(path, reading.sheet, reading.typed_fields)
            case "csv":
                if reading.data_format == "auto" and files.suffix(path) not in FORMATS:
                    warnings.warn(f"{path} is read as a table. If it is prose, pass --data-format text.", stacklevel=1)
                return tables.read_csv(path, reading.encoding, reading.typed_fields)
            case "json" | "jsonl":
                return read_json(path, reading.encoding, reading.typed_fields, by_line=self.format == "jsonl")
        lines = enumerate(files.read_aligned_lines(path, reading.encoding), 1)
        return (Record({"text": line}, f"{path}, line {number}", is_bare=True) for number, line in lines)

    @functools.cached_property
    def sample(self) -> list[Record]:
        return list(itertools.islice(self._records, SAMPLE))

    def __iter__(self) -> Iterator[Record]:
        return itertools.chain(self.sample, self._records)

    def replace_records(self, records: Iterator[Record]) -> None:
        """For a task whose records are nested, or span several lines."""
        vars(self).pop("sample", None)
        self._records = records

    @functools.cached_property
    def _shapes(self) -> list[Record]:
        return list({tuple(with_nested(record.fields)): record for record in self.sample}.values())

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(name for record in self._shapes for name in record.fields))

    @property
    def listing(self) -> str:
        return list_names(name for record in self._shapes for name in with_nested(record.fields))

    def find(self, *names: str) -> str | None:
        """How the file spells the first of these names that it has."""
        found = (record.find(name) for name in names for record in self._shapes)
        return next((key for key in found if key is not None), None)

    def values(self, name: str) -> list[Any]:
        """Those of the sample that are not blank."""
        return [value for record in self.sample if (value := record.get(name)) not in (None, "")]


class Source:
    """One `--data` argument: files, folders and globs, a folder from `transformer prepare`, or a table in memory."""

    def __init__(self, patterns: Sequence[str], reading: Reading) -> None:
        self.reading, self.name = reading, files.listed(patterns)
        self.memory = [pattern for pattern in patterns if isinstance(pattern, MemoryTable)]
        patterns = [pattern for pattern in patterns if not isinstance(pattern, MemoryTable)]
        self.prepared_folder = next(filter(files.is_prepared, map(any_path, patterns)), None)
        if self.prepared_folder is not None and len(patterns) > 1:
            raise UserError(
                f"{self.prepared_folder} is prepared data, which cannot be joined with other data. "
                "Prepare it all together, or use --mix."
            )
        self.paths = [] if self.prepared_folder else files.find_files(patterns, reading.encoding)
        token_files = [path for path in self.paths if files.suffix(path) in files.TOKEN_SUFFIXES]
        if 0 < len(token_files) < len(self.paths):
            raise UserError("The data mixes token files (.bin, .npy) with text. Give one kind or the other.")
        self.is_text = self.prepared_folder is None and not token_files

    def tables(self) -> Iterator[Table]:
        if not self.is_text:
            raise UserError(f"{self.name} holds tokens, and this needs text. Give the files that they were made from.")
        return (Table(path, self.reading) for path in (*self.memory, *self.paths))

    @property
    def leading_paths(self) -> list[Path]:
        """The files by which it is compared with another source."""
        return self.paths

    def keep(self, leading_paths: list[Path]) -> None:
        self.paths = leading_paths

    @property
    def content_key(self) -> list[Any]:
        """All that decides which records are read."""
        hashes = at_once(lambda path: (files.suffix(path), sha256(path)), self.paths)
        digest = hashlib.sha256()
        for table in self.memory:
            for record in table.records():
                digest.update(json.dumps(record.fields, default=str).encode())
        return [[getattr(self.reading, name) for name in CHOICES], hashes, digest.hexdigest()]


def warn_of_choices(sources: Sequence[Source], together: int = 1) -> None:
    """Name the choices that have no effect on any of these files, and those that the first few read twice."""
    counts = Counter(path.resolve() for source in sources[:together] for path in source.paths)
    if twice := [path for path, count in counts.items() if count > 1]:  # it may be meant, to give more weight
        warnings.warn(f"Named more than once, and so read more than once: {files.listed(twice)}.", stacklevel=2)
    reading, texts = sources[0].reading, [source for source in sources if source.is_text]
    paths = [path for source in texts for path in source.paths]
    unused = {}
    for name in reading.given:
        if not texts:
            unused[flag(name)] = "the data is already tokenised"
        elif name == "text_field" and all(table.format == "text" for source in texts for table in source.tables()):
            unused[flag(name)] = "the data is read as prose, which has no fields"
        elif name == "encoding" and all(map(files.states_its_encoding, paths)):
            unused[flag(name)] = "a byte-order mark, or the format itself, says what the encoding is"
        elif name == "sheet" and not any(files.suffix(path) in files.WORKBOOK_SUFFIXES for path in paths):
            unused[flag(name)] = "the data holds no workbook"
    warn_idle(unused)
