"""Direct preference optimisation (Rafailov et al., 2023).

An answer's reward is beta * log(p / p_reference), and the loss is -log sigmoid(chosen's reward - rejected's).
"""

import json
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from train.data.corpus import open_sources
from train.data.preference_tokens import Encoded, encode_comparisons
from train.data.preferences import read_comparisons
from train.data.records import reading_of
from train.objectives.base import Data, Measured
from train.objectives.language import TokenObjective, refuse_pair_fields
from train.objectives.metrics import check_metrics
from train.start.examples import ExampleData, fingerprint, split_records
from train.start.feed import Batch
from train.start.model import InitialModel
from transformer.config import Config, require_vocabulary_head
from transformer.devices import chip_of
from transformer.errors import UserError
from transformer.functional.cache import require_causal
from transformer.functional.forward import forward, unembed
from transformer.functional.head_loss import chunk_tokens, in_chunks, token_losses
from transformer.parts import Params
from transformer.sharding import constrain, splitting
from transformer.storage.run_folder import RunFolder


class Sides:
    """A row holds both sides of a record, so that no device or micro-batch gets only one."""

    def __init__(self, records: Sequence[Encoded]) -> None:
        self.records = records
        self.lengths = np.array([max(len(each.chosen), len(each.rejected)) - 1 for each in records])

    def batch(self, index: Int[np.ndarray, " B"], width: int) -> Batch:
        """`tokens` and `targets`, both [B,2,T]. Padding follows the real tokens, so causality hides it."""
        tokens = np.zeros((len(index), 2, width), np.int32)
        targets = np.full_like(tokens, -1)
        for row in np.flatnonzero(index >= 0):
            prompt, *sides = self.records[index[row]]
            for side, ids in enumerate(sides):
                tokens[row, side, : len(ids) - 1] = ids[:-1]
                targets[row, side, prompt - 1 : len(ids) - 1] = ids[prompt:]
        return {"tokens": tokens, "targets": targets}


class Preference(TokenObjective):
    needs_reference = True

    def check(self, config: Config) -> None:
        if config.has_source:
            raise UserError("The preference objective is for a decoder alone, and this model reads sources.")
        require_vocabulary_head(config, "The preference objective")
        require_causal(config, "The preference objective")
        refuse_pair_fields(self.recipe)
        super().check(config)

    def open(self, initial: InitialModel, folder: RunFolder | None) -> tuple[Data, InitialModel]:
        recipe, tokenizer = self.recipe, initial.tokenizer
        self.check(initial.config)
        if not recipe.data:
            raise UserError("The preference objective needs --data: records with a prompt, chosen and rejected.")
        if tokenizer is None:
            raise UserError(f"{recipe.init} has no tokenizer (tokenizer.json), so it cannot read text.")
        sources = open_sources(recipe.data, recipe.val_data, reading_of(recipe))
        comparisons, records, given = [], [], 0
        for source in sources:
            found = read_comparisons(source)
            encoded = encode_comparisons(found, tokenizer, initial.limit, recipe.parse_special)
            kept = [number for number, each in enumerate(encoded) if each is not None]
            if not kept:
                raise UserError(f"No record in {source.name} has answers that differ within {initial.limit} tokens.")
            comparisons += [found[number] for number in kept]
            records += [each for each in encoded if each is not None]
            given = given or len(records)

        initial = initial.fitted(max(max(len(each.chosen), len(each.rejected)) for each in records))
        if any(each.is_chat for each in comparisons[:given]):
            initial = initial.trained_on_chats()
        whole = [json.dumps([each.prompt, each.chosen, each.rejected], sort_keys=True) for each in comparisons]
        prompts = [json.dumps(each.prompt) for each in comparisons]
        split = split_records(recipe, prompts, given, folder=folder, whole=whole)
        identity = {
            "objective": "preference",
            "preference_beta": recipe.preference_beta,
            "data": fingerprint(records[:given]),
            "val_data": fingerprint(records[given:]) if recipe.val_data else None,
        }
        forms = {"in the chat template" if each.is_chat else "as plain text" for each in comparisons}
        remark = f"read {' or '.join(sorted(forms))}"
        return ExampleData(sources[0].name, Sides(records), split, recipe.batch_size, identity, remark=remark), initial

    def count(self, batch: Any) -> Float[Array, ""]:
        return _is_record(batch).sum().astype(jnp.float32)

    def loss(self, params: Params, batch: Any, config: Config, key: PRNGKeyArray | None) -> Measured:
        loss, metrics, added = self._terms(params, batch, config, key)
        terms = check_metrics(added, "A part's add_loss", taken=metrics)
        return sum(terms.values(), loss), metrics | terms

    def score(self, params: Params, batch: Any, config: Config) -> Measured:
        return self._terms(params, batch, config, None)[:2]

    def _terms(
        self, params: Params, batch: Any, config: Config, key: PRNGKeyArray | None
    ) -> tuple[Float[Array, ""], dict[str, Array], dict[str, Array]]:
        """The loss, the metrics, and the losses that the model's parts add."""
        policy, added = answer_logprobs(params, batch, config, key)
        reference, _ = answer_logprobs(params["reference"], batch, config, None)
        rewards = self.recipe.preference_beta * (policy - reference)
        margins = rewards[:, 0] - rewards[:, 1]

        def mean(values: Array) -> Float[Array, ""]:
            return jnp.where(_is_record(batch), values, 0).sum() / jnp.maximum(self.count(batch), 1)

        metrics = {"reward_accuracy": margins > 0, "reward_margin": margins, "chosen_reward": rewards[:, 0]}
        return mean(-jax.nn.log_sigmoid(margins)), {name: mean(values) for name, values in metrics.items()}, added


def _is_record(batch: Any) -> Bool[Array, " B"]:
    return (jnp.asarray(batch["targets"]) >= 0).any((1, 2))


def answer_logprobs(
    params: Params, batch: Any, config: Config, key: PRNGKeyArray | None
) -> tuple[Float[Array, "B 2"], dict[str, Array]]:
    """Each answer's log-probability, and the losses that the model's parts add.

    Only one chunk of logits exists at a time. `head_loss` cannot serve: it takes the gradient of all rows' sum as it
    goes, and here a row's weight is not known before its last chunk.
    """
    tokens, targets = (batch[name].reshape(-1, batch[name].shape[-1]) for name in ("tokens", "targets"))
    out = forward(params, tokens, config, logits=None, dropout_key=key)

    @jax.checkpoint
    def chunk_losses(chunk: tuple[Array, Array]) -> Float[Array, " rows"]:
        hidden, wanted = chunk
        logits = constrain(unembed(params, hidden, config), "batch", None, "vocab")
        return token_losses(logits, wanted).sum(1)

    rows = len(tokens) // splitting(out.hidden, "batch", len(tokens))[1]
    positions = max(1, chunk_tokens(chip_of(out.hidden), rows, config.vocab_size or 1) // rows)
    losses = jax.lax.map(chunk_losses, in_chunks(out.hidden, jnp.asarray(targets), positions)).sum(0)
    return -losses.reshape(-1, 2), out.losses
