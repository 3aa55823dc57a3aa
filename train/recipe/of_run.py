"""The recipe that a model was trained with, for commands that read data as its run did."""

from train.recipe.file import read_recipe
from train.recipe.schema import Recipe
from transformer.storage.files import any_path
from transformer.storage.run_folder import RunFolder


def recipe_of_run(model: str) -> Recipe | None:
    """None if `model` is not a run directory."""
    folder = RunFolder(any_path(model))
    return read_recipe(folder.recipe) if folder.exists and folder.recipe.is_file() else None
