"""A checkpoint's way to a bucket and back, through each host's own disk.

Orbax cannot write to S3, and a hash must be taken before the bytes travel. So each host has Orbax write its own shards
as Zarr chunks, which together are one ordinary Orbax folder. A host reads back only the chunks of its own devices.
"""

import errno
import json
import re
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import jax

from transformer.storage import files, lease, transfer

CHUNK = re.compile(r"(?P<array>[^/]+/[^/]+)/c(?P<place>(/\d+)*)")
RECEIPTS = "uploaded"
LONGEST_WAIT = 3600.0  # seconds, for the slowest host's upload
Shards = Mapping[str, list[tuple[slice, ...]]]  # by array


def _arrays(trees: Mapping[str, Any]) -> dict[str, Any]:
    """By the names of their folders."""
    return {
        f"{name}/{jax.tree_util.keystr(path, simple=True, separator='.')}": array
        for name, tree in trees.items()
        for path, array in jax.tree.leaves_with_path(tree)
    }


def first_replicas(trees: Mapping[str, Any]) -> Shards:
    """The shards that are this host's to upload. Other hosts may hold copies."""
    arrays = {name: x for name, x in _arrays(trees).items() if isinstance(x, jax.Array)}
    return {name: [each.index for each in x.addressable_shards if each.replica_id == 0] for name, x in arrays.items()}


def send_share(staged: Path, path: Any, own: Shards) -> None:
    """A host other than the first uploads its chunks, and then a receipt with their hashes."""
    hashes = files.hashes(staged, _chunks_of(own, transfer.names_in(staged), staged))
    transfer.upload(staged, path, hashes)
    files.write_json(path / RECEIPTS / str(jax.process_index()), hashes)


def send_and_gather(staged: Path, path: Any) -> dict[str, str]:
    """The first host uploads all that it has, and waits for the others. Returns the hash of every file."""
    hashes = files.hashes(staged, transfer.names_in(staged))
    lease.confirm(path)
    transfer.upload(staged, path, hashes)
    deadline = time.monotonic() + LONGEST_WAIT
    for process in range(1, jax.process_count()):
        receipt = path / RECEIPTS / str(process)
        while not receipt.exists():
            if time.monotonic() > deadline:
                raise OSError(errno.EIO, f"Process {process} did not upload its part of {path}.")
            time.sleep(0.5)
        hashes |= files.read_json(receipt)
        receipt.unlink()
    lease.confirm(path)
    return dict(sorted(hashes.items()))


def fetch_share(path: Any, folder: Path, names: Iterable[str], targets: Mapping[str, Any]) -> list[str]:
    """Download what this host needs of `targets`, and return the names of those files."""
    wanted = [name for name in names if "/" not in name or name.split("/")[0] in targets]
    others = [name for name in wanted if not CHUNK.fullmatch(name)]
    transfer.download(path, folder, others)
    shards = {
        name: list(x.sharding.addressable_devices_indices_map(x.shape).values())
        for name, x in _arrays(targets).items()
        if not x.sharding.is_fully_addressable
    }
    chunks = _chunks_of(shards, wanted, folder)
    transfer.download(path, folder, chunks)
    return others + chunks


def _chunks_of(shards: Shards, names: Iterable[str], folder: Path) -> list[str]:
    """The chunks among `names` that overlap these shards, and all those of an array that is not listed."""
    chunks = [match for name in names if (match := CHUNK.fullmatch(name))]
    return [chunk[0] for chunk in chunks if chunk["array"] not in shards or _overlaps(chunk, shards, folder)]


def _overlaps(chunk: re.Match[str], shards: Shards, folder: Path) -> bool:
    array = json.loads((folder / chunk["array"] / "zarr.json").read_bytes())
    sizes = array["chunk_grid"]["configuration"]["chunk_shape"]
    starts = [int(number) * size for number, size in zip(chunk["place"].split("/")[1:], sizes, strict=True)]
    for shard in shards[chunk["array"]]:
        bounds = [part.indices(length)[:2] for part, length in zip(shard, array["shape"], strict=True)]
        axes = zip(starts, sizes, bounds, strict=True)
        if all(start < last and first < start + size for start, size, (first, last) in axes):
            return True
    return False
