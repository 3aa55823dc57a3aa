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
from transformer.trees import flatten

CHUNK = re.compile(r"(?P<array>[^/]+/[^/]+)/c(?P<place>(/\d+)*)")
RECEIPTS = "uploaded"
LONGEST_WAIT = 3600.0  # seconds, for the slowest host's upload


def send_share(staged: Path, path: Any) -> None:
    """A host other than the first uploads its chunks, and then a receipt with their hashes."""
    hashes = files.hashes(staged, filter(CHUNK.fullmatch, transfer.names_in(staged)))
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
    chunks = [match for name in wanted if (match := CHUNK.fullmatch(name))]
    others = [name for name in wanted if not CHUNK.fullmatch(name)]
    transfer.download(path, folder, others)
    arrays = {f"{tree}/{key.replace('/', '.')}": x for tree in targets for key, x in flatten(targets[tree]).items()}
    needed = [chunk[0] for chunk in chunks if _is_needed(chunk, arrays.get(chunk["array"]), folder)]
    transfer.download(path, folder, needed)
    return others + needed


def _is_needed(chunk: re.Match[str], target: Any, folder: Path) -> bool:
    if target is None or target.sharding.is_fully_addressable:
        return True
    grid = json.loads((folder / chunk["array"] / "zarr.json").read_bytes())["chunk_grid"]
    sizes = grid["configuration"]["chunk_shape"]
    starts = [int(number) * size for number, size in zip(chunk["place"].split("/")[1:], sizes, strict=True)]
    for shard in target.sharding.addressable_devices_indices_map(target.shape).values():
        bounds = [part.indices(length)[:2] for part, length in zip(shard, target.shape, strict=True)]
        axes = zip(starts, sizes, bounds, strict=True)
        if all(start < last and first < start + size for start, size, (first, last) in axes):
            return True
    return False
