"""What a head for whole texts says, from its logits."""

from dataclasses import dataclass, field

import numpy as np
from jaxtyping import Float

from transformer.config import Config


@dataclass(frozen=True)
class Label:
    """`label` is the likeliest. A regression head's number is `score`, and has no probability unless it is log-odds."""

    label: str
    probability: float | None
    score: float  # what to rank by: a regression head's first number, or else the probability
    labels: tuple[str, ...]  # those that apply; for a multilabel head, all that are likelier than not
    probabilities: dict[str, float] = field(repr=False, hash=False)
    logits: Float[np.ndarray, "C"] = field(repr=False, compare=False)


def softmax(logits: Float[np.ndarray, "*batch C"]) -> Float[np.ndarray, "*batch C"]:
    powers = np.exp(logits.astype(np.float64) - logits.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def sigmoid(logits: Float[np.ndarray, "C"]) -> Float[np.ndarray, "C"]:
    return np.exp(-np.logaddexp(0, -logits.astype(np.float64)))


def read_label(logits: Float[np.ndarray, "C"], config: Config, is_log_odds: bool = False) -> Label:
    names = config.labels
    if config.head == "regression":
        odds = dict(zip(names, sigmoid(logits).tolist(), strict=True)) if is_log_odds else {}
        return Label(names[0], odds.get(names[0]), float(logits[0]), (), odds, logits)

    best = int(logits.argmax())
    if config.head == "multilabel":
        probs = sigmoid(logits).tolist()
        chosen = tuple(name for name, logit in zip(names, logits, strict=True) if logit > 0)
    else:
        probs, chosen = softmax(logits).tolist(), (names[best],)
    return Label(names[best], probs[best], probs[best], chosen, dict(zip(names, probs, strict=True)), logits)
