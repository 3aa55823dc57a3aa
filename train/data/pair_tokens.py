"""Pairs as token ids: each side as transformers tokenises an input and its labels."""

import hashlib
import itertools
import warnings
from dataclasses import dataclass

import numpy as np
from jaxtyping import Int

from train.data.pairs import PairSource
from train.data.special import TypedTokens, warn_unparsed
from train.terminal import progress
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
            raise UserError(f"A length of {limit} leaves no room for a {name} beside its special tokens. Raise it.")
        self.blocks: list[np.ndarray] = []
        self.lengths: list[int] = []
        self.cut = self.longest = 0

    def add(self, texts: list[list[int]]) -> None:
        block: list[int] = []
        for ids in texts:
            if len(ids) > self.room:
                self.cut += 1
                self.longest = max(self.longest, len(ids) + self.limit - self.room)
                ids = ids[-self.room :] if self.keeps_end else ids[: self.room]
            wrapped = self.opening + ids + self.closing
            block += wrapped
            self.lengths.append(len(wrapped))
        self.blocks.append(np.array(block, np.int32))

    def finish(self, data: str, setting: str) -> Texts:
        if self.cut:
            warnings.warn(
                f"{self.cut:,} of the {len(self.lengths):,} {self.name}s in {data} are over {setting}={self.limit} "
                f"tokens, and are cut to that. The longest has {self.longest:,}.",
                stacklevel=2,
            )
        return Texts(np.concatenate(self.blocks), np.cumsum([0, *self.lengths]))


def end_token(tokenizer: Tokenizer) -> int:
    end = tokenizer.role_id("eos_token")
    if end is None:
        raise UserError("A target needs an end token, and this tokenizer has none. Use --tokenizer char, byte or bpe.")
    return end


def tokenize_pairs(data: PairSource, tokenizer: Tokenizer, limit: int, setting: str = "model.max_len") -> PairTokens:
    """Each side is cut to `limit` tokens, with a notice that names `setting`. A target always has an end token."""
    closing, parse_special = tokenizer.wrapping[1], data.reading.parse_special
    is_ended = bool(closing) and closing[-1] in tokenizer.end_ids
    sources = _Side("source", tokenizer, closing, limit)
    targets = _Side("target", tokenizer, closing if is_ended else [*closing, end_token(tokenizer)], limit)
    typed = TypedTokens(tokenizer, parse_special)

    def encode(texts: list[str]) -> list[list[int]]:
        joined = "".join(typed.watch(["".join(texts)]))
        tokenizer.check_characters(tokenizer.special_pattern.sub("", joined) if parse_special else joined, data.name)
        return tokenizer.encode_batch(texts, parse_special=parse_special)

    size, done = sum(path.stat().st_size for path in data.paths), 0
    with data.notices.gathered(), progress("Tokenising", size) as update:
        documents = data.documents()
        while some := list(itertools.islice(documents, AT_ONCE)):
            source_texts = [document.prompt or "" for document in some]
            target_texts = ["".join(document.blocks) for document in some]
            sources.add(encode(source_texts))
            targets.add(encode(target_texts))
            done += sum(map(len, source_texts + target_texts))
            update(done)
        warn_unparsed(typed.unparsed, tokenizer)
    return PairTokens(sources.finish(data.name, setting), targets.finish(data.name, setting))
