"""A checkpoint or saved model: an Orbax folder, the tokenizer, and a manifest with a hash of every file.

Orbax loads a flipped bit without a word, so nothing reaches it unverified. A folder takes its final name
only once its manifest is on the disk. In a bucket, the manifest is written last.
"""

import contextlib
import functools
import hashlib
import json
import math
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from transformer.config import CODE
from transformer.errors import UserError
from transformer.part_records import OURS
from transformer.storage import bucket_checkpoint, files, transfer
from transformer.storage.bucket import in_bucket
from transformer.text.tokenizer import Tokenizer
from transformer.trees import flatten, unflatten

# Version 2 adds parts' settings and extra weights, 3 frozen weights, 4 int8, 5 built-in parts, layers that differ
# in more than LISTS_BEFORE_5 and norm_position="output", and 6 an EMA. A folder gets the lowest that describes it.
FORMAT_VERSION = 6
LISTS_BEFORE_5 = ("labels", "window", "rope_theta", "rope_factor")
QUANTIZE = "quantize"  # the manifest has this key if the model's weights, or its frozen ones, are int8
FROZEN = "frozen"  # the manifest's key for the fingerprint of weights that the run stores once
EMA = "ema_decay"  # the manifest has this key if the checkpoint also holds a moving average of the weights
MANIFEST = "transformer.json"
ORBAX_FILES = ("_CHECKPOINT_METADATA", "commit_success.txt")  # what it writes beside the trees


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


def is_finished(path: Path) -> bool:
    return (path / MANIFEST).is_file() if in_bucket(path) else path.exists()


def start_save(
    path: Path, trees: Mapping[str, Any], record: Mapping[str, Any], tokenizer: Tokenizer | None
) -> Callable[[], None]:
    """Copy `trees` off the devices and begin to write. The returned function, on any thread, ends the save.

    For a run's checkpoints, which have one writer. A saved model goes through `save`.
    """
    if in_bucket(path):
        return _start_upload(path, trees, record, tokenizer)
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


def _start_on_each_host(folder: Path, trees: Mapping[str, Any]) -> Callable[[], None]:
    """Each host writes its shards to a `folder` of its own. The returned function waits for that.

    This is Orbax's older interface, since v1 insists on one path for all hosts. v1 reads the result.
    """
    notes = _orbax().Context().array.saving.array_metadata_store  # without it, a random key comes back as integers
    import orbax.checkpoint as ocp

    every_host = ocp.options.MultiprocessingOptions(primary_host=None)
    in_turn = ocp.AsyncOptions(create_directories_asynchronously=False)  # or one host's would signal for all
    shards = ocp.type_handlers.ArrayHandler(
        primary_host=None, replica_id=None, use_replica_parallel=False, array_metadata_store=notes
    )
    arrays = ocp.type_handlers.create_type_handler_registry(
        (jax.Array, shards), (np.ndarray, ocp.type_handlers.NumpyHandler())
    )
    handlers = ocp.DefaultCheckpointHandlerRegistry()
    for name in trees:
        handler = ocp.PyTreeCheckpointHandler(
            use_ocdbt=False,  # whose index would need all the hosts' files in one place
            use_zarr3=True,
            multiprocessing_options=every_host,
            type_handler_registry=arrays,
        )
        handlers.add(name, ocp.args.PyTreeSave, handler)
    options = ocp.CompositeOptions(multiprocessing_options=every_host, async_options=in_turn)
    composite = ocp.CompositeCheckpointHandler(handler_registry=handlers, composite_options=options)
    saver = ocp.AsyncCheckpointer(composite, async_options=in_turn, multiprocessing_options=every_host)
    saver.save(folder, ocp.args.Composite(**{name: ocp.args.PyTreeSave(tree) for name, tree in trees.items()}))
    return saver.close


def _start_upload(
    path: Path, trees: Mapping[str, Any], record: Mapping[str, Any], tokenizer: Tokenizer | None
) -> Callable[[], None]:
    scratch = tempfile.TemporaryDirectory(prefix="transformer-", ignore_cleanup_errors=True)
    staged = Path(scratch.name, "checkpoint")
    own_shards = bucket_checkpoint.first_replicas(trees)
    wait = _start_on_each_host(staged, trees)

    def finish() -> None:
        with scratch:
            wait()
            if jax.process_index() != 0:
                bucket_checkpoint.send_share(staged, path, own_shards)
                return
            _add_tokenizer(staged, tokenizer)
            _write_manifest(path, record, tokenizer, bucket_checkpoint.send_and_gather(staged, path))

    return finish


def _save_in_bucket(
    path: Path, trees: Mapping[str, Any], record: Mapping[str, Any], tokenizer: Tokenizer | None
) -> None:
    with contextlib.ExitStack() as stack:
        if jax.process_index() == 0:  # Orbax holds the others back until this one joins them
            stack.enter_context(files.claim_folder(path))
            beside = [*ORBAX_FILES, "tokenizer.json", bucket_checkpoint.RECEIPTS, MANIFEST]
            stack.enter_context(files.arriving(path, [*trees, *beside]))
        finish = _start_upload(path, trees, record, tokenizer)
        finish()


def save(path: Path, trees: Mapping[str, Any], record: Mapping[str, Any], tokenizer: Tokenizer | None) -> None:
    """Write a new folder, or fill an empty one. Every process calls this, and the first keeps the folder."""
    files.require_empty(path)
    if in_bucket(path):
        _save_in_bucket(path, trees, record, tokenizer)
        return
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


def _needs_version_5(config: Mapping[str, Any]) -> bool:
    differs_by_layer = any(isinstance(value, list) and name not in LISTS_BEFORE_5 for name, value in config.items())
    has_built_in_part = any(config.get(name, "").startswith(OURS) for name in CODE if not differs_by_layer)
    has_own_experts = bool(config.get("num_experts")) and "feed_forward_part" in config
    return differs_by_layer or has_built_in_part or has_own_experts or config.get("norm_position") == "output"


def _version(record: Mapping[str, Any]) -> int:
    if EMA in record:
        return 6
    if _needs_version_5(record["config"]):
        return 5
    if QUANTIZE in record:
        return 4
    if FROZEN in record:
        return 3
    has_parts = any(name in record["config"] for name in CODE)
    return 2 if has_parts or "extra_weights" in record else 1


def _seal(folder: Path, record: Mapping[str, Any], tokenizer: Tokenizer | None) -> None:
    """Add the tokenizer to what Orbax wrote, and last the manifest."""
    _add_tokenizer(folder, tokenizer)
    for entry in folder.rglob("*"):
        files.sync(entry)
    _write_manifest(folder, record, tokenizer, files.hashes(folder, transfer.names_in(folder)))


def _add_tokenizer(folder: Path, tokenizer: Tokenizer | None) -> None:
    if tokenizer is not None:
        files.write_text(folder / "tokenizer.json", tokenizer.definition)


def _write_manifest(
    folder: Path, record: Mapping[str, Any], tokenizer: Tokenizer | None, hashes: Mapping[str, str]
) -> None:
    manifest = {
        "format_version": _version(record),
        **record,
        "tokenizer": None if tokenizer is None else tokenizer.settings,
        "files": hashes,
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
    listed = set(transfer.names_in(path)) if in_bucket(path) else set()  # one request, and not one for each file
    for name in wanted:
        if Path(name).is_absolute() or ".." in Path(name).parts or not (name in listed or (path / name).is_file()):
            raise DamagedError(path, f"{name} is missing")
    if in_bucket(path) and skip is not None:  # `restore` checks the weights as they arrive, which saves a download
        wanted = {name: digest for name, digest in wanted.items() if "/" not in name}
    _compare(path, files.hashes(path, wanted), wanted)
    return manifest


def _compare(path: Path, found: Mapping[str, str], wanted: Mapping[str, str]) -> None:
    for name, digest in found.items():
        if digest != wanted[name]:
            raise DamagedError(path, f"{name} does not match its hash")


@contextlib.contextmanager
def _on_disk(path: Path, targets: Mapping[str, Any]) -> Iterator[Path]:
    if not in_bucket(path):
        yield path.resolve()
        return
    hashes = read_manifest(path)["files"]
    with tempfile.TemporaryDirectory(prefix="transformer-") as scratch:
        folder = Path(scratch, "checkpoint")
        with files.writing(folder):
            fetched = bucket_checkpoint.fetch_share(path, folder, hashes, targets)
        _compare(path, files.hashes(folder, fetched), hashes)
        yield folder


def restore(path: Path, targets: Mapping[str, Any]) -> dict[str, Any]:
    """Read trees of a verified checkpoint straight onto the shardings of their ShapeDtypeStructs."""
    with _on_disk(path, targets) as folder:
        return _orbax().load_checkpointables(folder, dict(targets))


def restore_each(path: Path, tree: str, targets: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """One tree's arrays with their paths, the largest first. Each is read only when it is asked for."""
    flat = flatten(targets)
    with _on_disk(path, {tree: targets}) as folder:
        for name in sorted(flat, key=lambda name: -math.prod(flat[name].shape)):
            only = unflatten(dict.fromkeys(flat, _orbax().PLACEHOLDER) | {name: flat[name]})
            yield name, flatten(_orbax().load_checkpointables(folder, {tree: only})[tree])[name]


def stored_tokenizer(path: Path, manifest: Mapping[str, Any]) -> Tokenizer | None:
    if manifest["tokenizer"] is None:
        return None
    return Tokenizer((path / "tokenizer.json").read_text(encoding="utf-8"), manifest["tokenizer"])
