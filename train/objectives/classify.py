"""A text's or a pair's class, its several labels, or its number."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import optax
from jaxtyping import Array, Float

from train.data.tasks.judging import KINDS, judge_labels
from train.data.tasks.labelled import Labelled, read_labelled
from train.data.tasks.labels import Labels, encode_labels, find_labels, fits
from train.data.tasks.names import folded, listing
from train.objectives.task import HeadTask
from train.objectives.task_rows import LabelledRows, TokenRows, encode_sides, notice_cut
from train.start.examples import ExampleData, split_records
from train.start.model import InitialModel
from transformer.config import Config
from transformer.errors import UserError
from transformer.storage.run_folder import RunFolder
from transformer.text.tasks import Row, TaskEncoder

HEADS = {kind: head for head, kind in KINDS.items()}
BEST_BY = {"classes": "accuracy", "several": "f1", "number": "spearman"}


class Classify(HeadTask):
    def open(self, initial: InitialModel, folder: RunFolder | None) -> tuple[ExampleData, InitialModel]:
        records, given = self.read(initial, functools.partial(read_labelled, label_field=self.recipe.label_field))
        labels = self._choose_labels(records[:given], initial)
        initial = self.with_head(initial, HEADS[labels.kind], labels.names or ("score",))
        self.kind, self.best_by = labels.kind, BEST_BY[labels.kind]
        self.gold = _in_order(encode_labels(records, labels), labels, initial.config.labels)

        texts = [record.text if isinstance(record.text, str) else " \0 ".join(record.text) for record in records]
        split = split_records(self.recipe, texts, given, self.gold.tolist() if self.kind == "classes" else None)

        def encode(encoder: TaskEncoder, numbers: list[int]) -> list[Row]:
            rows, cut = encoder.texts([records[number].text for number in numbers])
            for number, row in zip(numbers, rows, strict=True):
                if not len(row.tokens):
                    raise UserError(f"{records[number].where}: the text has no tokens. Remove the record.")
            notice_cut([records[numbers[place]].where for place in cut], len(numbers), encoder.limit)
            return rows

        examples = LabelledRows(TokenRows(encode_sides(initial, split, encode), initial.config), self.gold)
        identity = self.identity(list(zip(texts, self.gold.tolist(), strict=True)), given)
        remark = "labels are numbers" if self.kind == "number" else f"labels {listing(initial.config.labels)}"
        return ExampleData(self.name, examples, split, self.recipe.batch_size, identity, remark=remark), initial

    def _choose_labels(self, records: Sequence[Labelled], initial: InitialModel) -> Labels:
        """Those that the user named, or else the model's if they suit the data, or else the data's."""
        asked, config = self.asked_head(list(KINDS)), initial.config
        found = find_labels(records, None if asked is None else KINDS[asked])
        if named := self.recipe.model.labels:
            if found.kind == "number" and len(named) > 1:
                raise UserError(
                    f"The labels are read as one number for each text, and model.labels has {len(named)} names. "
                    "Give one name, or --model.head classifier."
                )
            return Labels(found.kind, named)
        if config.head not in KINDS or asked not in (None, config.head):
            return found
        own = Labels(KINDS[config.head], config.labels)
        if own.kind == "number":  # a reranker's number is log-odds, which labels of 0 and 1 are not
            suits = len(own.names) == 1 and (found.kind == "number" or "reranker" not in initial.details)
        else:
            suits = found.kind != "number" and _names_suit(found.names, own.names)
        return own if suits and fits(records, own) else found

    def losses(self, logits: Float[Array, "B C"], batch: Any, config: Config) -> Float[Array, " B"]:
        if config.head == "classifier":
            return optax.softmax_cross_entropy_with_integer_labels(logits, batch["labels"])
        if config.head == "multilabel":
            return optax.sigmoid_binary_cross_entropy(logits, batch["labels"]).mean(-1)
        return (logits[:, 0] - batch["labels"]) ** 2

    def judge(self, predictions: dict[int, Any]) -> dict[str, float]:
        return judge_labels(self.kind, np.stack(list(predictions.values())), self.gold[list(predictions)])


def _in_order(gold: np.ndarray, labels: Labels, names: Sequence[str]) -> np.ndarray:
    """A head that stays has the same labels, in an order of its own."""
    if labels.kind == "number" or labels.names == names:
        return gold
    places = np.array([names.index(name) for name in labels.names], np.int32)
    return places[gold] if labels.kind == "classes" else gold[:, places.argsort()]


def _names_suit(found: Sequence[str], own: Sequence[str]) -> bool:
    """Some of a model's labels by name will do. Numbers stand for its labels only if there are as many."""
    return set(map(folded, found)) <= set(map(folded, own)) or len(found) == len(own)
