"""The task of a caller of `fit`: their loss, batches and weights, and the recipe's task for the rest."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding
from jaxtyping import Array, Float, PRNGKeyArray

from train.data.datasets import Dataset
from train.initial_model import InitialModel
from train.stored_run import StoredRun
from train.tasks.base import Measured, Task
from train.tasks.custom_batches import CustomDataset, checked_batch, checked_val_batches
from train.tasks.dropped_losses import require_auxiliary_losses
from train.tasks.metrics import loss_and_metrics
from train.tasks.on_policy import OnPolicyTask
from train.tasks.rewards import RewardFunction
from transformer.config import Config
from transformer.errors import UserError
from transformer.functional.losses import language_model_loss
from transformer.parts import Params, Spec, Weight
from transformer.sharding import partition
from transformer.trees import flatten, unflatten

Loss = Callable[[Params, Any, Config, Any], Any]  # returns a mean, or (mean, metrics)
Validate = Callable[[Params, Config], Any]  # the same, on the host


@dataclass(frozen=True, kw_only=True)
class Custom:
    """What the caller of `fit` brings besides a recipe. See there."""

    loss: Loss | None = None
    optimizer: optax.GradientTransformation | None = None
    batches: Callable[[int], Any] | None = None
    extra_weights: Mapping[str, Any] | None = None
    val_batches: Iterable[Any] | None = None
    validate: Validate | None = None
    frozen: Mapping[str, Any] | None = None
    reward: RewardFunction | None = None

    def __post_init__(self) -> None:
        for name in ("loss", "batches", "validate"):
            if name in self.given and not callable(getattr(self, name)):
                raise UserError(f"{name} must be a function, got a {type(getattr(self, name)).__name__}.")
        if self.frozen is not None:
            _check_frozen(self.frozen)
        for name in ("extra_weights", "frozen"):
            if name in self.given and self.loss in (None, language_model_loss):
                raise UserError(f"Nothing would read {name}. Pass a loss that uses these weights.")

    @property
    def given(self) -> set[str]:
        return {name for name, value in vars(self).items() if value is not None}


class CustomTask(Task):
    def __init__(self, built_in: Task, own: Custom, config: Config) -> None:
        super().__init__(built_in.recipe)
        self.built_in, self.own = built_in, own
        self.needs_reference = built_in.needs_reference
        self.own_loss = None if own.loss is language_model_loss else own.loss
        self.takes_max_segments = built_in.takes_max_segments and self.own_loss is None
        self.first = None if own.batches is None else checked_batch(own.batches(0), "Step 0", config)
        self.extra = {} if own.extra_weights is None else _checked_weights(own.extra_weights)
        self.frozen = jax.tree.map(lambda x: x.astype(jax.dtypes.canonicalize_dtype(x.dtype)), dict(own.frozen or {}))
        if isinstance(built_in, OnPolicyTask) and own.given & {"batches", "val_batches"}:
            objective = built_in.recipe.objective
            raise UserError(
                f"The {objective} objective samples its own batches. Give its prompts as data and val_data."
            )

    def open(self, initial: InitialModel, stored: StoredRun) -> tuple[Dataset, InitialModel]:
        recipe, own = self.recipe, self.own
        fallback, example = None, self.first
        if own.batches is None or recipe.data:
            fallback, initial = self.built_in.open(initial, stored)
            example = fallback.example if example is None else example
        elif recipe.val_data or recipe.tokenizer not in (None, "char"):
            raise UserError("With your own batches, val_data and tokenizer also need recipe.data.")
        val_batches = None if own.val_batches is None else checked_val_batches(own.val_batches, initial.config)
        self.best_by = None if self._scores_own else self.built_in.best_by
        return CustomDataset(fallback, own.batches, example, val_batches, initial.config), initial

    def loss(self, params: Params, batch: Any, config: Config, key: PRNGKeyArray | None) -> Measured:
        if self.own_loss is None:
            return self.built_in.loss(params, batch, config, key)
        if key is not None and (config.num_experts or config.attention_part or config.feed_forward_part):
            require_auxiliary_losses(lambda *given: self._own_loss(config, *given)[0], config, params, batch, key)
        return self._own_loss(config, params, batch, key)

    def _own_loss(self, config: Config, params: Params, batch: Any, key: PRNGKeyArray | None) -> Measured:
        assert self.own_loss is not None
        return loss_and_metrics(self.own_loss(params, batch, config, key), "The loss")

    def val_loss(self, params: Params, batch: Any, config: Config) -> Measured:
        return (
            self.loss(params, batch, config, None)
            if self._scores_own
            else self.built_in.val_loss(params, batch, config)
        )

    def outputs(self, params: Params, batch: Any, config: Config) -> Any:
        """A loss scores the user's batches. The recipe's data is scored as in any run on it."""
        outputs = self.built_in.outputs if self.own.val_batches is None else super().outputs
        return outputs(params, batch, config)

    def validate(self, outputs: Iterable[Any]) -> dict[str, float]:
        return self.built_in.validate(outputs) if self.own.val_batches is None else super().validate(outputs)

    def micro_batches(self) -> int:
        return self.built_in.micro_batches() if self.own_loss is None else self.recipe.micro_batches

    @property
    def _scores_own(self) -> bool:
        return self.own_loss is not None and self.own.val_batches is not None

    def count(self, batch: Any) -> Float[Array, ""] | None:
        return self.built_in.count(batch)

    def batch_shape(self, initial: InitialModel) -> tuple[int, int]:
        if self.first is None:
            return self.built_in.batch_shape(initial)
        has_tokens = isinstance(self.first, dict) and "tokens" in self.first
        shape = self.first["tokens"].shape if has_tokens else jax.tree.leaves(self.first)[0].shape
        return shape[0], math.prod(shape[1:2])

    def extra_weights(self, config: Config) -> Spec:
        own = {path: x if isinstance(x, Weight) else Weight(x.shape, init="zeros") for path, x in self.extra.items()}
        return self.built_in.extra_weights(config) | unflatten(own)

    def extra_values(self) -> Params:
        own = {path: x for path, x in self.extra.items() if not isinstance(x, Weight)}
        return self.built_in.extra_values() | unflatten(own)

    def frozen_weights(self, config: Config, mesh: Mesh) -> Params:
        own = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=_split(x, mesh)), self.frozen)
        return self.built_in.frozen_weights(config, mesh) | own

    def frozen_values(self, config: Config, mesh: Mesh) -> Params:
        own = jax.tree.map(lambda x: jax.device_put(x, _split(x, mesh)), self.frozen)
        return self.built_in.frozen_values(config, mesh) | own

    def takes_fillers(self, config: Config) -> bool:
        return self.own.loss is None and self.own.batches is None and self.built_in.takes_fillers(config)

    def is_by_row(self, config: Config) -> bool:
        """A user's loss may mix rows, as a contrastive one does."""
        return self.own_loss is None and self.built_in.is_by_row(config)


def _checked_weights(weights: Any) -> dict[str, Weight | np.ndarray]:
    """By path. Arrays are copied, since a step overwrites the weights that it is given."""
    if not isinstance(weights, Mapping) or not flatten(weights):
        raise UserError('extra_weights must be a dict with a Weight or an array in it, such as {"classifier": ...}.')
    _check_names(weights)
    checked: dict[str, Weight | np.ndarray] = {}
    for path, leaf in flatten(weights).items():
        if isinstance(leaf, Weight):
            checked[path] = leaf
        elif isinstance(leaf, float) or (hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.floating)):
            checked[path] = np.array(leaf, np.float32)
        else:
            kind = getattr(leaf, "dtype", type(leaf).__name__)
            raise UserError(f"The extra weight {path} must be a Weight, an array of floats or a dict, got {kind}.")
        if 0 in checked[path].shape:
            raise UserError(f"The extra weight {path} is empty: its shape is {checked[path].shape}.")
    return checked


def _check_frozen(frozen: Any) -> None:
    leaves = jax.tree.leaves(frozen)
    if not isinstance(frozen, Mapping) or not leaves or not all(hasattr(x, "dtype") for x in leaves):
        raise UserError(
            'frozen must be a dict of arrays or trees of arrays, such as {"teacher": model.params}. '
            "To keep some of the model's own weights from training, give them 0 in optimizer.multipliers."
        )
    _check_names(frozen)


def _split(weight: Any, mesh: Mesh) -> NamedSharding:
    """As it is, if it lies on the run's mesh. Otherwise FSDP splits a matrix along its longest axis."""
    if getattr(getattr(weight, "sharding", None), "mesh", None) == mesh:
        return weight.sharding
    longest = np.argmax(weight.shape) if weight.ndim > 1 else None
    axes = ["embed" if axis == longest else None for axis in range(weight.ndim)]
    return NamedSharding(mesh, partition(mesh, weight.shape, axes))


def _check_names(weights: Mapping[Any, Any]) -> None:
    for name, entry in weights.items():
        if not isinstance(name, str) or not name or "/" in name:
            raise UserError(f"The name of a weight must be text without a slash, got {name!r}.")
        if isinstance(entry, Mapping):
            _check_names(entry)
