"""A record's conversation, in OpenAI's, ShareGPT's or Alpaca's form, as the messages that a chat template takes."""

import json
import re
import warnings
from dataclasses import dataclass, field
from typing import Any

from train.data.read import Table
from train.data.record import Record, as_text, plain, quoted, structure
from transformer.errors import UserError, suggest
from transformer.text.messages import EXAMPLE, Message, standard_message, standard_tools

CHATS = ("messages", "conversations", "conversation")
SYSTEM, TOOLS = ("system", "system_prompt"), ("tools", "functions")
BESIDE = (*SYSTEM, *TOOLS, "enable_thinking", "chat_template_kwargs")  # fields that only a template can take
ROLES = {role: role for role in ("system", "user", "assistant", "tool", "developer")} | {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "model", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("function", "function_response", "observation", "ipython"), "tool"),
}
KEYS = {"role": "role", "from": "role", "content": "content", "value": "content"}
WRITTEN_OUT = re.compile(r"""\s*\[\s*\{.*?["'](role|from)["']\s*:""", re.IGNORECASE | re.DOTALL)


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    variables: dict[str, Any] = field(default_factory=dict)  # the template's, such as `tools`

    @property
    def texts(self) -> list[str]:
        return [message["content"] for message in self.messages]


def holds_messages(value: Any) -> bool:
    """Whether a value is meant as a conversation, sound or not."""
    if isinstance(value, str):
        return WRITTEN_OUT.match(value) is not None
    if isinstance(value, list):
        return bool(value) and isinstance(value[0], dict)
    return isinstance(value, dict) and any(key.casefold() in ("role", "from") for key in value)


def is_chat(record: Record, name: str) -> bool:
    """Whether this field holds messages. A text that spells some out stays text, unless its field is a chat's."""
    value = record.value(name)
    if plain(name) in CHATS:
        return holds_messages(value) or value in ([], "[]")
    return not isinstance(value, str) and holds_messages(value)


def read_messages(value: Any, where: str) -> list[Message]:
    """`value` is a list of messages, a single one, or either written out in a cell."""
    value = structure(value)
    if isinstance(value, str):
        raise UserError(f"{where}: the messages are not valid JSON. They begin {quoted(value)}.")
    if isinstance(value, dict):
        value = _rows(value, where)
    if not isinstance(value, list):
        raise UserError(f"{where}: expected a list of messages, each {EXAMPLE}. Found {quoted(value)}.")
    return [_message(given, f"{where}: message {number}") for number, given in enumerate(value, 1)]


def _rows(value: dict[str, Any], where: str) -> list[Any]:
    """The datasets library may store a list of messages as a list for each key."""
    if not value or not all(isinstance(column, list) for column in value.values()):
        return [value]
    if len(set(map(len, value.values()))) > 1:
        raise UserError(f"{where}: the lists {', '.join(map(str, value))} differ in length.")
    return [dict(zip(value, row, strict=True)) for row in zip(*value.values(), strict=True)]


def _message(given: Any, what: str) -> Message:
    if not isinstance(given, dict):
        raise UserError(f"{what} is {quoted(given)}. A message must be an object, {EXAMPLE}.")
    message = {KEYS.get(plain(str(key)), str(key)): item for key, item in given.items() if item is not None}
    if "role" not in message:
        raise UserError(f"{what} has no 'role' or 'from'. It has: {', '.join(message) or 'nothing'}.")
    role = plain(str(message["role"]))
    if role not in ROLES:
        raise UserError(f"{what} has the role {quoted(message['role'])}. {suggest(role, list(ROLES))}")
    if role == "function_call":  # ShareGPT writes one call, or a list of them, as the turn's text
        calls = structure(message.pop("content", ""))
        if not isinstance(calls, dict | list):
            raise UserError(f"{what} is a function_call, and not valid JSON: {quoted(calls)}.")
        calls = calls if isinstance(calls, list) else [calls]
        message["tool_calls"] = [{"type": "function", "function": call} for call in calls]
    elif ROLES[role] == "tool" and isinstance(message.get("content"), dict):
        message["content"] = json.dumps(message["content"], ensure_ascii=False)
    if message.get("weight", 1) not in (0, 1):
        raise UserError(
            f"{what} has the weight {quoted(message['weight'])}. "
            "Give 1 to train on it, or 0 to leave it out of the loss."
        )
    message = standard_message(message | {"role": ROLES[role]}, what)
    return message | {"content": as_text(message["content"], what, "content")}


def _input_field(record: Record, name: str) -> str | None:
    if plain(name) == "instruction":
        return record.find("input", "context")
    return record.find("input") if plain(name) in ("prompt", "question") else None


def prompt_text(record: Record, name: str) -> str:
    """This field's text, and as in Alpaca's records a blank line and any `input`."""
    text, extra = record.text(name), _input_field(record, name)
    more = "" if extra is None else record.text(extra)
    is_included = plain(name) != "instruction" and more in text  # a prompt may have been made from the input
    return text if not more.strip() or is_included else f"{text}\n\n{more}"


def prompt_messages(record: Record, name: str) -> list[Message]:
    """This field's messages, or else its text as the user's turn, after the earlier turns of any `history`."""
    if is_chat(record, name):
        return read_messages(record.get(name), record.where)
    history = structure(record.get("history")) or []
    if holds_messages(history):
        turns = history
    elif isinstance(history, list) and all(isinstance(turn, list) and len(turn) == 2 for turn in history):
        roles = ("user", "assistant")
        turns = [{"role": role, "content": text} for turn in history for role, text in zip(roles, turn, strict=True)]
    else:
        raise UserError(f"{record.where}: 'history' must be a list of messages, or of [question, answer] pairs.")
    return read_messages([*turns, {"role": "user", "content": prompt_text(record, name)}], record.where)


def chat_of(record: Record, messages: list[Message]) -> Chat:
    """These messages, with the record's system text and its variables for the template."""
    system, where = as_text(record.get(*SYSTEM), record.where, "system"), record.where
    if system and (not messages or messages[0]["role"] != "system"):
        messages = [{"role": "system", "content": system}, *messages]
    elif system and messages[0]["content"] != system:
        raise UserError(f"{where}: the field 'system' and the first message both give a system prompt. Keep one.")
    variables = structure(record.get("chat_template_kwargs")) or {}
    if not isinstance(variables, dict) or variables.keys() & {"messages", "history", "message", "tokenizer", "self"}:
        raise UserError(f"{where}: 'chat_template_kwargs' must be an object of the template's own variables.")
    if (thinks := record.get("enable_thinking")) not in (None, ""):
        variables = variables | {"enable_thinking": plain(str(thinks)) in ("true", "1", "yes")}
    if tools := next(filter(None, (structure(record.get(name)) for name in TOOLS)), None):
        variables = variables | {"tools": standard_tools(tools, f"{where}: the record")}
    return Chat(messages, variables)


def warn_of_unread_fields(table: Table, read: list[str], beside: bool) -> None:
    """Name the other fields with messages or prose that `read` lack. `beside`: a prompt's other fields are read."""
    unread = {}
    for record in table.sample:
        names = [*read, *(name for name in (*BESIDE, "history", _input_field(record, read[0])) if name and beside)]
        values = [record.get(name) for name in names]
        known = " ".join(text for value in values for text in _texts_in(structure(value)))
        for name, value in record.fields.items():
            if plain(name) in map(plain, names):
                continue
            is_prose = isinstance(value, str) and len(value.split(maxsplit=4)) > 3 and value.strip() not in known
            if is_prose or (plain(name) in (*CHATS, "instruction", "prompt", "completion") and value and not beside):
                unread[name] = True
    if unread:
        warnings.warn(
            f"Only {' and '.join(map(repr, read))} is read from {table.path}, and not {', '.join(map(repr, unread))}. "
            "Choose another field with --text-field, or a prompt and its answer with --text-field A,B.",
            stacklevel=1,
        )


def _texts_in(value: Any) -> list[str]:
    if isinstance(value, dict | list):
        return [text for item in (value.values() if isinstance(value, dict) else value) for text in _texts_in(item)]
    return [value] if isinstance(value, str) else []
