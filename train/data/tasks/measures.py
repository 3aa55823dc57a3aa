"""How good predictions are. Each measure is a fraction, a correlation, or an error in the labels' unit."""

import re
import string
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import ArrayLike

PUNCTUATION = str.maketrans("", "", string.punctuation)


def _f1(right: float, predicted: float, gold: float) -> float:
    return float(2 * right / (predicted + gold)) if right else 0.0


def accuracy(predicted: ArrayLike, gold: ArrayLike) -> float:
    return float(np.mean(np.asarray(predicted) == np.asarray(gold)))


def macro_f1(predicted: ArrayLike, gold: ArrayLike) -> float:
    """The mean F1 of the classes that occur on either side."""
    ours, theirs = np.asarray(predicted), np.asarray(gold)
    return float(np.mean([multi_label_f1(ours == each, theirs == each) for each in np.union1d(ours, theirs)]))


def multi_label_f1(predicted: ArrayLike, gold: ArrayLike) -> float:
    """Of flags [N, labels], all counted together: the micro average."""
    ours, theirs = np.asarray(predicted, bool), np.asarray(gold, bool)
    return _f1(np.sum(ours & theirs), ours.sum(), theirs.sum())


def pearson(first: ArrayLike, second: ArrayLike) -> float:
    """0 where one side is constant."""
    x, y = np.asarray(first, np.float64), np.asarray(second, np.float64)
    if np.ptp(x) == 0 or np.ptp(y) == 0:
        return 0.0
    return float(np.corrcoef(x, y)[0, 1])


def _ranks(values: ArrayLike) -> np.ndarray:
    """Equal values share the mean of their ranks."""
    _, group, counts = np.unique(np.asarray(values), return_inverse=True, return_counts=True)
    ranks = (np.cumsum(counts) - (counts - 1) / 2)[group]
    return np.where(np.isnan(values), np.nan, ranks)


def spearman(first: ArrayLike, second: ArrayLike) -> float:
    return pearson(_ranks(first), _ranks(second))


def label_scores(kind: str, logits: np.ndarray, gold: np.ndarray) -> dict[str, float]:
    """The measures of a classifier's logits [N, labels], against what `encode_labels` gives."""
    if kind == "number":
        errors = logits[:, 0].astype(np.float64) - gold
        scores = {"mae": float(abs(errors).mean()), "rmse": float(np.sqrt(np.mean(errors**2)))}
        return scores | {"pearson": pearson(logits[:, 0], gold), "spearman": spearman(logits[:, 0], gold)}
    if kind == "several":
        all_right = np.all((logits > 0) == (gold > 0), axis=-1)
        return {"accuracy": float(all_right.mean()), "f1": multi_label_f1(logits > 0, gold > 0)}
    predicted = logits.argmax(-1)
    return {"accuracy": accuracy(predicted, gold), "f1": macro_f1(predicted, gold)}


def by_class(names: Sequence[str], predicted: np.ndarray, gold: np.ndarray) -> dict[str, dict[str, float]]:
    """Each class's measures, from flags [N, classes]."""
    scores = {}
    for name, ours, theirs in zip(names, predicted.T, gold.T, strict=True):
        right, guessed, count = int(np.sum(ours & theirs)), int(ours.sum()), int(theirs.sum())
        scores[name] = _precision_recall_f1(right, guessed, count) | {"count": count}
    return scores


def _precision_recall_f1(right: int, guessed: int, wanted: int) -> dict[str, float]:
    return {"precision": right / max(1, guessed), "recall": right / max(1, wanted), "f1": _f1(right, guessed, wanted)}


def _split_tag(tag: str) -> tuple[str, str]:
    """A tag's place in its entity (B, I, E, or S for a single word), and the entity's type."""
    if tag == "O":
        return "O", ""
    if re.fullmatch("[BIESLU][-_].+|[BI]", tag):
        return {"L": "E", "U": "S"}.get(tag[0], tag[0]), tag[2:]
    return "I", tag


def has_entities(names: Iterable[str]) -> bool:
    """Whether tags mark spans among other words, which parts of speech do not."""
    return any(name == "O" or name.startswith(("B-", "I-")) for name in names)


def entities(tags: Sequence[str]) -> set[tuple[str, int, int]]:
    """Each entity's type, first word and end, as CoNLL's scorer finds them: a stray I- begins one."""
    found = set()
    start, kind = None, ""
    for index, tag in enumerate([*tags, "O"]):
        place, own_kind = _split_tag(tag)
        if start is not None and (place in "OBS" or own_kind != kind):
            found.add((kind, start, index))
            start = None
        if start is None and place != "O":
            start, kind = index, own_kind
        if start is not None and place in "ES":
            found.add((kind, start, index + 1))
            start = None
    return found


def entity_scores(predicted: Sequence[Sequence[str]], gold: Sequence[Sequence[str]]) -> dict[str, float]:
    """An entity is right if its type and both its ends are."""
    right = guessed = wanted = 0
    for ours, theirs in zip(map(entities, predicted), map(entities, gold), strict=True):
        right, guessed, wanted = right + len(ours & theirs), guessed + len(ours), wanted + len(theirs)
    return _precision_recall_f1(right, guessed, wanted)


def _answer_words(text: str) -> list[str]:
    """SQuAD compares answers without case, punctuation and articles."""
    return re.sub(r"\b(a|an|the)\b", " ", text.lower().translate(PUNCTUATION)).split()


def _overlap(ours: list[str], theirs: list[str]) -> float:
    shared = Counter(ours) & Counter(theirs)
    return _f1(shared.total(), len(ours), len(theirs))


def answer_scores(predicted: Sequence[str], gold: Sequence[Sequence[str]]) -> dict[str, float]:
    """SQuAD's measures: each prediction is scored by the answer that suits it best."""
    exact, overlap = [], []
    for text, answers in zip(predicted, gold, strict=True):
        ours = _answer_words(text)
        if not answers:  # the right answer is none
            exact.append(not ours)
            overlap.append(float(not ours))
            continue
        options = [_answer_words(answer) for answer in answers]
        exact.append(ours in options)
        overlap.append(max(_overlap(ours, theirs) for theirs in options))
    return {"exact_match": float(np.mean(exact)), "f1": float(np.mean(overlap))}
