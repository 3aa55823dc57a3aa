"""Data as a list of strings, for the commands that do not pack it into windows."""

import contextlib
import warnings
from collections.abc import Sequence

from train.data.corpus import Source
from train.data.notices import Notices
from train.data.records import Reading, read_documents, reading_of
from train.recipe.schema import Recipe
from transformer.errors import UserError


def read_texts(patterns: Sequence[str], reading: Reading, keep_blank: bool = False) -> list[str]:
    """One text per record, or per line of a text file."""
    source = Source(patterns, reading)
    if not source.is_text:
        raise UserError(f"{source.name} holds tokens, and this command needs text. Give the files they were made from.")
    with Notices().gathered():
        texts = []
        for document in read_documents(source.paths, reading, by_line=True, keep_blank=keep_blank):
            if document.messages is not None:
                raise UserError(f"{document.path}, {document.place} is a chat, and this command needs single texts.")
            texts.append((document.prompt or "") + "".join(document.blocks))
        return texts


def first_prompt(recipe: Recipe) -> list[str]:
    """A short prompt from the data, if it consists of prompts and completions. It is only a suggestion."""
    with warnings.catch_warnings(action="ignore"), contextlib.suppress(UserError, OSError):
        first = next(Source(recipe.val_data or recipe.data, reading_of(recipe)).documents(), None)
        if first is not None and first.prompt and len(first.prompt) <= 200:
            return [first.prompt]
    return []
