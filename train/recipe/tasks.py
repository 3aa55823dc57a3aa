"""What a task's recipe holds where the user gave nothing, and how long a run is once its data is known."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from train.recipe.objectives import FINE_TUNING, OBJECTIVES, Defaults
from train.recipe.schema import Recipe, given_keys
from train.recipe.sections import SECTIONS
from transformer.config import Config
from transformer.settings import given, mark_given
from transformer.trees import unflatten

NARROW = 384
LORA_FACTOR, HIGHEST_RATE = 10, 1e-3
MOST_EPOCHS, MOST_STEPS = 30, 400  # further passes end here, unless they are asked for
VALIDATIONS = 5
REPLY_TOKENS = 256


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


def objective_of(recipe: Recipe, config: Config) -> str:
    """`auto` follows the model."""
    if recipe.objective != "auto":
        return recipe.objective
    if recipe.teacher is not None:
        return "distill"
    by_head = next((name for name, objective in OBJECTIVES.items() if config.head in objective.heads), None)
    return by_head or ("pairs" if config.encoder_layers else "next_token" if config.causal else "masked")


def with_task_defaults(recipe: Recipe, config: Config) -> Recipe:
    """`config` is that of `init`."""
    if (objective := objective_of(recipe, config)) not in FINE_TUNING:
        return recipe
    recipe, usual = filled(recipe, {"objective": objective}), FINE_TUNING[objective]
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
    if usual.generations is not None:
        recipe = _with_sampling(recipe, config, usual.generations)
        multiple = math.lcm(recipe.micro_batches, recipe.generations or 1)
        values |= {"batch_size": math.ceil(usual.batch_size / multiple) * multiple, "eval_batches": 4, "log_every": 1}
    return _unless_given(recipe, values | (_dropout(recipe, config) if usual.has_dropout else {}))


def _with_sampling(recipe: Recipe, config: Config, generations: int) -> Recipe:
    context = min(recipe.model.max_len, config.max_len) if "max_len" in given(recipe.model) else config.max_len
    usual = {"generations": generations, "max_new_tokens": min(REPLY_TOKENS, max(1, context // 2))}
    return filled(recipe, {name: value for name, value in usual.items() if getattr(recipe, name) is None})


def _dropout(recipe: Recipe, config: Config) -> dict[str, Any]:
    """As published. A rate that the user gave replaces it, but adds none where the model has none by design."""
    if "dropout" in given(recipe.model):
        return {"model.mlp_dropout": 0.0 if config.mlp_dropout == 0 else None}
    return {f"model.{name}": getattr(config, name) for name in ("dropout", "attention_dropout", "mlp_dropout")}


def with_steps(recipe: Recipe, epoch_steps: float, whole_steps: float, stored: int | None) -> Recipe:
    """The recipe with the `steps` that its epochs come to.

    A fine-tune that was given neither takes the `stored` steps of the run that it resumes. A new one takes at least
    `whole_steps`, which read all of its data.
    """
    is_task = recipe.objective in FINE_TUNING
    if recipe.epochs is not None:
        recipe = filled(recipe, {"steps": max(1, math.ceil(round(recipe.epochs * epoch_steps, 6)))})
    elif recipe.init is not None and "steps" not in given(recipe):
        steps = _task_steps(FINE_TUNING[recipe.objective], epoch_steps) if is_task else recipe.steps
        recipe = filled(recipe, {"steps": stored or max(steps, math.ceil(whole_steps))})
    if not is_task:
        return recipe
    every = max(10, math.ceil(recipe.steps / VALIDATIONS))
    return _unless_given(recipe, {"eval_every": min(every, 1000), "checkpoint_every": min(every, 1000)})


def _task_steps(usual: Defaults, epoch_steps: float) -> int:
    epochs = min(max(usual.epochs, math.ceil(usual.least_steps / epoch_steps)), MOST_EPOCHS)
    return min(math.ceil(epochs * epoch_steps), MOST_STEPS)
