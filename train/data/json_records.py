"""The records of JSON and JSONL files. People mix up the two extensions, so the content tells them apart."""

import itertools
import json
import re
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from train.data import files
from train.data.chats import as_chat, is_one_chat
from train.data.fields import (
    LIKELY,
    PAIR,
    PairFields,
    Record,
    Wanted,
    choose_from,
    find_fields,
    note_half_a_pair,
    plain,
    text_columns,
    with_nested,
)
from transformer.errors import UserError

MAX_DOCUMENT = 2**28  # characters
JSON_START = re.compile(r'\s*(\{\s*"[^"\n]*"\s*:|\[\s*(\{\s*"[^"\n]*"\s*:|"[^"\n]*"\s*,))')
Placed = tuple[str, Any]  # as in ("line 3", value)


def read_json(path: Path, wanted: Wanted, encoding: str | None, by_line: bool) -> Iterator[Record]:
    """`by_line` is what the file's name suggests."""
    if _is_one_value(path, encoding, by_line):
        value = _whole(path, encoding)
        if isinstance(value, dict):
            value, wanted = _unwrap(value, wanted, path)
        records = value if isinstance(value, list) else [value]
        values: Iterable[Placed] = ((f"record {number}", record) for number, record in enumerate(records, 1))
    else:
        values = _by_line(path, encoding)
    return _records(values, wanted, path)


def read_values(path: Path, encoding: str | None, by_line: bool) -> Iterable[Placed]:
    """Each line's value, each item of the file's list, or the file's one value."""
    if not _is_one_value(path, encoding, by_line):
        return _by_line(path, encoding)
    value = _whole(path, encoding)
    records = value if isinstance(value, list) else [value]
    return ((f"record {number}", record) for number, record in enumerate(records, 1))


def _is_one_value(path: Path, encoding: str | None, by_line: bool) -> bool:
    """It is, unless there are several lines and the first is a value by itself."""
    with files.open_text(path, encoding) as file:
        pieces = iter(lambda: file.readline(files.MAX_RECORD), "")
        filled = (piece.strip() for piece in pieces if piece.strip(files.MARK + " \t\n"))
        lines = list(itertools.islice(filled, 2))
    if len(lines) < 2:
        return bool(lines)
    try:
        json.loads(lines[0])
    except (RecursionError, ValueError):
        return not by_line or lines[0] == "{" or lines[0].startswith("[")
    return False


def _parse(text: str, path: Path, line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        near = text[max(0, error.pos - 20) : error.pos + 20]
        advice = "" if files.suffix(path).endswith(("json", "jsonl")) else " If it is prose, pass --data-format text."
        raise UserError(
            f"{path}, line {line + error.lineno - 1}: not valid JSON ({error.msg}, column {error.colno}) "
            f"near {near!r}.{advice}"
        ) from None
    except (RecursionError, ValueError):
        raise UserError(f"{path}, line {line}: the JSON is nested too deeply, or a number is too long.") from None


def _whole(path: Path, encoding: str | None) -> Any:
    with files.open_text(path, encoding) as file:
        text = file.read(MAX_DOCUMENT + 1)
    if len(text) > MAX_DOCUMENT:
        raise UserError(
            f"{path} is over {MAX_DOCUMENT:,} characters, and its first line is not a whole record, so it would be "
            "read whole. Write it as JSONL, with one record in each line."
        )
    return _parse(text.strip(files.MARK), path, 1)


def _by_line(path: Path, encoding: str | None) -> Iterator[Placed]:
    for number, line in enumerate(files.read_lines(path, encoding), 1):
        line = line.lstrip(files.MARK)
        if line.strip():
            yield f"line {number}", _parse(line.rstrip("\n"), path, number)


def _unwrap(value: dict[str, Any], wanted: Wanted, path: Path) -> tuple[Any, Wanted]:
    """The records in a file's one object, as in {"data": [...]}, and the field that is wanted of them."""
    lists = {key: items for key, items in value.items() if isinstance(items, list) and items}
    objects = [key for key, item in value.items() if isinstance(item, dict) and item]
    texts = [key for key, item in value.items() if isinstance(item, str)]
    all_texts = [key for key, item in with_nested(value).items() if isinstance(item, str)]
    own_fields = [key for key in all_texts if find_fields([key], wanted) or plain(key) in PAIR]
    if isinstance(wanted, PairFields):
        own_fields = find_fields(all_texts, wanted)
    holding = [key for key, items in lists.items() if _holds_text(key, items, wanted)]
    unclear = UserError(f"{path}: it is not clear which key holds the texts. {choose_from([*lists, *texts], wanted)}")
    may_be_a_title = wanted is None and all(plain(key) in LIKELY for key in own_fields)
    if own_fields and holding and may_be_a_title:
        raise unclear
    if own_fields or not lists or is_one_chat(lists, wanted):
        return value, wanted  # it is a record itself
    if find_fields(list(lists), wanted) == PAIR:
        raise UserError(f"{path} has a list of prompts and a list of completions. Write a record for each pair.")
    if len(find_fields(list(lists), wanted)) == 2:
        raise UserError(f"{path} has a list of sources and a list of targets. Write a record for each pair.")
    if isinstance(wanted, str) and (named := [key for key in lists if plain(key) == plain(wanted)]):
        holds_itself = _holds_text(named[0], lists[named[0]], wanted)
        return lists[named[0]], wanted if holds_itself else None
    chosen = holding
    if not holding and len(lists) == 1 and not texts and not objects:  # nothing else could be meant
        chosen = list(lists)
    if len(chosen) != 1:
        raise unclear
    first = lists[chosen[0]][0]
    if wanted is None and isinstance(first, dict) and "role" in first:
        return {chosen[0]: lists[chosen[0]]}, wanted  # a chat's turns are not documents
    if texts or objects or len(lists) > 1:
        warnings.warn(f"Only the list {chosen[0]!r} is read from {path}.", stacklevel=2)
    return lists[chosen[0]], wanted


def _holds_text(key: str, items: list[Any], wanted: Wanted) -> bool:
    """Whether a list's records have a text field, or it is one of strings with a name such as "texts"."""
    if isinstance(items[0], dict):
        return bool(find_fields(list(with_nested(items[0])), wanted))
    return wanted is None and bool(find_fields([key, plain(key).removesuffix("s")], None))


def _records(values: Iterable[Placed], wanted: Wanted, path: Path) -> Iterator[Record]:
    """All of a file's objects must have their text in the same field."""
    fields: list[str] = []
    first_place = ""
    names: list[str] = []
    keys: list[str] = []
    has_objects = has_strings = is_nested = False
    for place, value in values:
        if not isinstance(value, dict):
            has_strings = True
            yield Record(place, [value])
            continue
        if not value:
            yield Record(place, [None])
            continue
        if not has_objects:
            is_nested = not find_fields(list(value), wanted)
        if is_nested:
            value = with_nested(value)
        if not has_objects:
            has_objects, first_place = True, place
            first_names = list(value)
            fields = [plain(first_names[column]) for column in text_columns(first_names, wanted, f"{path}, {place}")]
            note_half_a_pair(first_names, wanted, path)
        if list(value) != names:
            names = list(value)
            keys = _keys(value, fields, wanted, f"{path}, {place}", first_place)
        yield Record(place, [as_chat(key, value[key], value.items()) for key in keys])
    if isinstance(wanted, str) and has_strings and not has_objects:
        warnings.warn(f"--text-field has no effect on {path}, which holds strings without fields.", stacklevel=2)


def _keys(record: dict[str, Any], fields: list[str], wanted: Wanted, where: str, first_place: str) -> list[str]:
    """How this record spells `fields`."""
    names = list(record)
    known = set(map(plain, names))
    if missing := [field for field in fields if field not in known]:
        raise UserError(f"{where}: the record has no {missing[0]!r}. It has: {', '.join(names)}.")
    own = find_fields(names, wanted)
    if own:
        agrees = own == fields
    else:  # the first record had a single field, so it shows nothing about which of several is the text
        agrees = all(plain(key) in fields or isinstance(item, int | float) for key, item in record.items())
    if not agrees:
        advice = "Give every record a prompt, if only an empty one." if own == PAIR else choose_from(names, wanted)
        raise UserError(f"{where}: this record has other fields than {first_place}, which has {fields[0]!r}. {advice}")
    return [names[text_columns(names, field, where)[0]] for field in fields]
