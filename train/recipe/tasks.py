"""What a task's recipe holds where the user gave nothing, and how long a run is once its data is known."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from train.recipe.schema import Recipe, given_keys
from train.recipe.sections import SECTIONS
from transformer.config import SEQUENCE_HEADS, Config
from transformer.settings import given, mark_given
from transformer.trees import unflatten


@dataclasses.dataclass(frozen=True)
class Usual:
    batch_size: int
    learning_rate: float  # for all the weights of a model of width NARROW
    length: int = 512  # longer examples raise it, unless they are read in windows
    epochs: int = 3
    least_steps: int = 200  # a small file is read more often, since a new head takes a while to learn


USUAL = {
    "classify": Usual(32, 1e-4),
    "tag": Usual(16, 2e-4),
    "span": Usual(16, 1e-4, length=384, epochs=2),
    "contrastive": Usual(32, 4e-5, epochs=1, least_steps=50),
    "preference": Usual(8, 1e-5, length=1024, epochs=1, least_steps=1),
}
OBJECTIVE_OF_HEAD = dict.fromkeys(SEQUENCE_HEADS, "classify") | {"tagger": "tag", "span": "span"}
NARROW = 384
LORA_FACTOR, HIGHEST_RATE = 10, 1e-3
MOST_EPOCHS, MOST_STEPS = 30, 400  # further passes end here, unless they are asked for
VALIDATIONS = 5


def filled(recipe: Recipe, values: Mapping[str, Any]) -> Recipe:
    """A copy with these values, none of which counts as given."""
    changes = unflatten(values, ".")
    for name in SECTIONS.keys() & changes.keys():
        section = getattr(recipe, name)
        changes[name] = mark_given(dataclasses.replace(section, **changes[name]), given(section))
    return mark_given(dataclasses.replace(recipe, **changes), given(recipe))


def _unless_given(recipe: Recipe, values: Mapping[str, Any]) -> Recipe:
    chosen = given_keys(recipe)
    return filled(recipe, {key: value for key, value in values.items() if key not in chosen})


def with_task_defaults(recipe: Recipe, config: Config) -> Recipe:
    """`config` is that of `init`, whose head "auto" follows."""
    if recipe.objective == "auto" and config.head in OBJECTIVE_OF_HEAD:
        recipe = filled(recipe, {"objective": OBJECTIVE_OF_HEAD[config.head]})
    if recipe.objective not in USUAL:
        return recipe
    usual = USUAL[recipe.objective]
    rate = usual.learning_rate * min(1, NARROW / config.d_model) ** 1.5
    if recipe.lora_rank:
        rate = min(LORA_FACTOR * rate, HIGHEST_RATE)
    values = {
        "batch_size": math.ceil(usual.batch_size / recipe.micro_batches) * recipe.micro_batches,
        "eval_batches": 32,
        "model.max_len": min(usual.length, config.max_len),
        "optimizer.learning_rate": float(f"{rate:.1e}"),
        "optimizer.weight_decay": 0.01,
        "optimizer.warmup_steps": 20,
    }
    return _unless_given(recipe, values | _dropout(recipe, config))


def _dropout(recipe: Recipe, config: Config) -> dict[str, Any]:
    """As published. A rate that the user gave replaces it, but adds none where the model has none by design."""
    if recipe.objective == "preference":  # noise would part the model from its reference
        return {}
    if "dropout" in given(recipe.model):
        return {"model.mlp_dropout": 0.0 if config.mlp_dropout == 0 else None}
    return {f"model.{name}": getattr(config, name) for name in ("dropout", "attention_dropout", "mlp_dropout")}


def with_steps(recipe: Recipe, epoch_steps: float, whole_steps: float, stored: int | None) -> Recipe:
    """The recipe with the `steps` that its epochs come to.

    A fine-tune that was given neither takes the `stored` steps of the run that it resumes. A new one takes at least
    `whole_steps`, which read all of its data.
    """
    is_task = recipe.objective in USUAL
    if recipe.epochs is not None:
        recipe = filled(recipe, {"steps": max(1, math.ceil(round(recipe.epochs * epoch_steps, 6)))})
    elif recipe.init is not None and "steps" not in given(recipe):
        steps = _task_steps(USUAL[recipe.objective], epoch_steps) if is_task else recipe.steps
        recipe = filled(recipe, {"steps": stored or max(steps, math.ceil(whole_steps))})
    if not is_task:
        return recipe
    every = max(10, math.ceil(recipe.steps / VALIDATIONS))
    return _unless_given(recipe, {"eval_every": min(every, 1000), "checkpoint_every": min(every, 1000)})


def _task_steps(usual: Usual, epoch_steps: float) -> int:
    epochs = min(max(usual.epochs, math.ceil(usual.least_steps / epoch_steps)), MOST_EPOCHS)
    return min(math.ceil(epochs * epoch_steps), MOST_STEPS)
