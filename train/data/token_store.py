"""A corpus as token ids, and the prepared folder that holds them. It is memory-mapped, or read by range."""

import bisect
import collections
import functools
import hashlib
import itertools
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from train.data.bucket_arrays import BucketArray
from train.data.token_files import BLOCK, SCAN_ITEMS, map_array, read_token_file, sampled
from transformer.errors import UserError
from transformer.storage import files
from transformer.storage.bucket import in_bucket
from transformer.storage.copies import local_copy
from transformer.storage.transfer import at_once
from transformer.text.tokenizer import Tokenizer, read_tokenizer

FORMAT_VERSION = 2  # a folder with no chats is still written as version 1
MANIFEST = "manifest.json"


def fingerprint(*arrays: np.ndarray | None) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        if array is None:
            continue
        digest.update(f"{len(array)}:".encode())
        for block in sampled(array):
            digest.update(block.tobytes())
    return digest.hexdigest()


@dataclass(frozen=True)
class Tokens:
    """One long run of ids in several arrays. Threads may share it."""

    source: str
    shards: Sequence[np.ndarray]
    starts: np.ndarray | None = None  # where each document begins, if there are several
    answers: np.ndarray | None = None  # where each document's completion begins, if any has a prompt
    text_bytes: int | None = None
    gaps: np.ndarray | None = None  # if there are chats: where the stretch before each answer begins, then ends
    described: str | None = None  # what `describe` gave when they were prepared, if they are many
    unparsed: str | None = None  # a special token that the text spelled out, and that stayed text

    @functools.cached_property
    def bounds(self) -> list[int]:
        """Where each shard begins, and where the last one ends."""
        return [0, *itertools.accumulate(map(len, self.shards))]

    @functools.cached_property
    def are_remote(self) -> bool:
        return any(isinstance(shard, BucketArray) for shard in self.shards)

    @property
    def are_too_far_to_scan(self) -> bool:
        """Even samples of each shard would be a large download, on every host and at every start."""
        return self.are_remote and len(self) > SCAN_ITEMS

    def __len__(self) -> int:
        return self.bounds[-1]

    def read(self, offsets: np.ndarray) -> np.ndarray:
        """The ids at 64-bit offsets. Each run of consecutive offsets is one slice, however many shards there are."""
        ids = np.empty(offsets.size, np.int64)
        spans = self._spans(offsets.ravel())

        def fill(owner: int) -> None:
            shard, own = self.shards[owner], spans[owner]
            if isinstance(shard, BucketArray):
                blocks = shard.read_spans(list(own.values()))
            else:
                blocks = [shard[start:stop] for start, stop in own.values()]
            for place, block in zip(own, blocks, strict=True):
                ids[place : place + len(block)] = block

        if self.are_remote:
            at_once(fill, spans)
        else:
            for owner in spans:
                fill(owner)
        return ids.reshape(offsets.shape)

    def _spans(self, offsets: np.ndarray) -> dict[int, dict[int, tuple[int, int]]]:
        """For each shard that is needed: from a run's place in `offsets` to its start and stop in the shard."""
        spans: dict[int, dict[int, tuple[int, int]]] = collections.defaultdict(dict)
        jumps = np.flatnonzero(np.diff(offsets) != 1) + 1
        for place, end in itertools.pairwise([0, *jumps.tolist(), len(offsets)]):
            while place < end:  # a run may go on in the next shard
                offset = int(offsets[place])
                owner = bisect.bisect_right(self.bounds, offset) - 1
                start, count = offset - self.bounds[owner], min(end - place, self.bounds[owner + 1] - offset)
                spans[owner][place] = (start, start + count)
                place += count
        return spans

    def check_ids(self, vocab_size: int, ids: np.ndarray | None = None) -> None:
        """Check `ids`, or else the shards."""
        if ids is None and (self.are_too_far_to_scan or self.described is not None):  # each batch is checked too
            ids = self.shards[0][:BLOCK]
        samples = (block for shard in self.shards for block in sampled(shard))
        for block in samples if ids is None else [ids]:
            if block.size and (block.min() < 0 or block.max() >= vocab_size):
                bad = block.min() if block.min() < 0 else block.max()
                raise UserError(
                    f"{self.source} holds the token id {bad}, outside the vocabulary of {vocab_size}. "
                    "Name the tokenizer that made it with --tokenizer, or set --model.vocab-size."
                )

    def describe(self) -> str:
        if self.described is not None:
            return self.described
        shards = self.shards
        if self.are_too_far_to_scan:
            shards = at_once(lambda shard: np.append(shard[:BLOCK], [len(shard), *shard[-BLOCK:]]), shards)
        return f"{len(self):,} tokens, hash {fingerprint(*shards, self.starts, self.answers, self.gaps)[:16]}"


def read_token_files(paths: Sequence[Path]) -> Tokens:
    arrays = [read_token_file(path) for path in paths]
    empty = [path for path, array in zip(paths, arrays, strict=True) if not len(array)]
    if len(empty) == len(paths):
        raise UserError(f"{paths[0]} is empty: it holds no token ids.")
    if empty:
        warnings.warn(f"{empty[0]} is empty: it holds no token ids.", stacklevel=2)
    source = f"{paths[0]} or a file after it" if len(paths) > 1 else str(paths[0])
    return Tokens(source, arrays)


def tokens_of(source: str, arrays: Mapping[str, np.ndarray], manifest: Mapping[str, Any]) -> Tokens:
    shards = [array for name, array in arrays.items() if name.startswith("tokens")]
    starts, answers, gaps = (arrays.get(f"{name}.i64") for name in ("starts", "answers", "gaps"))
    described, unparsed = manifest.get("described"), manifest.get("unparsed_token")
    return Tokens(source, shards, starts, answers, manifest["text_bytes"], gaps, described, unparsed)


def read_prepared(folder: Path) -> tuple[Tokens, Tokenizer]:
    manifest = files.read_json(folder / MANIFEST)
    files.check_version(manifest, FORMAT_VERSION, folder)
    indexes = local_copy(folder, lambda name: name.endswith(".i64"))  # they are searched, which needs them at hand
    checks_shards = not in_bucket(folder) or manifest["tokens"] <= SCAN_ITEMS

    def open_array(name: str) -> np.ndarray:
        is_index, entry = name.endswith(".i64"), manifest["files"][name]
        path = (indexes if is_index else folder) / Path(name).name
        array = map_array(path, entry["dtype"]) if path.is_file() else None
        if array is None or ((is_index or checks_shards) and fingerprint(array) != entry["hash"]):
            raise UserError(f"{folder / path.name} is missing or damaged. Run `transformer prepare` again.")
        return array

    arrays = dict(zip(manifest["files"], at_once(open_array, manifest["files"]), strict=True))
    tokens = tokens_of(str(folder), arrays, manifest)
    if len(tokens) != manifest["tokens"]:
        raise UserError(f"A shard of {folder} is truncated or damaged. Run `transformer prepare` again.")
    return tokens, read_tokenizer(folder / "tokenizer.json", manifest["tokenizer"])
