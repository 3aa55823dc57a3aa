"""How a command reads files for a run, and which task it does: as the run did, unless a flag says otherwise."""

import dataclasses
import warnings
from collections.abc import Collection, Mapping
from typing import Any

from train.data.files import matches
from train.data.read import CHOICES, FIELD_SETTINGS, Reading
from train.recipe.objectives import ON_POLICY
from train.recipe.of_run import recipe_of_run
from train.recipe.schema import Recipe
from train.recipe.tasks import filled
from train.tasks.base import Task, choose_task
from transformer.config import Config
from transformer.settings import flag
from transformer.storage.files import any_path


def reading_for(model: str, chosen: Recipe, typed: Collection[str]) -> Reading:
    """The choices in `chosen` that are `typed`. The others are those of `model`, if it is a run directory."""
    reading, run = Reading.of(chosen), recipe_of_run(model)
    if run is None:
        return reading
    # Another file may be saved otherwise, and a wrong encoding would garble it without an error.
    are_its_files = _files(chosen.data) <= _files([*run.data, *run.val_data])
    names = [name for name in CHOICES if are_its_files or name in (*FIELD_SETTINGS, "parse_special")]
    taken = {
        name: getattr(run, name) for name in names if name not in typed and getattr(run, name) != getattr(reading, name)
    }
    if flags := [f"{flag(name)} {value}" for name, value in taken.items() if name not in FIELD_SETTINGS]:
        warnings.warn(f"The data is read with the run's own settings: {' '.join(flags)}.", stacklevel=2)
    return dataclasses.replace(reading, **taken, inherited=frozenset(taken))


def _files(patterns: Collection[str]) -> set[str]:
    paths = [any_path(pattern) for pattern in patterns]
    return {str(file.resolve()) for path in paths for file in ([path] if path.is_file() else matches(path))}


def task_for(
    model: str, config: Config, reading: Reading, objective: str = "auto", settings: Mapping[str, Any] | None = None
) -> Task:
    """With the settings of the run in the folder `model`, if it is one, such as its batch size."""
    run = recipe_of_run(model) or Recipe()
    typed = {
        name: getattr(reading, name) if name in reading.given else None for name in ("source_field", "target_field")
    }
    if objective == "auto":  # a model that trained on its own replies is a language model like any other
        objective = "next_token" if run.objective in ON_POLICY else run.objective
    values = {"init": model, "objective": objective, "mix": (), **(settings or {})}
    task = choose_task(filled(run, values | typed | {"parse_special": reading.parse_special}), config)
    task.check(config)
    return task
