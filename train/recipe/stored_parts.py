"""Which of the user's parts a recipe's model has: those that were named, or else those that it is stored with."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from train.recipe.parts import choose_parts
from train.recipe.reading import PartNames
from train.recipe.schema import Recipe
from transformer.config import code_of, recorded_code
from transformer.part_records import Code
from transformer.settings import warn_idle
from transformer.storage import checkpoint
from transformer.storage.files import any_path
from transformer.storage.run_folder import RunFolder


def with_parts(recipe: Recipe, names: PartNames, parts: Mapping[str, Code], recipe_file: Path) -> Recipe:
    """`parts` is what the files of --parts define. A record only ever chooses among those."""
    stored = {key: value for key, value in _stored_model(recipe, recipe_file).items() if key not in names}
    chosen = {field: choose_parts(field, name, parts) for field, name in names.items() if name is not None}
    chosen |= recorded_code(stored, parts)
    if chosen:
        recipe = recipe.replace(model=chosen)
    if parts and not code_of(recipe.model):
        advice = "Name one with --model.attention-part, --model.feed-forward-part or --model.score-mod"
        warn_idle({"--parts": f"the model has no part. {advice}"})
    return recipe


def _stored_model(recipe: Recipe, recipe_file: Path) -> dict[str, Any]:
    """The record of the run that the recipe is from, or that it resumes, or of the model that it fine-tunes."""
    folders = [recipe_file.parent] if recipe_file.name == "recipe.toml" else []
    folders += [any_path(name) for name in (recipe.out, recipe.init) if name is not None]
    for folder in folders:
        if RunFolder(folder).exists:
            identity = RunFolder(folder).read()["identity"]
            return {key.removeprefix("model."): value for key, value in identity.items() if key.startswith("model.")}
        if (folder / checkpoint.MANIFEST).is_file():
            return checkpoint.read_manifest(folder)["config"]
    return {}
