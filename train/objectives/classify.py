"""A text's or a pair's class, its several labels, or its number."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh
from jaxtyping import Array, Float

from train.data.tasks.judging import KINDS, judge_labels
from train.data.tasks.labelled import Labelled, read_labelled
from train.data.tasks.labels import Kind, Labels, are_among, encode_labels, find_labels, fits
from train.data.tasks.names import folded, listing
from train.objectives.task import HeadTask
from train.objectives.task_rows import LabelledRows, TokenRows, encode_sides, notice_cut
from train.recipe.sections import is_chosen
from train.start.examples import ExampleData, split_records
from train.start.model import InitialModel
from train.start.stored import Settled, settled_in
from transformer.config import Config, pooling_of
from transformer.errors import UserError
from transformer.parts import Params
from transformer.storage.run_folder import RunFolder
from transformer.text.tasks import Row, TaskEncoder
from transformer.weights.target_scale import with_target_scale

HEADS = {kind: head for head, kind in KINDS.items()}
# The first of each is the default.
METRICS = {
    "classes": ("f1", "accuracy", "loss"),
    "several": ("f1", "accuracy", "loss"),
    "number": ("loss", "spearman", "pearson"),  # a correlation is blind to an error of scale
}


class Classify(HeadTask):
    class_weights: Float[np.ndarray, " C"] | None = None

    def open(self, initial: InitialModel, folder: RunFolder | None) -> tuple[ExampleData, InitialModel]:
        records, given = self.read(initial, functools.partial(read_labelled, label_field=self.recipe.label_field))
        labels = self._choose_labels(records[:given], initial, settled_in(folder))
        had_number = initial.config.head == "regression" and len(initial.config.labels) == 1
        initial = self.with_head(initial, HEADS[labels.kind], labels.names or ("score",))
        stored = folder.read() if folder is not None and folder.exists else None
        self.kind = labels.kind
        self.best_by = self._choose_metric(stored)
        self.gold = _in_order(encode_labels(records, labels), labels, initial.config.labels)

        texts = [record.text if isinstance(record.text, str) else " \0 ".join(record.text) for record in records]
        split = split_records(self.recipe, texts, given, self.gold.tolist() if self.kind == "classes" else None, folder)
        if self.kind == "number":
            initial = self._standardized(initial, self.gold[split.train], had_number, stored)
        if self.recipe.class_weights == "balanced":
            self.class_weights = self._balanced(self.gold[split.train], initial.config)

        def encode(encoder: TaskEncoder, numbers: list[int]) -> list[Row]:
            rows, cut = encoder.texts([records[number].text for number in numbers])
            for number, row in zip(numbers, rows, strict=True):
                if not len(row.tokens):
                    raise UserError(f"{records[number].where}: the text has no tokens. Remove the record.")
            notice_cut([records[numbers[place]].where for place in cut], len(numbers), encoder.limit)
            return rows

        examples = LabelledRows(TokenRows(encode_sides(initial, split, encode), initial.config), self.gold)
        identity = self.identity(list(zip(texts, self.gold.tolist(), strict=True)), given)
        identity |= {} if self.class_weights is None else {"class_weights": self.recipe.class_weights}
        remark = "labels are numbers" if self.kind == "number" else f"labels {listing(initial.config.labels)}"
        return ExampleData(self.name, examples, split, self.recipe.batch_size, identity, remark=remark), initial

    def _choose_metric(self, stored: Mapping[str, Any] | None) -> str | None:
        """None is the loss. A run's checkpoints must all be ranked alike."""
        asked, known = self.recipe.best_metric, METRICS[self.kind]
        if asked not in ("auto", *known):
            raise UserError(f"These labels have no {asked}. For best_metric, choose from: {', '.join(known)}.")
        name = known[0] if asked == "auto" else asked
        chosen = None if name == "loss" else name
        if stored is None or stored["identity"].get("own validate"):
            return chosen
        if asked != "auto" and chosen != stored.get("best_by"):
            began = stored.get("best_by") or "loss"
            raise UserError(f"This run ranks its checkpoints by {began}. Leave out best_metric, or change --out.")
        return stored.get("best_by")

    def _standardized(
        self,
        initial: InitialModel,
        targets: Float[np.ndarray, " N"],
        is_trained: bool,
        stored: Mapping[str, Any] | None,
    ) -> InitialModel:
        """The head learns numbers of about 1, whatever their unit. One that `is_trained` keeps its predictions."""
        old, read, asked = initial.config, initial.read, self.recipe.model
        assert read is not None
        exact = targets.astype(np.float64)
        mean, std = asked.target_mean, asked.target_std
        if not is_chosen(asked, "target_mean"):
            if stored is not None:  # a run keeps the scale that it began with
                mean = stored["identity"].get("model.target_mean", mean)
            elif pooling_of(old) != "last":  # such a head exports with no bias
                mean = float(f"{exact.mean():.6g}")
        if not is_chosen(asked, "target_std"):
            if stored is not None:
                std = stored["identity"].get("model.target_std", std)
            else:
                std = float(f"{np.sqrt(np.mean((exact - mean) ** 2)):.6g}") or 1.0

        def rescaled(dtype: str, mesh: Mesh | None, int8: bool = False) -> Params:
            return with_target_scale(read(dtype, mesh, int8), old, mean, std)[0]

        config = old.replace(target_mean=mean, target_std=std)
        return dataclasses.replace(initial, config=config, read=rescaled if is_trained else read)

    def _balanced(self, gold: np.ndarray, config: Config) -> Float[np.ndarray, " C"]:
        """As in scikit-learn: rows / (classes x the class's rows), so that the mean weight is 1."""
        if self.kind != "classes":
            raise UserError("class_weights needs one class for each text, and these labels are lists or numbers.")
        counts = np.bincount(gold, minlength=len(config.labels))
        return (len(gold) / np.count_nonzero(counts) / np.maximum(counts, 1)).astype(np.float32)

    def _find_labels(self, records: Sequence[Labelled], config: Config, settled: Settled) -> Labels:
        """The data's. What the user has named, or the model has learnt, settles any doubt about them."""
        asked, named = self.asked_head(list(KINDS)), self.recipe.model.labels
        is_learnt = config.head in KINDS and are_among(records, config.labels)
        scattered: Kind | None = None
        if settled.data_rules < 3 or len(named) > 1 or is_learnt:
            scattered = "classes"
        elif named or config.head == "regression":
            scattered = "number"
        is_meant = bool(asked or named or self.recipe.label_field or is_learnt)
        return find_labels(records, None if asked is None else KINDS[asked], scattered, settled.is_new and not is_meant)

    def _choose_labels(self, records: Sequence[Labelled], initial: InitialModel, settled: Settled) -> Labels:
        """Those that the user named, or else the model's if they suit the data, or else the data's."""
        asked, config = self.asked_head(list(KINDS)), initial.config
        found = self._find_labels(records, config, settled)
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
            losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["labels"])
            return losses if self.class_weights is None else losses * jnp.asarray(self.class_weights)[batch["labels"]]
        if config.head == "multilabel":
            return optax.sigmoid_binary_cross_entropy(logits, batch["labels"]).mean(-1)
        return ((logits[:, 0] - batch["labels"]) / config.target_std) ** 2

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
