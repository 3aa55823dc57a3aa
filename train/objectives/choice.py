"""The objectives that a recipe can name."""

from train.objectives.base import Objective
from train.objectives.classify import Classify
from train.objectives.contrastive import Contrastive
from train.objectives.language import Masked, NextToken, language_objective
from train.objectives.pairs import Pairs
from train.objectives.preference import Preference
from train.objectives.span import Span
from train.objectives.tag import Tag
from train.recipe.schema import Recipe
from train.recipe.tasks import with_task_defaults
from transformer.config import Config

OBJECTIVES: dict[str, type[Objective]] = {
    "next_token": NextToken,
    "masked": Masked,
    "pairs": Pairs,
    "classify": Classify,
    "tag": Tag,
    "span": Span,
    "contrastive": Contrastive,
    "preference": Preference,
}


def choose_objective(recipe: Recipe, config: Config) -> Objective:
    """Its `recipe` has the task's defaults."""
    recipe = with_task_defaults(recipe, config)
    if recipe.objective == "auto":
        return Pairs(recipe) if config.encoder_layers else language_objective(recipe, config)
    return OBJECTIVES[recipe.objective](recipe)
