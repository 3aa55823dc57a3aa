"""From a span head's logits to the best answer in a context."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float
from numpy.lib.stride_tricks import sliding_window_view

from transformer.inference.entities import without_spaces
from transformer.inference.labels import softmax
from transformer.text.tasks import Window

MAX_ANSWER_TOKENS = 30


@dataclass(frozen=True)
class Answer:
    """`text` is the context's characters from `start` up to `end`. It is empty if the context is."""

    text: str
    start: int
    end: int
    probability: float  # of this start and this end, among its window's context and "no answer here"


def best_answer(
    context: str, windows: Sequence[Window], logits: Sequence[np.ndarray], max_answer_tokens: int = MAX_ANSWER_TOKENS
) -> Answer:
    """The span of any window whose start and end logits have the greatest sum. `logits` is [T,2] for each window."""
    answer, best = Answer("", 0, 0, 0.0), -np.inf
    for window, scores in zip(windows, logits, strict=True):
        (inside,) = np.nonzero(window.offsets[:, 0] >= 0)
        if not len(inside):
            continue
        first, last, total = _best_span(scores[inside], max_answer_tokens)
        if total > best:
            probs = softmax(scores[np.union1d(inside, [0])].T)[:, -len(inside) :]  # token 0 stands for no answer
            offsets = window.offsets[inside]
            start, end = without_spaces(context, int(offsets[first, 0]), int(offsets[last, 1]))
            answer, best = Answer(context[start:end], start, end, float(probs[0, first] * probs[1, last])), total
    return answer


def _best_span(scores: Float[np.ndarray, "T 2"], longest: int) -> tuple[int, int, float]:
    longest = min(longest, len(scores))
    ends = np.pad(scores[:, 1], (0, longest - 1), constant_values=-np.inf)
    totals = scores[:, :1] + sliding_window_view(ends, longest)  # by start, and by length
    first, extra = divmod(int(totals.argmax()), longest)
    return first, first + extra, float(totals[first, extra])
