"""A record's conversation, in any of the usual spellings, as the messages that a chat template takes."""

import ast
import json
import re
from typing import Any

from transformer.errors import UserError, suggest
from transformer.text.turns import is_answer

Message = dict[str, Any]
OWN_ROLES = ("system", "user", "assistant", "tool", "developer")
ROLES = {role: role for role in OWN_ROLES} | {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "model": "assistant",
    "bot": "assistant",
    "observation": "tool",
    "ipython": "tool",
}
KEYS = {"role": "role", "from": "role", "content": "content", "value": "content"}
WRITTEN_OUT = re.compile(r"""\s*\[\s*\{.*?["'](role|from)["']\s*:""", re.IGNORECASE | re.DOTALL)
EXAMPLE = 'as in {"role": "user", "content": "Hello"}'


def holds_messages(value: Any) -> bool:
    """Whether a field's value is meant as a conversation, sound or not."""
    if isinstance(value, str):
        return WRITTEN_OUT.match(value) is not None
    if isinstance(value, list):
        return bool(value) and isinstance(value[0], dict)
    return isinstance(value, dict) and any(key.casefold() in ("role", "from") for key in value)


def read_messages(value: Any, where: str, system: Any = None) -> list[Message]:
    """`value` is a list of messages, a single one, or either written out in a cell. `where` is its file and line."""
    if isinstance(value, str):
        value = _parse(value, where)
    if isinstance(value, dict):
        value = _rows(value, where)
    if not isinstance(value, list):
        raise UserError(f"{where}: expected a list of messages, each {EXAMPLE}. Found {value!r:.40}.")
    messages = [_message(given, f"{where}: message {number}") for number, given in enumerate(value, 1)]
    if system is None or system == "":
        return messages
    opening = {"role": "system", "content": _text(system, f"{where}: the field 'system'")}
    if not messages or messages[0]["role"] != "system":
        return [opening, *messages]
    if messages[0]["content"] != opening["content"]:
        raise UserError(f"{where}: the field 'system' and the first message give two system texts. Keep one.")
    return messages


def require_answer(messages: list[Message], where: str) -> None:
    if not any(map(is_answer, messages)):
        roles = ", ".join(dict.fromkeys(message["role"] for message in messages))
        found = f"Its roles are: {roles}" if roles else "It is empty"
        if any(message["role"] == "assistant" for message in messages):
            found = "Each has weight 0"
        raise UserError(f"{where}: the chat has no assistant turn to learn from. {found}.")


def _parse(text: str, where: str) -> Any:
    try:
        return json.loads(text)
    except (RecursionError, ValueError) as error:
        problem = error
    try:
        return ast.literal_eval(text.strip())  # pandas saves a list as Python prints it. This runs no code
    except (MemoryError, RecursionError, SyntaxError, TypeError, ValueError):
        raise UserError(f"{where}: the messages are not valid JSON ({problem}). They begin {text[:40]!r}.") from None


def _rows(value: dict[str, Any], where: str) -> list[Any]:
    """The `datasets` library may store a list of messages as a list for each key."""
    if not value or not all(isinstance(column, list) for column in value.values()):
        return [value]
    if len(set(map(len, value.values()))) > 1:
        raise UserError(f"{where}: the lists {', '.join(map(str, value))} differ in length.")
    return [dict(zip(value, row, strict=True)) for row in zip(*value.values(), strict=True)]


def _message(given: Any, what: str) -> Message:
    if not isinstance(given, dict):
        raise UserError(f"{what} is {given!r:.40}. Each is an object, {EXAMPLE}.")
    # Parquet gives every message the keys of all, with None for those that it lacks.
    message = {KEYS.get(str(key).strip().casefold(), key): item for key, item in given.items() if item is not None}
    has = f"It has: {', '.join(map(str, message)) or 'nothing'}."
    if "role" not in message:
        raise UserError(f"{what} has no 'role' or 'from'. {has}")
    role = str(message["role"]).strip().casefold()
    if role not in ROLES:
        raise UserError(f"{what} has the role {message['role']!r:.40}. {suggest(role, list(ROLES))}")
    if not message.get("tool_calls"):
        message.pop("tool_calls", None)
        if "content" not in message:
            raise UserError(f"{what} has no 'content' or 'value'. {has}")
    if message.get("weight", 1) not in (0, 1):
        raise UserError(f"{what} has the weight {message['weight']!r:.40}. Give 0 to leave it unscored, or 1.")
    fields = {str(name): value for name, value in message.items()}
    return fields | {"role": ROLES[role], "content": _text(message.get("content", ""), what)}


def _text(content: Any, what: str) -> str:
    if isinstance(content, list):
        content = "".join(_part(part, what) for part in content)
    if not isinstance(content, str):
        raise UserError(f"{what} holds {content!r:.40}, which is no text. Put it in quotes.")
    if not content.isascii() and re.search("[\ud800-\udfff]", content):
        raise UserError(f"{what} holds half of a surrogate pair, which is not valid Unicode.")
    return content


def _part(part: Any, what: str) -> str:
    text = part.get("text") if isinstance(part, dict) else part
    if not isinstance(text, str):
        raise UserError(f"{what} has a part that is no text: {part!r:.60}. Only text can be trained on.")
    return text
