"""Embeddings from texts that belong together (Henderson et al., 2017).

Each anchor must pick its own match among all the matches and negatives of the whole batch, by their cosines.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from train.data.held_out import numbered
from train.data.tasks.groups import Group, read_groups
from train.objectives.base import Measured
from train.objectives.matching import SCALE, find_matches, judge_vectors, rivals
from train.objectives.task import Task, with_added
from train.objectives.task_rows import notice_cut
from train.start.examples import ExampleData, Split, padded, split_records
from train.start.feed import Batch
from train.start.model import InitialModel
from transformer.config import Config
from transformer.errors import UserError
from transformer.functional.forward import forward
from transformer.inference.pooling import embedding_rows, pool_hidden
from transformer.parts import Params
from transformer.storage.run_folder import RunFolder

Tokens = list[list[int]]  # of a record's texts


class GroupRows:
    """A row holds a record's K texts: the anchor, its match and any negative."""

    def __init__(self, tokens: Sequence[Tokens], text_ids: Int[np.ndarray, "N K"]) -> None:
        self.sides, self.text_ids = list(zip(*tokens, strict=True)), text_ids
        self.sizes = np.array([[len(ids) for ids in record] for record in tokens])
        self.lengths = self.sizes.max(1)

    def batch(self, index: Int[np.ndarray, " B"], width: int) -> Batch:
        """`tokens` and `mask` are [B,K,T]. `text_ids` is the same for equal texts, and -1 in a filler."""
        is_filler = index[:, None] < 0
        return {
            "tokens": np.stack([padded(side, index, width) for side in self.sides], 1),
            "mask": np.arange(width) < np.where(is_filler, 0, self.sizes[index])[..., None],
            "text_ids": np.where(is_filler, -1, self.text_ids[index]).astype(np.int32),
        }


class Contrastive(Task):
    mode, skip = "mean", 0  # how tokens are pooled, and how many are left out. `open` takes them from the model

    def open(self, initial: InitialModel, folder: RunFolder | None) -> tuple[ExampleData, InitialModel]:
        recipe = self.recipe
        records, given = self.read(initial, functools.partial(read_groups, label_field=recipe.label_field))
        if recipe.batch_size < 2 and len(records[0].texts) == 2:
            raise UserError("The other pairs of a batch are a pair's negatives, so batch_size must be 2 or more.")
        if len(records[-1].texts) != len(records[0].texts):
            raise UserError(f"The data mixes pairs and triples: see {records[0].where} and {records[-1].where}.")
        initial = self._with_pooling(initial)
        self.is_match = np.concatenate([find_matches(part) for part in (records[:given], records[given:]) if part])
        anchors, whole = [record.texts[0] for record in records], [" \0 ".join(record.texts) for record in records]
        split = split_records(recipe, anchors, given, self.is_match.tolist(), folder, whole)
        tokens = self._encode(records, split, initial)
        self.text_ids = numbered([tuple(ids) for record in tokens for ids in record]).reshape(len(records), -1)
        split = Split(split.train[self.is_match[split.train]], split.val)
        if len(np.unique(self.text_ids[split.train, 1:])) < 2:
            raise UserError(f"{self.name} has too few different matches to train on: each needs another as a negative.")

        self.val = split.val
        self.scores = None if self.is_match[split.val].all() else np.array([each.score for each in records], float)
        self.best_by = "mrr" if self.scores is None else "spearman"
        identity = self.identity([(record.texts, record.score) for record in records], given)
        examples, remark = GroupRows(tokens, self.text_ids), f"{self.mode} pooling"
        return ExampleData(self.name, examples, split, recipe.batch_size, identity, remark=remark), initial

    def _with_pooling(self, initial: InitialModel) -> InitialModel:
        """The model's own pooling, or a new one. Either way its vectors are now compared by cosine."""
        new = {"mode": "last" if initial.config.causal else "mean", "normalize": True}
        pooling = dict(initial.details.get("pooling", new))
        if pooling.get("similarity_fn_name", "cosine") != "cosine":
            pooling["similarity_fn_name"] = "cosine"
        self.mode, self.width = pooling["mode"], pooling.get("truncate_dim")
        initial = self.with_head(initial, "none")
        return dataclasses.replace(initial, details=initial.details | {"pooling": pooling})

    def _encode(self, records: Sequence[Group], split: Split, initial: InitialModel) -> list[Tokens]:
        """Texts that train are as long as the recipe allows. The others are read as `embed` reads."""
        assert initial.tokenizer is not None
        count = len(records[0].texts)
        tokens: list[Tokens] = [[] for _ in records]
        for numbers, limit in ((split.not_val, initial.limit), (np.sort(split.val), None)):
            texts = [text for number in numbers for text in records[number].texts]
            rows, cut, self.skip = embedding_rows(texts, initial.tokenizer, initial.config, initial.details, limit)
            owners = np.repeat(numbers, count)
            notice_cut([records[owners[place]].where for place in cut], len(rows), max(map(len, rows), default=0))
            for owner, row in zip(owners, rows, strict=True):
                if len(row) <= self.skip:
                    raise UserError(f"{records[owner].where}: a text has no tokens. Remove the record.")
                tokens[owner].append(row)
        return tokens

    def micro_batches(self) -> int:
        """The loss needs the whole batch. `_vectors` takes it a part at a time."""
        return 1

    def count(self, batch: Any) -> Float[Array, ""] | None:
        return None

    def loss(self, params: Params, batch: Any, config: Config, key: PRNGKeyArray | None) -> Measured:
        vectors, added = self._vectors(params, batch, config, key)
        candidates = vectors[:, 1:].swapaxes(0, 1).reshape(-1, vectors.shape[-1])
        cosines = jnp.matmul(vectors[:, 0], candidates.T, precision="highest")
        is_real = batch["text_ids"][:, 0] >= 0
        is_own = jnp.eye(len(cosines), len(candidates), dtype=bool)
        logits = jnp.where(is_own | rivals(jnp.asarray(batch["text_ids"])), SCALE * cosines, -1e9)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, jnp.arange(len(logits)))
        return with_added(jnp.where(is_real, losses, 0).sum() / jnp.maximum(is_real.sum(), 1), added)

    def _vectors(
        self, params: Params, batch: Any, config: Config, key: PRNGKeyArray | None
    ) -> tuple[Float[Array, "B K D"], dict[str, Array]]:
        """With micro-batches, each is run again in the backward pass, so that only one's activations are kept."""
        parts, rows = self.recipe.micro_batches, len(batch["tokens"])
        if parts == 1:
            return self._embed(params, batch["tokens"], batch["mask"], config, key)

        def dealt(x: Array) -> Array:
            """Rows go to the parts in turn, so each part has some on every device."""
            whole = jnp.pad(x, ((0, -rows % parts), (0, 0), (0, 0)))
            return whole.reshape(-1, parts, *x.shape[1:]).swapaxes(0, 1)

        @jax.checkpoint
        def embed_part(part: tuple[Array, Array, Any]) -> tuple[Array, dict[str, Array]]:
            tokens, mask, part_key = part
            return self._embed(params, tokens, mask, config, part_key)

        keys = None if key is None else jax.random.split(key, parts)
        vectors, added = jax.lax.map(embed_part, (dealt(batch["tokens"]), dealt(batch["mask"]), keys))
        return vectors.swapaxes(0, 1).reshape(-1, *vectors.shape[2:])[:rows], jax.tree.map(jnp.mean, added)

    def _embed(
        self, params: Params, tokens: Any, mask: Any, config: Config, key: PRNGKeyArray | None
    ) -> tuple[Float[Array, "B K D"], dict[str, Array]]:
        """Vectors of length 1, and the losses that the model's parts add."""
        rows, count, width = tokens.shape
        real = jnp.reshape(mask, (-1, width))
        out = forward(params, tokens.reshape(-1, width), config, mask=real, logits=None, dropout_key=key)
        pooled = pool_hidden(out.hidden, real, self.mode, False, self.skip)
        pooled = jnp.where(real.any(1, keepdims=True), pooled, 1)  # a filler's zeros would have no finite gradient
        return (pooled / jnp.linalg.norm(pooled, axis=-1, keepdims=True)).reshape(rows, count, -1), out.losses

    def predict(self, params: Params, batch: Any, config: Config) -> Any:
        return self._vectors(params, batch, config, None)[0]

    def judge(self, predictions: dict[int, Any]) -> dict[str, float]:
        numbers = self.val[np.isin(self.val, list(predictions))]  # shuffled, whatever the order of the file
        vectors = np.stack([predictions[number][:, : self.width] for number in numbers])
        scores = None if self.scores is None else self.scores[numbers]
        return judge_vectors(vectors, self.text_ids[numbers], self.is_match[numbers], scores, self.recipe.batch_size)
