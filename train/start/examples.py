"""Examples that are held in memory, one to a row, as a run's batches."""

import functools
import hashlib
import json
import math
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
from jaxtyping import Int

from train.data import buckets
from train.data.equal_records import find_shared, warn_none_held_out
from train.data.held_out import choose_held_out, fair_order, numbered, text_hashes
from train.data.windows import scramble
from train.devices.layout import Layout, batch_ways
from train.recipe.schema import Recipe
from train.start.feed import Batch
from train.start.stored import settled_in
from transformer.storage.run_folder import RunFolder

FORWARD_SAVING = 30_000  # tokens that another width must spare in validation, which is cheap and rare
VALIDATION_TOKENS = 2**14  # a batch that is wider than this has fewer rows


class Examples(Protocol):
    """Rows of tokens with their labels: those of the training data, and then those of any `val_data`."""

    @property
    def lengths(self) -> Int[np.ndarray, " N"]:
        """The width that each needs."""

    def batch(self, index: Int[np.ndarray, " B"], width: int) -> Batch:
        """These examples, padded. Number -1 is a filler, which must count for nothing."""


def padded(rows: Sequence[Any], index: Int[np.ndarray, " B"], width: int, fill: int = 0) -> Int[np.ndarray, "B T"]:
    """These rows of whole numbers, padded on the right. A filler is all padding."""
    table = np.full((len(index), width), fill, np.int32)
    for place in np.flatnonzero(index >= 0):
        row = rows[index[place]]
        table[place, : len(row)] = row
    return table


def fingerprint(records: Iterable[Any]) -> str:
    """A hash of JSON values and arrays, for a run's identity."""
    digest, count = hashlib.sha256(), 0
    for record in records:
        digest.update(json.dumps(record, default=lambda array: array.tolist()).encode())
        count += 1
    return f"{count:,} records, hash {digest.hexdigest()[:16]}"


@dataclass(frozen=True)
class Split:
    """Records by number. Any first few of `val` are a fair sample of it."""

    train: Int[np.ndarray, " N"]
    val: Int[np.ndarray, " M"]
    shared: Int[np.ndarray, " S"] = field(default_factory=lambda: np.zeros(0, np.int64))  # left out: `val` has them

    @property
    def not_val(self) -> Int[np.ndarray, " R"]:
        return np.union1d(self.train, self.shared)


def split_records(
    recipe: Recipe,
    texts: Sequence[str],
    given: int,
    kinds: Sequence[Hashable] | None = None,
    folder: RunFolder | None = None,
    whole: Sequence[str] | None = None,
) -> Split:
    """The first `given` records are from `data`, and any others from `val_data`. `folder` may hold a run to resume.

    Records with equal `texts` fall on one side. `kinds`, such as classes, are held out in proportion. A record that
    `val_data` has too does not train: where `texts` are only a part of the records, `whole` tells which those are.
    """
    hashes = text_hashes(texts)
    numbers = np.zeros(len(texts), np.int64) if kinds is None else numbered(kinds)
    shared = np.zeros(0, np.int64)
    if recipe.val_data:
        is_held = np.arange(len(texts)) >= given
        settled = settled_in(folder)
        if settled.keeps_records_apart:
            own = hashes if whole is None else text_hashes(whole)
            shared = np.flatnonzero(find_shared(own[:given], own[given:], ", ".join(recipe.data), settled.is_new))
    else:
        is_held = choose_held_out(hashes, numbers, recipe.val_fraction)
        if recipe.val_fraction and not is_held.any():
            warn_none_held_out()
    train, val = np.setdiff1d(np.flatnonzero(~is_held), shared), np.flatnonzero(is_held)
    return Split(train, val[fair_order(scramble(hashes[val], val), numbers[val])], shared)


class ExampleData:
    """Batches of examples of about one length. An epoch has each example once.

    `owners` gives each example's record, in rising order, where a record may make several examples or none.
    """

    def __init__(
        self,
        name: str,
        examples: Examples,
        split: Split,
        batch_size: int,
        identity: Mapping[str, Any],
        owners: Int[np.ndarray, " N"] | None = None,
        remark: str | None = None,
    ) -> None:
        self.name, self.examples, self.split, self.identity, self.remark = name, examples, split, identity, remark
        self.lengths = np.maximum(examples.lengths, 1)
        self.owners = np.arange(len(self.lengths)) if owners is None else owners
        self.train, self.val = self._examples_of(split.train), self._examples_of(split.val)
        self.epoch_steps = math.ceil(len(self.train) / batch_size)
        self.train_rows, self.val_rows = self.epoch_steps * batch_size, len(self.val)
        self._epoch = functools.lru_cache(2)(self._plan_epoch)
        longest = buckets.longest_of(self._epoch(0, batch_size, 0), self.lengths)
        self.widths = buckets.choose_widths(longest, batch_size, int(longest.max()))

    def _examples_of(self, records: Int[np.ndarray, " R"]) -> Int[np.ndarray, " E"]:
        first, last = (np.searchsorted(self.owners, records, side) for side in ("left", "right"))
        counts = last - first
        return np.arange(counts.sum()) + np.repeat(first - (counts.cumsum() - counts), counts)

    def _plan_epoch(self, seed: int, batch_size: int, epoch: int) -> Int[np.ndarray, "S B"]:
        places = buckets.epoch_batches(self.lengths[self.train], batch_size, seed, epoch)
        return np.where(places < 0, -1, self.train[places])

    @property
    def summary(self) -> str:
        sizes = f"{len(self.split.train):,} examples to train, {len(self.split.val):,} to validate"
        widths = f"padded to {', '.join(map(str, self.widths))} tokens"
        return "; ".join(part for part in (self.name, sizes, self.remark, widths) if part)

    @property
    def example(self) -> Batch:
        return self.examples.batch(self.train[:1], self.widths[-1])

    def rows(self, seed: int, batch_size: int, step: int, rows: Int[np.ndarray, " N"]) -> Batch:
        """The width is that of the whole batch, whichever rows are asked for."""
        epoch, place = divmod(step, math.ceil(len(self.train) / batch_size))
        chosen = self._epoch(seed, batch_size, epoch)[place]
        width = buckets.width_for(self.lengths[chosen[chosen >= 0]].max(), self.widths)
        return self.examples.batch(np.where(rows < 0, -1, chosen[rows]), width)

    def validation(self, layout: Layout, limit: int | None = None) -> Iterator[Any]:
        """Batches also hold each row's number, as `example`. A record's examples are all read, or none."""
        if not len(self.val):
            return
        rows = layout.rows.shape[1]
        longest = buckets.longest_of(self._by_length(self.val, rows), self.lengths)
        widths = buckets.choose_widths(longest, rows, int(longest.max()), FORWARD_SAVING)
        chosen = self.val[np.isin(self.owners[self.val], self.owners[self.val[:limit]])]
        ways = batch_ways(layout.mesh)
        for index in self._by_length(chosen, rows):
            width = buckets.width_for(self.lengths[index[index >= 0]].max(), widths)
            # Validation cuts no text sooner than the model must, so it may be far wider than training.
            room = max(VALIDATION_TOKENS * ways, rows * self.widths[-1]) // width
            size = min(rows, max(1, room // ways) * ways)
            for part in np.pad(index, (0, -rows % size), constant_values=-1).reshape(-1, 1, size):
                if part.max() >= 0:
                    yield layout.place(functools.partial(self._numbered_batch, width=width), part)

    def _by_length(self, index: Int[np.ndarray, " E"], rows: int) -> Int[np.ndarray, "S B"]:
        longest_first = index[np.argsort(-self.lengths[index], kind="stable")]
        return np.pad(longest_first, (0, -len(index) % rows), constant_values=-1).reshape(-1, rows)

    def _numbered_batch(self, index: Int[np.ndarray, " B"], width: int) -> Batch:
        return self.examples.batch(index, width) | {"example": index.astype(np.int32)}
