"""From a recipe's pairs to a tokenizer and batches."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Int, UInt64

from train.data.equal_records import find_shared, id_hashes, regroup
from train.data.packing import PairRows, row_widths
from train.data.pair_tokens import PairTokens, end_token, tokenize_pairs
from train.data.pairs import open_recipe_pairs
from train.devices.layout import Layout
from train.recipe.schema import Recipe
from train.start.feed import Batch, data_identity, evenly_spaced, with_tokenizer
from train.start.model import InitialModel
from train.start.stored import Settled, settled_in
from transformer.config import Config
from transformer.errors import UserError
from transformer.storage.run_folder import RunFolder
from transformer.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class PairCorpus:
    """A recipe's pairs, as batches."""

    name: str
    train: PairRows
    val: PairRows | None
    vocab_size: int
    identity: dict[str, str | None]

    @property
    def summary(self) -> str:
        held_out = 0 if self.val is None else len(self.val.pairs)
        sizes = f"{len(self.train.pairs):,} pairs to train, {held_out:,} to validate"
        source, target = self.train.widths
        rows = f"{self.train.count:,} rows of {source} + {target} tokens, {self.train.padding:.1%} padding"
        return f"{self.name}; {sizes}; {rows}; vocabulary {self.vocab_size:,}"

    @property
    def example(self) -> Batch:
        return self.rows(0, 1, 0, np.zeros(1, int))

    @property
    def train_rows(self) -> int:
        return self.train.count

    @property
    def val_rows(self) -> int:
        return 0 if self.val is None else self.val.count

    def rows(self, seed: int, batch_size: int, step: int, rows: Int[np.ndarray, " N"]) -> Batch:
        return self.train.shuffled(seed, np.where(rows < 0, -1, step * batch_size + rows))

    def validation(self, layout: Layout, limit: int | None = None) -> Iterator[Any]:
        if self.val is not None:
            for index in evenly_spaced(self.val.count, limit, layout):
                yield layout.place(self.val.in_order, index)


def start_token(config: Config, tokenizer: Tokenizer) -> int:
    """A model that names none begins with its end token, as BART does."""
    return end_token(tokenizer) if config.start_token is None else config.start_token


def check_vocabulary(pairs: PairTokens, config: Config) -> None:
    """A model's own tokenizer may have more tokens than its table has rows."""
    largest = int(max(pairs.sources.ids.max(initial=0), pairs.targets.ids.max()))
    if largest >= (config.vocab_size or 0):
        raise UserError(f"The pairs hold the token id {largest}, outside the vocabulary of {config.vocab_size}.")


def _hashes(pairs: PairTokens) -> UInt64[np.ndarray, " N"]:
    """Equal for pairs that belong on one side: the references of one source give each other away."""
    return id_hashes(map(pairs.sources.text, range(len(pairs))))


def _without_shared(train: PairTokens, val: PairTokens, name: str, settled: Settled) -> PairTokens:
    is_shared = find_shared(_hashes(train), _hashes(val), name, settled.is_new)
    return train.take(np.flatnonzero(~is_shared))


def _split(pairs: PairTokens, fraction: float, settled: Settled) -> list[PairTokens]:
    """The pairs that train, and any that validate."""
    cut = max(1, int(len(pairs) * (1 - fraction)))
    if settled.keeps_records_apart and cut < len(pairs):
        order, cut = regroup(_hashes(pairs), np.ones(len(pairs), np.int64), cut)
        pairs = pairs.take(order)
    return [pairs] if cut == len(pairs) else [pairs.part(0, cut), pairs.part(cut, len(pairs))]


def open_pairs(recipe: Recipe, initial: InitialModel, folder: RunFolder | None) -> tuple[PairCorpus, InitialModel]:
    """The data, and `initial` with its tokenizer, its start token and the widths of a row."""
    sources = open_recipe_pairs(recipe)
    initial = with_tokenizer(initial, recipe, sources, folder)
    tokenizer = initial.tokenizer
    if tokenizer is None:
        raise UserError(f"{recipe.init} has no tokenizer to read {sources[0].name} with.")
    start = start_token(initial.config, tokenizer)
    config = initial.config.replace(start_token=start)

    sets = [tokenize_pairs(source, tokenizer, initial.limit) for source in sources]
    for pairs in sets:
        check_vocabulary(pairs, config)
        initial = initial.fitted(int(max(pairs.sources.lengths.max(), pairs.targets.lengths.max())))
    settled = settled_in(folder)
    identity = data_identity([pairs.describe() for pairs in sets], tokenizer, settled.is_new)
    if not recipe.val_data:
        sets = _split(sets[0], recipe.val_fraction, settled)
    elif settled.keeps_records_apart and identity["data"] != identity["val_data"]:
        sets[0] = _without_shared(sets[0], sets[1], sources[0].name, settled)
    widths = row_widths(sets, initial.length)
    identity["source window"] = str(widths[0])
    train, *val = (PairRows(pairs, widths, start) for pairs in sets)
    corpus = PairCorpus(sources[0].name, train, val[0] if val else None, config.vocab_size or 0, identity)
    return corpus, dataclasses.replace(initial, config=config, source_length=widths[0], length=widths[1])
