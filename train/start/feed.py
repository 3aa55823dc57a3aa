"""From a recipe's data to a tokenizer and batches. Mistakes surface here, before compiling."""

import dataclasses
import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Int

from train.data.chat_spans import longest_example
from train.data.corpus import Source, choose_tokenizer, open_sources
from train.data.equal_records import keep_documents_apart, report_all_shared
from train.data.records import reading_of
from train.data.shards import Tokens
from train.data.vocabulary import KINDS
from train.data.windows import Rows, Windows, scramble, split, usual_cut
from train.devices.layout import Layout
from train.recipe.schema import Recipe, given_keys
from train.start.model import InitialModel
from train.start.stored import settled_in
from transformer.config import Config
from transformer.errors import UserError
from transformer.storage.run_folder import RunFolder
from transformer.text.tokenizer import Tokenizer, read_tokenizer

Batch = dict[str, np.ndarray]
MakeBatch = Callable[[Rows, np.ndarray], Batch]  # from windows, and random bits for each


@dataclass(frozen=True)
class Corpus:
    """A recipe's data, as batches."""

    name: str
    train: Windows
    val: Windows | None
    make_batch: MakeBatch
    vocab_size: int
    identity: dict[str, str | None]

    @property
    def summary(self) -> str:
        held_out = 0 if self.val is None else self.val.stop - self.val.start
        sizes = f"{self.train.stop:,} tokens to train, {held_out:,} to validate"
        return f"{self.name}; {sizes}; vocabulary {self.vocab_size:,}"

    @property
    def example(self) -> Batch:
        return self.rows(0, 1, 0, np.zeros(1, int))

    @property
    def train_rows(self) -> int:
        return self.train.in_epoch

    @property
    def val_rows(self) -> int:
        return 0 if self.val is None else self.val.count

    def rows(self, seed: int, batch_size: int, step: int, rows: Int[np.ndarray, " N"]) -> Batch:
        """These rows of this step's batch."""
        draws = np.where(rows < 0, -1, step * batch_size + rows)
        return self._batch(self.train, self.train.shuffled(seed, draws), scramble(seed, draws, 1))

    def validation(self, layout: Layout, limit: int | None = None) -> Iterator[Any]:
        """The whole split, or `limit` evenly spaced windows of it. Neither depends on the seed."""
        val = self.val
        if val is None:
            return
        for index in evenly_spaced(val.count, limit, layout):
            yield layout.place(lambda rows: self._batch(val, val.in_order(rows), scramble(rows)), index)

    def _batch(self, windows: Windows, rows: Any, keys: np.ndarray) -> Batch:
        windows.tokens.check_ids(self.vocab_size, rows.ids)
        return self.make_batch(rows, keys)


def evenly_spaced(total: int, limit: int | None, layout: Layout) -> Iterator[Int[np.ndarray, "1 M"]]:
    """The numbers of all rows, or of `limit` of them, a micro-batch at a time. The last is filled with -1."""
    count, width = min(total, limit or total), layout.rows.shape[1]
    for first in range(0, count, width):
        places = np.arange(first, first + width)[None]
        yield np.where(places < count, places * total // count, -1)


def sized(config: Config, tokenizer: Tokenizer | None) -> Config:
    """The Config with room for all of the tokenizer's ids."""
    if tokenizer is None:
        if config.vocab_size is None:
            raise UserError("Token files do not say how they were made. Pass --tokenizer, or --model.vocab-size.")
        return config
    if (config.vocab_size or tokenizer.vocab_size) < tokenizer.vocab_size:
        raise UserError(
            f"model.vocab_size={config.vocab_size} is below the tokenizer's {tokenizer.vocab_size}. "
            "Raise it or leave it out."
        )
    return config.replace(vocab_size=config.vocab_size or tokenizer.vocab_size)


def _own_tokenizer(folder: RunFolder) -> Tokenizer | None:
    path = folder.path / "tokenizer.json"
    return read_tokenizer(path, folder.read()["tokenizer"]) if path.exists() else None


def known_tokenizer(folder: RunFolder, recipe: Recipe) -> Tokenizer | None:
    """A run's own tokenizer, where making it again would need the network or a BPE trainer."""
    if not folder.exists or recipe.tokenizer in (None, "char"):
        return None
    if folder.read()["tokenizer_source"] != [recipe.tokenizer, recipe.model.vocab_size, recipe.model.causal]:
        return None
    return _own_tokenizer(folder)


def _tokenizer_choice(recipe: Recipe, source: Source) -> str | None:
    """A built-in recipe's kind of tokenizer gives way to a prepared folder's own. One that the user gave does not."""
    is_suggestion = recipe.tokenizer in KINDS and "tokenizer" not in given_keys(recipe)
    return None if is_suggestion and source.tokenizer is not None else recipe.tokenizer


def with_tokenizer(
    initial: InitialModel, recipe: Recipe, sources: Sequence[Source], folder: RunFolder | None
) -> InitialModel:
    if initial.read is None:
        tokenizer = None if folder is None else known_tokenizer(folder, recipe)
        if tokenizer is None:
            choice = _tokenizer_choice(recipe, sources[0])
            tokenizer = choose_tokenizer(choice, sources, initial.config.vocab_size, not initial.config.causal)
        return dataclasses.replace(initial, config=sized(initial.config, tokenizer), tokenizer=tokenizer)
    if folder is not None and sources[0].legacy:  # today, the same model's folder may give another tokenizer
        return dataclasses.replace(initial, tokenizer=_own_tokenizer(folder))
    return initial


def describe_vocabulary(tokenizer: Tokenizer | None) -> str | None:
    if tokenizer is None:
        return None
    vocabulary = json.dumps(tokenizer.backend.get_vocab(), sort_keys=True)
    return f"hash {hashlib.sha256(vocabulary.encode()).hexdigest()[:16]}"


def data_identity(described: Sequence[str], tokenizer: Tokenizer | None, is_new: bool) -> dict[str, str | None]:
    """`described` is the training data, and then the validation data if there is any."""
    data, val_data = described[0], described[1] if len(described) > 1 else None
    if data == val_data:
        report_all_shared("the training data", is_new)
    return {"data": data, "val_data": val_data, "tokenizer": describe_vocabulary(tokenizer)}


def suited_to(initial: InitialModel, train: Sequence[Tokens], val: Sequence[Tokens]) -> InitialModel:
    """A fine-tune's usual window suits text, which can be split anywhere. It would cut most chats short."""
    if initial.may_grow:
        initial = initial.fitted(max(map(longest_example, (*train, *val))))
    has_chats = initial.config.causal and any(tokens.gaps is not None for tokens in train)
    return initial.trained_on_chats() if has_chats else initial


def training_parts(
    train: Sequence[Tokens], val: Sequence[Tokens], recipe: Recipe, initial: InitialModel, folder: RunFolder | None
) -> list[tuple[Tokens, int]]:
    """Each corpus of `train`, and how many of its tokens train. The rest validate."""
    fraction = 0.0 if val else recipe.val_fraction
    settled = settled_in(folder)
    if not settled.keeps_records_apart:
        return [(tokens, usual_cut(tokens, fraction)) for tokens in train]
    end_id = None if initial.tokenizer is None else initial.tokenizer.role_id("eos_token")
    return keep_documents_apart(train, val, fraction, end_id, settled.is_new)


def open_corpus(
    recipe: Recipe,
    initial: InitialModel,
    folder: RunFolder | None,
    overlap: int,
    batch_maker: Callable[[Tokenizer | None], MakeBatch],
) -> tuple[Corpus, InitialModel]:
    """The data, and `initial` with its tokenizer and vocabulary. `folder` may hold a run to resume."""
    settled = settled_in(folder)
    sources = open_sources(recipe.data, recipe.val_data, reading_of(recipe), legacy=settled.data_rules == 1)
    initial = with_tokenizer(initial, recipe, sources, folder)
    vocab_size = initial.config.vocab_size or 0
    make_batch = batch_maker(initial.tokenizer)
    tokens = [source.tokens(initial.tokenizer, settled.is_new) for source in sources]
    for each in tokens:
        each.check_ids(vocab_size)
    initial = suited_to(initial, tokens[:1], tokens[1:])
    ((train, cut),) = training_parts(tokens[:1], tokens[1:], recipe, initial, folder)
    training, validation = split(train, tokens[1] if recipe.val_data else None, cut, initial.length, overlap)
    identity = data_identity([each.describe() for each in tokens], initial.tokenizer, settled.is_new)
    return Corpus(sources[0].name, training, validation, make_batch, vocab_size, identity), initial
