"""Predicting the next token, or masked ones. A target of -1 is not counted."""

import abc
from typing import Any, ClassVar

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from train.data.windows import Rows, scramble
from train.objectives.base import Measured, Objective
from train.objectives.metrics import check_metrics
from train.objectives.source_losses import source_losses, source_terms
from train.recipe.mix import cannot_mix
from train.recipe.schema import Recipe
from train.start.feed import Batch, Corpus, MakeBatch, open_corpus
from train.start.mixture import Mixture, open_mixture
from train.start.model import InitialModel
from transformer.config import Config
from transformer.errors import UserError
from transformer.functional.cache import require_causal
from transformer.functional.losses import language_model_terms
from transformer.parts import Params
from transformer.storage.placing import targets
from transformer.storage.run_folder import RunFolder
from transformer.text.tokenizer import Tokenizer
from transformer.weights.spec import model_spec


class TokenObjective(Objective):
    """The cross-entropy of a batch's `targets`, plus the losses that the model's parts add."""

    inputs: ClassVar[tuple[str, ...]] = ("tokens",)  # the ids that the model cannot run without
    takes_max_segments = True

    def check(self, config: Config) -> None:
        if config.head == "none":
            raise UserError("This model has no head, so it cannot predict tokens. Use a model with one.")
        if self.recipe.mix and config.encoder_layers:
            raise cannot_mix("pairs")

    def loss(self, params: Params, batch: Any, config: Config, key: PRNGKeyArray | None) -> Measured:
        cross_entropy, added = language_model_terms(params, batch, config, key)
        if not added:
            return cross_entropy, {}
        terms = check_metrics(added, "A part's add_loss", taken=["cross_entropy"])
        return sum(terms.values(), cross_entropy), {"cross_entropy": cross_entropy, **terms}

    def score(self, params: Params, batch: Any, config: Config) -> Measured:
        return language_model_terms(params, batch, config, None)[0], {}

    def is_by_row(self, config: Config) -> bool:
        """The experts' balancing loss mixes rows, and so may a user's part."""
        return not config.num_experts and config.attention_part is None and config.feed_forward_part is None

    def takes_fillers(self, config: Config) -> bool:
        """A filler has no targets, but a loss that a part adds would count its tokens."""
        if self.is_by_row(config):
            return True
        config = config.replace(vocab_size=config.vocab_size or 2)
        rows = self.recipe.batch_size // self.recipe.micro_batches
        length = min(config.max_len, self.recipe.model.max_len)
        ids = jax.ShapeDtypeStruct((rows, length), np.int32)

        def added(params: Params, batch: Batch) -> dict[str, Any]:
            return language_model_terms(params, batch, config, jax.random.key(0))[1]

        batch = dict.fromkeys((*self.inputs, "targets"), ids)
        return not jax.eval_shape(added, targets(model_spec(config), "float32", None), batch)


class LanguageObjective(TokenObjective):
    """Tokens in windows of a corpus."""

    overlap: ClassVar[int]  # tokens at the end of a window that are only targets
    mixture: Mixture | None = None  # the data, once it is open, if the recipe has `mix`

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

    def open(self, initial: InitialModel, folder: RunFolder | None) -> tuple[Corpus | Mixture, InitialModel]:
        self.check(initial.config)
        if not self.recipe.mix:
            return open_corpus(self.recipe, initial, folder, self.overlap, self.batch_maker)
        self.mixture, initial = open_mixture(self.recipe, initial, folder, self.overlap, self.batch_maker)
        return self.mixture, initial

    def score(self, params: Params, batch: Any, config: Config) -> Measured:
        loss, metrics = super().score(params, batch, config)
        return loss, metrics if self.mixture is None else source_terms(self.mixture, loss, batch)

    def summarize(self, means: dict[str, float]) -> dict[str, float]:
        return means if self.mixture is None else source_losses(self.mixture, means)


def refuse_pair_fields(recipe: Recipe) -> None:
    if recipe.source_field is not None or recipe.target_field is not None:
        raise UserError(
            "--source-field and --target-field are for an encoder-decoder, and this model has no encoder. See the "
            "translate recipe. A decoder alone takes records with a prompt and a completion."
        )


def _batch(**arrays: np.ndarray | None) -> Batch:
    return {name: x.astype(np.int32) for name, x in arrays.items() if x is not None}


class NextToken(LanguageObjective):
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
    return _batch(tokens=rows.ids[:, :-1], targets=np.where(counted, rows.ids[:, 1:], -1), segment_ids=documents)


class Masked(LanguageObjective):
    """BERT's rule: of the chosen tokens, 80% become the mask, 10% a random token, and 10% stay."""

    overlap = 0

    def check(self, config: Config) -> None:
        if config.causal:
            raise UserError("The masked objective needs a bidirectional model. Set model.causal to false.")
        super().check(config)

    def batch_maker(self, tokenizer: Tokenizer | None) -> MakeBatch:
        mask_id = None if tokenizer is None else tokenizer.role_id("mask_token")
        if tokenizer is None or mask_id is None:
            raise UserError(
                "An encoder needs a mask token. Use --tokenizer char, byte, bpe or BERT's, or `prepare --masked`."
            )
        special = np.array(list(tokenizer.special_ids.values()))
        ordinary = np.setdiff1d(tokenizer.ids, special)

        def masked_batch(rows: Rows, keys: np.ndarray) -> Batch:
            pick, fate, other = (scramble(keys[:, None], np.arange(rows.ids.shape[1]), n) for n in range(3))
            chosen = rows.scored & ~np.isin(rows.ids, special) & (pick / 2.0**64 < self.recipe.mask_rate)
            shown = np.select([fate % 10 < 8, fate % 10 == 8], [mask_id, ordinary[other % len(ordinary)]], rows.ids)
            tokens, hidden = np.where(chosen, shown, rows.ids), np.where(chosen, rows.ids, -1)
            return _batch(tokens=tokens, targets=hidden, segment_ids=rows.documents) | {"mask": rows.real}

        return masked_batch


def language_objective(recipe: Recipe, config: Config) -> LanguageObjective:
    """The one that suits this model."""
    return NextToken(recipe) if config.causal else Masked(recipe)
