"""A task model's predictions for the records of a file, each beside the record's own fields."""

import dataclasses
import functools
import itertools
import warnings
from collections.abc import Sequence
from typing import Any

from train.data.corpus import Source
from train.data.fields import plain
from train.data.tasks.labelled import Labelled, read_labelled
from train.data.tasks.questions import Question, read_questions
from train.data.tasks.tagged import holds_words, read_tagged
from train.tools.eval_tasks import ReportingPredictor, TaskFiles, question_windows, text_rows
from transformer.config import Config
from transformer.errors import UserError
from transformer.inference.labels import Label
from transformer.inference.predictions import Predictor
from transformer.inference.spans import best_answer
from transformer.model import Model

Fields = dict[str, Any]
Predicted = list[tuple[Fields, Fields]]  # each record, and what is added to it


def _short(number: float | None) -> float | None:
    """No more digits than float32 has."""
    return None if number is None else float(f"{number:.7g}")


def _label_fields(label: Label, config: Config) -> Fields:
    if config.head == "classifier":
        return {"prediction": label.label, "probability": _short(label.probability)}
    if config.head == "multilabel":
        chances = {name: _short(chance) for name, chance in label.probabilities.items()}
        return {"prediction": list(label.labels), "probabilities": chances}
    numbers = [_short(number) for number in label.logits.tolist()]
    if len(numbers) > 1:
        return {"prediction": dict(zip(config.labels, numbers, strict=True))}
    if label.probability is None:
        return {"prediction": numbers[0]}
    return {"prediction": numbers[0], "probability": _short(label.probability)}  # a reranker


def _in_place(examples: Sequence[Labelled | Question], added: dict[int, Fields]) -> Predicted:
    """`added` is by index. A blank record has the same fields, with nothing in them."""
    nothing = dict.fromkeys(next(iter(added.values())))
    return [(example.fields, added.get(index, nothing)) for index, example in enumerate(examples)]


def _texts(predictor: Predictor, files: TaskFiles) -> Predicted:
    examples = files.read(functools.partial(read_labelled, with_labels=False))
    filled = {index: example for index, example in enumerate(examples) if "".join(example.text).strip()}
    rows, _ = text_rows(predictor, list(filled.values()))
    added = [_label_fields(label, predictor.config) for label in predictor.labels(rows)]
    return _in_place(examples, dict(zip(filled, added, strict=True)))


def _tags(predictor: Predictor, files: TaskFiles) -> Predicted:
    names = predictor.config.labels

    def read(source: Source, label_field: str | None) -> tuple[bool, Sequence[Any]]:
        if holds_words(source, names):
            return True, read_tagged(source, with_tags=False)
        return False, read_labelled(source, label_field, with_labels=False)

    are_words, examples = files.read(read)
    tags: list[list[Any]] = []
    if are_words:
        for logits in predictor.word_logits([example.words for example in examples]):
            tags.append([names[index] for index in logits.argmax(-1)])
    elif not isinstance(examples[0].text, str):
        raise UserError(f"{examples[0].where} is a pair of texts, and a tagger reads one. Choose with --text-field.")
    else:
        for entities in predictor.tag([example.text for example in examples]):
            tags.append([dataclasses.asdict(each) | {"probability": _short(each.probability)} for each in entities])
    return [(example.fields, {"prediction": own}) for example, own in zip(examples, tags, strict=True)]


def _answers(predictor: Predictor, files: TaskFiles) -> Predicted:
    examples = files.read(functools.partial(read_questions, with_answers=False))
    filled = {index: each for index, each in enumerate(examples) if each.question.strip() and each.context.strip()}
    blank = [each.where for index, each in enumerate(examples) if index not in filled]
    if not filled:
        raise UserError(f"The question or the context is empty in every record, from {blank[0]} on.")
    if blank:
        count = f"{len(blank):,} records have no question or no context"
        warnings.warn(f"{count}, and still have their rows. The first is {blank[0]}.", stacklevel=2)
    windows, _ = question_windows(predictor, list(filled.values()))
    added = {}
    for index, own_windows, logits in zip(filled, windows, predictor.window_logits(windows), strict=True):
        answer = best_answer(filled[index].context, own_windows, logits)
        place = {"start": answer.start, "end": answer.end}
        added[index] = {"prediction": answer.text, **place, "probability": _short(answer.probability)}
    return _in_place(examples, added)


def _free_names(predicted: Predicted) -> dict[str, str]:
    """The names of the added fields. None may replace one of the input's."""
    taken = set(map(plain, {name for fields, _ in predicted for name in fields}))
    names = {}
    for name in predicted[0][1]:
        options = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(2)))
        names[name] = next(option for option in options if option not in taken)
        if names[name] != name:
            warnings.warn(f"The data has a field {name!r} already, so the new one is {names[name]!r}.", stacklevel=3)
    return names


def predict(model: Model, files: TaskFiles, window: int | None = None) -> list[Fields]:
    """Each record in order, with its own fields and then the prediction's."""
    if not model.config.has_task_head:
        raise UserError(
            f"{files.model} has no head for a task, so it predicts no labels, tags or answers. Use generate or embed, "
            f"or train one: transformer train --init {files.model} --objective classify --data FILE."
        )
    run = {"tagger": _tags, "span": _answers}.get(model.config.head, _texts)
    predicted = run(ReportingPredictor(model, window), files)
    names = _free_names(predicted)
    return [fields | {names[name]: value for name, value in added.items()} for fields, added in predicted]
