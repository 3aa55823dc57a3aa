"""The one reader: documents from text, JSONL, JSON, CSV, TSV and Parquet files."""

import contextlib
import dataclasses
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from train.data import files, tables
from train.data.chats import Chat, ChatReader
from train.data.fields import Record, Wanted
from train.data.headers import looks_like_table
from train.data.json_records import JSON_START, read_json
from train.recipe.schema import Recipe, given_keys
from transformer.errors import UserError

FORMATS = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "json", ".csv": "csv", ".tsv": "csv", ".parquet": "parquet"}
CHOICES = ("text_field", "encoding", "data_format", "parse_special")


class NoTextError(UserError):
    """Files that hold no text at all."""


@dataclass(frozen=True)
class Reading:
    """The user's choices about how files are read."""

    text_field: str | None = None
    encoding: str | None = None
    data_format: str = "auto"
    parse_special: bool = False
    inherited: frozenset[str] = frozenset()  # those taken from a run, which need no notice if they have no effect

    def given(self) -> list[str]:
        changed = [name for name in CHOICES if getattr(self, name) != getattr(Reading, name)]
        return [name for name in changed if name not in self.inherited]

    def without(self, name: str) -> "Reading":
        return dataclasses.replace(self, **{name: getattr(Reading, name)})


def reading_of(recipe: Recipe) -> Reading:
    inherited = frozenset(CHOICES) - given_keys(recipe)
    return Reading(recipe.text_field, recipe.encoding, recipe.data_format, recipe.parse_special, inherited)


@dataclass(frozen=True)
class Document:
    """A text file or a record. With a `prompt`, `blocks` is its completion."""

    path: Path
    blocks: Iterable[str]
    prompt: str | None = None
    messages: list[dict[str, Any]] | None = None  # of a chat, whose `blocks` are their contents
    place: str = ""  # of a chat, as in "line 3"


def read_documents(
    paths: Sequence[Path], reading: Reading, by_line: bool = False, keep_blank: bool = False
) -> Iterator[Document]:
    """Each record is a document. So is each text file, or with `by_line` each of its lines."""
    found = False
    for path in paths:
        kind = detect_format(path, reading)
        if kind == "text" and not by_line:
            if any(block.strip() for block in files.read_blocks(path, reading.encoding)):
                found = True
                yield Document(path, files.read_blocks(path, reading.encoding))
            continue
        blank, chats = 0, ChatReader(path)
        for place, values in read_records(path, kind, reading.text_field, reading.encoding):
            if messages := chats.read(values, place):
                found = True
                yield Document(path, [message["content"] for message in messages], messages=messages, place=place)
                continue
            texts = [checked_text(value, path, place) for value in values]
            has_text = bool(texts[-1]) and not texts[-1].isspace()
            found = found or has_text
            blank += not has_text
            if has_text or keep_blank:
                prompt = texts[0] if len(texts) == 2 else None
                yield Document(path, [texts[-1]], prompt)
        chats.give_notices()
        if blank and keep_blank:
            warnings.warn(f"{blank:,} lines or records of {path} have no text. Each still has its row.", stacklevel=2)
        elif blank and kind != "text":
            warnings.warn(f"Skipped {blank:,} records with no text in {path}.", stacklevel=2)
    if not found:
        raise NoTextError(f"{files.listed(paths)} holds no text: it is empty, or its text field is.")


def read_group(paths: Sequence[Path], reading: Reading) -> Iterator[Document]:
    """The documents of some of a corpus's files. They may have none, if the other files have."""
    with contextlib.suppress(NoTextError):
        yield from read_documents(paths, reading)


def detect_format(path: Path, reading: Reading, wanted: Wanted = None) -> str:
    """By name, and then by content, so that records are never silently read as prose."""
    if reading.data_format != "auto":
        return reading.data_format
    if files.suffix(path) in FORMATS:
        return FORMATS[files.suffix(path)]
    with files.open_text(path, reading.encoding) as file:
        head = file.read(files.BLOCK)
    if JSON_START.match(head):
        return "json"
    return "csv" if looks_like_table(path, head, wanted or reading.text_field) else "text"


def read_records(path: Path, kind: str, wanted: Wanted, encoding: str | None) -> Iterator[Record]:
    if kind == "parquet":
        return tables.read_parquet(path, wanted)
    if kind == "csv":
        return tables.read_csv(path, wanted, encoding)
    if kind in ("json", "jsonl"):
        return read_json(path, wanted, encoding, by_line=kind == "jsonl")
    lines = enumerate(files.read_lines(path, encoding), 1)
    return (Record(f"line {number}", [line.removesuffix("\n")]) for number, line in lines)


def checked_text(value: Any, path: Path, place: str, advice: str = "See --text-field") -> str:
    if value is None:
        return ""
    if isinstance(value, Chat):
        raise UserError(f"{path}, {place}: expected text, found a list of messages. {advice}.")
    if not isinstance(value, str):
        raise UserError(f"{path}, {place}: expected text, found {type(value).__name__} {str(value)[:40]}. {advice}.")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise UserError(
            f"{path}, {place}: the text holds half of a surrogate pair, which is not valid Unicode."
        ) from None
    return value


def note_idle_choices(reading: Reading, paths: Sequence[Path]) -> None:
    """Say which choices make no difference to these files. With no files, the data is ready tokens."""
    for name in reading.given():
        if not paths:
            reason = "the data is already tokenised"
        elif name == "text_field" and all(_is_prose(path, reading) for path in paths):
            reason = "the data is read as prose, which has no fields"
        elif name == "encoding" and all(map(files.states_its_encoding, paths)):
            reason = "a byte-order mark, or Parquet itself, says what the encoding is"
        else:
            continue
        warnings.warn(f"--{name.replace('_', '-')} has no effect: {reason}.", stacklevel=2)


def _is_prose(path: Path, reading: Reading) -> bool:
    with warnings.catch_warnings(action="ignore"):  # reading the file will give them
        return detect_format(path, reading) == "text"
