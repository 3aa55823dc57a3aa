"""A tag for each word. It is learnt at the word's first token, which is where `tag` and `eval` read it."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, Int

from train.data.tasks import measures
from train.data.tasks.judging import judge_tags
from train.data.tasks.names import folded, listing
from train.data.tasks.tagged import Tagged, encode_tags, find_tags, read_tagged
from train.objectives.task import HeadTask
from train.objectives.task_rows import TokenRows, Windowed, encode_sides
from train.start.examples import ExampleData, padded, split_records
from train.start.feed import Batch
from train.start.model import InitialModel
from transformer.config import Config
from transformer.inference.entities import CONTINUING, OPEN, PREFIXED, logits_by_word
from transformer.storage.run_folder import RunFolder
from transformer.text.tasks import TaskEncoder, Window


@dataclass(frozen=True)
class TaggedRows:
    """`labels` has an entry for each token, and -1 where nothing is learnt."""

    inputs: TokenRows
    labels: Sequence[np.ndarray]

    @property
    def lengths(self) -> Int[np.ndarray, " N"]:
        return self.inputs.lengths

    def batch(self, index: Int[np.ndarray, " B"], width: int) -> Batch:
        return self.inputs.batch(index, width) | {"labels": padded(self.labels, index, width, fill=-1)}


class Tag(HeadTask):
    def open(self, initial: InitialModel, folder: RunFolder | None) -> tuple[ExampleData, InitialModel]:
        records, given = self.read(initial, functools.partial(read_tagged, label_field=self.recipe.label_field))
        self.asked_head(["tagger"])
        chosen = self._choose_tags(records[:given], initial.config)
        initial = self.with_head(initial, "tagger", chosen)
        self.names = initial.config.labels
        places = np.array([self.names.index(name) for name in chosen], np.int32)  # a head that stays has its own order
        self.gold = [places[tags] for tags in encode_tags(records, chosen)]
        self.best_by = "f1" if measures.has_entities(self.names) else "accuracy"

        # Each sentence counts as its rarest tag, so that a rare one is both learnt and validated.
        counts = np.bincount(np.concatenate(self.gold))
        rarest = [int(tags[counts[tags].argmin()]) for tags in self.gold]
        split = split_records(self.recipe, [" ".join(record.words) for record in records], given, rarest, folder)

        def encode(encoder: TaskEncoder, numbers: list[int]) -> list[list[Window]]:
            return encoder.words([records[number].words for number in numbers])

        self.read_in = read_in = Windowed(encode_sides(initial, split, encode))
        later = later_tags(self.names)
        owned = zip(read_in.windows, read_in.owners, strict=True)
        labels = [token_tags(window, self.gold[owner], later) for window, owner in owned]
        examples = TaggedRows(read_in.inputs(initial.config), labels)
        identity = self.identity([(each.words, tags) for each, tags in zip(records, self.gold, strict=True)], given)
        remark = f"tags {listing(self.names)}"
        data = ExampleData(self.name, examples, split, self.recipe.batch_size, identity, read_in.owners, remark)
        return data, initial

    def _choose_tags(self, records: Sequence[Tagged], config: Config) -> tuple[str, ...]:
        """Those that the user named, or else the model's if it has all that the data uses, or else the data's."""
        found = find_tags(records)
        if self.recipe.model.labels:
            return self.recipe.model.labels
        used = {folded(tag) for record in records for tag in record.tags}
        if config.head == "tagger" and used <= set(map(folded, config.labels)):
            return config.labels
        return found

    def counted(self, batch: Any) -> Bool[Array, "..."]:
        return jnp.asarray(batch["labels"]) >= 0

    def losses(self, logits: Float[Array, "B T C"], batch: Any, config: Config) -> Float[Array, "B T"]:
        return optax.softmax_cross_entropy_with_integer_labels(logits, jnp.maximum(batch["labels"], 0))

    def judge(self, predictions: dict[int, Any]) -> dict[str, float]:
        by_record = self.read_in.logits_by_record(predictions)
        logits = [
            logits_by_word(len(self.gold[record]), self.read_in.by_record[record], own, self.names)
            for record, own in by_record.items()
        ]
        return judge_tags(self.names, logits, [self.gold[record] for record in by_record])


def later_tags(names: Sequence[str]) -> Int[np.ndarray, " C"]:
    """For each tag, that of its word's later pieces, such as the "S" of "U.S.". Running text makes words of them.

    It is -1 where none would be right: after a tag that closes an entity, as in BIOES.
    """
    later = []
    for name in names:
        prefixed = PREFIXED.fullmatch(name)
        if prefixed is None and name not in OPEN:
            later.append(names.index(name))
            continue
        inside = CONTINUING[0] + name[1:]
        later.append(names.index(inside) if name[0] in OPEN and inside in names else -1)
    return np.array(later, np.int32)


def token_tags(window: Window, tags: Int[np.ndarray, " W"], later: Int[np.ndarray, " C"]) -> Int[np.ndarray, " T"]:
    assert window.words is not None
    assert window.inner is not None
    of_pieces = np.where(window.inner >= 0, later[tags[window.inner]], -1)
    return np.where(window.words >= 0, tags[window.words], of_pieces)
