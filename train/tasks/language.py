"""Language modelling on windows of a corpus: texts, prompts with their completions, and chats (SFT)."""

import abc
import itertools
import math
import warnings
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

import numpy as np

from train.data import mixture
from train.data.corpus import Corpus
from train.data.datasets import SOURCE, Batch, MakeBatch, WindowDataset
from train.data.equal_documents import keep_documents_apart
from train.data.sliding_windows import SlidingWindows
from train.data.token_store import Tokens
from train.data.tokenizer_choice import with_tokenizer
from train.data.validation_files import open_sources
from train.data.windows import Rows, Windows, longest_example, scramble, split_windows, usual_cut
from train.evaluate import BatchRunner, Request, perplexity
from train.initial_model import InitialModel
from train.recipe.mix import check_counts
from train.stored_run import StoredRun
from train.tasks.base import refuse_pair_fields, weighted_means
from train.tasks.tokens import TokenTask, token_identity
from transformer.config import Config
from transformer.errors import UserError
from transformer.functional.cache import require_causal
from transformer.inference.batching import bucket
from transformer.model import Model
from transformer.parts import Params
from transformer.text.tokenizer import BYTE_TOKEN, REPLACEMENT, Tokenizer


class LanguageTask(TokenTask):
    reads = Corpus
    overlap: ClassVar[int]  # tokens at the end of a window that are only targets
    names: Sequence[str] = ()  # of the sources
    shares: Sequence[float] = ()  # only in a mixture

    @abc.abstractmethod
    def batch_maker(self, tokenizer: Tokenizer | None) -> MakeBatch:
        """How windows become a batch."""

    def check(self, config: Config) -> None:
        if config.encoder_layers:
            raise UserError("An encoder-decoder model learns from pairs. Leave out --objective, or set it to pairs.")
        if config.cross_attention:
            raise UserError("model.cross_attention needs sources that you encode. Set model.encoder_layers instead.")
        refuse_pair_fields(self.recipe)
        super().check(config)

    def open(self, initial: InitialModel, stored: StoredRun) -> tuple[WindowDataset, InitialModel]:
        recipe = self.recipe
        self.check(initial.config)
        if recipe.mix:
            check_counts(recipe.mix, recipe.data, recipe.val_data)
            self.names, self.shares = mixture.short_names(recipe.data), mixture.shares_of(recipe.mix)
        corpora, val_corpora = open_sources(recipe, Corpus)
        self.names = self.names or [corpora[0].name]
        initial = with_tokenizer(initial, recipe, mixture.for_tokenizer(corpora, val_corpora), stored)
        tokenizer, vocab_size = initial.tokenizer, initial.config.vocab_size or 0
        make_batch = self.batch_maker(tokenizer)

        reader = stored.for_reading(tokenizer)
        train, val = (
            [corpus.tokens(reader, stored.is_new_or_branch) for corpus in side] for side in (corpora, val_corpora)
        )
        for tokens in train + val:
            tokens.check_ids(vocab_size)
        if initial.may_grow:  # the usual window suits text, which can be split anywhere, but would cut most chats
            initial = initial.fitted(max(map(longest_example, train + val)))
        trained = itertools.compress(train, self.shares or [1])
        if initial.config.causal and any(tokens.gaps is not None for tokens in trained):
            initial = initial.trained_on_chats()

        training, validation = self._split(train, val, initial, stored)
        described = ([tokens.describe() for tokens in side] for side in (train, val))
        identity = token_identity(next(described), next(described), self.shares, tokenizer, stored.is_new_or_branch)
        return WindowDataset(self.names, self.shares, training, validation, make_batch, vocab_size, identity), initial

    def _split(
        self, train: list[Tokens], val: list[Tokens], initial: InitialModel, stored: StoredRun
    ) -> tuple[list[Windows], dict[int | None, Windows]]:
        """The end of each source validates, or a set of its own, or else one set for all."""
        fraction = 0.0 if val else self.recipe.val_fraction
        if stored.separates_equals:
            end_id = None if initial.tokenizer is None else initial.tokenizer.role_id("eos_token")
            parts = keep_documents_apart(train, val, fraction, end_id, stored.is_new_or_branch)
        else:
            parts = [(tokens, usual_cut(tokens, fraction)) for tokens in train]
        is_common = not self.shares or 0 < len(val) < len(train)
        training: list[Windows] = []
        validation: dict[int | None, Windows] = {}
        for source, (tokens, cut) in enumerate(parts):
            own_val = val[source] if source < len(val) else None
            windows, held_out = split_windows(tokens, own_val, cut, initial.length, self.overlap)
            training.append(windows)
            if held_out is not None:
                validation[None if is_common else source] = held_out
        return training, validation

    def outputs(self, params: Params, batch: Any, config: Config) -> Any:
        return batch[SOURCE].max() if SOURCE in batch else -1, super().outputs(params, batch, config)

    def validate(self, outputs: Iterable[Any]) -> dict[str, float]:
        """A mixture's loss weighs its sources as training does, whatever the sizes of their validation sets."""
        by_source = defaultdict(list)
        for source, output in outputs:
            by_source[int(source)].append(output)
        scores = super().validate(itertools.chain(*by_source.values()))
        means = {source: weighted_means(own)[0] for source, own in by_source.items() if source >= 0}
        losses = {source: own["loss"] for source, own in means.items() if own}
        if total := sum(self.shares[source] for source in losses):
            scores["loss"] = sum(self.shares[source] * loss for source, loss in losses.items()) / total
        return scores | {f"loss/{self.names[source]}": loss for source, loss in losses.items()}

    def evaluate(self, model: Model, source: Corpus, request: Request) -> dict[str, Any]:
        """The mean loss of a text's tokens, each scored once: see `SlidingWindows`."""
        config, tokenizer = model.config, model.tokenizer
        make_batch = self.batch_maker(tokenizer)
        window, stride = min(config.max_len, 1024) if request.window is None else request.window, request.stride
        if stride is None:
            stride = max(1, window // 2) if config.causal else window
        if not 1 <= stride <= window:
            raise UserError(f"--stride must be from 1 to the window, {window}. It is {stride}.")
        tokens = source.tokens(tokenizer)
        opening, closing = ([], []) if tokenizer is None else tokenizer.wrapping
        windows = SlidingWindows(tokens, window, stride, self.overlap, opening, [] if config.causal else closing)
        if request.stride not in (None, windows.stride):
            warnings.warn(f"--stride is cut to {windows.stride}, for the tokenizer's own tokens.", stacklevel=2)
        length = min(window, bucket(len(tokens)))

        def read(index: np.ndarray) -> Batch:
            rows = windows.read(index, length + self.overlap)
            tokens.check_ids(config.vocab_size or 0, rows.ids)
            return make_batch(rows, scramble(index))

        run = BatchRunner(super().outputs, model, windows.count, length, request.mesh)
        scores, count = weighted_means(run(read, windows.count))
        if not count:
            raise UserError(f"{source.name} is too short to score. Give more text.")
        loss, bits = scores["loss"], None
        if config.causal and tokenizer is not None and tokens.text_bytes and tokens.answers is None:
            bits = loss * count / math.log(2) / max(1, tokens.text_bytes - _unscored_bytes(tokenizer, tokens))
        scores = {"loss": loss, "perplexity": perplexity(loss)}
        return scores | {"bits_per_byte": bits, "tokens": count, "window": window, "stride": windows.stride}


class NextToken(LanguageTask):
    overlap = 1

    def check(self, config: Config) -> None:
        require_causal(config, "The next-token objective")
        super().check(config)

    def batch_maker(self, tokenizer: Tokenizer | None) -> MakeBatch:
        return next_token_batch


def next_token_batch(rows: Rows, keys: np.ndarray | None) -> Batch:
    # Padding follows the real tokens, so causality already hides it.
    counted, documents = rows.scored[:, 1:], rows.documents
    if documents is not None:
        counted = counted & (documents[:, 1:] == documents[:, :-1])
        documents = documents[:, :-1]
    return id_batch(tokens=rows.ids[:, :-1], targets=np.where(counted, rows.ids[:, 1:], -1), segment_ids=documents)


def id_batch(**arrays: np.ndarray | None) -> Batch:
    return {name: x.astype(np.int32) for name, x in arrays.items() if x is not None}


def _unscored_bytes(tokenizer: Tokenizer, tokens: Tokens) -> int:
    """Bytes of each document's first token, which has nothing to be predicted from."""
    starts = np.zeros(1, int) if tokens.starts is None else tokens.starts
    firsts = np.concatenate([tokens.read(starts[place : place + 4096]) for place in range(0, len(starts), 4096)])
    special, total = tokenizer.special_ids.values(), 0
    for token, count in zip(*(x.tolist() for x in np.unique(firsts, return_counts=True)), strict=True):
        if token not in special:
            total += count * _token_bytes(tokenizer, token)
    return total


def _token_bytes(tokenizer: Tokenizer, token: int) -> int:
    text = tokenizer.decode([token])
    if REPLACEMENT not in text:
        return len(text.encode())
    name = str(tokenizer.backend.id_to_token(token))  # of part of a character: a symbol for each byte, or <0xE2>
    return 1 if BYTE_TOKEN.fullmatch(name) else len(name)
