"""What a language model reads in a table: texts, prompts with their completions, or chats."""

import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from train.data import chats, files
from train.data.chats import CHATS, Chat
from train.data.columns import text_fields, typed_fields
from train.data.conll import as_sentences
from train.data.read import Table
from train.data.record import Record, plain
from train.data.tally import Note
from transformer.errors import UserError
from transformer.text.turns import is_answer

COMPLETIONS = ("prompt", "completion")  # plain text, even for a chat model
INSTRUCTIONS = (
    ("instruction", "output"),
    ("instruction", "response"),
    ("prompt", "response"),
    ("question", "answer"),
    ("input", "output"),
)


@dataclass(frozen=True, slots=True)
class Document:
    """A text file or a record. With a `prompt`, `blocks` is its completion; with a `chat`, the messages' texts."""

    where: str
    blocks: Iterable[str]
    prompt: str | None = None
    chat: Chat | None = None


def document_fields(table: Table) -> list[str]:
    """The field of a text or of a chat, or those of a prompt and its answer."""
    is_translation = table.find("source") and table.find("target") and not table.find("text", *COMPLETIONS, *CHATS)
    if is_translation and table.reading.text_field is None:
        raise UserError(
            f"{table.path} holds sources and targets, which only `train` and `eval` of an encoder-decoder read (see "
            "the translate recipe). For a decoder alone, pass --text-field source,target, or name one field."
        )
    return text_fields(table, [COMPLETIONS], [*([name] for name in CHATS), *INSTRUCTIONS], counts=(1, 2))


def read_documents(table: Table, note: Note, has_template: bool) -> Iterator[Document]:
    """A text file is one document. An instruction and its answer are a chat if the model `has_template`."""
    path, encoding = table.path, table.reading.encoding
    if as_sentences(table).format == "text":
        if any(block.strip() for block in files.read_blocks(path, encoding)):
            yield Document(str(path), files.read_blocks(path, encoding))
        return
    if not table.sample:
        return
    names = document_fields(table)
    first_chat = next((record for record in table.sample if chats.is_chat(record, names[-1])), None)
    is_instruction = tuple(map(plain, names)) != COMPLETIONS or table.find(*chats.BESIDE) is not None
    if table.reading.text_field is None:
        chats.warn_of_unread_fields(table, names, beside=len(names) == 2 or first_chat is not None)
    if list(map(plain, names)) == ["content"] and table.find("role"):
        advice = 'To train on its turns as a chat, write each chat as one record: {"messages": [...]}.'
        warnings.warn(f"Only 'content' is read from {path}. {advice}", stacklevel=1)
    for record in table:
        if chats.is_chat(record, names[-1]):
            yield _chat_document(record, _read_chat(record, names), note)
        elif not (text := record.text(names[-1])).strip():
            note("Skipped {} records with no text", record.where)
        elif len(names) == 1 and first_chat is not None:
            raise UserError(
                f"{record.where}: expected a list of messages, as in {first_chat.where}, and found plain text. "
                "Fix it, or put plain texts in a separate file."
            )
        elif len(names) == 1:
            yield Document(record.where, [text])
        elif not is_instruction and not chats.is_chat(record, names[0]):
            yield Document(record.where, [text], chats.prompt_text(record, names[0]))
        else:
            chat = _read_chat(record, names)
            if has_template or chat.variables or chats.is_chat(record, names[0]):
                yield _chat_document(record, chat, note)
            else:
                yield Document(record.where, [text], "\n\n".join(chat.texts[:-1]))


def _read_chat(record: Record, names: list[str]) -> Chat:
    """Of a prompt and its answer, only the answer is scored."""
    if len(names) == 1:
        return chats.chat_of(record, chats.read_messages(record.get(names[0]), record.where))
    history = chats.prompt_messages(record, names[0])
    history = [message | {"weight": 0} if message["role"] == "assistant" else message for message in history]
    if chats.is_chat(record, names[1]):
        answer = chats.read_messages(record.get(names[1]), f"{record.where}, in the completion")
    else:
        answer = [{"role": "assistant", "content": record.text(names[1])}]
    return chats.chat_of(record, history + answer)


def _chat_document(record: Record, chat: Chat, note: Note) -> Document:
    if not any(map(is_answer, chat.messages)):
        roles = ", ".join(dict.fromkeys(message["role"] for message in chat.messages))
        found = "Each has weight 0" if "assistant" in roles else f"Its roles are: {roles or 'none'}"
        raise UserError(f"{record.where}: the chat has no assistant turn to learn from. {found}.")
    for message in chat.messages:
        if message["role"] == "assistant" and not message["content"].strip() and "tool_calls" not in message:
            note("{} assistant turns are empty, and teach the model to say nothing", record.where)
    return Document(record.where, chat.texts, chat=chat)


def read_texts(tables: Iterable[Table]) -> Iterator[tuple[Record, str]]:
    """One text for each record, or each line of a text file, blank ones included."""
    for table in map(as_sentences, tables):
        names = text_fields(table, [COMPLETIONS], [[name] for name in CHATS]) if table.sample else []
        for record in table:
            if chats.is_chat(record, names[-1]):
                raise UserError(f"{record.where} is a chat, and this command needs single texts.")
            yield record, "".join(map(record.text, names))


def prompt_fields(table: Table) -> list[str]:
    """The field that holds a table's prompts, and any that holds their answers."""
    later = [*([name] for name in CHATS), *INSTRUCTIONS, ["instruction"], ["question"], ["source"]]
    return typed_fields(table, "source_field") or text_fields(table, [["prompt"]], later, counts=(1, 2))


def read_prompts(tables: Iterable[Table], has_template: bool) -> Iterator[tuple[Record, str | Chat]]:
    """What `generate` answers for each record, in the form that training gives it. A chat's last answer is left out."""
    for table in map(as_sentences, tables):
        if not table.sample:
            continue
        names = prompt_fields(table)
        name, form = names[0], tuple(map(plain, names))
        is_instruction = form in INSTRUCTIONS or form[0] in ("instruction", "question")
        is_instruction = is_instruction or table.find(*chats.BESIDE, "response") is not None
        for record in table:
            has_messages = chats.is_chat(record, name)
            if not has_messages and not (is_instruction and record.text(name).strip()):
                yield record, chats.prompt_text(record, name)
                continue
            messages = chats.prompt_messages(record, name)
            chat = chats.chat_of(
                record, messages[:-1] if messages and messages[-1]["role"] == "assistant" else messages
            )
            is_chat = chat.messages and (has_template or has_messages or chat.variables)
            yield record, chat if is_chat else "\n\n".join(chat.texts)
