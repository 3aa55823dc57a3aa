"""What the objectives on labelled examples share: reading them, a head for their labels, and its mean loss."""

import abc
import dataclasses
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from train.data.corpus import Source, open_sources
from train.data.records import reading_of
from train.data.tasks.names import listing
from train.objectives.base import Measured, Objective
from train.objectives.metrics import check_metrics
from train.start.examples import fingerprint
from train.start.model import InitialModel
from transformer.config import Config
from transformer.convert.new_head import put_head
from transformer.errors import UserError
from transformer.functional.forward import Output, forward
from transformer.parts import Params

Record = TypeVar("Record")


class Task(Objective):
    """Fine-tuning on examples in memory. Validation predicts on the devices, and is scored as `eval` scores."""

    predicts = True

    def check(self, config: Config) -> None:
        recipe = self.recipe
        if config.has_source:
            raise UserError(
                f"The {recipe.objective} objective needs an encoder or a decoder, and {recipe.init} is both. "
                "To have it write its answers as text, leave out --objective and give it pairs."
            )
        if recipe.source_field is not None or recipe.target_field is not None:
            raise UserError("--source-field and --target-field are for an encoder-decoder. Use --text-field A,B.")
        if not recipe.data:
            raise UserError(f"The {recipe.objective} objective needs examples. Give a file of them with --data.")

    def read(self, initial: InitialModel, reader: Callable[[Source], list[Record]]) -> tuple[list[Record], int]:
        """The records of `data` and then of `val_data`, and how many the former are."""
        self.check(initial.config)
        if initial.tokenizer is None:
            raise UserError(f"{self.recipe.init} has no tokenizer to read {self.name} with.")
        first, *others = map(reader, open_sources(self.recipe.data, self.recipe.val_data, reading_of(self.recipe)))
        return first + [record for records in others for record in records], len(first)

    @property
    def name(self) -> str:
        return ", ".join(self.recipe.data)

    def identity(self, contents: Sequence[Any], given: int) -> dict[str, Any]:
        """`contents` holds what each record says, as JSON values."""
        val_data = fingerprint(contents[given:]) if self.recipe.val_data else None
        return {"objective": self.recipe.objective, "data": fingerprint(contents[:given]), "val_data": val_data}

    def asked_head(self, allowed: Sequence[str]) -> str | None:
        head = self.recipe.model.head
        if head not in (Config.head, *allowed):
            raise UserError(
                f"The {self.recipe.objective} objective cannot train model.head={head}. "
                f"Leave it out, or choose from: {', '.join(allowed)}."
            )
        return head if head in allowed else None

    def with_head(self, initial: InitialModel, head: str, labels: Sequence[str] = ()) -> InitialModel:
        """A head of that kind with those labels stays. Any other gives way to a new one."""
        old = initial.config
        assert initial.read is not None
        opened = (old, initial.tokenizer, initial.details, initial.read)
        config, _, details, read = put_head(opened, head, labels, jax.random.key(self.recipe.seed))
        if old.has_task_head and read is not initial.read:
            fate = f"It is replaced by a new {_described(config)}" if config.has_task_head else "It is left out"
            warnings.warn(f"{self.recipe.init} has a {_described(old)}, which does not fit. {fate}.", stacklevel=2)
        if self.recipe.model.head_dropout is not None and config.has_task_head:
            config = config.replace(head_dropout=self.recipe.model.head_dropout)
        return dataclasses.replace(initial, config=config, details=details, read=read)

    def takes_fillers(self, config: Config) -> bool:
        return not _mixes_rows(config)


class HeadTask(Task):
    """The mean loss of a head's logits against the batch's `labels`."""

    @abc.abstractmethod
    def losses(self, logits: Array, batch: Any, config: Config) -> Array:
        """One for each entry of `counted`."""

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
        return with_added(total / jnp.maximum(counted.sum(), 1), out.losses)

    def predict(self, params: Params, batch: Any, config: Config) -> Any:
        return _run_model(params, batch, config, None).logits

    def is_by_row(self, config: Config) -> bool:
        return not _mixes_rows(config)


def _mixes_rows(config: Config) -> bool:
    """The experts' balancing loss mixes rows, and so may a user's part."""
    return bool(config.num_experts) or config.attention_part is not None or config.feed_forward_part is not None


def _described(config: Config) -> str:
    labels = f" for {listing(config.labels)}" if config.labels else ""
    return f"{config.head} head{labels}"


def _run_model(params: Params, batch: Any, config: Config, key: PRNGKeyArray | None) -> Output:
    mask, types = batch.get("mask"), batch.get("token_type_ids")
    return forward(params, batch["tokens"], config, mask=mask, token_type_ids=types, dropout_key=key)


def with_added(loss: Float[Array, ""], added: dict[str, Array]) -> Measured:
    """Plus what the model's parts gave to `add_loss`."""
    if not added:
        return loss, {}
    terms = check_metrics(added, "A part's add_loss", taken=["task_loss"])
    return sum(terms.values(), loss), {"task_loss": loss, **terms}
