"""Bringing the record of a run from an earlier release up to date. What it must keep becomes a field of the record."""

import json
import os
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from train.base_model import fingerprint
from train.data.files import TOKEN_SUFFIXES, find_files, is_prepared, suffix
from train.recipe.of_run import recipe_of_run
from train.recipe.schema import FIELDS, Recipe
from train.stored_run import NEW_RUN, StoredRun
from transformer.config import CODE_SETTINGS
from transformer.errors import UserError
from transformer.part_records import OURS
from transformer.storage.files import absolute, any_path
from transformer.storage.run_folder import RunFolder

# The version of how files become batches. Raise it when some file would give other batches.
DATA_RULES = 3
FROM_THE_DATA = ("data", "val_data", "window", "source window")  # the keys of an identity that a reading decides
COPYING_SECONDS = 1  # files that are copied together may differ this much in their times


def open_run(folder: RunFolder | None, recipe: Recipe) -> StoredRun:
    """The run in this folder, if there is one, which `recipe` means to resume."""
    if folder is None or not folder.exists:
        return NEW_RUN
    record = {"data_rules": 1} | folder.read()
    if record["data_rules"] < 3:  # its split stays, and its weights fit only the tokenizer that it made
        record |= {"separates_equals": False, "keeps_tokenizer": True}
    if record["init"] is not None and ("init_fingerprint" not in record or record.get("init_unchecked")):
        record |= _base_model(record, recipe.init)
    return StoredRun(folder, record)


def _base_model(record: Mapping[str, Any], init: str | None) -> dict[str, Any]:
    """The first release kept no fingerprint. If the model is gone, any directory may be the place that it moved to."""
    path = record["init_path"]
    if init is not None and any_path(init).is_dir() and not any_path(path).exists():
        path = absolute(init)
        if init != record["init"]:
            warnings.warn(
                f"This run began with {record['init']}, which is gone. It goes on from its own checkpoint, "
                f"and does not read the weights of {init}.",
                stacklevel=2,
            )
    found = fingerprint(path)
    return {"init_path": path, "init_fingerprint": found, "init_unchecked": found is None}


def with_defaults(stored: Mapping[str, Any], keys: Iterable[str]) -> dict[str, Any]:
    """A run's stored settings. One of `keys` that it lacks is newer than the run, and so had its default."""
    defaults = {key: FIELDS[key].default for key in keys if key in FIELDS}
    return json.loads(json.dumps(defaults)) | dict(stored)


def stored_identity(stored: StoredRun, recipe: Recipe, new: Mapping[str, Any]) -> dict[str, Any]:
    """The run's identity as this release would have recorded it, to compare with the `new` one."""
    old = with_defaults(stored.identity, new)
    for key in {f"model.{name}" for name in CODE_SETTINGS.values()} & new.keys():
        old.setdefault(key, new[key])  # the first release recorded a part's name alone
    for key in {f"model.{name}" for name in CODE_SETTINGS} & new.keys() & old.keys():
        if new[key] == f"{OURS}{old[key]}":  # earlier releases recorded a built-in part as they did a user's
            old[key] = new[key]
    reads_otherwise = any(old.get(key) != new.get(key) for key in ("data", "val_data"))
    if reads_otherwise and stored.record["data_rules"] < DATA_RULES and _has_its_files(stored, recipe):
        warnings.warn(
            "The release that began this run read its data otherwise. The run goes on with today's reading, so its "
            "next batches differ from those that it would have had.",
            stacklevel=2,
        )
        old |= {key: new[key] for key in FROM_THE_DATA if key in new}
    return old


def _has_its_files(stored: StoredRun, recipe: Recipe) -> bool:
    """A run keeps only a hash of what it read. So text files of the same names must do, if they are older than it."""
    assert stored.folder is not None
    began, patterns = recipe_of_run(str(stored.folder.path)), (*recipe.data, *recipe.val_data)
    if began is None or _names(patterns) != _names((*began.data, *began.val_data)):
        return False
    texts = [pattern for pattern in patterns if not is_prepared(any_path(pattern))]
    paths = [path for path in find_files(texts, recipe.encoding) if suffix(path) not in TOKEN_SUFFIXES]
    record = stored.folder.path / "run.json"
    if newer := [path for path in paths if path.stat().st_mtime > record.stat().st_mtime + COPYING_SECONDS]:
        raise UserError(
            f"{stored.folder.path} holds a different run: its data is not what it was, and {newer[0]} is newer than "
            "the run. Restore the data, or choose another --out. If the file was only copied, then the release that "
            f"began the run misread it. To resume with the file read correctly, run: touch {record}"
        )
    return bool(paths)


def _names(patterns: Iterable[str]) -> list[str]:
    return [os.path.basename(absolute(pattern)) for pattern in patterns]
