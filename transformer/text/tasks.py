"""What a task model reads: texts, pairs, words and questions as rows of tokens. Training and prediction share it."""

import functools
import itertools
import json
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import tokenizers
from jaxtyping import Int

from transformer.config import Config, pooling_of
from transformer.errors import UserError
from transformer.plurals import counted
from transformer.text.tokenizer import Tokenizer
from transformer.text.truncation import check_texts, kept_ids
from transformer.text.words import word_of_tokens, word_starts

QUESTION_WINDOW, TAG_WINDOW, OVERLAP = 384, 512, 128  # in tokens; SQuAD's published figures use the first and last
Text = str | tuple[str, str]


class Row(NamedTuple):
    """One input of the model, with its special tokens and without padding."""

    tokens: Int[np.ndarray, "T"]
    types: Int[np.ndarray, "T"]  # all zero if the model tells no types apart


@dataclass(frozen=True)
class Window:
    """A row that holds a stretch of a longer text. Each array has an entry for each of the row's tokens."""

    row: Row
    offsets: Int[np.ndarray, "T 2"]  # a token's characters in the text; -1 at special tokens and in a question
    # For taggers. Of all a text's windows, only the one that gives a token the most context marks it.
    words: Int[np.ndarray, "T"] | None = None  # at a word's first token, that word's index; else -1
    inner: Int[np.ndarray, "T"] | None = None  # the same where running text would begin a new word, as in "U.S."

    def locate(self, start: int, end: int) -> tuple[int, int] | None:
        """The first and last token of these characters, which begin and end with no space. None unless all are here."""
        (inside,) = np.nonzero(self.offsets[:, 0] >= 0)
        starts, ends = self.offsets[inside].T
        touched = inside[(ends > start) & (starts < end)]
        if not len(touched) or starts[0] > start or ends[-1] < end:
            return None
        return int(touched[0]), int(touched[-1])


class Template:
    """Where a tokenizer puts its special tokens around one text, or two, and the type that each piece has."""

    def __init__(self, tokenizer: Tokenizer, count: int, has_types: bool) -> None:
        backend = tokenizer.backend
        sample = "a"
        if not _encode(backend, [sample])[0].ids:  # a vocabulary of other characters
            sample = next(token for token in backend.get_vocab() if _encode(backend, [token])[0].ids)
        encoding = backend.encode(sample, sample if count == 2 else None)
        self.pieces: list[tuple[int | None, int, int]] = []  # which text, or else a special token's id; the type
        text = -1
        length = len(_encode(backend, [sample])[0])
        for number, kind, is_added in zip(encoding.ids, encoding.type_ids, encoding.special_tokens_mask, strict=True):
            text += not is_added
            if is_added or text % length == 0:
                self.pieces.append((None if is_added else text // length, number, kind if has_types else 0))
        self.added = len(self.pieces) - count

    def fill(self, *texts: Sequence[int]) -> tuple[Row, int]:
        """The row, and the place in it at which the last text begins."""
        tokens: list[int] = []
        types: list[int] = []
        place = 0
        for text, number, kind in self.pieces:
            if text == len(texts) - 1:
                place = len(tokens)
            ids = [number] if text is None else texts[text]
            tokens += ids
            types += [kind] * len(ids)
        return Row(np.array(tokens, np.int32), np.array(types, np.int32)), place


class TaskEncoder:
    """Rows of at most `max_length` tokens, and never more than the model takes."""

    def __init__(
        self, tokenizer: Tokenizer, config: Config, details: Mapping[str, Any], max_length: int | None = None
    ) -> None:
        self.tokenizer = tokenizer
        # A tokenizer that a new model borrowed has another model's limit.
        declared = tokenizer.settings.get("model_max_length") if "family" in details else None
        usual = {"span": QUESTION_WINDOW, "tagger": TAG_WINDOW}.get(config.head, config.max_len)
        self.limit = int(min(max_length or min(usual, declared or usual), config.max_len))
        self._single, self._pair = (Template(tokenizer, count, config.num_token_types > 1) for count in (1, 2))
        self._pad = padding_id(tokenizer, details)
        self._reads_last = pooling_of(config) == "last"

    def texts(self, inputs: Sequence[Text]) -> tuple[list[Row], list[int]]:
        """A row for each text or pair, and the indices of those that were cut. A pair's longer text is cut first."""
        groups = [(item,) if isinstance(item, str) else item for item in inputs]
        pieces = iter(kept_ids(self.tokenizer, [text for group in groups for text in group], self.limit + 1))
        keeps_end = self.tokenizer.settings.get("truncation_side") == "left"
        rows, cut = [], []
        for index, group in enumerate(groups):
            template = self._single if len(group) == 1 else self._pair
            texts, room = [next(pieces) for _ in group], self._room(template, least=len(group))
            if sum(map(len, texts)) > room:
                cut.append(index)
                sizes = zip(texts, _shares(list(map(len, texts)), room), strict=True)
                texts = [ids[len(ids) - size :] if keeps_end else ids[:size] for ids, size in sizes]
            rows.append(self._poolable(template.fill(*texts)[0]))
        return rows, cut

    def words(self, sentences: Sequence[Sequence[str]]) -> list[list[Window]]:
        """The windows of each list of words, read with a space between them. A word may have no token, and no mark."""
        texts = [" ".join(words) for words in sentences]
        windows = []
        for words, text, encoding in zip(sentences, texts, self._with_offsets(texts), strict=True):
            ends = np.cumsum([len(word) + 1 for word in words], dtype=int) - 1
            owners = word_of_tokens(encoding, ends)
            is_first = np.diff(owners, prepend=-1) > 0
            is_inner = word_starts(text, encoding) & ~is_first
            windows.append(self._marked(encoding, np.where(is_first, owners, -1), np.where(is_inner, owners, -1)))
        return windows

    def running_texts(self, texts: Sequence[str]) -> list[tuple[list[Window], Int[np.ndarray, "W 2"]]]:
        """For each text, its windows and its words' characters. Words end at spaces and at punctuation."""
        results = []
        for text, encoding in zip(texts, self._with_offsets(texts), strict=True):
            is_first, offsets = word_starts(text, encoding), _offsets(encoding)
            (firsts,) = np.nonzero(is_first)
            spans = np.stack([offsets[firsts, 0], np.maximum.reduceat(offsets[:, 1], firsts)], 1)
            marks = np.where(is_first, is_first.cumsum() - 1, -1)
            results.append((self._marked(encoding, marks, np.full_like(marks, -1)), spans))
        return results

    def questions(self, questions: Sequence[str], contexts: Sequence[str]) -> tuple[list[list[Window]], list[int]]:
        """For each question, windows that cover its context. Then the indices of the questions that were cut."""
        room = self._room(self._pair, least=2)
        asked = kept_ids(self.tokenizer, [question.lstrip() for question in questions], room)
        distinct = list(dict.fromkeys(contexts))
        encodings = zip(distinct, self._with_offsets(distinct), strict=True)
        read = {context: (encoding.ids, _offsets(encoding)) for context, encoding in encodings}
        results, cut = [], []
        for index, (question, context) in enumerate(zip(asked, contexts, strict=True)):
            ids, offsets = read[context]
            longest = max(room // 2, room - len(ids))
            if len(question) > longest:
                cut.append(index)
                question = question[:longest]
            windows = []
            for stretch in _stretches(len(ids), room - len(question)):
                row, place = self._pair.fill(question, ids[stretch])
                windows.append(Window(row, _placed(offsets[stretch], place, row)))
            results.append(windows)
        return results, cut

    def _marked(self, encoding: tokenizers.Encoding, words: np.ndarray, inner: np.ndarray) -> list[Window]:
        ids, offsets = encoding.ids, _offsets(encoding)
        stretches = _stretches(len(ids), self._room(self._single, least=1))
        # A window hands over to the next in the middle of their overlap.
        seams = [(before.stop + after.start) // 2 for before, after in itertools.pairwise(stretches)]
        windows = []
        for stretch, low, high in zip(stretches, [0, *seams], [*seams, len(ids)], strict=True):
            row, place = self._single.fill(ids[stretch])
            own = place + low - stretch.start
            marks = _placed(words[low:high], own, row), _placed(inner[low:high], own, row)
            windows.append(Window(row, _placed(offsets[stretch], place, row), *marks))
        return windows

    def _with_offsets(self, texts: Sequence[str]) -> list[tokenizers.Encoding]:
        check_texts(self.tokenizer, texts)
        return _encode(_with_true_offsets(self.tokenizer), texts)

    def _room(self, template: Template, least: int) -> int:
        if self.limit - template.added < least:
            raise UserError(f"A length of {self.limit} leaves no room for text beside {template.added} special tokens.")
        return self.limit - template.added

    def _poolable(self, row: Row) -> Row:
        """An empty text is the pad token alone. Else transformers reads a decoder's last token that is not that one."""
        length = len(row.tokens)
        if length == 0 and self._pad is not None:
            return Row(np.array([self._pad], np.int32), np.zeros(1, np.int32))
        while self._reads_last and length > 1 and row.tokens[length - 1] == self._pad:
            length -= 1
        return Row(row.tokens[:length], row.types[:length])


def padding_id(tokenizer: Tokenizer, details: Mapping[str, Any]) -> int | None:
    """The pad_token_id of a decoder's classifier in transformers, which cannot read a batch without one."""
    declared = details.get("config", {}).get("pad_token_id")
    choices = (declared, tokenizer.role_id("pad_token"), tokenizer.role_id("eos_token"))
    return next((choice for choice in choices if isinstance(choice, int) and choice >= 0), None)


def notice_cut(cut: Sequence[int], total: int, limit: int, noun: str = "text") -> None:
    """`cut` holds indices, from 0."""
    if cut:
        message = counted(len(cut), f"{{}} {noun}s were cut to fit {limit} tokens")
        warnings.warn(f"{message}. The first is {noun} {cut[0] + 1} of {total}.", stacklevel=4)


@functools.lru_cache(2)
def _with_true_offsets(tokenizer: Tokenizer) -> tokenizers.Tokenizer:
    """A post-processor trims a token's leading space from its offsets, even an added one that is not in the text."""
    definition = json.loads(tokenizer.definition)
    if '"add_prefix_space": true' not in json.dumps(definition["pre_tokenizer"]):
        return tokenizer.backend
    return Tokenizer(json.dumps(definition | {"post_processor": None}), tokenizer.settings).backend


def _encode(backend: tokenizers.Tokenizer, texts: Sequence[str]) -> list[tokenizers.Encoding]:
    return backend.encode_batch(list(texts), add_special_tokens=False)


def _offsets(encoding: tokenizers.Encoding) -> Int[np.ndarray, "T 2"]:
    return np.array(encoding.offsets, np.int32).reshape(-1, 2)


def _shares(lengths: list[int], room: int) -> list[int]:
    """The shorter of two texts keeps up to half of the room, and the longer has the rest."""
    if len(lengths) == 1:
        return [room]
    shorter = min(*lengths, room // 2)
    return [shorter, room - shorter] if lengths[0] <= lengths[1] else [room - shorter, shorter]


def _stretches(length: int, room: int) -> list[slice]:
    """Overlapping stretches of at most `room` tokens that cover `length`. There is always one."""
    overlap = min(OVERLAP, room // 2)
    return [slice(start, min(start + room, length)) for start in range(0, max(1, length - overlap), room - overlap)]


def _placed(values: np.ndarray, place: int, row: Row) -> np.ndarray:
    """An entry for each of the row's tokens: `values` from `place` on, and -1 elsewhere."""
    whole = np.full((len(row.tokens), *values.shape[1:]), -1, np.int32)
    whole[place : place + len(values)] = values
    return whole
