"""Which tokens `eval` puts in each window, and which of them it scores there."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Int

from train.data.token_store import Tokens
from train.data.windows import Rows, fitted_documents, read_rows
from transformer.errors import UserError


def _spans(tokens: Tokens, width: int) -> Int[np.ndarray, "N 2"]:
    """The stretches that windows slide over: all of a plain text, or else as many whole pairs as fit in one."""
    if tokens.answers is None or tokens.starts is None:
        return np.array([[0, len(tokens)]], np.int64)
    spans: list[list[int]] = []
    for begin, _, end in fitted_documents(tokens, 0, len(tokens), width, f"--window {width - 1}"):
        if spans and begin == spans[-1][1] and end - spans[-1][0] <= width:
            spans[-1][1] = end
        else:
            spans.append([begin, end])
    return np.array(spans, np.int64).reshape(-1, 2)


class SlidingWindows:
    """Windows start `stride` apart, and each scores the tokens that no earlier one did.

    Each opens with the tokenizer's opening tokens, in place of tokens that an earlier window has scored. An
    encoder's also ends with the closing tokens, in place of those that the next window scores.
    """

    def __init__(
        self, tokens: Tokens, window: int, stride: int, overlap: int, opening: Sequence[int], closing: Sequence[int]
    ) -> None:
        self.tokens, self.opening, self.closing = tokens, opening, closing
        self.width = window + overlap
        self.stride = min(stride, self.width - len(opening) - len(closing))
        if self.stride < 1:
            raise UserError(f"--window {window} leaves no room beside the tokenizer's own tokens. Raise it.")
        self.spans = _spans(tokens, self.width)
        beyond = np.maximum(0, self.spans[:, 1] - self.spans[:, 0] - self.width)
        self.firsts = np.cumsum([0, *(1 + -(-beyond // self.stride))])  # each span's first window, then the count
        self.count = int(self.firsts[-1])

    def read(self, index: Int[np.ndarray, " B"], width: int) -> Rows:
        """Windows by number; one past the last is all padding. `width` is less than ours only for a short text."""
        exists = index < self.count
        span = np.searchsorted(self.firsts, np.where(exists, index, 0), "right") - 1
        place = np.where(exists, index - self.firsts[span], 0)
        begin, end = self.spans[span, 0] + place * self.stride, np.where(exists, self.spans[span, 1], 0)
        rows = read_rows(self.tokens, begin, end, width)
        ids, scored = rows.ids.copy(), rows.scored.copy()
        documents = np.zeros_like(ids) if rows.documents is None else rows.documents
        follows, goes_on = place > 0, begin + self.width < end
        scored[follows, : self.width - len(self.closing) - self.stride] = False
        # A document that starts or ends at a window's edge has these tokens already.
        for column, token in enumerate(self.opening[:width]):
            ids[follows & (documents[:, column] == documents[:, 0]), column] = token
        for column, token in enumerate(self.closing if goes_on.any() else (), width - len(self.closing)):
            ids[goes_on & (documents[:, column] == documents[:, -1]), column] = token
            scored[goes_on, column] = False
        return Rows(ids, rows.real, rows.documents, scored)
