"""Several corpora as one run's data, each with its share of the rows."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Int

from train.data import mixing
from train.data.equal_records import report_all_shared
from train.data.shards import Tokens
from train.data.windows import Rows, Windows, scramble, split
from train.devices.layout import Layout
from train.recipe.schema import Recipe
from train.start.feed import (
    Batch,
    MakeBatch,
    describe_vocabulary,
    evenly_spaced,
    suited_to,
    training_parts,
    with_tokenizer,
)
from train.start.mixed_sources import MixedSources
from train.start.model import InitialModel
from train.start.stored import settled_in
from transformer.storage.run_folder import RunFolder
from transformer.text.tokenizer import Tokenizer

SOURCE = "mixture_source"  # in a validation batch: the number of the one source that all its rows are from


@dataclass(frozen=True)
class Mixture:
    names: Sequence[str]
    shares: Sequence[float]
    train: Sequence[Windows]
    val: Mapping[int | None, Windows]  # by the number of its source; None: a set for the whole run
    make_batch: MakeBatch
    vocab_size: int
    identity: dict[str, Any]

    @property
    def summary(self) -> str:
        validating = f"; {_size(self.val[None]):,} tokens to validate" if None in self.val else ""
        return f"a mixture{validating}; vocabulary {self.vocab_size:,}"

    def describe_sources(self, draws: int) -> Iterator[str]:
        """A line for each, in a run that draws so many rows in all."""
        for source, (name, epochs) in enumerate(self.epochs(draws).items()):
            sizes = f"{_size(self.train[source]):,} tokens to train"
            if source in self.val:
                sizes += f", {_size(self.val[source]):,} to validate"
            yield f"{name}: {100 * self.shares[source]:.3g}% of the rows; {sizes}; {epochs:,.2f} epochs by the end"

    def epochs(self, draws: int) -> dict[str, float]:
        """How often each source has been read, after so many rows in all."""
        (counts,) = mixing.counts_before(self.shares, np.array([draws])).tolist()
        return {name: n / windows.in_epoch for name, n, windows in zip(self.names, counts, self.train, strict=True)}

    @property
    def example(self) -> Batch:
        return self.rows(0, 1, 0, np.zeros(1, int))

    @property
    def train_rows(self) -> int:
        return sum(windows.in_epoch for windows, share in zip(self.train, self.shares, strict=True) if share)

    @property
    def rows_to_read_all(self) -> int:
        """After so many, every source with a share has been read whole. A source lags its share by under `slack`."""
        slack = len(self.shares)
        read = zip(self.train, self.shares, strict=True)
        return max(math.ceil((windows.in_epoch + slack) / share) for windows, share in read if share)

    @property
    def val_rows(self) -> int:
        return sum(windows.count for windows in self.val.values())

    def rows(self, seed: int, batch_size: int, step: int, rows: Int[np.ndarray, " N"]) -> Batch:
        """These rows of this step's batch."""
        draws = np.where(rows < 0, -1, step * batch_size + rows)
        sources, own_draws = mixing.locate(self.shares, np.maximum(draws, 0))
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
        limits = mixing.even_parts([windows.count for windows in self.val.values()], limit or self.val_rows)
        for (source, windows), own_limit in zip(self.val.items(), limits, strict=True):
            for index in evenly_spaced(windows.count, own_limit, layout):
                yield layout.place(lambda rows, source=source: self._val_batch(source, rows), index)  # type: ignore[misc]

    def _val_batch(self, source: int | None, rows: Int[np.ndarray, " N"]) -> Batch:
        windows = self.val[source]
        batch = self._batch(windows, windows.in_order(rows), scramble(rows))
        return batch if source is None else batch | {SOURCE: np.full(len(rows), source, np.int32)}

    def _batch(self, windows: Windows, rows: Rows, keys: np.ndarray) -> Batch:
        windows.tokens.check_ids(self.vocab_size, rows.ids)
        if rows.documents is None and any(other.tokens.starts is not None for other in self.train):
            # One batch holds rows of any source, so a corpus of one document numbers it too.
            rows = dataclasses.replace(rows, documents=np.where(rows.real, 0, windows.width))
        return self.make_batch(rows, keys)


def _size(windows: Windows) -> int:
    return windows.stop - windows.start


def open_mixture(
    recipe: Recipe,
    initial: InitialModel,
    folder: RunFolder | None,
    overlap: int,
    batch_maker: Callable[[Tokenizer | None], MakeBatch],
) -> tuple[Mixture, InitialModel]:
    """As `open_corpus`, for a recipe with `mix`."""
    sources = MixedSources(recipe)
    initial = with_tokenizer(initial, recipe, sources.for_tokenizer(), folder)
    vocab_size = initial.config.vocab_size or 0
    make_batch = batch_maker(initial.tokenizer)
    is_new = settled_in(folder).is_new
    train = [source.tokens(initial.tokenizer, is_new) for source in sources.train]
    val = [source.tokens(initial.tokenizer, is_new) for source in sources.val]
    for tokens in train + val:
        tokens.check_ids(vocab_size)
    shares = mixing.shares_of(recipe.mix)
    unread = [tokens for tokens, share in zip(train, shares, strict=True) if not share]
    initial = suited_to(initial, list(itertools.compress(train, shares)), unread + val)
    parts = training_parts(train, val, recipe, initial, folder)
    training, validation = _split_each(parts, val, initial.length, overlap)
    identity = _identity(train, val, shares, initial.tokenizer, is_new)
    return Mixture(sources.names, shares, training, validation, make_batch, vocab_size, identity), initial


def _split_each(
    train: Sequence[tuple[Tokens, int]], val: Sequence[Tokens], length: int, overlap: int
) -> tuple[list[Windows], dict[int | None, Windows]]:
    """The end of each source validates, or a set of its own, or else one set for all."""
    is_common = 0 < len(val) < len(train)
    training: list[Windows] = []
    validation: dict[int | None, Windows] = {}
    for source, (tokens, cut) in enumerate(train):
        own_val = val[source] if source < len(val) else None
        windows, held_out = split(tokens, own_val, cut, length, overlap)
        training.append(windows)
        if held_out is not None:
            validation[None if is_common else source] = held_out
    return training, validation


def _identity(
    train: Sequence[Tokens], val: Sequence[Tokens], shares: Sequence[float], tokenizer: Tokenizer | None, is_new: bool
) -> dict[str, Any]:
    data, val_data = [tokens.describe() for tokens in train], [tokens.describe() for tokens in val]
    for tokens, described, share in zip(train, data, shares, strict=True):
        if share and described in val_data:
            report_all_shared(tokens.source, is_new)
    return {
        "data": data,
        "mix": list(shares),
        "val_data": val_data[0] if len(val_data) == 1 else val_data or None,
        "tokenizer": describe_vocabulary(tokenizer),
    }
