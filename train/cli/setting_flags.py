"""A flag for each recipe key, in its group and with its default."""

import argparse
import dataclasses
import functools
from collections.abc import Iterable
from typing import Any

from train.cli.help import Parser
from train.recipe.reading import built_in_values
from train.recipe.schema import FIELDS
from train.recipe.sections import SHAPE
from transformer.settings import choices, flag, is_per_layer, kinds

POST_TRAINING = "post-training (GRPO, distillation and DPO)"
# The groups of a command that takes a recipe: the keys that --help shows, and then those that --help-all adds.
# Any other key joins its section's group.
GROUPS = {
    "data": (
        "data val_data val_fraction text_field tokenizer",
        "mix label_field source_field target_field encoding data_format sheet parse_special",
    ),
    "what to train": (
        "out init objective lora_rank",
        "revision lora_alpha quantize branch branch_step mask_rate best_metric class_weights",
    ),
    POST_TRAINING: ("teacher", "generations max_new_tokens temperature kl_penalty preference_beta"),
    "training": ("steps epochs batch_size seed", "ema_decay"),
    "optimizer": ("optimizer.name optimizer.learning_rate optimizer.warmup_steps optimizer.weight_decay", ""),
    "model (with --init, the shape is that model's)": (
        "model.max_len model.num_layers model.d_model model.d_ff model.num_heads",
        "",
    ),
    "memory and devices": ("dtype micro_batches model.remat mesh.fsdp", "cpu_devices model.scan model.attention"),
    "logs and checkpoints": ("eval_every checkpoint_every tracker", "log_every eval_batches keep_checkpoints profile"),
}
TITLES = {key: title for title, keys in GROUPS.items() for key in " ".join(keys).split()}
SECTION_TITLES = {"": "training", "optimizer": "optimizer", "model": TITLES["model.max_len"], "mesh": TITLES["dtype"]}
COMMON = {key for common, _ in GROUPS.values() for key in common.split()}
METAVARS = {
    **dict.fromkeys(("text_field", "label_field", "source_field", "target_field"), "FIELD"),
    **dict.fromkeys(("init", "teacher"), "MODEL"),
    **dict.fromkeys(("tokenizer", "encoding", "sheet"), "NAME"),
    **{"out": "DIR", "branch": "RUN", "revision": "REF"},
}
LISTS = {"data": "PATH", "val_data": "PATH", "mix": "WEIGHT", "optimizer.multipliers": "NAME=X"}


def add_settings(group: argparse._ActionsContainer, keys: Iterable[str], required: Iterable[str] = ()) -> None:
    """These keys' flags, for a command that takes no recipe."""
    for key in keys:
        text = _meaning(key) + ("" if key in required else _in_brackets([_default(key, FIELDS[key].default)]))
        _add_flag(group, key, text, required=key in required)


def add_all_settings(parser: Parser) -> dict[str, argparse._ArgumentGroup]:
    """Every key's flag. It returns the groups by their titles."""
    groups = {title: parser.add_argument_group(title) for title in GROUPS}
    for key in dict.fromkeys([*TITLES, *FIELDS]):
        group = groups[TITLES.get(key) or SECTION_TITLES[key.rpartition(".")[0]]]
        usual, with_init, bare = _defaults(key)
        others = [f"with --init: {with_init}"] * (with_init != usual and key.removeprefix("model.") not in SHAPE)
        text = _meaning(key) + _in_brackets([usual, *others])
        action = _add_flag(group, key, text if key in COMMON else argparse.SUPPRESS)
        parser.full_help[action] = _meaning(key) + _in_brackets(
            [usual, *others, *[f"in a recipe file: {bare}"] * (bare != usual)]
        )
    return groups


def _add_flag(group: argparse._ActionsContainer, key: str, text: str, required: bool = False) -> argparse.Action:
    style = _style(key, FIELDS[key])
    return group.add_argument(
        flag(key), dest=f"set:{key}", default=argparse.SUPPRESS, required=required, help=text, **style
    )


def _style(key: str, field: dataclasses.Field[Any]) -> dict[str, Any]:
    kind = kinds(field)[0]
    metavar = METAVARS.get(key) or ("NAME" if choices(field) else {int: "N", float: "X"}.get(kind, "TEXT"))
    if kind is bool:
        return {"nargs": "?", "const": "true", "metavar": "BOOL"}
    if key in LISTS:
        return {"nargs": "+", "action": "extend", "metavar": LISTS[key]}
    return {"metavar": f"{metavar}[,...]" if is_per_layer(field) else metavar}


def _meaning(key: str) -> str:
    text = FIELDS[key].metadata["help"].partition("; none: ")[0].replace("%", "%%")
    return f"{text}. One of: {', '.join(words)}" if (words := choices(FIELDS[key])) else text


def _default(key: str, value: Any) -> str:
    """A setting's help text says after "; none: " what it means to leave the setting out."""
    if value in (None, ()):
        return FIELDS[key].metadata["help"].partition("; none: ")[2]
    return str(value).lower()


def _defaults(key: str) -> tuple[str, str, str]:
    """With no recipe, with no recipe but --init, and in a recipe that leaves the key out."""
    bare = FIELDS[key].default
    usual, with_init = (_default(key, _recipe(name).get(key, bare)) for name in ("tiny", "finetune"))
    return usual, with_init, _default(key, bare)


_recipe = functools.cache(lambda name: built_in_values(name, FIELDS))


def _in_brackets(defaults: list[str]) -> str:
    return f" (default: {'; '.join(defaults)})" if defaults[0] else ""
