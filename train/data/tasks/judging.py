"""A task's loss and measures, from logits on the host. `eval` and a run's validation both report these."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from train.data.tasks import measures
from train.data.tasks.labels import Kind
from train.data.tasks.questions import Question
from train.data.tasks.tagged import Tagged
from transformer.inference.spans import best_answer
from transformer.text.tasks import Window

KINDS: dict[str, Kind] = {"classifier": "classes", "multilabel": "several", "regression": "number"}  # by Config.head


def _cross_entropy(logits: Float[np.ndarray, "N C"], gold: np.ndarray) -> Float[np.ndarray, " N"]:
    exact = logits.astype(np.float64)
    return np.logaddexp.reduce(exact, axis=-1) - exact[np.arange(len(gold)), gold]


def judge_labels(kind: Kind, logits: Float[np.ndarray, "N C"], gold: np.ndarray) -> dict[str, float]:
    """`gold` is from `encode_labels`. The losses are those of transformers."""
    exact = logits.astype(np.float64)
    if kind == "number":
        losses = (exact[:, 0] - gold) ** 2
    elif kind == "several":
        losses = np.logaddexp(0, exact) - exact * gold
    else:
        losses = _cross_entropy(exact, gold)
    return {"loss": float(losses.mean()), **measures.label_scores(kind, logits, gold)}


def judge_tags(
    names: Sequence[str], logits: Sequence[np.ndarray], gold: Sequence[np.ndarray], written: Sequence[Tagged] = ()
) -> dict[str, float]:
    """For each sentence, logits [words, tags] and what `encode_tags` gives. F1 is of entities, if tags mark any.

    `written` keeps two entities in a row apart where the model has no B- tags, and so `gold` has none.
    """
    scores = judge_labels("classes", np.concatenate(logits), np.concatenate(gold))
    if measures.has_entities(names):
        predicted = [[names[tag] for tag in sentence.argmax(-1)] for sentence in logits]
        wanted = [[names[tag] for tag in sentence] for sentence in gold]
        for tags, example in zip(wanted, written, strict=False):
            for place, tag in enumerate(example.tags):
                if tag.startswith("B-"):
                    tags[place] = "B" + tags[place][1:]
        scores |= measures.entity_scores(predicted, wanted)
    return scores


def judge_answers(
    questions: Sequence[Question], windows: Sequence[Sequence[Window]], logits: Sequence[Sequence[np.ndarray]]
) -> dict[str, float]:
    """For each question, its windows and their logits [T, 2]. The loss is a window's, for the first answer."""
    losses, predicted = [], []
    for question, own_windows, own_logits in zip(questions, windows, logits, strict=True):
        predicted.append(best_answer(question.context, own_windows, own_logits).text)
        answer = question.answers[0]
        for window, scores in zip(own_windows, own_logits, strict=True):
            ends = window.locate(answer.start, answer.end) or (0, 0)  # the first token stands for "not here"
            losses.append(_cross_entropy(scores.T, np.array(ends)).mean())
    gold = [[answer.text for answer in question.answers] for question in questions]
    return {"loss": float(np.mean(losses)), **measures.answer_scores(predicted, gold)}
