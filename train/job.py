"""From a recipe to the model that a run begins with."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from jax.sharding import Mesh

from train.recipe import Recipe
from transformer.config import CODE, EXECUTION, Config, to_record
from transformer.devices import Chip
from transformer.errors import UserError
from transformer.formats.run_folder import RunFolder
from transformer.formats.tokenizer import Tokenizer
from transformer.model import open_model
from transformer.parts import Params

DROPOUT = ("dropout", "attention_dropout", "mlp_dropout")


@dataclass(frozen=True)
class Start:
    """The model that a run begins with. `read` is None for new weights."""

    config: Config
    length: int  # of a training window
    tokenizer: Tokenizer | None = None
    details: dict[str, Any] = dataclasses.field(default_factory=dict)
    read: Callable[[str, Mesh | None], Params] | None = None


def compute_dtype(recipe: Recipe, chip: Chip) -> str:
    if recipe.dtype != "auto":
        return recipe.dtype
    return "bfloat16" if chip.has_bfloat16 else recipe.model.dtype


def open_start(recipe: Recipe, chip: Chip | str, folder: RunFolder | None = None) -> Start:
    if isinstance(chip, str):  # a bare platform stands for a recent chip of it
        chip = Chip(chip, "9.0" if chip == "gpu" else "")
    asked = recipe.model.replace(dtype=compute_dtype(recipe, chip))
    if recipe.init is None:
        return Start(asked, asked.max_len)
    if recipe.tokenizer is not None:
        raise UserError("A model from --init keeps its own tokenizer. Leave out --tokenizer.")
    parts = [part for name in CODE if (part := getattr(asked, name)) is not None]
    config, tokenizer, details, read = open_model(recipe.init, parts=parts)
    default, found = to_record(Config()), to_record(config)
    for name, value in to_record(asked).items():
        if name not in (*DROPOUT, "max_len", "init_std", "residual_init") and value not in (
            default.get(name),
            found.get(name),
        ):
            raise UserError(
                f"The recipe sets model.{name} to {value!r}, but {recipe.init} has {found.get(name)!r}. "
                "A fine-tuned model keeps its shape: remove the setting, or use the finetune recipe."
            )
    config = config.replace(**{name: getattr(asked, name) for name in (*DROPOUT, *EXECUTION)})
    return Start(config, min(asked.max_len, config.max_len), tokenizer, details, read)
