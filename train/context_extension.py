"""Giving a pretrained model a longer context, by stretching its rotary positions."""

from typing import Any

from train.recipe.sections import is_chosen
from transformer.config import ROTARY, Config, has_rope
from transformer.errors import UserError


def with_longer_context(config: Config, asked: Config, name: str) -> Config:
    """`config`, which is that of the model `name`, with `asked`'s context if that also says how to reach it."""
    if asked.max_len <= config.max_len:
        return config
    if not has_rope(config):
        if asked.rope_scaling != config.rope_scaling:
            raise UserError(f"Only rotary positions can be stretched, and {name}'s positions are {config.positions}.")
        return config
    changes = {field: getattr(asked, field) for field in ROTARY if is_chosen(asked, field)}
    differs = any(value != getattr(config, field) for field, value in changes.items())
    if not differs and changes.get("rope_scaling") != "yarn":
        return config
    if changes.get("rope_scaling", "none") != "none":
        changes = _stretch(config, asked, name) | changes
    return config.replace(max_len=asked.max_len, **changes)


def _stretch(config: Config, asked: Config, name: str) -> dict[str, Any]:
    """The settings that follow from the two lengths."""
    if config.rope_scaling == "none":
        lengths = {} if asked.rope_scaling == "linear" else {"rope_original_len": config.max_len}
        return lengths | {"rope_factor": asked.max_len / config.max_len}
    if asked.rope_scaling != config.rope_scaling:
        raise UserError(
            f"{name} was trained with {config.rope_scaling} rotary scaling, which {asked.rope_scaling} would undo. "
            f"To stretch it further, raise --model.rope-factor from {config.rope_factor}."
        )
    if config.rope_scaling == "yarn":
        return {"rope_factor": asked.max_len / config.rope_original_len}
    return {}
