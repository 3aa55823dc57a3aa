"""Tokenising in pieces, on all cores, with the result of one pass over the whole text."""

import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from train.data.records import Document
from train.data.vocabulary import byte_symbols
from transformer.errors import UserError
from transformer.formats.tokenizer import Tokenizer

PIECE = 2**15  # characters
BATCH = 2**20
MARGIN = 256  # characters on each side of a cut that are checked
LONGEST_WORD = 2**22
BOUNDARIES = (re.compile(r"(?<=\w)(?=\W)"), re.compile(r"(?<=\S)(?=\s)"))


@dataclass(frozen=True)
class Piece:
    text: str
    before: str = ""  # what precedes it: some tokenizers treat the start of a text specially
    opens: Literal["document", "completion"] | None = None


def _lookup(tokenizer: Tokenizer) -> Callable[[str], np.ndarray] | None:
    """Character and byte tokenizers are a table, which NumPy reads a hundred times faster."""
    definition = json.loads(tokenizer.definition)
    model, splitter = definition["model"], definition["pre_tokenizer"]
    extras = (
        "merges",
        "unk_token",
        "byte_fallback",
        "ignore_merges",
        "continuing_subword_prefix",
        "end_of_word_suffix",
    )
    if model.get("type") != "BPE" or definition["normalizer"] or any(model.get(key) for key in extras):
        return None
    if not all(token["special"] for token in definition["added_tokens"]):
        return None
    if splitter is None:
        single = {ord(symbol): i for symbol, i in model["vocab"].items() if len(symbol) == 1}
        table = np.zeros(max(single, default=0) + 1, np.uint32)
        table[list(single)] = list(single.values())
        return lambda text: table[np.frombuffer(text.encode("utf-32-le"), np.uint32)]
    if (
        splitter["type"] == "ByteLevel"
        and not splitter["add_prefix_space"]
        and model["vocab"].keys() >= {*byte_symbols()}
    ):
        table = np.array([model["vocab"][symbol] for symbol in byte_symbols()], np.uint32)
        return lambda text: table[np.frombuffer(text.encode(), np.uint8)]
    return None


def _encode(tokenizer: Tokenizer, texts: list[str]) -> list[list[int]]:
    return [encoding.ids for encoding in tokenizer.backend.encode_batch_fast(texts, add_special_tokens=False)]


def _find_cut(text: str, start: int, tokenizer: Tokenizer) -> int | None:
    """A word's end past `start` at which the tokens on the left do not depend on what follows."""
    for boundary in BOUNDARIES:
        for match in itertools.islice(boundary.finditer(text, start, len(text) - MARGIN), 64):
            left = text[max(0, match.start() - MARGIN) : match.start()]
            alone, joined = _encode(tokenizer, [left, left + text[match.start() : match.start() + MARGIN]])
            if joined[: len(alone)] == alone:
                return match.start()
    return None


def _cut(blocks: Iterable[str], tokenizer: Tokenizer, source: str) -> Iterator[tuple[str, str]]:
    """(text, the text just before it) for pieces of a little over PIECE characters."""
    pending, before, searched = "", "", PIECE
    for block in (text[i : i + PIECE] for text in blocks for i in range(0, len(text), PIECE)):
        pending += block
        while len(pending) > searched + MARGIN:
            cut = _find_cut(pending, searched, tokenizer)
            if cut is None:
                searched = len(pending) - MARGIN
                break
            yield pending[:cut], before
            pending, before, searched = pending[cut:], pending[max(0, cut - MARGIN) : cut], PIECE
        if len(pending) > LONGEST_WORD:
            raise UserError(
                f"{source} has over {LONGEST_WORD:,} characters with no space or punctuation. "
                "Break them into lines, or use --tokenizer char or byte."
            )
    yield pending, before


def _pieces(documents: Iterable[Document], tokenizer: Tokenizer, anywhere: bool) -> Iterator[Piece]:
    for document in documents:
        texts = [document.blocks] if document.prompt is None else [[document.prompt], document.blocks]
        for opens, blocks in zip(("document", "completion"), texts, strict=False):
            cuts = ((block, "") for block in blocks) if anywhere else _cut(blocks, tokenizer, str(document.path))
            for number, (text, before) in enumerate(cuts):
                tokenizer.check_characters(text, str(document.path))
                yield Piece(text, before, None if number else opens)  # type: ignore[arg-type]


def tokenize(
    documents: Iterable[Document], tokenizer: Tokenizer, *, parse_special: bool = False, legacy: bool = False
) -> Iterator[tuple[Piece, np.ndarray]]:
    """Each piece of each document in order, with its ids."""
    lookup = _lookup(tokenizer)
    pieces = _pieces(documents, tokenizer, anywhere=lookup is not None)
    if lookup is not None:
        yield from ((piece, lookup(piece.text)) for piece in pieces)
        return
    while batch := _take(pieces):
        joined = _encode(tokenizer, [piece.before + piece.text for piece in batch])
        for piece, ids, known in zip(batch, joined, _encode(tokenizer, [p.before for p in batch]), strict=True):
            if ids[: len(known)] != known:
                raise UserError(
                    f"This tokenizer cannot be run in pieces near {piece.text[:40]!r}. Split the file there."
                )
            yield piece, np.array(ids[len(known) :], np.uint32)


def _take(pieces: Iterator[Piece]) -> list[Piece]:
    batch, size = [], 0
    for piece in pieces:
        batch.append(piece)
        size += len(piece.text) + 64  # each also has a fixed cost
        if size >= BATCH:
            break
    return batch
