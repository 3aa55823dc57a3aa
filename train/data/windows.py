"""Which tokens make up each row of each batch: a pure function of (seed, step, row)."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Int, UInt64

from train.data.token_store import Tokens
from transformer.errors import UserError
from transformer.plurals import counted


def scramble(*keys: np.ndarray | int) -> UInt64[np.ndarray, "..."]:
    """Random bits from integers (SplitMix64). Unlike NumPy's generators, no new version can change them."""
    x = np.zeros(1, np.uint64)
    for key in keys:
        x = (x ^ np.asarray(key).astype(np.uint64)) + np.uint64(0x9E3779B97F4A7C15)
        x = (x ^ (x >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
        x = (x ^ (x >> 27)) * np.uint64(0x94D049BB133111EB)
        x ^= x >> 31
    return x


def permute(index: Int[np.ndarray, " N"], size: int, key: UInt64[np.ndarray, " N"]) -> Int[np.ndarray, " N"]:
    """Where a random permutation of range(size) sends `index`, in no memory: a Feistel network."""
    side = int(size**0.5) + 1
    x, outside = index.astype(np.uint64), np.ones(len(index), bool)
    while outside.any():  # it permutes range(side ** 2), so go again from beyond `size`
        left, right = np.divmod(x[outside], np.uint64(side))
        for turn in range(4):
            left, right = right, (left + scramble(key[outside] + np.uint64(turn << 32) + right) % side) % side
        x[outside] = left * side + right
        outside = x >= size
    return x.astype(np.int64)


@dataclass(frozen=True)
class Rows:
    """Stretches of a corpus, padded on the right."""

    ids: Int[np.ndarray, "B N"]
    real: Bool[np.ndarray, "B N"]
    documents: Int[np.ndarray, "B N"] | None  # numbered from 0 in each row
    scored: Bool[np.ndarray, "B N"]  # false in a prompt, between a chat's answers, and at padding


def fitted_documents(tokens: Tokens, start: int, stop: int, width: int, limit: str) -> Iterator[tuple[int, int, int]]:
    """Where each document from `start` to `stop` begins, is first scored, and ends.

    A chat ends after `width` tokens, and is left out if none of those is scored. `limit` names the setting.
    """
    assert tokens.starts is not None and tokens.answers is not None
    first, last = np.searchsorted(tokens.starts, [start, stop])
    begins, answers = np.asarray(tokens.starts[first:last]), np.asarray(tokens.answers[first:last])
    ends = np.append(begins[1:], stop)[: len(begins)]
    if tokens.gaps is not None:
        is_chat = np.isin(begins, tokens.gaps[::2])
        is_long = is_chat & (ends - begins > width)
        is_lost = is_long & (answers - begins >= width)
        if is_long.any():
            longest = int((ends - begins)[is_long].max())
            if is_lost.all():
                raise UserError(
                    f"No chat's first answer begins within {limit} tokens. "
                    f"Raise that limit: the longest chat has {longest:,}."
                )
            _note_long(int(is_long.sum()), int(is_lost.sum()), int(is_chat.sum()), longest, limit)
        ends = np.where(is_long, begins + width, ends)
        begins, answers, ends = begins[~is_lost], answers[~is_lost], ends[~is_lost]
    return zip(map(int, begins), map(int, answers), map(int, ends), strict=True)


def longest_example(tokens: Tokens) -> int:
    """The tokens of the longest chat, or prompt with its completion; 0 if there is none."""
    if tokens.answers is None or tokens.starts is None:
        return 0
    starts = np.asarray(tokens.starts)
    return int(np.diff(starts, append=len(tokens))[np.asarray(tokens.answers) > starts].max(initial=0))


def _note_long(long: int, lost: int, chats: int, longest: int, limit: str) -> None:
    message = f"{long:,} of {chats:,} chats are over {limit} tokens, and are cut there; the longest has {longest:,}."
    if lost:
        message += f" {counted(lost, '{} chats have no answer left, and are skipped')}."
    warnings.warn(f"{message} Raise that limit to keep more.", stacklevel=2)


class Windows:
    """Tokens `start` to `stop` as windows of `length`, plus `overlap` tokens that the next one starts with."""

    def __init__(self, tokens: Tokens, start: int, stop: int, length: int, overlap: int) -> None:
        self.tokens, self.start, self.stop = tokens, start, stop
        self.length, self.width = length, length + overlap
        self.spans = None if tokens.answers is None else self._pack()
        if self.spans is None:
            self.whole, rest = divmod(stop - start - overlap, length)
            self.count = self.whole + 1 if rest else self.whole
        else:
            self.whole = self.count = len(self.spans)

    def _pack(self) -> Int[np.ndarray, "N 2"]:
        """Whole examples to a window, so that no completion is parted from its prompt."""
        documents = fitted_documents(self.tokens, self.start, self.stop, self.width, f"model.max_len={self.length}")
        spans: list[list[int]] = []
        long = 0
        for begin, answer, end in documents:
            if spans and begin == spans[-1][1] and end - spans[-1][0] <= self.width:
                spans[-1][1] = end
                continue
            long += end - begin > self.width
            overlap = self.width - self.length
            piece_starts = range(begin, max(begin + 1, end - overlap), self.length)
            pieces = [[start, min(start + self.width, end)] for start in piece_starts]
            spans += [piece for piece in pieces if piece[1] > answer]
        if long:
            warnings.warn(
                counted(long, f"{{}} examples are over model.max_len={self.length} tokens, and are split."),
                stacklevel=2,
            )
        return np.array(spans, np.int64).reshape(-1, 2)

    @property
    def in_epoch(self) -> int:
        """How many windows `shuffled` draws before it starts again. Plain text gives up one, for room to shift."""
        return self.whole - 1 if self.spans is None and self.whole > 1 else self.whole

    def in_order(self, index: Int[np.ndarray, " B"]) -> Rows:
        """Windows by number. A negative one is all padding."""
        return self._read(index, 0)

    def shuffled(self, seed: int, draw: Int[np.ndarray, " B"]) -> Rows:
        """The `draw`th windows of a run. Each epoch has a new order, and starts at a new offset."""
        count = self.in_epoch
        slack = self.stop - self.start - self.width - (count - 1) * self.length
        epoch, index = np.divmod(np.maximum(draw, 0), count)
        key = scramble(seed, epoch)
        chosen = np.where(draw < 0, -1, permute(index, count, key))
        shift = (key % max(1, slack + 1)).astype(np.int64)
        return self._read(chosen, shift)

    def _read(self, index: np.ndarray, shift: np.ndarray | int) -> Rows:
        if self.spans is None:
            begin, end = self.start + index * self.length + shift, np.full(len(index), self.stop)
        else:
            begin, end = self.spans[index].T
        return read_rows(self.tokens, np.where(index < 0, 0, begin), np.where(index < 0, 0, end), self.width)


def read_rows(tokens: Tokens, begin: Int[np.ndarray, " B"], end: Int[np.ndarray, " B"], width: int) -> Rows:
    offsets = begin[:, None] + np.arange(width, dtype=np.int64)
    real = offsets < end[:, None]
    if real.all():
        ids = tokens.read(offsets)
    else:
        ids = np.zeros(offsets.shape, np.int64)
        ids[real] = tokens.read(offsets[real])
    if tokens.starts is None:
        return Rows(ids, real, None, real)
    before, documents = _count_marks(tokens.starts, begin, width)
    scored = real
    if tokens.answers is not None:
        scored = scored & (offsets >= tokens.answers[before[:, None] + documents - 1])
    if tokens.gaps is not None:
        before, gaps = _count_marks(tokens.gaps, begin, width)
        scored = scored & ((before[:, None] + gaps) % 2 == 0)
    documents[~real] = width
    return Rows(ids, real, documents, scored)


def _count_marks(
    marks: Int[np.ndarray, " M"], begin: Int[np.ndarray, " B"], width: int
) -> tuple[Int[np.ndarray, " B"], Int[np.ndarray, "B N"]]:
    """How many sorted `marks` lie at or before each row's first token, and how many more up to each of its tokens."""
    before, last = (np.searchsorted(marks, offset, "right") for offset in (begin, begin + width - 1))
    rows = np.repeat(np.arange(len(begin)), last - before)
    within = np.arange(len(rows)) - np.searchsorted(rows, rows)  # each mark's number in its row
    counts = np.zeros((len(begin), width), np.int64)
    np.add.at(counts, (rows, marks[before[rows] + within] - begin[rows]), 1)
    return before, counts.cumsum(axis=1, out=counts)


def usual_cut(tokens: Tokens, fraction: float) -> int:
    """How many tokens train, if the last `fraction` validates. It never depends on the seed."""
    cut = int(len(tokens) * (1 - fraction))
    if tokens.answers is None or tokens.starts is None or cut == len(tokens):
        return cut
    ends = np.append(tokens.starts[1:], len(tokens))  # between two examples
    return int(ends[max(1, int(np.searchsorted(ends, cut, "right"))) - 1])


def split_windows(
    train: Tokens, val: Tokens | None, cut: int, length: int, overlap: int
) -> tuple[Windows, Windows | None]:
    """Windows of the tokens before `cut`, and windows of `val` or else of the tokens after it."""
    training = Windows(train, 0, cut, length, overlap)
    if training.whole < 1:
        raise UserError(
            f"{train.source} is too short: it leaves {cut:,} tokens to train on, and one window needs "
            f"{length + overlap}. Give more text, or a smaller --model.max-len."
        )
    if val is None and cut == len(train):
        return training, None
    if val is None:
        validation = Windows(train, cut, len(train), length, overlap)
    else:
        validation = Windows(val, 0, len(val), length, overlap)
    if validation.count < 1:
        raise UserError(
            f"The validation set is too short to score, in {validation.tokens.source}. "
            "Give more text, or raise --val-fraction."
        )
    return training, validation
