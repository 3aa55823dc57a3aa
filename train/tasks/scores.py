"""The arithmetic that several tasks' scores share, on the host."""

from collections import Counter

import numpy as np
from jaxtyping import Float, Int
from numpy.typing import ArrayLike


def cross_entropy(logits: Float[np.ndarray, "N C"], gold: Int[np.ndarray, " N"]) -> Float[np.ndarray, " N"]:
    exact = logits.astype(np.float64)
    return np.logaddexp.reduce(exact, axis=-1) - exact[np.arange(len(gold)), gold]


def precision_recall_f1(right: int, guessed: int, wanted: int) -> dict[str, float]:
    f1 = 2 * right / max(1, guessed + wanted)
    return {"precision": right / max(1, guessed), "recall": right / max(1, wanted), "f1": f1}


class Confusion:
    """How often each class was taken for each other, and the summed loss."""

    def __init__(self) -> None:
        self.counts: Counter[tuple[int, int]] = Counter()  # by label and prediction
        self.loss = 0.0

    def add(self, logits: Float[np.ndarray, "N C"], gold: Int[np.ndarray, " N"]) -> None:
        self.loss += float(cross_entropy(logits, gold).sum())
        self.counts.update(zip(gold.tolist(), logits.argmax(-1).tolist(), strict=True))

    @property
    def correct(self) -> int:
        return sum(count for (gold, predicted), count in self.counts.items() if gold == predicted)

    def by_class(self) -> dict[int, tuple[int, int, int]]:
        """How often each class that occurs on either side was right, was predicted, and was the label."""
        guessed, wanted = Counter[int](), Counter[int]()
        for (gold, predicted), count in self.counts.items():
            guessed[predicted] += count
            wanted[gold] += count
        return {index: (self.counts[index, index], guessed[index], wanted[index]) for index in sorted(guessed | wanted)}

    def scores(self) -> dict[str, float]:
        """`f1` is the macro average."""
        total, f1s = self.counts.total(), [precision_recall_f1(*own)["f1"] for own in self.by_class().values()]
        return {"loss": self.loss / total, "accuracy": self.correct / total, "f1": sum(f1s) / len(f1s)}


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
