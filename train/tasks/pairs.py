"""Sequence to sequence: predicting a target's next token, given its source."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from jaxtyping import UInt64

from train.data.datasets import PairDataset
from train.data.documents import Document
from train.data.files import size_of
from train.data.packing import PairRows, row_widths
from train.data.pair_tokens import PairTokens, end_token, tokenize_pairs
from train.data.pairs import PairCorpus
from train.data.split import find_shared, id_hashes, regroup
from train.data.tally import Note, tally
from train.data.tokenizer_choice import with_tokenizer
from train.data.validation_files import open_sources
from train.evaluate import BatchRunner, Request, perplexity
from train.initial_model import InitialModel
from train.recipe.mix import cannot_mix
from train.stored_run import StoredRun
from train.tasks.base import weighted_means
from train.tasks.tokens import TokenTask, token_identity
from train.terminal import progress
from transformer.config import Config
from transformer.errors import UserError
from transformer.functional.cache import require_causal
from transformer.inference.batching import bucket
from transformer.model import Model
from transformer.settings import warn_idle
from transformer.text.tokenizer import Tokenizer, require_tokenizer

SHORTEST_ROW = 64  # tokens, in `eval`; short pairs fill a longer row better, but attention's cost grows with it
SCORED_AT_ONCE = 2**15  # pairs


class Pairs(TokenTask):
    reads = PairCorpus
    inputs = ("tokens", "source")

    def check(self, config: Config) -> None:
        if not config.encoder_layers:
            raise UserError(
                "The pairs objective needs an encoder to read the sources. Set --model.encoder-layers, or use the "
                "translate recipe."
            )
        require_causal(config, "The pairs objective")
        if self.recipe.mix:
            raise cannot_mix("pairs")
        super().check(config)

    def open(self, initial: InitialModel, stored: StoredRun) -> tuple[PairDataset, InitialModel]:
        recipe = self.recipe
        self.check(initial.config)
        corpora = list(itertools.chain(*open_sources(recipe, PairCorpus)))
        initial = with_tokenizer(initial, recipe, corpora, stored)
        tokenizer = require_tokenizer(initial.tokenizer)
        start = _start_token(initial.config, tokenizer)
        config = initial.config.replace(start_token=start)
        with tally() as note:
            sets = [self._encode(_with_progress(corpus), tokenizer, config, initial.limit, note) for corpus in corpora]
        initial = initial.fitted(max(map(_longest, sets)))

        described = [pairs.describe() for pairs in sets]
        identity = token_identity(described[:1], described[1:], (), tokenizer, stored.is_new_or_branch)
        if not recipe.val_data:
            sets = _split(sets[0], recipe.val_fraction, stored)
        elif stored.separates_equals and described[0] != described[1]:
            is_shared = find_shared(_hashes(sets[0]), _hashes(sets[1]), corpora[0].name, stored.is_new_or_branch)
            sets[0] = sets[0].take(np.flatnonzero(~is_shared))
        widths = row_widths(sets, initial.length)
        identity["source window"] = str(widths[0])
        train, *val = (PairRows(pairs, widths, start) for pairs in sets)
        data = PairDataset(corpora[0].name, train, val[0] if val else None, config.vocab_size or 0, identity)
        return data, dataclasses.replace(initial, config=config, source_length=widths[0], length=widths[1])

    def _encode(
        self, documents: Iterable[Document], tokenizer: Tokenizer, config: Config, limit: int, note: Note
    ) -> PairTokens:
        pairs = tokenize_pairs(documents, tokenizer, limit, self.recipe.parse_special, note)
        largest = int(max(pairs.sources.ids.max(initial=0), pairs.targets.ids.max()))
        if largest >= (config.vocab_size or 0):  # a model's tokenizer may have more tokens than its table has rows
            raise UserError(f"The pairs hold the token id {largest}, outside the vocabulary of {config.vocab_size}.")
        return pairs

    def evaluate(self, model: Model, source: PairCorpus, request: Request) -> dict[str, Any]:
        """The mean loss of all the targets' tokens. Each side is cut to the window, or to the model's context."""
        config, tokenizer = model.config, require_tokenizer(model.tokenizer)
        limit = request.window or config.max_len
        if request.stride is not None:
            warn_idle({"--stride": "each pair is scored in one piece"})
        documents, run, total = source.documents(), None, 0
        outputs: list[Any] = []
        with tally() as note:
            while some := list(itertools.islice(documents, SCORED_AT_ONCE)):
                pairs = self._encode(some, tokenizer, config, limit, note)
                length = min(config.max_len, bucket(max(_longest(pairs), SHORTEST_ROW)))
                rows = PairRows(pairs, row_widths([pairs], length), _start_token(config, tokenizer))
                run = run or BatchRunner(self.outputs, model, rows.count, length, request.mesh)
                scores, count = weighted_means(run(rows.in_order, rows.count))
                outputs.append(((scores["loss"], {}), count))
                total += len(pairs)
        scores, count = weighted_means(outputs)
        return scores | {"perplexity": perplexity(scores["loss"]), "tokens": count, "pairs": total, "window": limit}


def _with_progress(corpus: PairCorpus) -> Iterator[Document]:
    done = 0
    with progress("Tokenising", size_of(corpus.paths)) as update:
        for document in corpus.documents():
            yield document
            done += len(document.prompt or "") + sum(map(len, document.blocks))
            update(done)


def _start_token(config: Config, tokenizer: Tokenizer) -> int:
    """A model that names none begins with its end token, as BART does."""
    return end_token(tokenizer) if config.start_token is None else config.start_token


def _longest(pairs: PairTokens) -> int:
    return int(max(pairs.sources.lengths.max(), pairs.targets.lengths.max()))


def _hashes(pairs: PairTokens) -> UInt64[np.ndarray, " N"]:
    """Equal for pairs that belong on one side: the references of one source give each other away."""
    return id_hashes(map(pairs.sources.text, range(len(pairs))))


def _split(pairs: PairTokens, fraction: float, stored: StoredRun) -> list[PairTokens]:
    """The pairs that train, and any that validate."""
    cut = max(1, int(len(pairs) * (1 - fraction)))
    if stored.separates_equals and cut < len(pairs):
        order, cut = regroup(_hashes(pairs), np.ones(len(pairs), np.int64), cut)
        pairs = pairs.take(order)
    return [pairs] if cut == len(pairs) else [pairs.part(0, cut), pairs.part(cut, len(pairs))]
