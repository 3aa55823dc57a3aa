"""Records that hold a prompt, a chosen answer and a rejected one, in any of their usual forms."""

import os
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from train.data.corpus import Source
from train.data.messages import Message, holds_messages, read_messages
from train.data.records import Reading, checked_text
from train.data.tasks.rows import Row, format_of, read_rows, structure, text_paths
from transformer.errors import UserError

SIDES = ("chosen", "rejected")
PROMPTS = ("prompt", "conversations", "messages", "instruction", "question", "input")  # the first that is there


@dataclass(frozen=True)
class Comparison:
    """All three are plain text, or the prompt is a conversation and the others are the assistant's next message."""

    prompt: str | list[Message]
    chosen: Any
    rejected: Any
    where: str

    @property
    def is_chat(self) -> bool:
        return not isinstance(self.prompt, str)


def read_comparisons(source: Source) -> list[Comparison]:
    with source.notices.gathered():
        found = [each for path in text_paths(source) for each in _read(path, source.reading)]
    if not found:
        raise UserError(f"{source.name} holds no record with a chosen and a rejected answer.")
    return found


def _read(path: Path, reading: Reading) -> Iterator[Comparison]:
    kind = format_of(path, reading, SIDES)
    if kind == "text":
        raise UserError(f"{path} is plain text. Give JSON records or a table with a prompt, chosen and rejected.")
    rows = read_rows(path, kind, reading.encoding, SIDES)
    if with_tools := [row.where for row in rows if structure(row.get("tools"))]:
        warnings.warn(f"The field 'tools' is not read, as generation takes none. See {with_tools[0]}.", stacklevel=2)
    for row in rows:
        yield _comparison(row, path, reading.text_field)


def _comparison(row: Row, path: Path, prompt_field: str | None) -> Comparison:
    for name in SIDES if prompt_field is None else (*SIDES, prompt_field):
        if row.find(name) is None:
            raise UserError(f"{row.where}: there is no field {name!r}. The record has: {row.listing}.")
        if row.get(name) is None:
            raise UserError(f"{row.where}: {name!r} is null.")
    names = PROMPTS if prompt_field is None else [prompt_field]
    field = next((name for name in names if row.get(name) not in (None, "", [])), None)
    prompt = "" if field is None else _value(row, field, path)
    chosen, rejected = (_value(row, name, path) for name in SIDES)
    if field == "instruction" and isinstance(prompt, str):
        prompt = _alpaca(row, prompt, path)
    is_plain = all(isinstance(value, str) for value in (prompt, chosen, rejected)) and row.find("system") is None
    return _plain(row, prompt, chosen, rejected) if is_plain else _chat(row, prompt, chosen, rejected)


def _value(row: Row, field: str, path: Path) -> Any:
    """Text, or a list of messages."""
    value = row.get(field)
    parsed = structure(value)
    if holds_messages(value) or holds_messages(parsed) or not isinstance(value, str | int | float):
        return read_messages(parsed, f"{row.where}, {field!r}")
    return checked_text(value, path, row.where.removeprefix(f"{path}, "), f"Put {field!r} in quotes")


def _alpaca(row: Row, instruction: str, path: Path) -> list[Message]:
    """Earlier questions and answers are in `history`, and `input` goes on a line below the instruction."""
    history = structure(row.get("history")) or []
    if not isinstance(history, list) or not all(isinstance(turn, list) and len(turn) == 2 for turn in history):
        raise UserError(f"{row.where}: 'history' must be a list of [question, answer] pairs.")
    if row.get("input"):
        instruction = f"{instruction}\n{_value(row, 'input', path)}"
    texts = [*(text for turn in history for text in turn), instruction]
    turns = [{"role": "assistant" if number % 2 else "user", "content": text} for number, text in enumerate(texts)]
    return read_messages(turns, row.where)


def _no_prompt(row: Row) -> UserError:
    return UserError(
        f"{row.where}: there is no prompt, and chosen and rejected do not begin with one. "
        f"If a field holds it, choose that with --text-field from: {row.listing}."
    )


def _plain(row: Row, prompt: str, chosen: str, rejected: str) -> Comparison:
    if not prompt:  # the two begin with it. A space belongs to the word after it
        prompt = os.path.commonprefix([chosen, rejected]).removesuffix(" ")  # noqa: RUF071
        chosen, rejected = chosen.removeprefix(prompt), rejected.removeprefix(prompt)
    if not prompt:
        raise _no_prompt(row)
    return Comparison(prompt, chosen, rejected, row.where)


def _as_messages(value: str | list[Message], role: str) -> list[Message]:
    return [{"role": role, "content": value}] if isinstance(value, str) else value


def _chat(row: Row, prompt: Any, *sides: Any) -> Comparison:
    history = _as_messages(prompt, "user") if prompt else []
    chosen, rejected = (_as_messages(side, "assistant") for side in sides)
    for name, side in zip(SIDES, (chosen, rejected), strict=True):
        if not side or side[-1]["role"] != "assistant":
            raise UserError(f"{row.where}: {name!r} must end with the assistant's answer.")
    if chosen[:-1] != rejected[:-1]:
        raise UserError(f"{row.where}: chosen and rejected differ before their last message. Only that may differ.")
    shared = chosen[:-1]
    # Whole conversations may have their question in a field of its own as well.
    is_whole = bool(shared) and shared[0]["role"] in ("system", "user")
    follows_prompt = bool(history) and history[-1]["role"] != "user" and shared[: len(history)] != history
    history = shared if is_whole and not follows_prompt else history + shared
    if not history:
        raise _no_prompt(row)
    if history[-1]["role"] == "assistant":
        raise UserError(f"{row.where}: the prompt ends with the assistant's turn. End it before the two answers.")
    return Comparison(read_messages(history, row.where, row.get("system")), chosen[-1], rejected[-1], row.where)
