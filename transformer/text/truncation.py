"""The first or last tokens of a long text, in memory that does not grow with it.

A text is tokenised in overlapping windows. Near a cut, tokens may be wrong, so a window hands over to the next only
where both are far from their cuts and give the same tokens.
"""

import collections
import itertools
from collections.abc import Iterator, Sequence

import tokenizers

from transformer.text.tokenizer import PARSE_SPECIAL, Tokenizer

WINDOW, MARGIN = 2**14, 2**9  # characters; the margin is several times the longest usual token
WIDEST = 2**18  # only one unbroken word can make a window grow this far, and it is then cut there
Token = tuple[int, int]  # where it starts in the text, and its id


def check_texts(tokenizer: Tokenizer, texts: Sequence[str]) -> None:
    """`check_characters`, with one notice for them all."""
    if tokenizer.settings.get(PARSE_SPECIAL):
        texts = [tokenizer.special_pattern.sub("", text) for text in texts]
    tokenizer.check_characters("".join(set().union(*texts)))


def kept_ids(tokenizer: Tokenizer, texts: Sequence[str], count: int) -> list[list[int]]:
    """Each text's ids. Of a long one, only the `count` at the end that the tokenizer keeps when it cuts."""
    short = [text for text in texts if len(text) <= WINDOW]
    check_texts(tokenizer, short)
    whole = iter(tokenizer.encode_batch(short))
    part = last_ids if tokenizer.settings.get("truncation_side") == "left" else first_ids
    return [next(whole) if len(text) <= WINDOW else part(tokenizer, text, count) for text in texts]


def first_ids(tokenizer: Tokenizer, text: str, count: int) -> list[int]:
    """`tokenizer.encode(text)[:count]`."""
    return [number for _, number in itertools.islice(_tokens(tokenizer, text, 0), count)]


def last_ids(tokenizer: Tokenizer, text: str, count: int) -> list[int]:
    """`tokenizer.encode(text)[-count:]`."""
    reach = WINDOW
    while True:
        # Inside a word, or a run of spaces, tokens depend on where it began. So read from before that.
        start = text.rfind(" ", 0, max(0, len(text) - reach))
        while start > 0 and text[start].isspace():
            start -= 1
        if start < MARGIN:
            start = 0
        tokens = collections.deque(_tokens(tokenizer, text, max(0, start - MARGIN)), count)
        if start == 0 or (len(tokens) == count and tokens[0][0] > start):
            return [number for _, number in tokens]
        reach = 2 * (len(text) - start)


def _tokens(tokenizer: Tokenizer, text: str, start: int) -> Iterator[Token]:
    """The tokens of `text[start:]`."""
    end, done = start + WINDOW, start
    window = _encode(tokenizer, text, start, end)
    while end < len(text):
        seam = end - MARGIN
        following = _following(tokenizer, text, window, start, end)
        if following is None and end - start < WIDEST:
            end += end - start
        else:
            yield from _between(window, done, seam)
            start = seam if following is None else following
            end, done = start + WINDOW, seam
        window = _encode(tokenizer, text, start, end)
    yield from _between(window, done, end + 1)  # a last token of spaces may be placed at the very end


def _following(tokenizer: Tokenizer, text: str, window: list[Token], start: int, end: int) -> int | None:
    """The start of a next window that agrees with this one, or None if this one must grow."""
    seam = end - MARGIN
    if isinstance(tokenizer.backend.model, tokenizers.models.Unigram) and " " not in text[seam:end]:
        # It cuts a word as a whole: in a long run of one letter, the first token depends on the run's length.
        settled = _between(window, start, seam)
        if any(_between(_encode(tokenizer, text, start, end - less), start, seam) != settled for less in (1, 2, 3, 5)):
            return None
    overlap = _between(window, seam - MARGIN, seam)
    for shift in range(MARGIN):  # in a repeating text, only some starts are in step
        next_start = seam - 2 * MARGIN - shift
        if _between(_encode(tokenizer, text, next_start, end), seam - MARGIN, seam) == overlap:
            return next_start
    return None


def _encode(tokenizer: Tokenizer, text: str, start: int, end: int) -> list[Token]:
    piece = text[start:end]
    check_texts(tokenizer, [piece])
    encoding = tokenizer.backend.encode(piece, add_special_tokens=False)
    return [(start + first, number) for (first, _), number in zip(encoding.offsets, encoding.ids, strict=True)]


def _between(tokens: list[Token], start: int, end: int) -> list[Token]:
    return [token for token in tokens if start <= token[0] < end]
