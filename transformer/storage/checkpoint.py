"""A checkpoint or saved model: an Orbax folder, the tokenizer, and a manifest with a hash of every file.

Orbax loads a flipped bit without a word, so nothing reaches it unverified. A folder takes its final name
only once its manifest is on the disk.
"""

import functools
import hashlib
import json
import shutil
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax

from transformer.config import CODE
from transformer.errors import UserError
from transformer.storage import files
from transformer.text.tokenizer import Tokenizer

# Version 2 adds parts' settings and extra weights, and 3 frozen weights. A folder gets the lowest that describes it.
FORMAT_VERSION = 3
FROZEN = "frozen"  # the manifest's key for the fingerprint of weights that the run stores once
MANIFEST = "transformer.json"


class DamagedError(UserError):
    """A checkpoint's files are not the ones that were saved."""

    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(f"The checkpoint {path} is damaged: {cause}. Use an earlier step, or a copy.")
        self.cause = cause


@functools.cache
def _orbax() -> Any:
    import warnings

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        from orbax.checkpoint import v1
    return v1


def _digest(record: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(record, sort_keys=True).encode()).hexdigest()


def _hashes(folder: Path, names: Iterable[str]) -> dict[str, str]:
    names = sorted(names)
    with ThreadPoolExecutor(8) as pool:
        return dict(zip(names, pool.map(lambda name: files.sha256(folder / name), names), strict=True))


def start_save(
    path: Path, trees: Mapping[str, Any], record: Mapping[str, Any], tokenizer: Tokenizer | None
) -> Callable[[], None]:
    """Copy `trees` off the devices and begin to write. The returned function, on any thread, ends the save.

    For a run's checkpoints, which have one writer. A saved model goes through `save`.
    """
    path = path.resolve()
    partial = path.with_name(f".{path.name}.partial")
    leads = jax.process_index() == 0
    if leads:
        for stale in path.parent.glob(".*.partial*"):
            if stale.name.startswith(partial.name):
                shutil.rmtree(stale, ignore_errors=True)
    response = _orbax().save_checkpointables_async(partial, dict(trees))

    def finish() -> None:
        response.result()
        if leads:
            _seal(partial, record, tokenizer)
            partial.replace(path)
            files.sync(path.parent)

    return finish


def save(path: Path, trees: Mapping[str, Any], record: Mapping[str, Any], tokenizer: Tokenizer | None) -> None:
    """Write a new folder, or fill an empty one. Every process calls this, and the first keeps the folder."""
    files.require_empty(path)
    staged = files.scratch_of(path) / "orbax"  # Orbax makes its folder itself, and a temporary one beside it
    if jax.process_index() != 0:
        _orbax().save_checkpointables(staged, dict(trees))
        return
    with files.new_folder(path) as folder:
        _orbax().save_checkpointables(staged, dict(trees))
        for entry in list(staged.iterdir()):
            entry.replace(folder / entry.name)
        staged.rmdir()
        _seal(folder, record, tokenizer)


def _version(record: Mapping[str, Any]) -> int:
    if FROZEN in record:
        return 3
    has_parts = any(name in record["config"] for name in CODE)
    return 2 if has_parts or "extra_weights" in record else 1


def _seal(folder: Path, record: Mapping[str, Any], tokenizer: Tokenizer | None) -> None:
    """Add the tokenizer to what Orbax wrote, and last the manifest."""
    if tokenizer is not None:
        files.write_text(folder / "tokenizer.json", tokenizer.definition)
    entries = list(folder.rglob("*"))
    for entry in entries:
        files.sync(entry)
    manifest = {
        "format_version": _version(record),
        **record,
        "tokenizer": None if tokenizer is None else tokenizer.settings,
        "files": _hashes(folder, (e.relative_to(folder).as_posix() for e in entries if e.is_file())),
    }
    files.write_json(folder / MANIFEST, manifest | {"sha256": _digest(manifest)})


def read_manifest(path: Path) -> dict[str, Any]:
    try:
        manifest = files.read_json(path / MANIFEST)
    except UserError:
        raise DamagedError(path, f"{MANIFEST} is missing or unreadable") from None
    if "format_version" in manifest:
        files.check_version(manifest, FORMAT_VERSION, path)
    if manifest.pop("sha256", None) != _digest(manifest):
        raise DamagedError(path, f"{MANIFEST} does not match its hash")
    return manifest


def verify(path: Path, skip: str | None = None, only: str | None = None) -> dict[str, Any]:
    """The manifest, once each file matches it. `skip` is a tree that will not be read; `only`, the one file to read."""
    manifest = read_manifest(path)
    wanted = {name: digest for name, digest in manifest["files"].items() if name.split("/")[0] != skip}
    if only is not None:
        wanted = {name: digest for name, digest in wanted.items() if name == only}
    for name in wanted:
        if Path(name).is_absolute() or ".." in Path(name).parts or not (path / name).is_file():
            raise DamagedError(path, f"{name} is missing")
    for name, digest in _hashes(path, wanted).items():
        if digest != wanted[name]:
            raise DamagedError(path, f"{name} does not match its hash")
    return manifest


def restore(path: Path, targets: Mapping[str, Any]) -> dict[str, Any]:
    """Read trees of a verified checkpoint straight onto the shardings of their ShapeDtypeStructs."""
    return _orbax().load_checkpointables(path.resolve(), dict(targets))


def stored_tokenizer(path: Path, manifest: Mapping[str, Any]) -> Tokenizer | None:
    if manifest["tokenizer"] is None:
        return None
    return Tokenizer((path / "tokenizer.json").read_text(encoding="utf-8"), manifest["tokenizer"])
