"""Dataset: a run's batches. Each is a pure function of the seed and the step, so resuming needs no iterator state."""

import abc
import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Int

from train.data import mixture
from train.data.packing import PairRows
from train.data.windows import Rows, Windows, scramble
from train.devices.layout import Layout
from transformer.plurals import counted

Batch = dict[str, np.ndarray]
MakeBatch = Callable[[Rows, np.ndarray], Batch]  # from windows, and random bits for each
SOURCE = "mixture_source"  # in a validation batch: the number of the one source that all its rows are from


class Dataset(abc.ABC):
    """Batches are trees of NumPy arrays, each with a leading axis of rows."""

    identity: Mapping[str, Any]  # JSON values that tell this data from other data; a run resumes only on the same
    summary: str | None  # a line for the terminal
    train_rows: int  # how many rows of batches make one pass over the data
    val_rows: int  # how many validation rows a `limit` chooses among

    @abc.abstractmethod
    def rows(self, seed: int, batch_size: int, step: int, rows: Int[np.ndarray, " N"]) -> Any:
        """These rows of this step's batch. Row -1 is a filler, which counts for nothing."""

    @abc.abstractmethod
    def validation(self, layout: Layout, limit: int | None = None) -> Iterator[Any]:
        """Batches of shape [1, rows, ...] on the devices: every row, or about `limit` that are always the same."""

    @property
    def example(self) -> Any:
        """Any batch. It shows which masks the attention kernel will meet."""
        return self.rows(0, 1, 0, np.zeros(1, int))

    @property
    def rows_to_read_all(self) -> int:
        return self.train_rows

    def epochs(self, draws: int) -> dict[str, float]:
        """How often each source of a mixture has been read, after so many rows in all."""
        return {}

    def describe_sources(self, draws: int) -> Iterator[str]:
        """A line for each source of a mixture, in a run that draws so many rows in all."""
        return iter(())


def _draws(batch_size: int, step: int, rows: Int[np.ndarray, " N"]) -> Int[np.ndarray, " N"]:
    return np.where(rows < 0, -1, step * batch_size + rows)


def _evenly_spaced(total: int, limit: int | None, layout: Layout) -> Iterator[Int[np.ndarray, "1 M"]]:
    """The numbers of all rows, or of `limit` of them, a micro-batch at a time. The last is filled with -1."""
    count, width = min(total, limit or total), layout.rows.shape[1]
    for first in range(0, count, width):
        places = np.arange(first, first + width)[None]
        yield np.where(places < count, places * total // count, -1)


@dataclass
class WindowDataset(Dataset):
    """Windows of one corpus, or of a mixture of several, each with its share of the rows."""

    names: Sequence[str]
    shares: Sequence[float]  # none, if it is no mixture
    train: Sequence[Windows]
    val: Mapping[int | None, Windows]  # by the number of its source; None: a set for the whole run
    make_batch: MakeBatch
    vocab_size: int
    identity: Mapping[str, Any]

    def __post_init__(self) -> None:
        read = [windows for windows, share in zip(self.train, self.shares or [1], strict=True) if share]
        self.train_rows = sum(windows.in_epoch for windows in read)
        self.val_rows = sum(windows.count for windows in self.val.values())
        self._has_documents = any(windows.tokens.starts is not None for windows in self.train)
        held_out = _size(self.val[None]) if None in self.val else 0
        if self.shares:
            sizes = "a mixture" + (f"; {held_out:,} tokens to validate" if held_out else "")
        else:
            sizes = f"{self.names[0]}; {_size(self.train[0]):,} tokens to train, {held_out:,} to validate"
        self.summary = f"{sizes}; vocabulary {self.vocab_size:,}"

    @property
    def rows_to_read_all(self) -> int:
        """A source lags its share by fewer rows than there are sources."""
        read = [(windows, share) for windows, share in zip(self.train, self.shares, strict=False) if share]
        needed = (math.ceil((windows.in_epoch + len(self.shares)) / share) for windows, share in read)
        return max(needed, default=self.train_rows)

    def epochs(self, draws: int) -> dict[str, float]:
        if not self.shares:
            return {}
        (counts,) = mixture.counts_before(self.shares, np.array([draws])).tolist()
        return {name: n / windows.in_epoch for name, n, windows in zip(self.names, counts, self.train, strict=True)}

    def describe_sources(self, draws: int) -> Iterator[str]:
        for source, (name, epochs) in enumerate(self.epochs(draws).items()):
            sizes = f"{_size(self.train[source]):,} tokens to train"
            if source in self.val:
                sizes += f", {_size(self.val[source]):,} to validate"
            yield f"{name}: {100 * self.shares[source]:.3g}% of the rows; {sizes}; {epochs:,.2f} epochs by the end"

    def rows(self, seed: int, batch_size: int, step: int, rows: Int[np.ndarray, " N"]) -> Batch:
        draws = _draws(batch_size, step, rows)
        if len(self.train) == 1:
            return self._batch(self.train[0], self.train[0].shuffled(seed, draws), scramble(seed, draws, 1))
        sources, own_draws = mixture.locate(self.shares, np.maximum(draws, 0))
        own_draws[draws < 0] = -1
        whole: Batch = {}
        for source in np.unique(sources).tolist():
            chosen, windows = sources == source, self.train[source]
            own_seed = seed + (source << 32)  # or sources of one size would be read in one order
            part = self._batch(windows, windows.shuffled(own_seed, own_draws[chosen]), scramble(seed, draws[chosen], 1))
            for name, x in part.items():
                whole.setdefault(name, np.empty((len(rows), *x.shape[1:]), x.dtype))[chosen] = x
        return whole

    def validation(self, layout: Layout, limit: int | None = None) -> Iterator[Any]:
        """One source after the other. They share a `limit` equally, so that a rare one is measured as well."""
        limits = mixture.even_parts([windows.count for windows in self.val.values()], limit or self.val_rows)
        for (source, windows), own_limit in zip(self.val.items(), limits, strict=True):
            for index in _evenly_spaced(windows.count, own_limit, layout):
                yield layout.place(lambda rows, source=source: self._val_batch(source, rows), index)  # type: ignore[misc]

    def _val_batch(self, source: int | None, rows: Int[np.ndarray, " N"]) -> Batch:
        windows = self.val[source]
        batch = self._batch(windows, windows.in_order(rows), scramble(rows))
        return batch if source is None else batch | {SOURCE: np.full(len(rows), source, np.int32)}

    def _batch(self, windows: Windows, rows: Rows, keys: np.ndarray) -> Batch:
        windows.tokens.check_ids(self.vocab_size, rows.ids)
        if rows.documents is None and self._has_documents:
            # One batch holds rows of any source, so a corpus of one document numbers it too.
            rows = dataclasses.replace(rows, documents=np.where(rows.real, 0, windows.width))
        return self.make_batch(rows, keys)


def _size(windows: Windows) -> int:
    return windows.stop - windows.start


class PairDataset(Dataset):
    """Rows of packed pairs."""

    def __init__(
        self, name: str, train: PairRows, val: PairRows | None, vocab_size: int, identity: Mapping[str, Any]
    ) -> None:
        self.train, self.val, self.identity = train, val, identity
        self.train_rows, self.val_rows = train.count, 0 if val is None else val.count
        sizes = (
            f"{counted(len(train.pairs), '{} pairs')} to train, {0 if val is None else len(val.pairs):,} to validate"
        )
        widths = f"{train.widths[0]} + {train.widths[1]} tokens"
        rows = f"{counted(train.count, '{} rows')} of {widths}, {train.padding:.1%} padding"
        self.summary = f"{name}; {sizes}; {rows}; vocabulary {vocab_size:,}"

    def rows(self, seed: int, batch_size: int, step: int, rows: Int[np.ndarray, " N"]) -> Batch:
        return self.train.shuffled(seed, _draws(batch_size, step, rows))

    def validation(self, layout: Layout, limit: int | None = None) -> Iterator[Any]:
        if self.val is not None:
            for index in _evenly_spaced(self.val.count, limit, layout):
                yield layout.place(self.val.in_order, index)
