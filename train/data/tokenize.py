"""Tokenising in pieces, on all cores, with the result of one pass over the whole text."""

import collections
import functools
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from train.data.documents import Document
from train.data.record import quoted
from train.data.special import TypedTokens
from train.data.tally import tally
from train.data.vocabulary import byte_symbols
from transformer.errors import UserError
from transformer.text.joins import Encode, encode_joins
from transformer.text.tokenizer import DROPS_UNKNOWN, Tokenizer, has_template
from transformer.text.turns import Example, encode_turns

PIECE = 2**15  # characters
BATCH = 2**20
AHEAD = 3  # batches that the tokenizer works on while Python reads the next and writes the last
MARGIN = 256  # characters on each side of a cut that are checked
LONGEST_WORD = 2**22
BOUNDARIES = (re.compile(r"(?<=\w)(?=\W)"), re.compile(r"(?<=\S)(?=\s)"))


@dataclass(frozen=True)
class Piece:
    text: str
    before: str = ""  # what precedes it: some tokenizers treat the start of a text specially
    opens: Literal["document", "section", "completion"] | None = None  # a section follows a typed end token
    joint: int | None = None  # where in `text` a prompt gives way to its completion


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

        def look_up(text: str) -> np.ndarray:
            codes = np.frombuffer(text.encode("utf-32-le"), np.uint32)
            return table[codes[np.isin(codes, list(single))] if tokenizer.settings.get(DROPS_UNKNOWN) else codes]

        return look_up
    splits_into_bytes = splitter["type"] == "ByteLevel" and not splitter["add_prefix_space"]
    if splits_into_bytes and model["vocab"].keys() >= set(byte_symbols()):
        table = np.array([model["vocab"][symbol] for symbol in byte_symbols()], np.uint32)
        return lambda text: table[np.frombuffer(text.encode(), np.uint8)]
    return None


def _with_special(lookup: Callable[[str], np.ndarray], tokenizer: Tokenizer, text: str) -> np.ndarray:
    """`lookup`, with the special tokens as their ids."""
    parts, start = [], 0
    for found in tokenizer.special_pattern.finditer(text):
        parts += [lookup(text[start : found.start()]), np.array([tokenizer.special_ids[found[0]]], np.uint32)]
        start = found.end()
    return np.concatenate([*parts, lookup(text[start:])])


def _find_cut(text: str, start: int, encode: Encode) -> int | None:
    """A word's end past `start` at which the tokens on the left do not depend on what follows."""
    for boundary in BOUNDARIES:
        for match in itertools.islice(boundary.finditer(text, start, len(text) - MARGIN), 64):
            left = text[max(0, match.start() - MARGIN) : match.start()]
            # One text at a time is encoded in this thread. Two would wait for the tokenizer's busy threads.
            (alone,), (joined,) = encode([left]), encode([left + text[match.start() : match.start() + MARGIN]])
            if joined[: len(alone)] == alone:
                return match.start()
    return None


def _cut(blocks: Iterable[str], encode: Encode, source: str) -> Iterator[tuple[str, str]]:
    """(text, the text just before it) for pieces of a little over PIECE characters."""
    pending, before, searched = "", "", PIECE
    for block in (text[i : i + PIECE] for text in blocks for i in range(0, len(text), PIECE)):
        pending += block
        while len(pending) > searched + MARGIN:
            cut = _find_cut(pending, searched, encode)
            if cut is None:
                searched = len(pending) - MARGIN
                break
            yield pending[:cut], before
            before = pending[max(0, cut - MARGIN) : cut]
            pending, searched = pending[cut:], PIECE
        if len(pending) > LONGEST_WORD:
            raise UserError(
                f"{source} has over {LONGEST_WORD:,} characters with no space or punctuation. "
                "Break them into lines, or use --tokenizer char or byte."
            )
    yield pending, before


class _Cutter:
    """From documents to pieces. Without `encode`, any cut between two characters will do."""

    def __init__(self, encode: Encode | None, typed: TypedTokens) -> None:
        self.encode, self.typed = encode, typed

    def _pieces(self, blocks: Iterable[str], source: str, opens: Any) -> Iterator[Piece]:
        cuts = ((block, "") for block in blocks) if self.encode is None else _cut(blocks, self.encode, source)
        for text, before in cuts:
            yield Piece(text, before, opens)
            opens = None

    def plain(self, blocks: Iterable[str], source: str) -> Iterator[Piece]:
        for number, section in enumerate(self.typed.split(blocks)):
            yield from self._pieces(section, source, "section" if number else "document")

    def apart(self, prompt: str, blocks: Iterable[str], source: str) -> Iterator[Piece]:
        yield from self._pieces(self.typed.watch([prompt]), source, "document")
        yield from self._pieces(self.typed.watch(blocks), source, "completion")

    def joined(self, prompt: str, blocks: Iterable[str], source: str) -> Iterator[Piece]:
        """The pieces of the whole text. The first that reaches the prompt's end has the joint."""
        left: int | None = len(prompt)
        for piece in self._pieces(self.typed.watch(itertools.chain([prompt], blocks)), source, "document"):
            if left is None:
                yield piece
            elif left > len(piece.text):
                left -= len(piece.text)
                yield piece
            else:
                yield replace(piece, joint=left)
                left = None


def tokenize(
    documents: Iterable[Document], tokenizer: Tokenizer, typed: TypedTokens | None = None
) -> Iterator[tuple[Piece, np.ndarray]]:
    """Each piece of each document in order, with its ids. `typed` says whether special tokens are parsed."""
    typed = typed or TypedTokens(tokenizer, parse_special=False)
    parse_special = bool(typed.parsed)
    encode = functools.partial(tokenizer.encode_batch, parse_special=parse_special)
    lookup = _lookup(tokenizer)
    cutter = _Cutter(encode if lookup is None else None, typed)
    cut_pair = cutter.apart if lookup is not None else cutter.joined  # a table has nothing to merge

    def checked_pieces() -> Iterator[Piece]:
        for document in documents:
            source = document.where
            if document.prompt is None:
                cuts = cutter.plain(document.blocks, source)
            else:
                cuts = cut_pair(document.prompt, document.blocks, source)
            for piece in cuts:
                plain = tokenizer.special_pattern.sub("", piece.text) if parse_special else piece.text
                tokenizer.check_characters(plain, source)
                yield piece

    pieces = checked_pieces()
    if lookup is None:
        yield from _encode_ahead(pieces, encode)
    else:
        for piece in pieces:
            ids = _with_special(lookup, tokenizer, piece.text) if parse_special else lookup(piece.text)
            yield piece, ids


def _encode_ahead(pieces: Iterator[Piece], encode: Encode) -> Iterator[tuple[Piece, np.ndarray]]:
    started: collections.deque[Future[list[tuple[Piece, np.ndarray]]]] = collections.deque()
    with ThreadPoolExecutor(AHEAD, "tokenize") as pool:
        while batch := _take(pieces):
            started.append(pool.submit(list, _encode_pieces(batch, encode)))  # `list` runs the generator there
            if len(started) > AHEAD:
                yield from started.popleft().result()
        for future in started:
            yield from future.result()


def _encode_pieces(batch: list[Piece], encode: Encode) -> Iterator[tuple[Piece, np.ndarray]]:
    """A piece with a joint comes out as two: the prompt's end, and the completion's start."""
    pairs = [(p.before + p.text[: p.joint], p.text[p.joint :]) for p in batch if p.joint is not None]
    joins = iter(encode_joins(pairs, encode))
    others = iter(encode([piece.before + piece.text for piece in batch if piece.joint is None]))
    for piece, known in zip(batch, encode([piece.before for piece in batch]), strict=True):
        first, rest = (next(others), []) if piece.joint is None else next(joins)
        ids = first + rest
        if ids[: len(known)] != known:
            raise UserError(
                f"This long text cannot be tokenized in chunks near {quoted(piece.text)}. Split the file there."
            )
        cut = max(len(first), len(known))
        yield Piece(piece.text[: piece.joint], piece.before, piece.opens), np.array(ids[len(known) : cut], np.uint32)
        if piece.joint is not None:
            yield Piece(piece.text[piece.joint :], opens="completion"), np.array(ids[cut:], np.uint32)


def _take(pieces: Iterator[Piece]) -> list[Piece]:
    batch, size = [], 0
    for piece in pieces:
        batch.append(piece)
        size += len(piece.text) + 64  # each also has a fixed cost
        if size >= BATCH:
            break
    return batch


def tokenize_chats(documents: Iterable[Document], tokenizer: Tokenizer) -> Iterator[tuple[Piece, list[Example]]]:
    """Each chat's text, and its examples."""
    with tally() as note:
        for document in documents:
            assert document.chat is not None
            where, text = document.where, "".join(document.blocks)
            if not has_template(tokenizer):
                raise UserError(
                    f"{where} is a chat, and the tokenizer has no chat template to write it with. Use an instruction-"
                    "tuned model, such as HuggingFaceTB/SmolLM2-135M-Instruct, or add a chat_template.jinja to the "
                    "model's Hugging Face directory, which `transformer export` makes of a run."
                )
            tokenizer.check_characters(text, where)
            try:
                examples = encode_turns(tokenizer, document.chat.messages, **document.chat.variables)
            except UserError as error:
                raise UserError(f"{where}: {error}") from None
            if typed := tokenizer.special_pattern.search(text):
                note(f"{{}} chats hold {typed[0]}. In a message it stays plain text, as it does in generation", where)
            if len(examples) > 1:
                note("The chat template rewrites earlier turns in {} chats, which become several examples", where)
            yield Piece(text), examples
