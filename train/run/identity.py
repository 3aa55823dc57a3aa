"""What makes a run the run that it is. A folder resumes only the same one."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from train import base_model
from train.migrate import stored_identity
from train.recipe import unused_settings
from train.recipe.file import by_name, to_flat
from train.recipe.sections import TUNABLE
from train.run.own_code import changed_code
from train.trainer import Trainer
from transformer.config import to_record
from transformer.errors import UserError
from transformer.trees import flatten

# With the model, the optimiser and the data, these make a run what it is. Other settings may change.
IDENTITY = (
    "seed",
    "batch_size",
    "val_fraction",
    "mask_rate",
    "lora_rank",
    "lora_alpha",
    "quantize",
    "revision",
    "ema_decay",
)
# A branch may change anything but what gives its parent's state a meaning, and which data was held out.
INHERITED = (
    "model.",
    "extra_weights.",
    "lora_",
    "quantize",
    "revision",
    "tokenizer",
    "optimizer.name",
    "own optimizer",
    "val_fraction",
)
BRANCH_MAY_TUNE = tuple(f"model.{name}" for name in (*TUNABLE, "balance_weight"))


def extra_shapes(trainer: Trainer) -> dict[str, list[int]]:
    return {path: list(weight.shape) for path, weight in flatten(trainer.functions.extra_spec).items()}


def identity_of(trainer: Trainer) -> dict[str, Any]:
    recipe, initial, given = trainer.recipe, trainer.initial, trainer.own.given
    identity: dict[str, Any] = {f"own {name}": name in given for name in ("loss", "optimizer", "batches")}
    if "validate" in given:
        identity["own validate"] = True
    identity |= {f"extra_weights.{path}": shape for path, shape in extra_shapes(trainer).items()}
    identity |= trainer.data.identity
    identity |= {key: x for key, x in to_flat(recipe).items() if key in IDENTITY or key.startswith("optimizer.")}
    identity |= {f"model.{name}": value for name, value in to_record(initial.config).items()}
    identity |= {"window": initial.length, "fine-tuning": recipe.init is not None}
    return json.loads(json.dumps(identity))  # as it will be read back, with lists for tuples


def require_same(path: Path, trainer: Trainer, probes: Mapping[str, Any]) -> None:
    """`probes` is what the caller's own code gives now."""
    if changes := list(_changes(trainer).values()) or changed_code(trainer.stored.record.get("own_code", {}), probes):
        heading = f"{path} holds a different run. Choose another --out, or undo the difference:"
        raise UserError("\n".join([heading, *changes]))


def require_same_model(trainer: Trainer) -> None:
    """That of the parent, for a new branch."""
    # No run stores code, so a branch that is not given its parent's would silently train on something else.
    code = [key for key in ("own loss", "own batches") if trainer.stored.identity.get(key)]
    kept = {key: line for key, line in _changes(trainer).items() if key in ("init", *code) or key.startswith(INHERITED)}
    if trainer.recipe.init is not None:  # it has the tokenizer, which only some objectives record
        kept.pop("tokenizer", None)
    if changes := [line for key, line in kept.items() if key not in BRANCH_MAY_TUNE]:
        heading = "A branch keeps the model, the kind of optimiser and the split of its parent. Undo the difference:"
        raise UserError("\n".join([heading, *changes]))


def _changes(trainer: Trainer) -> dict[str, str]:
    """A line for each setting that differs from the stored run's."""
    recipe, before, new = trainer.recipe, trainer.stored.record, identity_of(trainer)
    old, new = by_name(stored_identity(trainer.stored, recipe, new)), by_name(new)
    # Whoever heeds a notice, and drops a setting that did nothing, still has the same run.
    # A window is idle by its own value, so the old one may not have been.
    harmless = unused_settings.idle_settings(recipe, trainer.initial.config, trainer.own.given).keys() - {
        "model.window"
    }
    changes = {
        key: f"  {key}: was {old.get(key)}, now {new.get(key)}"
        for key in old | new
        if old.get(key) != new.get(key) and key not in harmless
    }
    for key in changes:
        if key.startswith("own ") and old.get(key) is True:
            changes[key] += f". Pass it again, as fit(..., {key.removeprefix('own ')}=...)"
        elif key == "teacher":
            changes[key] += f". {recipe.teacher} is not the teacher that the run's recipe.toml names"
    if not base_model.is_same(before, recipe.init):
        changes["init"] = f"  init: was {before['init']}, now {recipe.init}"
    return changes
