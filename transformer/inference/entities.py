"""From a tagger's logits to a tag for each word, and from tags to entities."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int

from transformer.inference.labels import softmax
from transformer.text.tasks import Window

OUTSIDE = "O"
PREFIXED = re.compile(r"([BIESLU])[-_](.+)")
CONTINUING, OPEN = ("I", "E", "L"), ("B", "I")  # the prefixes that join an entity, and those that leave it open


@dataclass(frozen=True)
class Entity:
    """`text` is the input's characters from `start` up to `end`."""

    label: str
    text: str
    start: int
    end: int
    probability: float  # the mean over its words


def has_entities(labels: Iterable[str]) -> bool:
    """Whether a tagger's labels mark spans among other words, which parts of speech do not."""
    return any(label == OUTSIDE or label.startswith(("B-", "I-")) for label in labels)


def group_tags(tags: Sequence[str], joins_bare: bool = True) -> list[tuple[str, int, int]]:
    """Each entity's kind, its first word and the word after its last, as seqeval and CoNLL's scorer count them.

    Tags may be BIO, BIOES or BILOU, and a stray I- begins an entity. With `joins_bare`, PER PER is one entity.
    """
    groups: list[tuple[str, int, int]] = []
    open_kind = None
    for index, tag in enumerate(tags):
        prefix, kind = _split(tag, joins_bare)
        if prefix in CONTINUING and kind == open_kind:
            groups[-1] = (kind, groups[-1][1], index + 1)
        elif tag != OUTSIDE:
            groups.append((kind, index, index + 1))
        open_kind = kind if prefix in OPEN else None
    return groups


def _split(tag: str, joins_bare: bool) -> tuple[str, str]:
    if tag in OPEN:  # data with one kind of entity may leave it unnamed
        return tag, "_"
    if found := PREFIXED.fullmatch(tag):
        return found[1], found[2]
    return "I" if joins_bare and tag != OUTSIDE else "S", tag


def logits_by_word(
    count: int, windows: Sequence[Window], logits: Sequence[np.ndarray], labels: Sequence[str]
) -> Float[np.ndarray, "W C"]:
    """The logits of each of `count` words, from those of its windows. A word with no token is outside any entity."""
    by_word = np.zeros((count, len(labels)), np.float32)
    if OUTSIDE in labels:
        by_word[:, labels.index(OUTSIDE)] = 1
    for window, scores in zip(windows, logits, strict=True):
        assert window.words is not None
        (marked,) = np.nonzero(window.words >= 0)
        by_word[window.words[marked]] = scores[marked]
    return by_word


def find_entities(
    text: str, spans: Int[np.ndarray, "W 2"], logits: Float[np.ndarray, "W C"], labels: Sequence[str]
) -> list[Entity]:
    """`spans` holds each word's characters."""
    probs = softmax(logits).max(-1)
    entities = []
    for kind, first, after in group_tags([labels[index] for index in logits.argmax(-1)], has_entities(labels)):
        start, end = without_spaces(text, int(spans[first, 0]), int(spans[after - 1, 1]))
        entities.append(Entity(kind, text[start:end], start, end, float(probs[first:after].mean())))
    return entities


def without_spaces(text: str, start: int, end: int) -> tuple[int, int]:
    """Many tokenizers count the space before a word as its own."""
    start = end - len(text[start:end].lstrip())
    return start, start + len(text[start:end].rstrip())
