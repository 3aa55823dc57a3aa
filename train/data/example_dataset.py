"""Examples that are held in memory, as a run's batches."""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Int

from train.data import length_buckets as buckets
from train.data.datasets import Batch, Dataset
from train.data.split import Split
from train.devices.layout import Layout, batch_ways
from transformer.plurals import counted

FORWARD_SAVING = 30_000  # tokens that another width must spare in validation, which is cheap and rare
VALIDATION_TOKENS = 2**14  # a batch that is wider than this has fewer rows
Row = dict[str, np.ndarray]  # one row of a batch, without padding


class Rows:
    """`fills` gives the padding of each array. Those in `per_token` have the tokens as their last axis."""

    def __init__(self, rows: Sequence[Row], fills: Mapping[str, int], per_token: Sequence[str]) -> None:
        self.rows, self.fills, self.per_token = rows, fills, per_token
        self.lengths = np.array([max(1, row["tokens"].shape[-1]) for row in rows], np.int64)
        self.like = {name: array for row in rows for name, array in row.items()}

    def batch(self, index: Int[np.ndarray, " B"], width: int) -> Batch:
        """These rows, padded on the right. Number -1 is a filler, which is all padding."""
        batch = {}
        for name, like in self.like.items():
            shape = (*like.shape[:-1], width) if name in self.per_token else like.shape
            batch[name] = np.full((len(index), *shape), self.fills.get(name, 0), like.dtype)
        for place in np.flatnonzero(index >= 0):
            for name, array in self.rows[index[place]].items():
                batch[name][place, ...][tuple(map(slice, array.shape))] = array
        return batch


class ExampleDataset(Dataset):
    """Batches of rows of about one length. An epoch has each row once.

    `owners` gives each row's example, in rising order, since a long example may be read in several rows.
    """

    def __init__(
        self,
        name: str,
        examples: Rows,
        owners: Int[np.ndarray, " N"],
        split: Split,
        batch_size: int,
        identity: Mapping[str, Any],
        remark: str | None,
    ) -> None:
        self.examples, self.lengths, self.owners, self.identity = examples, examples.lengths, owners, identity
        self.train, self.val = self._rows_of(split.train), self._rows_of(split.val)
        self.epoch_steps = math.ceil(len(self.train) / batch_size)
        self.train_rows, self.val_rows = self.epoch_steps * batch_size, len(self.val)
        self._epoch = functools.lru_cache(2)(self._plan_epoch)
        longest = buckets.longest_of(self._epoch(0, batch_size, 0), self.lengths)
        self.widths = buckets.choose_widths(longest, batch_size, int(longest.max()))
        sizes = f"{counted(len(split.train), '{} examples')} to train, {len(split.val):,} to validate"
        widths = f"examples are padded to {' or '.join(map(str, self.widths))} tokens"
        self.summary = "; ".join(part for part in (name, sizes, remark, widths) if part)

    def _rows_of(self, records: Int[np.ndarray, " R"]) -> Int[np.ndarray, " E"]:
        first, last = (np.searchsorted(self.owners, records, side) for side in ("left", "right"))
        counts = last - first
        return np.arange(counts.sum()) + np.repeat(first - (counts.cumsum() - counts), counts)

    def _plan_epoch(self, seed: int, batch_size: int, epoch: int) -> Int[np.ndarray, "S B"]:
        places = buckets.epoch_batches(self.lengths[self.train], batch_size, seed, epoch)
        return np.where(places < 0, -1, self.train[places])

    @property
    def example(self) -> Batch:
        return self.examples.batch(self.train[:1], self.widths[-1])

    def chosen(self, seed: int, batch_size: int, step: int) -> Int[np.ndarray, " B"]:
        """The numbers of this step's rows, and -1 for a filler."""
        epoch, place = divmod(step, math.ceil(len(self.train) / batch_size))
        return self._epoch(seed, batch_size, epoch)[place]

    def rows(self, seed: int, batch_size: int, step: int, rows: Int[np.ndarray, " N"]) -> Batch:
        """The width is that of the whole batch, whichever rows are asked for."""
        chosen = self.chosen(seed, batch_size, step)
        width = buckets.width_for(self.lengths[chosen[chosen >= 0]].max(), self.widths)
        return self.examples.batch(np.where(rows < 0, -1, chosen[rows]), width)

    def validation(self, layout: Layout, limit: int | None = None) -> Iterator[Any]:
        """Batches also hold each row's number, as `example`. An example's rows are all read, or none."""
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
