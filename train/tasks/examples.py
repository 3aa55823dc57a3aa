"""ExampleTask: the way from a record to a score, which training, validation, `eval` and `predict` all take.

Table --read--> Example --encode--> rows --forward--> outputs --score or predict-->
"""

import abc
import hashlib
import itertools
import json
import operator
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from jaxtyping import Array, Bool

from train.data.conll import as_sentences
from train.data.example_dataset import ExampleDataset, Row, Rows
from train.data.read import Source, Table
from train.data.record import Record
from train.data.split import Split, split_records
from train.data.tally import Note, tally, unnoted
from train.data.validation_files import open_sources
from train.evaluate import Request, run_rows
from train.initial_model import InitialModel
from train.stored_run import StoredRun
from train.tasks.base import Task, refuse_pair_fields
from train.terminal import in_chunks
from transformer.config import Config
from transformer.errors import UserError
from transformer.functional.checks import check_range
from transformer.model import Model
from transformer.parts import Params
from transformer.settings import warn_idle
from transformer.text.tokenizer import PARSE_SPECIAL, Tokenizer, require_tokenizer

CHUNK = 2048  # examples that are encoded and run at a time, outside training


@dataclass(slots=True)
class Example:
    record: Record
    texts: tuple[Any, ...]  # what the model reads. A record that is too blank to predict for has none
    label: Any = None  # as it is written
    target: Any = None  # as the loss takes it
    number: int = 0  # among all that have a target

    @property
    def where(self) -> str:
        return self.record.where


@dataclass(frozen=True, slots=True)
class Encoded:
    example: Example
    rows: list[Row]  # several, if it is read in windows
    layout: Any = None  # what the task needs to read their outputs
    is_cut: bool = False


Result = tuple[Encoded, list[np.ndarray]]  # with the output of each row


class RecordTask(Task):
    """Fine-tuning on examples, one from each record. Training holds them in memory."""

    per_token: ClassVar[tuple[str, ...]] = ("tokens", "mask", "token_type_ids")  # the arrays of a row that are padded
    fills: ClassVar[Mapping[str, int]] = {}  # the padding of those that are not padded with 0

    @abc.abstractmethod
    def read(self, table: Table, note: Note, labelled: bool) -> Iterator[Example]:
        """The examples of a table that has records. Unless they are `labelled`, there is one for every record."""

    @abc.abstractmethod
    def adapt(self, examples: Sequence[Example], initial: InitialModel, stored: StoredRun) -> InitialModel:
        """The model with the head that the training data needs."""

    def survey(self, examples: Iterable[Example]) -> int:
        """Look at all of a source's labels, before any of them becomes a target. Returns how many there are."""
        return sum(1 for _ in examples)

    def target(self, example: Example, note: Note) -> Any:
        """None leaves the example out."""
        return example.label

    @abc.abstractmethod
    def split_keys(self, examples: Sequence[Example]) -> tuple[list[str], list[str], Sequence[Hashable]]:
        """The groups, wholes and kinds of `split_records`."""

    @abc.abstractmethod
    def content(self, example: Example) -> Any:
        """All that it says, as JSON values and arrays. A run resumes only on the same."""

    @abc.abstractmethod
    def encode(self, examples: Sequence[Example], limit: int | None, note: Note) -> list[Encoded]:
        """In rows of at most `limit` tokens, or of as many as the model takes."""

    def choose_training(self, encoded: Sequence[Encoded], note: Note) -> Bool[np.ndarray, " N"]:
        """Which of the training side's examples can teach something."""
        return np.ones(len(encoded), bool)

    def fit_to(
        self, training: Sequence[Encoded], val: Sequence[Encoded], initial: InitialModel, stored: StoredRun
    ) -> InitialModel:
        """Settle what depends on the split, such as the scale of the targets that train."""
        return initial

    def examples_in_batch(self) -> int:
        return self.recipe.batch_size

    def remark(self) -> str | None:
        """A few words about the data, for the terminal."""
        return None

    def settings(self) -> dict[str, Any]:
        """Those of its own that make a run what it is."""
        return {}

    def check(self, config: Config) -> None:
        if config.has_source:
            raise UserError(
                f"The {self.recipe.objective} objective needs an encoder or a decoder, and {self.recipe.init} is both. "
                "To have it write its answers as text, leave out --objective and give it pairs."
            )
        refuse_pair_fields(self.recipe)

    def bind(self, model: Model | InitialModel, limit: int | None) -> None:
        """The model that reads the examples from now on, and the length that the user allows."""
        self.tokenizer = reading_tokenizer(model.tokenizer, self.recipe.parse_special)
        self.config, self.details, self.limit = model.config, model.details, limit

    def has_records(self, table: Table) -> bool:
        return bool(as_sentences(table).sample)

    def examples(self, source: Source, note: Note, labelled: bool = True) -> Iterator[Example]:
        found = False
        for table in source.tables():
            for example in self.read(table, note, labelled) if self.has_records(table) else ():
                found = found or bool(example.texts)
                yield example
        if not found:
            wanted = "example that it can learn from or be scored on" if labelled else "text"
            raise UserError(f"{source.name} holds no {wanted}: it has no records, or their fields are empty.")

    def with_targets(self, examples: Iterable[Example], name: str, first: int, note: Note) -> Iterator[Example]:
        number = first
        for example in examples:
            example.target, example.number = self.target(example, note), number
            if example.target is not None:
                number += 1
                yield example
        if number == first:
            raise UserError(f"No record of {name} is left to learn from or to score: {self.why_skipped()}.")

    def why_skipped(self) -> str:
        return "none has a label"

    def _rows(self, encoded: Iterable[Encoded]) -> Rows:
        rows = [row for each in encoded for row in each.rows]
        if rows:
            check_range(
                "Token id", np.concatenate([row["tokens"].ravel() for row in rows]), self.config.vocab_size or 0
            )
        return Rows(rows, self.fills, self.per_token)

    def open(self, initial: InitialModel, stored: StoredRun) -> tuple[ExampleDataset, InitialModel]:
        recipe = self.recipe
        self.check(initial.config)
        if not recipe.data:
            raise UserError(f"The {recipe.objective} objective needs examples. Give a file of them with --data.")
        sources = list(itertools.chain(*open_sources(recipe, Source)))
        with tally() as note:
            parts = [list(self.examples(source, note)) for source in sources]
            initial = self.adapt(parts[0], initial, stored)
            self.bind(initial, initial.limit)
            examples: list[Example] = []
            given = 0  # how many are from `data`
            for source, part in zip(sources, parts, strict=True):
                self.survey(part)
                examples += list(self.with_targets(part, source.name, len(examples), note))
                given = given or len(examples)

            split = split_records(recipe, stored, given, *self.split_keys(examples))
            encoded: dict[int, Encoded] = {}
            for numbers, limit in ((split.train, initial.limit), (np.sort(split.val), None)):  # the latter as in `eval`
                side = [examples[number] for number in numbers]
                encoded |= zip(numbers.tolist(), self.encode(side, limit, note) if side else (), strict=True)
            trains = self.choose_training([encoded[number] for number in split.train.tolist()], note)
        split = Split(split.train[trains], split.val)
        training, validation = ([encoded[number] for number in side.tolist()] for side in (split.train, split.val))
        initial = self.fit_to(training, validation, initial, stored)

        in_order = [encoded[number] for number in sorted(encoded)]
        self.owners = [each for each in in_order for _ in each.rows]
        owners = np.array([each.example.number for each in self.owners], np.int64)
        hashes = [_fingerprint(map(self.content, side)) for side in (examples[:given], examples[given:])]
        identity = {
            "objective": recipe.objective,
            "data": hashes[0],
            "val_data": hashes[1] if recipe.val_data else None,
        }
        rows, identity = self._rows(in_order), identity | self.settings()
        data = ExampleDataset(sources[0].name, rows, owners, split, self.examples_in_batch(), identity, self.remark())
        return data, initial.fitted(data.widths[-1]) if initial.may_grow else initial


class ExampleTask(RecordTask):
    """One whose examples are scored by a single forward pass. `eval` and `predict` stream them."""

    @abc.abstractmethod
    def forward(self, params: Params, batch: Any, config: Config) -> Array:
        """On the devices, an output for each row, such as its logits."""

    @abc.abstractmethod
    def score(self, results: Iterable[Result]) -> dict[str, Any]:
        """The "loss" and the metrics, as floats. Counts and tables beside them are shown only by `eval`."""

    def outputs(self, params: Params, batch: Any, config: Config) -> Any:
        return batch["example"], self.forward(params, batch, config)

    def validate(self, outputs: Iterable[Any]) -> dict[str, float]:
        by_row = {row: output for rows, batch in outputs for row, output in zip(rows.tolist(), batch, strict=True)}
        by_example = defaultdict(list)
        for row in sorted(by_row.keys() - {-1}):
            by_example[self.owners[row].example.number].append((self.owners[row], by_row[row]))
        results = [(own[0][0], list(map(operator.itemgetter(1), own))) for own in by_example.values()]
        scores = self.score(results) if results else {}
        return {name: value for name, value in scores.items() if isinstance(value, float)}

    def replicas(self, model: Model) -> list[Params]:
        return model.replicas()

    def results(self, model: Model, examples: Iterable[Example], total: int, note: Note) -> Iterator[Result]:
        """In order. Only one chunk of examples is in memory at a time."""
        replicas = self.replicas(model)
        for chunk in in_chunks(examples, "Predicting", total, CHUNK):
            filled = iter(self.encode([example for example in chunk if example.texts], self.limit, note))
            encoded = [next(filled) if example.texts else Encoded(example, []) for example in chunk]
            outputs = iter(run_rows(self.forward, self._rows(encoded), replicas, model))
            yield from ((each, list(itertools.islice(outputs, len(each.rows)))) for each in encoded)

    def evaluate(self, model: Model, source: Source, request: Request, first: int = 0) -> dict[str, Any]:
        """The file is read twice, so that a fault in its last line shows before the model runs."""
        if request.stride is not None:
            warn_idle({"--stride": "a task's windows have a fixed overlap"})
        self.bind(model, request.window)
        total = self.survey(self.examples(source, unnoted))
        with tally() as note:
            examples = self.with_targets(self.examples(source, note), source.name, first, note)
            return self.score(self.results(model, examples, total, note))


def reading_tokenizer(tokenizer: Tokenizer | None, parse_special: bool) -> Tokenizer:
    """With `parse_special`, one that reads the special tokens that a text spells out as their ids."""
    tokenizer = require_tokenizer(tokenizer)
    return Tokenizer(tokenizer.definition, tokenizer.settings | {PARSE_SPECIAL: True}) if parse_special else tokenizer


def require_records(table: Table, forms: str) -> None:
    if table.format == "text":
        raise UserError(f"{table.path} is plain text. {forms} If it is a table, pass --data-format csv.")


def _fingerprint(contents: Iterable[Any]) -> str:
    digest, count = hashlib.sha256(), 0
    for content in contents:
        digest.update(json.dumps(content, default=lambda array: array.tolist()).encode())
        count += 1
    return f"{count:,} records, hash {digest.hexdigest()[:16]}"
