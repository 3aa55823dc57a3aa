"""A task model's predictions for the records of a file, each beside the record's own fields."""

import dataclasses
import functools
import itertools
import warnings
from collections.abc import Sequence
from typing import Any

from train.data.corpus import Source
from train.data.fields import plain
from train.data.tasks.labelled import read_labelled
from train.data.tasks.questions import read_questions
from train.data.tasks.tagged import holds_words, read_tagged
from train.tools.eval_tasks import ReportingPredictor, TaskFiles, checked_rows
from transformer.config import Config
from transformer.errors import UserError
from transformer.inference.labels import Label
from transformer.inference.predictions import Predictor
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


def _texts(predictor: Predictor, files: TaskFiles) -> Predicted:
    examples = files.read(functools.partial(read_labelled, with_labels=False))
    filled = [example for example in examples if "".join(example.text).strip()]
    checked_rows(predictor, filled)
    labels = predictor.classify([example.text for example in filled])
    added = {id(each): _label_fields(label, predictor.config) for each, label in zip(filled, labels, strict=True)}
    nothing = dict.fromkeys(added[id(filled[0])])
    return [(example.fields, added.get(id(example), nothing)) for example in examples]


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
    answers = predictor.answer([each.question for each in examples], [each.context for each in examples])
    added = [
        {"prediction": answer.text, "start": answer.start, "end": answer.end, "probability": _short(answer.probability)}
        for answer in answers
    ]
    return [(example.fields, own) for example, own in zip(examples, added, strict=True)]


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
