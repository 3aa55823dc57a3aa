"""Keeping documents that validate out of training. Data in which none is on both sides stays as it is."""

import dataclasses
import itertools
import warnings
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from jaxtyping import Int, UInt64

from train.data.split import find_shared, id_hashes, regroup
from train.data.token_store import Tokens
from train.data.windows import usual_cut

MOST_TOKENS = 2**27  # on each side, whose records are compared. That reads them all, at each start


class _Corpus:
    """A corpus's documents, and the `order` of those to use. The tokens before `cut` train."""

    def __init__(self, tokens: Tokens, fraction: float, end_id: int | None) -> None:
        self.tokens = tokens
        self.bounds = np.append([0] if tokens.starts is None else tokens.starts, len(tokens))
        self.sizes = np.diff(self.bounds)
        # A corpus of one document has no end token, so that token is not compared.
        self.hashes = id_hashes(ids[:-1] if len(ids) and ids[-1] == end_id else ids for ids in self._documents())
        self.order, self.cut = regroup(self.hashes, self.sizes, usual_cut(tokens, fraction), tokens.answers is None)

    def _ids(self) -> np.ndarray:
        return np.concatenate([shard[: len(shard)] for shard in self.tokens.shards])

    def _documents(self) -> Iterable[np.ndarray]:
        ids = self._ids()
        return (ids[start:stop] for start, stop in itertools.pairwise(self.bounds.tolist()))

    @property
    def training(self) -> Int[np.ndarray, " N"]:
        return self.order[self.sizes[self.order].cumsum() <= self.cut]

    @property
    def held_out(self) -> Int[np.ndarray, " M"]:
        return self.order[len(self.training) :]

    def leave_out(self, val: UInt64[np.ndarray, " M"], refuses: bool) -> None:
        training = self.training
        shared = training[find_shared(self.hashes[training], val, self.tokens.source, refuses)]
        self.order, self.cut = self.order[~np.isin(self.order, shared)], self.cut - int(self.sizes[shared].sum())

    def in_order(self) -> Tokens:
        """The corpus itself, or if the order has changed a copy in memory."""
        tokens, order = self.tokens, self.order
        if np.array_equal(order, np.arange(len(self.sizes))):
            return tokens
        starts = self.sizes[order].cumsum() - self.sizes[order]
        shifts = np.zeros(len(self.sizes), np.int64)
        shifts[order] = starts - self.bounds[order]
        answers = None if tokens.answers is None else (np.asarray(tokens.answers) + shifts)[order]
        gaps = None if tokens.gaps is None else np.asarray(tokens.gaps)
        if gaps is not None:
            owners = np.searchsorted(self.bounds, gaps, "right") - 1
            gaps = np.sort((gaps + shifts[owners])[np.isin(owners, order)])
        old = self._ids()
        ids = np.concatenate([old[self.bounds[number] : self.bounds[number + 1]] for number in order.tolist()])
        return dataclasses.replace(tokens, shards=[ids], starts=starts, answers=answers, gaps=gaps, described=None)


def _smallest(corpora: Mapping[int, Tokens]) -> dict[int, Tokens]:
    """Those that have no more than MOST_TOKENS together."""
    by_size = sorted(corpora, key=lambda number: len(corpora[number]))
    totals = itertools.accumulate(len(corpora[number]) for number in by_size)
    return {number: corpora[number] for number, total in zip(by_size, totals, strict=True) if total <= MOST_TOKENS}


def keep_documents_apart(
    train: Sequence[Tokens], val: Sequence[Tokens], fraction: float, end_id: int | None, refuses: bool
) -> list[tuple[Tokens, int]]:
    """Each corpus of `train`, and how many of its tokens train. No document among those validates anywhere."""
    results = [(tokens, usual_cut(tokens, fraction)) for tokens in train]
    with_records = {number: tokens for number, tokens in enumerate(train) if tokens.starts is not None}
    if not with_records or not (val or fraction):
        return results
    searched, searched_val = _smallest(with_records), _smallest(dict(enumerate(val)))
    if val and len(searched) + len(searched_val) < len(with_records) + len(val):
        message = f"The data has over {MOST_TOKENS:,} tokens, so records that val_data shares with it may stay in."
        warnings.warn(message, stacklevel=2)
    if not searched:
        return results
    corpora = {number: _Corpus(tokens, fraction, end_id) for number, tokens in searched.items()}
    val_hashes = [_Corpus(tokens, 0, end_id).hashes for tokens in searched_val.values()]
    held_out = np.concatenate([*val_hashes, *(corpus.hashes[corpus.held_out] for corpus in corpora.values())])
    for number, corpus in corpora.items():
        if not any(np.array_equal(corpus.hashes, hashes) for hashes in val_hashes):  # the caller reports that
            corpus.leave_out(held_out, refuses and bool(val))
        results[number] = corpus.in_order(), corpus.cut
    return results
