"""Task: all that the trainer and the commands know about what a model learns."""

import abc
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, PRNGKeyArray

from train.data.datasets import Dataset
from train.data.read import Source
from train.evaluate import Request
from train.initial_model import InitialModel
from train.recipe.objectives import OBJECTIVES
from train.recipe.schema import Recipe
from train.recipe.tasks import objective_of, with_task_defaults
from train.stored_run import StoredRun
from train.tasks.metrics import check_metrics
from transformer.config import Config
from transformer.errors import UserError
from transformer.functional.losses import counted_targets
from transformer.model import Model
from transformer.parts import Params, Spec

# A loss, and further numbers to log. Each is a mean over what `Task.count` counts.
Measured = tuple[Float[Array, ""], dict[str, Any]]


class Task(abc.ABC):
    """A run's batches, its loss and its validation. Only `open` and `loss` have no default."""

    reads: ClassVar[type[Source]] = Source
    best_by: str | None = None  # the validation metric whose highest value marks the best checkpoint; None: lowest loss
    needs_reference: bool = False  # whether `loss` finds the initial model's weights in params["reference"]
    takes_max_segments: bool = False  # whether `loss` hands batch["max_segments"] to the model

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe

    def check(self, config: Config) -> None:  # noqa: B027
        """Refuse a model that cannot learn this."""

    def take_reward(self, reward: Callable[..., Any] | None) -> None:
        """The user's reward function. It is code, so no recipe holds it."""
        if reward is not None:
            raise UserError(f"A reward is for the grpo objective, and this one is {self.recipe.objective}.")

    @abc.abstractmethod
    def open(self, initial: InitialModel, stored: StoredRun) -> tuple[Dataset, InitialModel]:
        """Read the data. It may settle the model's tokenizer, head and length."""

    @abc.abstractmethod
    def loss(self, params: Params, batch: Any, config: Config, key: PRNGKeyArray | None) -> Measured:
        """What training lowers."""

    def val_loss(self, params: Params, batch: Any, config: Config) -> Measured:
        return self.loss(params, batch, config, None)

    def outputs(self, params: Params, batch: Any, config: Config) -> Any:
        """On the devices, what a validation batch gives: here, `val_loss` and how many things it is a mean of."""
        count = self.count(batch)
        return self.val_loss(params, batch, config), len(jax.tree.leaves(batch)[0]) if count is None else count

    def validate(self, outputs: Iterable[Any]) -> dict[str, float]:
        """On the host, the "loss" and the metrics of all those batches. Empty if nothing counts."""
        return weighted_means(outputs)[0]

    def evaluate(self, model: Model, source: Any, request: Request) -> dict[str, Any]:
        """What `transformer eval` reports. `source` is of the kind that it `reads`."""
        raise UserError(f"The {self.recipe.objective} objective is scored only while it trains. Leave out --objective.")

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

    def frozen_weights(self, config: Config, mesh: Mesh) -> Params:
        """ShapeDtypeStructs of weights that the loss reads and that never train. `params` holds these by name too."""
        return {}

    def frozen_values(self, config: Config, mesh: Mesh) -> Params:
        """Those weights, on the devices. No checkpoint holds them."""
        return {}

    def takes_fillers(self, config: Config) -> bool:
        """Whether filler rows leave the loss as it is, so that any batch can spread over any devices."""
        return not mixes_rows(config)

    def is_by_row(self, config: Config) -> bool:
        """Whether the loss treats each row alone, so that a device need not see the others' rows."""
        return not mixes_rows(config)


def choose_task(recipe: Recipe, config: Config) -> Task:
    """Its `recipe` has the task's defaults."""
    recipe = with_task_defaults(recipe, config)
    module, _, name = OBJECTIVES[objective_of(recipe, config)].task.partition(":")
    # Not importlib: this import must follow transformer/train.py, as import statements do.
    return getattr(__import__(module, fromlist=[name]), name)(recipe)


def mixes_rows(config: Config) -> bool:
    """The experts' balancing loss mixes rows, and so may a user's part."""
    return bool(config.num_experts) or config.attention_part is not None or config.feed_forward_part is not None


def with_auxiliary(name: str, loss: Float[Array, ""], auxiliary: dict[str, Array]) -> Measured:
    """`plus_auxiliary`. If there are any such terms, the task's own is logged under `name`."""
    return plus_auxiliary(loss, {name: loss} if auxiliary else {}, auxiliary)


def plus_auxiliary(loss: Float[Array, ""], metrics: dict[str, Any], auxiliary: dict[str, Array]) -> Measured:
    """Add what the model's parts gave to `add_loss`, and log each term."""
    terms = check_metrics(auxiliary, "A part's add_loss", taken=metrics)
    return sum(terms.values(), loss), metrics | terms


def weighted_means(outputs: Iterable[tuple[Measured, Any]]) -> tuple[dict[str, float], int]:
    """The means over all of the batches' things, and how many those are."""
    sums: dict[str, float] = {}
    total = 0.0
    for (loss, metrics), count in outputs:
        if count:
            total += float(count)
            for name, mean in {"loss": loss, **metrics}.items():
                sums[name] = sums.get(name, 0.0) + float(mean) * float(count)
    return {name: value / total for name, value in sums.items()}, int(total)


def refuse_pair_fields(recipe: Recipe) -> None:
    if recipe.source_field is not None or recipe.target_field is not None:
        raise UserError(
            "--source-field and --target-field are for an encoder-decoder, and this model has no encoder: see the "
            "translate recipe. Name two fields with --text-field A,B."
        )
