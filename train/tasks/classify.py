"""Classification and regression: a text's or a pair's class, its several labels, or its number."""

import array
import dataclasses
import warnings
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh
from jaxtyping import Array, Float

from train.data import columns
from train.data.label_kinds import Label, Labels, LabelSurvey, listed, number_of, single
from train.data.labels import FLAGS, folded, label_text, label_texts, listing, numbered_name, tidy
from train.data.read import Table
from train.data.record import Record, is_id, quoted, structure
from train.data.tally import Note
from train.initial_model import InitialModel
from train.recipe.sections import is_chosen
from train.stored_run import StoredRun
from train.tasks.examples import Encoded, Example, Result, require_records
from train.tasks.head import HeadTask, labelled_row, short, with_head
from train.tasks.scores import Confusion, pearson, precision_recall_f1, spearman
from transformer.config import SEQUENCE_HEADS, Config, pooling_of
from transformer.errors import UserError
from transformer.inference.labels import read_label
from transformer.model import Model
from transformer.parts import Params
from transformer.weights.target_scale import with_target_scale

TOTALS = ("total", "sum", "grand total")
MOST_CONFUSED = 1000  # classes whose confusion matrix is reported
# The first of each is the default.
METRICS = {
    "classifier": ("f1", "accuracy", "loss"),
    "multilabel": ("f1", "accuracy", "loss"),
    "regression": ("loss", "spearman", "pearson"),  # a correlation is blind to an error of scale
}


class Classify(HeadTask):
    class_weights: Float[np.ndarray, " C"] | None = None
    text_fields: Sequence[str] = ()  # those that the model learns from, which any other file is searched for first

    def bind(self, model: Model | InitialModel, limit: int | None) -> None:
        super().bind(model, limit)
        self.text_fields = model.details.get("text_fields", ())

    def read(self, table: Table, note: Note, labelled: bool) -> Iterator[Example]:
        if labelled:
            require_records(table, "Give a table or JSON records with a text and a label.")
        fields = _label_fields(table, labelled)
        first = [self.text_fields, *columns.PAIRS] if self.text_fields else columns.PAIRS
        names = columns.text_fields(table, first, counts=(1, 2), taken=fields)
        if labelled and not self.text_fields and not columns.has_no_header(table):
            self.text_fields = names
        for record in table:
            texts = tuple(map(record.text, names))
            if not "".join(texts).strip():
                note(f"{{}} records have no text, and {'are skipped' if labelled else 'keep their rows'}", record.where)
                yield from () if labelled else [Example(record, ())]
                continue
            if not all(map(str.strip, texts)):
                note("{} pairs have only one of their texts", record.where)
            label = _label(record, fields) if labelled else ""
            if label is None:
                note("{} records have no label, and are skipped", record.where)
            else:
                yield Example(record, texts, label)
        if labelled and table.format in ("csv", "workbook") and texts[0].strip(" :").casefold() in TOTALS:
            warnings.warn(f"{record.where} is read as an example. If it is the table's total, remove it.", stacklevel=1)

    def adapt(self, examples: Sequence[Example], initial: InitialModel, stored: StoredRun) -> InitialModel:
        for example in examples:
            if len(example.texts) != len(examples[0].texts):
                raise UserError(f"The data mixes single texts and pairs: see {examples[0].where} and {example.where}.")
        labels = self._choose_labels(LabelSurvey((each.label, each.where) for each in examples), initial, stored)
        self.had_number = initial.config.head == "regression" and len(initial.config.labels) == 1
        self.best_by = self._choose_metric(labels.head, stored)
        initial = with_head(initial, self.recipe, labels.head, labels.names)
        return dataclasses.replace(initial, details=initial.details | {"text_fields": list(self.text_fields)})

    def _choose_labels(self, survey: LabelSurvey, initial: InitialModel, stored: StoredRun) -> Labels:
        """Those that the user named, or else the model's if they suit the data, or else the data's."""
        asked, named, config = self.asked_head(), self.recipe.model.labels, initial.config
        survey.drop_unlabelled(named)
        own_names = set(map(folded, config.labels))
        is_learnt = config.head in SEQUENCE_HEADS and own_names.issuperset(map(folded, survey.counts))
        scattered = stored.identity.get("model.head")
        if scattered is None and (len(named) > 1 or is_learnt):
            scattered = "classifier"
        elif scattered is None and (named or config.head == "regression"):
            scattered = "regression"
        is_meant = bool(asked or named or self.recipe.label_field or is_learnt)
        found = survey.find(asked, scattered, refuses=stored.is_new and not is_meant)
        if named and found.head == "regression" and len(named) > 1:
            raise UserError(
                f"The labels are read as one number for each text, and model.labels has {len(named)} names. "
                "Give one name, or --model.head classifier."
            )
        if named:
            return Labels(found.head, named)
        if config.head not in SEQUENCE_HEADS or asked not in (None, config.head):
            return found
        own = Labels(config.head, config.labels)
        if own.head == "regression":  # a reranker's number is log-odds, which labels of 0 and 1 are not
            suits = len(own.names) == 1 and (found.head == "regression" or "reranker" not in initial.details)
        else:  # some of its labels by name will do, but numbers stand for them only if there are as many
            are_its_own = own_names.issuperset(map(folded, found.names)) or len(found.names) == len(own.names)
            suits = found.head != "regression" and are_its_own
        return own if suits and survey.suits(own) else found

    def _choose_metric(self, head: str, stored: StoredRun) -> str | None:
        """None is the loss. A run's checkpoints must all be ranked alike."""
        asked, known = self.recipe.best_metric, METRICS[head]
        if asked not in ("auto", *known):
            raise UserError(f"These labels have no {asked}. For best_metric, choose from: {', '.join(known)}.")
        name = known[0] if asked == "auto" else asked
        if not stored.is_new_or_branch and not stored.identity.get("own validate"):
            name = stored.record.get("best_by") or "loss"
            if asked not in ("auto", name):
                raise UserError(f"This run ranks its checkpoints by {name}. Leave out best_metric, or change --out.")
        return None if name == "loss" else name

    def survey(self, examples: Iterable[Example]) -> int:
        head, names = self.config.head, self.label_names()
        if head == "regression":
            if len(names) > 1:
                raise UserError(
                    f"This model predicts {len(names)} numbers for a text, and eval scores one. Use predict."
                )
            return sum(1 for each in examples if number_of(each.label, each.where) is not None)
        survey = LabelSurvey((each.label, each.where) for each in examples)
        survey.drop_unlabelled(names)
        self.places = np.array([self.config.labels.index(name) for name in names], np.int32)
        self.are_flags = head == "multilabel" and survey.flag_width == len(names)
        if head == "multilabel" and survey.flag_width and survey.has_repeats and not self.are_flags:
            raise UserError(f"{survey.start}: there are {survey.flag_width} flags, for {len(names)} labels.")
        self.index = {} if self.are_flags else survey.match(names)
        return survey.size

    def target(self, example: Example, note: Note) -> np.ndarray | None:
        label, where = example.label, example.where
        if self.config.head == "regression":
            return np.array(number_of(label, where), np.float32)
        if isinstance(label, str) and tidy(label) == "-1" and label not in self.index:
            note("{} records have the label -1, which is not one of the classes, and are skipped", where)
            return None
        if self.config.head == "classifier":
            return np.array(self.places[self.index[single(label, where)]])
        flags = np.zeros(len(self.places), np.float32)
        if self.are_flags:
            flags[self.places] = [FLAGS[folded(flag)] for flag in listed(label)]
        else:
            flags[self.places[[self.index[name] for name in listed(label)]]] = 1
        return flags

    def split_keys(self, examples: Sequence[Example]) -> tuple[list[str], list[str], Sequence[Hashable]]:
        texts = [" \0 ".join(example.texts) for example in examples]
        return texts, texts, [int(each.target) if self.config.head == "classifier" else 0 for each in examples]

    def content(self, example: Example) -> Any:
        return " \0 ".join(example.texts), example.target

    def encode(self, examples: Sequence[Example], limit: int | None, note: Note) -> list[Encoded]:
        encoder = self.encoder(limit)
        rows, cut = encoder.texts([each.texts[0] if len(each.texts) == 1 else each.texts for each in examples])
        encoded, cut_places = [], set(cut)
        for place, (example, row) in enumerate(zip(examples, rows, strict=True)):
            if not len(row.tokens):
                raise UserError(f"{example.where}: the text has no tokens, and the model needs one. Remove the record.")
            if place in cut_places:
                note(f"{{}} texts were cut to fit {encoder.limit} tokens", example.where)
            encoded.append(Encoded(example, [labelled_row(row, example.target)], is_cut=place in cut_places))
        return encoded

    def fit_to(
        self, training: Sequence[Encoded], val: Sequence[Encoded], initial: InitialModel, stored: StoredRun
    ) -> InitialModel:
        gold, config = np.stack([each.example.target for each in training]), initial.config
        if self.recipe.class_weights == "balanced":
            if config.head != "classifier":
                raise UserError("class_weights needs one class for each text, and these labels are lists or numbers.")
            # As in scikit-learn: rows / (classes x the class's rows), so that the mean weight is 1.
            counts = np.bincount(gold, minlength=len(config.labels))
            self.class_weights = (len(gold) / np.count_nonzero(counts) / np.maximum(counts, 1)).astype(np.float32)
        return self._standardized(initial, gold.astype(np.float64), stored) if config.head == "regression" else initial

    def _standardized(self, initial: InitialModel, targets: Float[np.ndarray, " N"], stored: StoredRun) -> InitialModel:
        """The head learns numbers of about 1, whatever their unit. One that is trained keeps its predictions."""
        old, read, asked = initial.config, initial.read, self.recipe.model
        assert read is not None
        mean, std = asked.target_mean, asked.target_std
        if not is_chosen(asked, "target_mean"):
            if not stored.is_new:
                mean = stored.identity.get("model.target_mean", mean)
            elif pooling_of(old) != "last":  # such a head exports with no bias
                mean = float(f"{targets.mean():.6g}")
        if not is_chosen(asked, "target_std"):
            measured = float(f"{np.sqrt(np.mean((targets - mean) ** 2)):.6g}") or 1.0
            std = measured if stored.is_new else stored.identity.get("model.target_std", std)

        def rescaled(dtype: str, mesh: Mesh | None, int8: bool = False) -> Params:
            return with_target_scale(read(dtype, mesh, int8), old, mean, std)[0]

        config = old.replace(target_mean=mean, target_std=std)
        return dataclasses.replace(initial, config=config, read=rescaled if self.had_number else read)

    def remark(self) -> str:
        return "labels are numbers" if self.config.head == "regression" else f"labels {listing(self.config.labels)}"

    def settings(self) -> dict[str, Any]:
        return {} if self.class_weights is None else {"class_weights": self.recipe.class_weights}

    def losses(self, logits: Float[Array, "B C"], batch: Any, config: Config) -> Float[Array, " B"]:
        if config.head == "classifier":
            losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["labels"])
            return losses if self.class_weights is None else losses * jnp.asarray(self.class_weights)[batch["labels"]]
        if config.head == "multilabel":
            return optax.sigmoid_binary_cross_entropy(logits, batch["labels"]).mean(-1)
        return ((logits[:, 0] - batch["labels"]) / config.target_std) ** 2

    def predicted_fields(self) -> list[str]:
        if self.config.head == "regression":
            is_reranker = len(self.config.labels) == 1 and self.details.get("reranker")
            return ["prediction", "probability"] if is_reranker else ["prediction"]
        return ["prediction", "probability" if self.config.head == "classifier" else "probabilities"]

    def predict(self, encoded: Encoded, logits: list[np.ndarray]) -> Sequence[Any]:
        config = self.config
        label = read_label(logits[0], config, is_log_odds=bool(self.details.get("reranker")))
        if config.head == "classifier":
            return label.label, short(label.probability)
        if config.head == "multilabel":
            return list(label.labels), {name: short(chance) for name, chance in label.probabilities.items()}
        numbers = [short(number) for number in label.logits.tolist()]
        if len(numbers) > 1:
            return [dict(zip(config.labels, numbers, strict=True))]
        return numbers if label.probability is None else [*numbers, short(label.probability)]

    def score(self, results: Iterable[Result]) -> dict[str, Any]:
        """The losses are those of transformers."""
        counts = {"texts": 0, "cut": 0}

        def pairs() -> Iterator[tuple[np.ndarray, np.ndarray]]:
            for encoded, (logits,) in results:
                counts["texts"] += 1
                counts["cut"] += encoded.is_cut
                yield logits.astype(np.float64), encoded.example.target

        score = {"classifier": _score_classes, "multilabel": _score_flags, "regression": _score_numbers}
        return score[self.config.head](pairs(), self.config.labels) | counts


def _label_fields(table: Table, labelled: bool) -> list[str]:
    """The label's field, or several with a 0 or a 1 for each label."""
    if typed := columns.typed_fields(table, "label_field", range(1, 2**20)):
        return typed
    if (field := columns.label_field(table, columns.LABELS)) is not None:
        return [field]
    if not labelled:
        return []
    values = {name: table.values(name) for name in table.names if not is_id(name)}
    flags = [name for name, own in values.items() if own and all(folded(str(value)) in FLAGS for value in own)]
    if len(flags) < 2:
        raise columns.no_field(table, "label", "label_field")
    warnings.warn(f"The labels of {table.path} are its columns of 0 and 1: {listing(flags)}.", stacklevel=1)
    return flags


def _label(record: Record, fields: list[str]) -> Label | None:
    if len(fields) == 1:
        value = structure(record.get(fields[0]))
        return label_texts(value, record.where) if isinstance(value, list) else label_text(value, record.where)
    flags: dict[str, bool] = {}
    for number, name in enumerate(fields):
        text = label_text(record.get(name), record.where)
        if text is None or tidy(text) == "-1":
            return None
        if folded(text) not in FLAGS:
            raise UserError(f"{record.where}: {name!r} is read as a label, so it must be 0 or 1. It is {quoted(text)}.")
        flags[numbered_name(name, number)] = bool(FLAGS[folded(text)])
    return flags


Pairs = Iterable[tuple[np.ndarray, np.ndarray]]  # each example's logits and its target


def _by_class(names: Sequence[str], counts: Iterable[Sequence[int]]) -> dict[str, dict[str, float]]:
    return {name: precision_recall_f1(*own) | {"count": own[2]} for name, own in zip(names, counts, strict=True)}


def _score_classes(pairs: Pairs, names: Sequence[str]) -> dict[str, Any]:
    confusion, classes = Confusion(), range(len(names))
    for logits, gold in pairs:
        confusion.add(logits[None], gold[None])
    seen = confusion.by_class()
    tables: dict[str, Any] = {"classes": _by_class(names, (seen.get(index, (0, 0, 0)) for index in classes))}
    if len(names) <= MOST_CONFUSED:
        tables["confusion"] = [[confusion.counts[gold, predicted] for predicted in classes] for gold in classes]
    return confusion.scores() | {"correct": confusion.correct} | tables


def _score_flags(pairs: Pairs, names: Sequence[str]) -> dict[str, Any]:
    """`f1` counts all labels together, as the micro average does."""
    counts, loss, exact, total = np.zeros((3, len(names)), int), 0.0, 0, 0
    for logits, gold in pairs:
        guessed, wanted = logits > 0, gold > 0
        counts += guessed & wanted, guessed, wanted
        loss += float(np.mean(np.logaddexp(0, logits) - logits * gold))
        exact, total = exact + np.array_equal(guessed, wanted), total + 1
    scores = {"loss": loss / total, "accuracy": exact / total, "f1": precision_recall_f1(*counts.sum(1).tolist())["f1"]}
    return scores | {"classes": _by_class(names, counts.T.tolist())}


def _score_numbers(pairs: Pairs, names: Sequence[str]) -> dict[str, Any]:
    both = array.array("d", (float(number) for logits, gold in pairs for number in (logits[0], gold)))
    predicted, gold = np.reshape(both, (-1, 2)).T
    loss = float(np.mean((predicted - gold) ** 2))
    scores = {"loss": loss, "mae": float(abs(predicted - gold).mean()), "rmse": loss**0.5}
    return scores | {"pearson": pearson(predicted, gold), "spearman": spearman(predicted, gold)}
