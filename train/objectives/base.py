"""The protocol between an objective and the trainer, which knows nothing else about what is learnt."""

import abc
from collections.abc import Iterator, Mapping
from typing import Any, Protocol

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from train.devices.layout import Layout
from train.recipe.schema import Recipe
from train.start.model import InitialModel
from transformer.config import Config
from transformer.functional.losses import counted_targets
from transformer.parts import Params, Spec
from transformer.storage.run_folder import RunFolder

# A loss, and further numbers to log. Each is a mean over what `Objective.count` counts.
Measured = tuple[Float[Array, ""], dict[str, Any]]


class Data(Protocol):
    """A run's batches: trees of NumPy arrays, each with a leading axis of rows."""

    @property
    def identity(self) -> Mapping[str, Any]:
        """JSON values that tell this data from other data. A run resumes only if they are the same."""

    @property
    def summary(self) -> str | None:
        """A line for the terminal."""

    @property
    def example(self) -> Any:
        """Any batch. It shows which masks the attention kernel will meet."""

    @property
    def train_rows(self) -> int:
        """How many rows of batches make one pass over the data."""

    @property
    def val_rows(self) -> int:
        """How many validation rows a `limit` chooses among."""

    def rows(self, seed: int, batch_size: int, step: int, rows: Int[np.ndarray, " N"]) -> Any:
        """These rows of this step's batch, from the arguments alone. Row -1 is a filler, which counts for nothing."""

    def validation(self, layout: Layout, limit: int | None = None) -> Iterator[Any]:
        """Batches of shape [1, rows, ...] on the devices: every row, or about `limit` that are always the same."""


class Objective(abc.ABC):
    """What a run learns: its batches, its loss and its metrics. `open` and `loss` have no default."""

    best_by: str | None = None  # the validation metric whose highest value marks the best checkpoint; None: lowest loss
    needs_reference: bool = False  # whether `loss` finds the initial model's weights in params["reference"]
    takes_max_segments: bool = False  # whether `loss` hands batch["max_segments"] to the model
    predicts: bool = False  # whether it validates by `predict` and `judge`, in place of `score` and `summarize`

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe

    @abc.abstractmethod
    def open(self, initial: InitialModel, folder: RunFolder | None) -> tuple[Data, InitialModel]:
        """Read the data. It may settle the model's tokenizer and vocabulary. `folder` may hold a run to resume."""

    @abc.abstractmethod
    def loss(self, params: Params, batch: Any, config: Config, key: PRNGKeyArray | None) -> Measured:
        """What training lowers."""

    def check(self, config: Config) -> None:  # noqa: B027
        """Refuse a model that cannot learn this."""

    def score(self, params: Params, batch: Any, config: Config) -> Measured:
        """What validation reports."""
        return self.loss(params, batch, config, None)

    def summarize(self, means: dict[str, float]) -> dict[str, float]:
        """The validation metrics to log, given their means. The place for one that is no mean, such as F1."""
        return means

    def predict(self, params: Params, batch: Any, config: Config) -> Any:
        """Arrays with a row for each of the batch's, such as logits."""
        raise NotImplementedError

    def judge(self, predictions: dict[int, Any]) -> dict[str, float]:
        """On the host, the "loss" and the metrics of these examples, which are keyed by number."""
        raise NotImplementedError

    def count(self, batch: Any) -> Float[Array, ""] | None:
        """How many things this batch's loss is a mean of: its counted `targets`. None stands for its rows."""
        targets = batch.get("targets") if isinstance(batch, Mapping) else None
        if targets is None or targets.ndim != 2 or not jnp.issubdtype(targets.dtype, jnp.integer):
            return None
        if np.shape(batch.get("mask")) == targets.shape:
            targets = counted_targets(batch)
        return (targets >= 0).sum().astype(jnp.float32)

    def batch_shape(self, initial: InitialModel) -> tuple[int, int]:
        """A training batch's rows, and the tokens in each."""
        return self.recipe.batch_size, initial.length

    def micro_batches(self) -> int:
        """How many parts of a batch `loss` is called on."""
        return self.recipe.micro_batches

    def extra_weights(self, config: Config) -> Spec:
        """Weights that train beside the model's. `params` holds them under their own names."""
        return {}

    def extra_values(self) -> Params:
        """The first values of those of them that are not drawn at random."""
        return {}

    def takes_fillers(self, config: Config) -> bool:
        """Whether filler rows leave the loss as it is, so that any batch can spread over any devices."""
        return False

    def is_by_row(self, config: Config) -> bool:
        """Whether the loss treats each row alone, so that a device need not see the others' rows."""
        return False
