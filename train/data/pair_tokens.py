"""Pairs as token ids: each side as transformers tokenises an input and its labels."""

import hashlib
import itertools
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from jaxtyping import Int

from train.data.documents import Document
from train.data.special import TypedTokens, warn_unparsed
from train.data.tally import Note
from transformer.errors import UserError
from transformer.text.tokenizer import Tokenizer

AT_ONCE = 1024  # pairs that are tokenised together


@dataclass(frozen=True)
class Texts:
    """One side of some pairs."""

    ids: Int[np.ndarray, " N"]  # end to end
    bounds: Int[np.ndarray, " P"]  # where each text begins, and where the last one ends

    @property
    def lengths(self) -> Int[np.ndarray, " T"]:
        return np.diff(self.bounds)

    def text(self, number: int) -> Int[np.ndarray, " T"]:
        return self.ids[self.bounds[number] : self.bounds[number + 1]]

    def take(self, numbers: Int[np.ndarray, " T"]) -> "Texts":
        ids = np.concatenate([self.text(number) for number in numbers.tolist()])
        return Texts(ids, np.append(0, self.lengths[numbers].cumsum()))


@dataclass(frozen=True)
class PairTokens:
    sources: Texts
    targets: Texts

    def __len__(self) -> int:
        return len(self.sources.bounds) - 1

    def part(self, start: int, stop: int) -> "PairTokens":
        return PairTokens(*(Texts(side.ids, side.bounds[start : stop + 1]) for side in (self.sources, self.targets)))

    def take(self, numbers: Int[np.ndarray, " T"]) -> "PairTokens":
        if np.array_equal(numbers, np.arange(len(self))):
            return self
        return PairTokens(self.sources.take(numbers), self.targets.take(numbers))

    def describe(self) -> str:
        digest = hashlib.sha256()
        for side in (self.sources, self.targets):
            digest.update(side.lengths.astype("<i8").data)
            digest.update(side.ids[side.bounds[0] : side.bounds[-1]].astype("<i4", copy=False).data)
        return f"{len(self):,} pairs, hash {digest.hexdigest()[:16]}"


class _Side:
    """Gathers one side's texts between their special tokens, which a text that is cut keeps."""

    def __init__(self, name: str, tokenizer: Tokenizer, closing: list[int], limit: int) -> None:
        self.name, self.opening, self.closing, self.limit = name, tokenizer.wrapping[0], closing, limit
        self.keeps_end = tokenizer.settings.get("truncation_side") == "left"
        self.room = limit - len(self.opening) - len(closing)
        if self.room < 1:
            raise UserError(
                f"A length of {limit} leaves no room for a {name} beside its special tokens. Raise model.max_len."
            )
        self.blocks: list[np.ndarray] = []
        self.lengths: list[int] = []

    def add(self, texts: list[list[int]], documents: list[Document], note: Note) -> None:
        block: list[int] = []
        for ids, document in zip(texts, documents, strict=True):
            if len(ids) > self.room:
                note(f"{{}} {self.name}s are over {self.limit} tokens, and are truncated", document.where)
                ids = ids[-self.room :] if self.keeps_end else ids[: self.room]
            wrapped = self.opening + ids + self.closing
            block += wrapped
            self.lengths.append(len(wrapped))
        self.blocks.append(np.array(block, np.int32))

    def finish(self) -> Texts:
        return Texts(np.concatenate(self.blocks), np.cumsum([0, *self.lengths]))


def end_token(tokenizer: Tokenizer) -> int:
    end = tokenizer.role_id("eos_token")
    if end is None:
        raise UserError("A target needs an end token, and this tokenizer has none. Use --tokenizer char, byte or bpe.")
    return end


def tokenize_pairs(
    documents: Iterable[Document], tokenizer: Tokenizer, limit: int, parse_special: bool, note: Note
) -> PairTokens:
    """Each side is cut to `limit` tokens. A target always has an end token."""
    closing, documents = tokenizer.wrapping[1], iter(documents)
    is_ended = bool(closing) and closing[-1] in tokenizer.end_ids
    sources = _Side("source", tokenizer, closing, limit)
    targets = _Side("target", tokenizer, closing if is_ended else [*closing, end_token(tokenizer)], limit)
    typed = TypedTokens(tokenizer, parse_special)

    def encode(texts: list[str]) -> list[list[int]]:
        joined = "".join(typed.watch(["".join(texts)]))
        tokenizer.check_characters(tokenizer.special_pattern.sub("", joined) if parse_special else joined, "the pairs")
        return tokenizer.encode_batch(texts, parse_special=parse_special)

    while some := list(itertools.islice(documents, AT_ONCE)):
        sources.add(encode([document.prompt or "" for document in some]), some, note)
        targets.add(encode(["".join(document.blocks) for document in some]), some, note)
    warn_unparsed(typed.unparsed, tokenizer)
    return PairTokens(sources.finish(), targets.finish())
