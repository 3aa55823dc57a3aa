"""Which records are chats, and the fields that go with their messages."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from train.data.messages import Message, holds_messages, read_messages, require_answer
from transformer.errors import UserError

CHATS = ("messages", "conversations", "conversation")
BESIDE = ("system", "tools")


class Chat(NamedTuple):
    """A record's fields as the file has them."""

    turns: Any
    system: Any = None
    tools: Any = None


def as_chat(field: str, value: Any, record: Iterable[tuple[str, Any]]) -> Any:
    """A Chat if this field of the record holds one, or else `value`. In other fields than a chat's, text stays text."""
    is_named = field.strip().casefold() in CHATS
    if isinstance(value, str) and not is_named:
        return value
    if not holds_messages(value) and not (is_named and value in ([], "[]")):
        return value
    others = {name.strip().casefold(): item for name, item in record}
    return Chat(value, *map(others.get, BESIDE))


def is_one_chat(lists: Mapping[str, list[Any]], wanted: Any) -> bool:
    """Whether a JSON file's one object, which has these lists, is a chat, and no wrapper around records."""
    names = [wanted.strip().casefold()] if isinstance(wanted, str) else [*CHATS, "completion"]
    firsts = [items[0] for key, items in lists.items() if key.strip().casefold() in names]
    keys = [set(map(str.casefold, first)) for first in firsts if isinstance(first, dict)]
    return any("role" in each or each >= {"from", "value"} for each in keys)


def note_unread_chat(names: Sequence[str], fields: Sequence[str], path: Path) -> None:
    """`fields` are those that are read, of all the `names`."""
    known = [name.strip().casefold() for name in names]
    unread = [name for name in known if name in CHATS and name not in fields]
    if fields and unread:
        advice = f"To train on {unread[0]!r} as chats, pass --text-field {unread[0]}."
    elif fields == ["content"] and "role" in known:
        advice = 'To train on its turns as a chat, write each chat as one record: {"messages": [...]}.'
    else:
        return
    warnings.warn(f"Only {' and '.join(map(repr, fields))} is read from {path}. {advice}", stacklevel=2)


class ChatReader:
    """Reads the chats among one file's records."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.first_chat: str | None = None
        self.first_text: str | None = None
        self.with_tools = self.empty_answers = 0

    def read(self, values: Sequence[Any], place: str) -> list[Message] | None:
        """None for a record that is no chat."""
        last = values[-1]
        if isinstance(last, list) and holds_messages(last):  # a record that is only a list
            last = Chat(last)
        if isinstance(last, Chat):
            self.first_chat = self.first_chat or place
        elif isinstance(last, str) and last.strip():
            self.first_text = self.first_text or place
        if self.first_chat and self.first_text:
            raise UserError(
                f"{self.path}, {self.first_text}: expected a list of messages, as in {self.first_chat}, and found "
                "plain text. Mend it, or keep texts in a file of their own."
            )
        if not isinstance(last, Chat):
            return None
        where = f"{self.path}, {place}"
        messages = (
            _joined(values[0], last, where) if len(values) == 2 else read_messages(last.turns, where, last.system)
        )
        require_answer(messages, where)
        self.with_tools += last.tools not in (None, "", "[]", [])
        self.empty_answers += sum(map(_is_empty_answer, messages))
        return messages

    def give_notices(self) -> None:
        if self.with_tools:
            warnings.warn(
                f"The 'tools' of {self.with_tools:,} chats in {self.path} are left out, as generation gives the "
                "template none. Describe them in the system text.",
                stacklevel=2,
            )
        if self.empty_answers:
            warnings.warn(
                f"{self.empty_answers:,} assistant turns in {self.path} are empty, and teach the model to say nothing.",
                stacklevel=2,
            )


def _is_empty_answer(message: Message) -> bool:
    return message["role"] == "assistant" and not message["content"].strip() and "tool_calls" not in message


def _joined(prompt: Any, completion: Chat, where: str) -> list[Message]:
    """A prompt and a completion that are messages. Only the completion is scored."""
    turns = prompt.turns if isinstance(prompt, Chat) else [{"role": "user", "content": prompt}]
    history = read_messages(turns, where, completion.system)
    unscored = [message | {"weight": 0} if message["role"] == "assistant" else message for message in history]
    return unscored + read_messages(completion.turns, f"{where}, in the completion")
