"""The records of JSON and JSONL files. People mix up the two extensions, so the content tells them apart."""

import itertools
import json
import re
import warnings
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from train.data import files
from train.data.header import USUAL_FIELDS
from train.data.record import Record, list_names, plain, record_of, with_nested
from transformer.errors import UserError

MAX_DOCUMENT = 2**28  # characters
JSON_START = re.compile(r'\s*(\{\s*"[^"\n]*"\s*:|\[\s*(\{\s*"[^"\n]*"\s*:|"[^"\n]*"\s*,))')
SPACE, AFTER_ITEM = re.compile(r"\s*"), re.compile(r"\s*([,\]])")
WRAPPERS = ("data", "records", "rows", "items", "examples")
# Lists that are a part of one record.
OWN_LISTS = {"messages", "conversations", "conversation", "chosen", "paragraphs", "qas", "tokens", "words"}
TEXTS = {"text", "content", "body", "document", "sentence", "prompt"}


def read_json(path: Path, encoding: str | None, typed: Collection[str], by_line: bool) -> Iterator[Record]:
    """`by_line` is what the file's name suggests."""
    with files.open_text(path, encoding) as file:
        pieces = iter(lambda: file.readline(files.BLOCK if not by_line else files.MAX_RECORD), "")
        opening = list(itertools.islice((piece.strip() for piece in pieces if piece.strip(files.MARK + " \t\n")), 2))
    if not opening:
        return
    if _has_lines(path, encoding, opening, by_line):
        for number, line in enumerate(files.read_lines(path, encoding), 1):
            if text := line.lstrip(files.MARK).strip():
                yield record_of(_parse(text, path, number), f"{path}, line {number}")
        return
    if opening[0].startswith("["):
        values, is_bare = _list_items(path, encoding), False
    else:
        values, is_bare = _unwrap(_whole(path, encoding), path, typed, by_line and len(opening) == 1)
    for number, value in enumerate(values, 1):
        record = record_of(value, f"{path}, record {number}")
        yield Record(record.fields, record.where, is_bare=True) if is_bare else record


def _has_lines(path: Path, encoding: str | None, opening: list[str], by_line: bool) -> bool:
    """Whether it has several lines, of which the first is a value by itself."""
    if len(opening) < 2 or (opening[0].startswith("[") and not opening[0].endswith("]")):
        return False
    try:
        lines = (line for line in files.read_lines(path, encoding) if line.strip(files.MARK + " \t\n"))
        json.loads(next(lines))
        return next(lines, None) is not None
    except (RecursionError, ValueError):
        return by_line and opening[0] != "{" and not opening[0].startswith("[")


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
            f"{path} is over {MAX_DOCUMENT:,} characters, and is neither a valid JSON list nor JSONL. "
            "Write it with one record in each line."
        )
    return _parse(text.strip(files.MARK), path, 1)


def _list_items(path: Path, encoding: str | None) -> Iterator[Any]:
    """One at a time, so that memory does not grow with the list. Streaming libraries refuse the NaN of pandas."""
    decode, count = json.JSONDecoder().raw_decode, 0
    with files.open_text(path, encoding) as file:
        text = file.read(files.BLOCK)
        start = text.find("[") + 1
        while len(text) - start <= files.MAX_RECORD:
            try:
                value, end = decode(text, SPACE.match(text, start).end())  # type: ignore[union-attr]
                after = AFTER_ITEM.match(text, end)
            except (RecursionError, ValueError):
                after = None
            if after is not None:
                yield value
                start, count = after.end(), count + 1
                if after[1] == "]":
                    if not (text[start:] + file.read(files.BLOCK)).strip():
                        return
                    break
            elif more := file.read(max(files.BLOCK, len(text) - start)):
                text, start = text[start:] + more, 0
            else:
                break
    yield from _whole(path, encoding)[count:]  # the list is empty, or this names the line of the fault


def _unwrap(value: Any, path: Path, typed: Collection[str], is_line: bool) -> tuple[Any, bool]:
    """The records of a file's one value, as in {"data": [...]}, and whether the user named that list as the text."""
    if not isinstance(value, dict) or OWN_LISTS.intersection(map(plain, value)):
        return [value], False
    if len(value) > 1 and all(isinstance(column, dict) and "0" in column for column in value.values()):
        raise UserError(f'{path} holds columns, as pandas writes by default. Save it with to_json(orient="records").')
    lists = {key: items for key, items in value.items() if isinstance(items, list) and items and not _is_chat(items)}
    own = {plain(key) for key in with_nested(value) if key not in lists}
    if named := next((key for key in lists if plain(key) in typed and not own.intersection(typed)), None):
        first = lists[named][0]
        return lists[named], not isinstance(first, dict) or plain(named) not in map(plain, first)
    chosen = [key for key in lists if plain(key) in WRAPPERS]
    if not chosen:
        chosen = [key for key, items in lists.items() if len(value) == 1 or _holds_texts(key, items, typed)]
        is_record = own.intersection(typed) or (own & USUAL_FIELDS and (is_line or not chosen))
        if is_record or not lists:
            return [value], False
        if own & TEXTS:  # that may be a title, or the one text
            chosen = []
        elif len(chosen) == 1 < len(value):
            warnings.warn(f"Only the list {chosen[0]!r} is read from {path}.", stacklevel=1)
    if len(chosen) != 1:
        raise UserError(
            f"{path}: it is not clear which key holds the records. Choose with --text-field from: {list_names(value)}."
            + (" If those are columns, write a record for each row." if len(lists) == len(value) else "")
        )
    return lists[chosen[0]], False


def _is_chat(items: list[Any]) -> bool:
    return isinstance(items[0], dict) and ("role" in items[0] or {"from", "value"} <= items[0].keys())


def _holds_texts(key: str, items: list[Any], typed: Collection[str]) -> bool:
    """Whether its objects have a field that a task reads, or it is a list of strings with a name such as "texts"."""
    if not isinstance(items[0], dict):
        return plain(key).removesuffix("s") in TEXTS
    names = set(map(plain, with_nested(items[0])))
    return plain(key) != "answers" and not names.isdisjoint({*USUAL_FIELDS, *OWN_LISTS, *typed} - {"id"})
