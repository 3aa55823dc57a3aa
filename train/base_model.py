"""The model that a fine-tune began with. Once the run has a checkpoint, it no longer needs that model."""

import contextlib
import hashlib
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
from jax.sharding import Mesh

from train.recipe.schema import Recipe
from train.recipe.sections import SHAPE
from train.stored_run import StoredRun
from transformer.config import ROTARY, all_code, from_record, has_rope
from transformer.convert.new_head import put_head
from transformer.convert.sources import open_model
from transformer.errors import UserError
from transformer.parts import Params
from transformer.storage import checkpoint
from transformer.storage.files import absolute, any_path
from transformer.storage.run_folder import RunFolder
from transformer.storage.stored import Opened
from transformer.text.tokenizer import Tokenizer
from transformer.weights.target_scale import with_target_scale

SAMPLES, SAMPLE_BYTES = 256, 4096  # of each weight file: training changes nearly all of its bytes


def fingerprint(init: str) -> str | None:
    """A hash that tells one folder's weights from another's without reading them all. None if it has none."""
    folder = any_path(init)
    run = RunFolder(folder)
    if run.exists and run.steps():
        folder = run.checkpoint(run.steps()[-1])
    digest = hashlib.sha256()
    paths = [*folder.glob(checkpoint.MANIFEST), *sorted(folder.glob("*.safetensors"))]
    try:
        for path in paths:
            size = path.stat().st_size
            with path.open("rb", SAMPLE_BYTES) as file:
                for offset in range(0, size, max(SAMPLE_BYTES, size // SAMPLES)):
                    file.seek(offset)
                    digest.update(file.read(SAMPLE_BYTES))
    except OSError:  # a live trainer pruned it, or it is out of reach
        return None
    return digest.hexdigest()[:16] if paths else None


def _has_same_name(record: Mapping[str, Any], init: str | None) -> bool:
    return record["init"] == init or (init is not None and record["init_path"] == absolute(init))


def is_same(record: Mapping[str, Any], init: str | None) -> bool:
    """Whether `init` names the model that the run of this record began with, wherever that now is."""
    if _has_same_name(record, init):
        return True
    is_local = init is not None and record["init"] is not None and any_path(init).is_dir()
    return is_local and record["init_fingerprint"] is not None and record["init_fingerprint"] == fingerprint(str(init))


def describe(init: str | None, before: Mapping[str, Any] | None) -> dict[str, Any]:
    """What run.json says of `init`. `before` is the record of a run that resumes from a checkpoint."""
    if init is None:
        return {"init": None, "init_path": None}
    if before is None:
        return {"init": init, "init_path": absolute(init), "init_fingerprint": fingerprint(init)}
    kept = {key: before[key] for key in ("init", "init_path", "init_fingerprint")}
    if _has_same_name(before, init):
        found = fingerprint(init)
        if found is not None and before["init_fingerprint"] not in (None, found):
            warnings.warn(
                f"{init} has changed since this run began. The run goes on from its own checkpoint; "
                "to fine-tune the new weights, choose another --out.",
                stacklevel=2,
            )
        return kept
    return kept | {"init_path": absolute(init)}


def base_of(checkpoint_path: Path) -> str | None:
    """The model that a checkpoint's adapters adapt, by its Hub name or its full path. Notes what PEFT would trip on."""
    run = RunFolder.around(checkpoint_path.resolve())
    if not run.exists:
        message = f"{checkpoint_path} is outside its run, so its base model is unknown. Set base_model_name_or_path."
        warnings.warn(message, stacklevel=2)
        return None
    record = run.read()
    path, began_with = record["init_path"], record.get("init_fingerprint")
    if began_with is None and not any_path(path).exists():
        return record["init"]
    advice = "The adapter fits only the weights that it had then. Without --adapter, export needs no base model."
    if began_with is not None and (now := fingerprint(path)) != began_with:
        if now is not None:
            raise UserError(f"{path} has changed since this run began. {advice}")
        warnings.warn(f"{path} is gone since this run began. {advice}", stacklevel=2)
    elif not (any_path(path) / "config.json").exists():
        warnings.warn(f"PEFT cannot read the base model, {path}. Export that too, and use the result.", stacklevel=2)
        if (base := RunFolder(any_path(path))).exists:  # it may train on, so its step is named
            return str(base.find("latest"))
    return path


def open_init(recipe: Recipe, stored: StoredRun) -> Opened:
    """The model of `recipe.init`, as the `stored` run knows it if that has a checkpoint."""
    init = str(recipe.init)
    parts = all_code(recipe.model)
    found = None
    if stored.folder is not None and is_same(stored.record, init):
        found = _last_description(stored.folder)
    if found is None:
        config, tokenizer, details, read_init = open_model(init, parts=parts, revision=recipe.revision)
        details = {name: value for name, value in details.items() if name != "chats"}  # this run's data decides that
        return config, tokenizer, details, read_init
    manifest, tokenizer = found
    config = from_record(manifest["config"], parts)

    def read(dtype: str, mesh: Mesh | None, int8: bool = False) -> Params:
        """Called only if the frozen weights are lost, or every checkpoint proves damaged."""
        opened = open_model(init, parts=parts, revision=recipe.revision)
        had_number = opened[0].head == "regression"
        if config.has_task_head or config.head == "none":  # the run may have put this head on it
            opened = put_head(opened, config.head, config.labels, jax.random.key(recipe.seed))
        current, _, _, read_current = opened
        fixed = {*SHAPE, "max_len"}
        if has_rope(config):  # the run may have stretched them
            fixed -= {*ROTARY, "max_len"}
        if any(getattr(current, name) != getattr(config, name) for name in fixed):
            raise UserError(f"{init} is no longer the model that this run began with. Choose another --out.")
        params = read_current(dtype, mesh, int8)
        return with_target_scale(params, current, config.target_mean, config.target_std)[0] if had_number else params

    return config, tokenizer, manifest["details"], read


def _last_description(folder: RunFolder) -> tuple[dict[str, Any], Tokenizer | None] | None:
    """The manifest and the tokenizer of the last checkpoint in which both are whole."""
    for step in reversed(folder.steps()):
        with contextlib.suppress(checkpoint.DamagedError, FileNotFoundError):
            path = folder.checkpoint(step)
            manifest = checkpoint.verify(path, only="tokenizer.json")
            return manifest, checkpoint.stored_tokenizer(path, manifest)
    return None
