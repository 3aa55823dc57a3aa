"""What the tasks with a head for labels share: putting that head on the model, and its mean loss."""

import abc
import dataclasses
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from train.data.example_dataset import Row
from train.data.labels import listing
from train.data.read import Source
from train.evaluate import Request
from train.initial_model import InitialModel
from train.recipe.objectives import OBJECTIVES
from train.recipe.schema import Recipe
from train.tasks.base import Measured, with_auxiliary
from train.tasks.examples import Encoded, ExampleTask
from transformer.config import Config
from transformer.convert.new_head import put_head
from transformer.errors import UserError
from transformer.functional.forward import Output, forward
from transformer.model import Model
from transformer.parts import Params
from transformer.text import tasks
from transformer.text.tasks import TaskEncoder, Window


class HeadTask(ExampleTask):
    """The mean loss of a head's logits against the batch's `labels`."""

    @abc.abstractmethod
    def losses(self, logits: Array, batch: Any, config: Config) -> Array:
        """One for each entry of `counted`."""

    @abc.abstractmethod
    def predicted_fields(self) -> list[str]:
        """The fields that `transformer predict` adds to a record."""

    @abc.abstractmethod
    def predict(self, encoded: Encoded, logits: list[np.ndarray]) -> Sequence[Any]:
        """Their values."""

    def asked_head(self) -> str | None:
        head, allowed = self.recipe.model.head, OBJECTIVES[self.recipe.objective].heads
        if head not in (Config.head, *allowed):
            raise UserError(
                f"The {self.recipe.objective} objective cannot train model.head={head}. "
                f"Leave it out, or choose from: {', '.join(allowed)}."
            )
        return head if head in allowed else None

    def label_names(self) -> tuple[str, ...]:
        """In the order in which the data numbers them. A head that was kept may have another."""
        named = self.recipe.model.labels
        return named if set(named) == set(self.config.labels) else self.config.labels

    def encoder(self, limit: int | None) -> TaskEncoder:
        return TaskEncoder(self.tokenizer, self.config, self.details, limit)

    def counted(self, batch: Any) -> Array:
        """The rows that are no fillers."""
        if "mask" not in batch:
            return jnp.ones(len(batch["labels"]), bool)
        return jnp.any(batch["mask"], axis=-1)

    def count(self, batch: Any) -> Float[Array, ""] | None:
        if not isinstance(batch, Mapping) or "labels" not in batch:  # the user's own batch, for their own loss
            return super().count(batch)
        return self.counted(batch).sum().astype(jnp.float32)

    def loss(self, params: Params, batch: Any, config: Config, key: PRNGKeyArray | None) -> Measured:
        out, counted = _run_model(params, batch, config, key), self.counted(batch)
        assert out.logits is not None
        total = jnp.where(counted, self.losses(out.logits, batch, config), 0).sum()
        return with_auxiliary("task_loss", total / jnp.maximum(counted.sum(), 1), out.losses)

    def forward(self, params: Params, batch: Any, config: Config) -> Array:
        logits = _run_model(params, batch, config, None).logits
        assert logits is not None
        return logits.astype(jnp.float32)

    def evaluate(self, model: Model, source: Source, request: Request, first: int = 0) -> dict[str, Any]:
        if model.config.head not in OBJECTIVES[self.recipe.objective].heads:
            raise UserError(f"{self.recipe.init} has no head for {self.recipe.objective}. Train one first.")
        return super().evaluate(model, source, request) | {"window": self.encoder(request.window).limit}


def _run_model(params: Params, batch: Any, config: Config, key: PRNGKeyArray | None) -> Output:
    mask, types = batch.get("mask"), batch.get("token_type_ids")
    return forward(params, batch["tokens"], config, mask=mask, token_type_ids=types, dropout_key=key)


def labelled_row(inputs: tasks.Row, labels: np.ndarray | None) -> Row:
    row = {"tokens": inputs.tokens, "mask": np.ones(len(inputs.tokens), bool)}
    if inputs.types.any():
        row["token_type_ids"] = inputs.types
    return row if labels is None else row | {"labels": labels}


def unpadded(windows: Sequence[Window], logits: Sequence[np.ndarray]) -> list[np.ndarray]:
    return [own[: len(window.row.tokens)] for window, own in zip(windows, logits, strict=True)]


def short(number: float | None) -> float | None:
    """No more digits than float32 has."""
    return None if number is None else float(f"{number:.7g}")


def with_head(initial: InitialModel, recipe: Recipe, head: str, labels: Sequence[str] = ()) -> InitialModel:
    """A head of that kind with those labels stays. Any other gives way to a new one."""
    old = initial.config
    assert initial.read is not None
    opened = (old, initial.tokenizer, initial.details, initial.read)
    config, _, details, read = put_head(opened, head, labels, jax.random.key(recipe.seed))
    if old.has_task_head and read is not initial.read:
        fate = f"It is replaced by a new {_described(config)}" if config.has_task_head else "It is left out"
        warnings.warn(f"{recipe.init} has a {_described(old)}, which does not fit. {fate}.", stacklevel=2)
    if recipe.model.head_dropout is not None and config.has_task_head:
        config = config.replace(head_dropout=recipe.model.head_dropout)
    return dataclasses.replace(initial, config=config, details=details, read=read)


def _described(config: Config) -> str:
    labels = f" for {listing(config.labels)}" if config.labels else ""
    return f"{config.head} head{labels}"
