"""Chat records as tokens, with each mistake traced to its file and line."""

import warnings
from collections.abc import Iterable, Iterator

from train.data.records import Document
from train.data.tokenizing import Piece
from transformer.errors import UserError
from transformer.text.chat import default_template
from transformer.text.tokenizer import Tokenizer
from transformer.text.turns import Example, encode_turns


def tokenize_chats(documents: Iterable[Document], tokenizer: Tokenizer) -> Iterator[tuple[Piece, list[Example]]]:
    """Each chat's text, and its examples."""
    parted, has_typed = 0, False
    for document in documents:
        where, text = f"{document.path}, {document.place}", "".join(document.blocks)
        require_template(tokenizer, where)
        tokenizer.check_characters(text, where)
        try:
            examples = encode_turns(tokenizer, document.messages or [])
        except UserError as error:
            raise UserError(f"{where}: {error}") from None
        if not has_typed and (typed := tokenizer.special_pattern.search(text)):
            has_typed = True
            message = f"{where} holds {typed[0]}. In a message it stays plain text, as it does in generation."
            warnings.warn(message, stacklevel=2)
        parted += len(examples) > 1
        yield Piece(text), examples
    if parted:
        warnings.warn(
            f"The chat template rewrites earlier turns in {parted:,} chats. Those become several examples each, "
            "so that every answer follows what generation would feed.",
            stacklevel=2,
        )


def require_template(tokenizer: Tokenizer, where: str) -> None:
    if not tokenizer.settings.get("chat_template"):
        raise UserError(
            f"{where} is a chat, and the tokenizer has no chat template to write it with. Use an instruction-tuned "
            "model, such as HuggingFaceTB/SmolLM2-135M-Instruct, or add a chat_template.jinja to the model's folder."
        )


def write_chats_alike(prepared: Tokenizer, asked: Tokenizer) -> bool:
    """Whether two tokenizers of one vocabulary have the same template, and the same tokens for it to name."""
    if not asked.settings.get("chat_template"):
        return False
    template = default_template(prepared.settings)
    named = [role for role in ("bos_token", "eos_token") if role in template]
    return template == default_template(asked.settings) and all(prepared.role(r) == asked.role(r) for r in named)
