"""A corpus as token ids, and the prepared folder that holds them. It is memory-mapped, or read by range."""

import bisect
import collections
import contextlib
import functools
import hashlib
import itertools
import shutil
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from train.data import workers
from train.data.bucket_arrays import BucketArray
from train.data.chat_tokens import tokenize_chats
from train.data.records import Document, Reading, read_group
from train.data.special import TypedTokens, warn_unparsed
from train.data.token_files import BLOCK, SCAN_ITEMS, map_array, read_token_file, sampled
from train.data.tokenizing import Piece, tokenize
from transformer.errors import UserError
from transformer.storage import files
from transformer.storage.bucket import in_bucket
from transformer.storage.copies import local_copy
from transformer.storage.transfer import at_once
from transformer.text.tokenizer import Tokenizer, read_tokenizer
from transformer.text.turns import Example

FORMAT_VERSION = 2  # a folder with no chats is still written as version 1
MANIFEST = "manifest.json"
SHARD_TOKENS = 2**28
COPY_BYTES = 2**22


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


def read_token_files(paths: Sequence[Path], *, legacy: bool = False) -> Tokens:
    """With `legacy`, a bare .bin is read as uint16 whatever it holds, as a version-1 run read it."""
    arrays = [read_token_file(path, legacy) for path in paths]
    empty = [path for path, array in zip(paths, arrays, strict=True) if not len(array)]
    if len(empty) == len(paths):
        raise UserError(f"{paths[0]} is empty: it holds no token ids.")
    if empty:
        warnings.warn(f"{empty[0]} is empty: it holds no token ids.", stacklevel=2)
    source = f"{paths[0]} or a file after it" if len(paths) > 1 else str(paths[0])
    return Tokens(source, arrays)


def is_prepared(path: Path) -> bool:
    return (path / MANIFEST).is_file() and (path / "tokenizer.json").is_file()


def _tokens_of(source: str, arrays: Mapping[str, np.ndarray], manifest: Mapping[str, Any]) -> Tokens:
    shards = [array for name, array in arrays.items() if name.startswith("tokens")]
    starts, answers, gaps = (arrays.get(f"{name}.i64") for name in ("starts", "answers", "gaps"))
    return Tokens(source, shards, starts, answers, manifest["text_bytes"], gaps, manifest.get("described"))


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
    tokens = _tokens_of(str(folder), arrays, manifest)
    if len(tokens) != manifest["tokens"]:
        raise UserError(f"A shard of {folder} is truncated or damaged. Run `transformer prepare` again.")
    tokenizer = read_tokenizer(folder / "tokenizer.json", manifest["tokenizer"])
    warn_unparsed(manifest.get("unparsed_token"), tokenizer)
    return tokens, tokenizer


class _Writer:
    """Appends ids to shards of bounded size, and notes where documents and completions begin."""

    def __init__(self, folder: Path, tokenizer: Tokenizer) -> None:
        self.folder, self.dtype = folder, "<u2" if tokenizer.vocab_size <= 2**16 else "<u4"
        self.count = 0
        self.dtypes: dict[str, str] = {}  # of each file that was written
        self.open: dict[str, BinaryIO] = {}

    def _append(self, name: str, data: bytes) -> None:
        if name not in self.dtypes:
            self.dtypes[name] = "<i8" if name.endswith(".i64") else self.dtype
            self.close()  # so that full shards do not stay open
        if name not in self.open:
            self.open[name] = (self.folder / name).open("ab")
        self.open[name].write(data)

    def close(self) -> None:
        with contextlib.ExitStack() as stack:
            while self.open:
                stack.push(self.open.popitem()[1])

    def extend(self, other: "_Writer") -> None:
        """Move here all that another has written."""
        start = self.count
        for name, dtype in other.dtypes.items():
            with (other.folder / name).open("rb") as file:
                while data := file.read(COPY_BYTES):
                    block = np.frombuffer(data, dtype)
                    if name.endswith(".i64"):
                        self._append(name, (start + block).astype(dtype).tobytes())
                    else:
                        self.add(block)
        shutil.rmtree(other.folder)

    def add(self, ids: Any) -> None:
        while len(ids):
            shard, used = divmod(self.count, SHARD_TOKENS)
            part, ids = ids[: SHARD_TOKENS - used], ids[SHARD_TOKENS - used :]
            bits = 8 * np.dtype(self.dtype).itemsize
            self._append(f"tokens-{shard:05}.u{bits}", np.asarray(part, self.dtype).tobytes())
            self.count += len(part)

    def note(self, start: int, answer: int) -> None:
        self._append("starts.i64", start.to_bytes(8, "little"))
        self._append("answers.i64", answer.to_bytes(8, "little"))

    def add_chat(self, example: Example) -> None:
        start = self.count
        self.add(example.ids)
        self.note(start, start + example.answers[0][0])
        bounds = np.array([0, *itertools.chain.from_iterable(example.answers)], np.int64)
        self._append("gaps.i64", (start + bounds[:-1]).astype("<i8").tobytes())


class _Documents:
    """Writes documents between their opening and closing tokens, unless the text has typed those itself."""

    def __init__(self, folder: Path, tokenizer: Tokenizer, parse_special: bool) -> None:
        self.writer = _Writer(folder, tokenizer)
        self.typed = typed = TypedTokens(tokenizer, parse_special)
        self.opening, self.closing = tokenizer.wrapping
        self.end = tokenizer.role_id("eos_token")
        self.parsed = bool(typed.parsed)
        self.typed_ends = {tokenizer.special_ids[name] for name in typed.ends}
        self.count = self.start = self.answer = 0
        self.last: int | None = None  # the latest id of the open document's text
        self.is_open = False
        self.sources = self.text_bytes = 0  # a source is a file or a record, which typed end tokens may divide
        self.prompted = False

    def write(
        self, documents: Iterable[Document], tokenizer: Tokenizer, report: Callable[[int], None], legacy: bool
    ) -> None:
        """The last document stays open, since how it ends depends on whether others follow."""
        read_bytes = 0
        for piece, ids in _in_order(documents, tokenizer, self.typed, legacy):
            size = len(piece.text.encode())
            if isinstance(ids, list):
                self.prompted = True
                for example in ids:
                    self.add_chat(example)
            else:
                if piece.opens == "completion":
                    self.answer, self.prompted = self.writer.count, True
                elif piece.opens is not None:
                    self.open(ids)
                    self.sources += piece.opens == "document"
                self.add(ids)
            read_bytes += size
            # A special token stands for no text, so it has no share in bits per byte.
            self.text_bytes += len(tokenizer.special_pattern.sub("", piece.text).encode()) if self.parsed else size
            report(read_bytes)

    def extend(self, other: "_Documents") -> None:
        """Go on as if the documents that another has written had been written here."""
        if other.count:
            self.close(parted=True)
            self.start, self.answer = self.writer.count + other.start, self.writer.count + other.answer
            self.last, self.is_open = other.last, other.is_open
        self.writer.extend(other.writer)
        self.count += other.count
        self.sources += other.sources
        self.text_bytes += other.text_bytes
        self.prompted |= other.prompted
        self.typed.unparsed = self.typed.unparsed or other.typed.unparsed

    def open(self, first_ids: np.ndarray) -> None:
        self.close(parted=True)
        self.count += 1
        self.is_open = True
        self.start = self.answer = self.writer.count
        self.last = None
        is_opened = self.parsed and first_ids[: len(self.opening)].tolist() == self.opening
        if not is_opened:
            self.writer.add(self.opening)

    def add(self, ids: np.ndarray) -> None:
        self.writer.add(ids)
        if len(ids):
            self.last = int(ids[-1])

    def add_chat(self, example: Example) -> None:
        """Its template has written all the special tokens that it needs."""
        self.close(parted=True)
        self.count += 1
        self.writer.add_chat(example)

    def close(self, parted: bool) -> None:
        if not self.is_open:
            return
        self.is_open = False
        closing = self.closing
        if not closing and parted and self.end is not None:
            closing = [self.end]
        is_closed = self.parsed and (self.last in self.typed_ends or [self.last] == closing)
        if not is_closed:
            self.writer.add(closing)
        self.writer.note(self.start, self.answer)


def _in_order(
    documents: Iterable[Document], tokenizer: Tokenizer, typed: TypedTokens, legacy: bool
) -> Iterator[tuple[Piece, np.ndarray | list[Example]]]:
    """Each piece of a text with its ids, and each chat with its examples."""
    for are_chats, group in itertools.groupby(documents, lambda document: document.messages is not None):
        if are_chats:
            yield from tokenize_chats(group, tokenizer)
        else:
            yield from tokenize(group, tokenizer, typed=typed, legacy=legacy)


def write_prepared(
    path: Path,
    documents: Iterable[Document],
    tokenizer: Tokenizer,
    report: Callable[[int], None],
    *,
    parse_special: bool = False,
    legacy: bool = False,
) -> None:
    """Tokenise into a new folder, which appears whole or not at all. `report` is told the bytes done."""
    with _new_prepared(path, tokenizer, parse_special, legacy) as written:
        written.write(documents, tokenizer, report, legacy)


def write_prepared_in_processes(
    path: Path, groups: Sequence[list[Path]], reading: Reading, tokenizer: Tokenizer, report: Callable[[int], None]
) -> None:
    """The same folder as `write_prepared` gives. Processes tokenise the groups of files, and this one joins them."""
    with _new_prepared(path, tokenizer, reading.parse_special, legacy=False) as written:
        write_group = functools.partial(_write_group, written.writer.folder, reading, tokenizer)
        read_bytes = 0
        with workers.map_groups(write_group, groups) as results:
            for group, result in zip(groups, results, strict=True):
                written.extend(result)
                read_bytes += workers.size_of(group)
                report(read_bytes)


def _write_group(scratch: Path, reading: Reading, tokenizer: Tokenizer, paths: list[Path]) -> _Documents:
    written = _Documents(Path(tempfile.mkdtemp(dir=scratch)), tokenizer, reading.parse_special)
    with contextlib.closing(written.writer):
        written.write(read_group(paths, reading), tokenizer, lambda done: None, legacy=False)
    return written


@contextlib.contextmanager
def _new_prepared(path: Path, tokenizer: Tokenizer, parse_special: bool, legacy: bool) -> Iterator[_Documents]:
    with files.new_folder(path) as folder:
        written = _Documents(folder, tokenizer, parse_special)
        with contextlib.closing(written.writer) as writer:
            yield written
            written.close(parted=written.sources > 1 or written.prompted)
        if not writer.count:
            raise UserError("The data holds no tokens.")
        unused = set()
        if not written.prompted:
            unused = {"answers.i64", "starts.i64"} if written.count == 1 else {"answers.i64"}
        for name in unused:
            (folder / name).unlink()
        dtypes = {name: writer.dtypes[name] for name in sorted(writer.dtypes.keys() - unused)}
        unparsed = None if legacy else written.typed.unparsed
        manifest = {
            "format_version": FORMAT_VERSION if "gaps.i64" in dtypes else 1,
            "tokens": writer.count,
            "documents": written.count,
            "text_bytes": written.text_bytes,
            "unparsed_token": unparsed,
        }
        arrays = {name: map_array(folder / name, kind) for name, kind in dtypes.items()}
        hashes = dict(zip(arrays, at_once(fingerprint, arrays.values()), strict=True))
        entries = {name: {"dtype": dtypes[name], "hash": hashes[name]} for name in arrays}
        if writer.count > SCAN_ITEMS:
            manifest["described"] = _tokens_of(str(path), arrays, manifest).describe()
        files.write_text(folder / "tokenizer.json", tokenizer.definition)
        files.write_json(folder / MANIFEST, manifest | {"tokenizer": tokenizer.settings, "files": entries})
    warn_unparsed(unparsed, tokenizer)
