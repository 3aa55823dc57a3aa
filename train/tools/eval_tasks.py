"""Scoring a model with a task head on labelled data."""

import dataclasses
import itertools
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from train.data.corpus import Source
from train.data.notices import Notices
from train.data.records import reading_of
from train.data.tasks.columns import NoFieldError
from train.data.tasks.judging import KINDS, judge_answers, judge_labels, judge_tags
from train.data.tasks.labelled import Labelled, read_labelled
from train.data.tasks.labels import Labels, encode_labels
from train.data.tasks.measures import by_class
from train.data.tasks.questions import Question, read_questions
from train.data.tasks.tagged import encode_tags, read_tagged
from train.recipe.of_run import recipe_of_run
from train.recipe.schema import Recipe, given_keys
from train.terminal import progress
from train.tools.eval_reading import reading_for
from transformer.errors import UserError
from transformer.inference.predictions import Predictor
from transformer.model import Model
from transformer.settings import warn_idle
from transformer.text.tasks import Row, Window

Examples = TypeVar("Examples")
ROWS = 1024  # between reports of progress


class ReportingPredictor(Predictor):
    """Shows its progress through a file."""

    def __init__(self, model: Model, window: int | None) -> None:
        if window is not None and not 1 <= window <= model.config.max_len:
            raise UserError(f"--window must be from 1 to the model's context, {model.config.max_len}. It is {window}.")
        plain = model._predictor()
        super().__init__(plain.copies, plain.config, plain.encoder.tokenizer, plain.details, plain.mesh, window)

    def logits(self, rows: Sequence[Row]) -> list[np.ndarray]:
        order = sorted(range(len(rows)), key=lambda index: -len(rows[index].tokens))  # so each part has few shapes
        results: dict[int, np.ndarray] = {}
        done = 0
        with progress("Predicting", max(1, sum(len(row.tokens) for row in rows))) as update:
            for first in range(0, len(rows), ROWS):
                indices = order[first : first + ROWS]
                part = [rows[index] for index in indices]
                results.update(zip(indices, super().logits(part), strict=True))
                done += sum(len(row.tokens) for row in part)
                update(done)
        return [results[index] for index in range(len(rows))]


@dataclass(frozen=True)
class TaskFiles:
    """The `--data` of a command whose model is `model`, with that command's other settings."""

    model: str
    chosen: Recipe

    def read(self, reader: Callable[[Source, str | None], Examples]) -> Examples:
        """A field that is not typed is the run's own, where the data has it."""
        chosen, run = self.chosen, recipe_of_run(self.model) or Recipe()
        if chosen.parse_special:
            warn_idle({"--parse-special": "a task's texts are read as plain text"})
        text_field = chosen.text_field or run.text_field
        reading = dataclasses.replace(reading_of(chosen), text_field=text_field, parse_special=False)
        reading = reading_for(self.model, chosen.data, reading, {*given_keys(chosen), "text_field", "parse_special"})
        if chosen.text_field is None:
            reading = dataclasses.replace(reading, inherited=reading.inherited | {"text_field"})
        texts = dict.fromkeys([text_field, chosen.text_field])
        labels = dict.fromkeys([chosen.label_field or run.label_field, chosen.label_field])
        errors = []
        for text, label in itertools.product(texts, labels):
            try:
                with Notices().gathered():  # those of an attempt that fails are dropped
                    examples = reader(Source(chosen.data, dataclasses.replace(reading, text_field=text)), label)
            except NoFieldError as error:
                errors.append(error)
                continue
            for used, runs in ((text, text_field), (label, run.label_field)):
                if used is None and runs is not None:
                    warnings.warn(
                        f"The run read {runs!r}. This data has no such field, so another is read.", stacklevel=2
                    )
            return examples
        raise errors[0]


def _note_cut(cut: Sequence[int], examples: Sequence[Labelled | Question], limit: int, noun: str) -> None:
    if cut:
        count, first = f"{len(cut):,} of {len(examples):,} {noun}", examples[cut[0]].where
        warnings.warn(f"{count} were cut to fit {limit} tokens. The first is {first}.", stacklevel=3)


def text_rows(predictor: Predictor, examples: Sequence[Labelled]) -> tuple[list[Row], int]:
    """A row for each, and how many were cut."""
    rows, cut = predictor.encoder.texts([example.text for example in examples])
    for example, row in zip(examples, rows, strict=True):
        if not len(row.tokens):
            raise UserError(f"{example.where}: the text has no tokens, and this model needs one. Remove the record.")
    _note_cut(cut, examples, predictor.encoder.limit, "texts")
    return rows, len(cut)


def question_windows(predictor: Predictor, examples: Sequence[Question]) -> tuple[list[list[Window]], int]:
    """The windows of each, and how many questions were cut. No context is."""
    asked, contexts = [each.question for each in examples], [each.context for each in examples]
    windows, cut = predictor.encoder.questions(asked, contexts)
    _note_cut(cut, examples, predictor.encoder.limit, "questions")
    return windows, len(cut)


def _texts(predictor: Predictor, files: TaskFiles) -> dict[str, Any]:
    config = predictor.config
    kind = KINDS[config.head]
    if kind == "number" and len(config.labels) > 1:
        raise UserError(
            f"This model predicts {len(config.labels)} numbers for a text, and eval scores one. Use predict."
        )
    examples = files.read(read_labelled)
    gold = encode_labels(examples, Labels(kind, config.labels))
    rows, cut = text_rows(predictor, examples)
    logits = np.stack(predictor.logits(rows))
    counts: dict[str, Any] = {"texts": len(rows), "cut": cut}
    if kind == "several":
        counts["classes"] = by_class(config.labels, logits > 0, gold > 0)
    if kind == "classes":
        predicted, numbers = logits.argmax(-1), np.arange(len(config.labels))
        confusion = np.zeros((len(numbers),) * 2, int)
        np.add.at(confusion, (gold, predicted), 1)
        counts = {"correct": int(confusion.trace()), **counts, "confusion": confusion.tolist()}
        counts["classes"] = by_class(config.labels, predicted[:, None] == numbers, gold[:, None] == numbers)
    return judge_labels(kind, logits, gold) | counts


def _words(predictor: Predictor, files: TaskFiles) -> dict[str, Any]:
    examples, names = files.read(read_tagged), predictor.config.labels
    gold = encode_tags(examples, names)
    logits = predictor.word_logits([example.words for example in examples])
    return judge_tags(names, logits, gold, examples) | {"sentences": len(gold), "words": sum(map(len, gold))}


def _questions(predictor: Predictor, files: TaskFiles) -> dict[str, Any]:
    examples = files.read(read_questions)
    windows, cut = question_windows(predictor, examples)
    scores = judge_answers(examples, windows, predictor.window_logits(windows))
    return scores | {"questions": len(examples), "cut": cut}


def evaluate_task(model: Model, files: TaskFiles, window: int | None = None) -> dict[str, Any]:
    """The loss, and the measures that suit the model's head."""
    predictor = ReportingPredictor(model, window)
    measure = {"tagger": _words, "span": _questions}.get(model.config.head, _texts)
    return measure(predictor, files) | {"window": predictor.encoder.limit}
