"""Token files: our prepared folders, nanoGPT's .bin, llm.c's shards and .npy arrays. All are memory-mapped."""

import contextlib
import hashlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from train.data.records import Document
from train.data.tokenizing import tokenize
from transformer.errors import UserError
from transformer.formats import files
from transformer.formats.tokenizer import Tokenizer, read_tokenizer

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
SHARD_TOKENS = 2**28
SCAN_ITEMS = 2**27  # a longer array is checked by even samples, so that a run starts at once
LLMC_DTYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}  # by magic number and version


def _sampled(array: np.ndarray) -> Iterable[np.ndarray]:
    block = 2**16
    if len(array) <= SCAN_ITEMS:
        return (array[i : i + 16 * block] for i in range(0, len(array), 16 * block))
    return (array[i : i + block] for i in np.linspace(0, len(array) - block, 256, dtype=np.int64))


def fingerprint(*arrays: np.ndarray | None) -> str:
    digest = hashlib.sha256()
    for array in (array for array in arrays if array is not None):
        digest.update(f"{len(array)}:".encode())
        for block in _sampled(array):
            digest.update(block.tobytes())
    return digest.hexdigest()


@dataclass(frozen=True)
class Tokens:
    """One long run of ids in several arrays."""

    source: str
    shards: Sequence[np.ndarray]
    starts: np.ndarray | None = None  # where each document begins, if there are several
    answers: np.ndarray | None = None  # where each document's completion begins, if any has a prompt
    text_bytes: int | None = None

    def __len__(self) -> int:
        return sum(map(len, self.shards))

    def read(self, offsets: np.ndarray) -> np.ndarray:
        """The ids at 64-bit offsets."""
        if len(self.shards) == 1:
            return self.shards[0][offsets].astype(np.int64)
        bounds = np.cumsum([0, *map(len, self.shards)])
        owners = np.searchsorted(bounds, offsets, "right") - 1
        ids = np.empty(offsets.shape, np.int64)
        for owner in np.unique(owners):
            ids[owners == owner] = self.shards[owner][offsets[owners == owner] - bounds[owner]]
        return ids

    def check_ids(self, vocab_size: int, ids: np.ndarray | None = None) -> None:
        """Check `ids`, or else the shards."""
        for block in (b for shard in self.shards for b in _sampled(shard)) if ids is None else [ids]:
            if block.size and (block.min() < 0 or block.max() >= vocab_size):
                bad = block.min() if block.min() < 0 else block.max()
                raise UserError(
                    f"{self.source} holds the token id {bad}, outside the vocabulary of {vocab_size}. "
                    "Name the tokenizer that made it with --tokenizer, or set --model.vocab-size."
                )

    def describe(self) -> str:
        return f"{len(self):,} tokens, hash {fingerprint(*self.shards, self.starts, self.answers)[:16]}"


def _map(path: Path, dtype: str, offset: int = 0) -> np.ndarray:
    size = path.stat().st_size - offset
    if size <= 0 or size % np.dtype(dtype).itemsize:
        raise UserError(
            f"{path} is empty or truncated: {size} bytes are not a whole number of {np.dtype(dtype)} tokens."
        )
    return np.asarray(np.memmap(path, dtype, "r", offset))


def _read_token_file(path: Path) -> np.ndarray:
    if path.suffix.lower() not in (".npy", ".bin"):
        raise UserError(f"{path} is compressed, and token files are memory-mapped. Decompress it first.")
    if path.suffix.lower() == ".npy":
        try:
            array = np.asarray(np.lib.format.open_memmap(path, "r"))
        except (ValueError, EOFError) as error:
            raise UserError(f"{path} is not a whole .npy array of token ids: {error}") from None
        if array.dtype.kind not in "iu" or array.ndim != 1:
            raise UserError(f"{path} must hold one row of integer ids, but holds {array.dtype} {array.shape}.")
        return array
    magic, version, count = (*np.fromfile(path, "<i4", 3).tolist(), 0, 0, 0)[:3]
    if magic not in {known for known, _ in LLMC_DTYPES}:
        return _map(path, "<u2")
    if (magic, version) not in LLMC_DTYPES:
        raise UserError(f"{path} is an llm.c shard of version {version}, which is not supported.")
    array = _map(path, LLMC_DTYPES[magic, version], 1024)
    if len(array) != count % 2**32:
        raise UserError(
            f"{path} is truncated or damaged: its header counts {count:,} tokens, and it holds {len(array):,}."
        )
    return array


def read_token_files(paths: Sequence[Path], *, legacy: bool = False) -> Tokens:
    """With `legacy`, a bare .bin is read as uint16 whatever it holds, as a version-1 run read it."""
    return Tokens(
        str(paths[0]) + (" or a file after it" if paths[1:] else ""), [_read_token_file(path) for path in paths]
    )


def is_prepared(path: Path) -> bool:
    return (path / MANIFEST).is_file() and (path / "tokenizer.json").is_file()


def read_prepared(folder: Path) -> tuple[Tokens, Tokenizer]:
    manifest = files.read_json(folder / MANIFEST)
    files.check_version(manifest, FORMAT_VERSION, folder)
    arrays = {}
    for name, entry in manifest["files"].items():
        path = folder / Path(name).name
        if not path.is_file() or fingerprint(array := _map(path, entry["dtype"])) != entry["hash"]:
            raise UserError(f"{path} is missing or damaged. Run `transformer prepare` again.")
        arrays[name] = array
    shards = [array for name, array in arrays.items() if name.startswith("tokens")]
    tokens = Tokens(str(folder), shards, arrays.get("starts.i64"), arrays.get("answers.i64"), manifest["text_bytes"])
    return tokens, read_tokenizer(folder / "tokenizer.json", manifest["tokenizer"])


class _Writer:
    """Appends ids to shards of bounded size, and notes where documents and completions begin."""

    def __init__(self, folder: Path, dtype: str, stack: contextlib.ExitStack) -> None:
        self.folder, self.dtype, self.stack = folder, dtype, stack
        self.count = 0
        self.open: dict[str, Any] = {}

    def _append(self, name: str, data: bytes) -> None:
        if name not in self.open:
            self.open[name] = self.stack.enter_context((self.folder / name).open("wb"))
        self.open[name].write(data)

    def add(self, ids: Any) -> None:
        while len(ids):
            shard, used = divmod(self.count, SHARD_TOKENS)
            part, ids = ids[: SHARD_TOKENS - used], ids[SHARD_TOKENS - used :]
            self._append(f"tokens-{shard:05}.u{8 * int(self.dtype[-1])}", np.asarray(part, self.dtype).tobytes())
            self.count += len(part)

    def note(self, start: int, answer: int) -> None:
        self._append("starts.i64", start.to_bytes(8, "little"))
        self._append("answers.i64", answer.to_bytes(8, "little"))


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
    opening, closing = tokenizer.wrapping
    end = tokenizer.role_id("eos_token")
    dtype = "<u2" if tokenizer.vocab_size <= 2**16 else "<u4"
    text_bytes = count = start = answer = 0
    prompted = False
    with files.new_folder(path) as folder:
        with contextlib.ExitStack() as stack:
            writer = _Writer(folder, dtype, stack)

            def close_document(parted: bool) -> None:
                writer.add(closing or ([end] if parted and end is not None else []))
                writer.note(start, answer)

            for piece, ids in tokenize(documents, tokenizer, parse_special=parse_special, legacy=legacy):
                if piece.opens == "document":
                    if count:
                        close_document(parted=True)
                    count, start, answer = count + 1, writer.count, writer.count
                    writer.add(opening)
                elif piece.opens == "completion":
                    answer, prompted = writer.count, True
                writer.add(ids)
                text_bytes += len(piece.text.encode())
                report(text_bytes)
            close_document(parted=count > 1 or prompted)
        if not writer.count:
            raise UserError("The data holds no tokens.")
        unused = ["answers.i64"] * (not prompted) + ["starts.i64"] * (count == 1 and not prompted)
        for name in unused:
            (folder / name).unlink()
        dtypes = {name: "<i8" if name.endswith(".i64") else dtype for name in sorted(writer.open.keys() - unused)}
        manifest = {
            "format_version": FORMAT_VERSION,
            "tokens": writer.count,
            "documents": count,
            "text_bytes": text_bytes,
        }
        entries = {
            name: {"dtype": kind, "hash": fingerprint(_map(folder / name, kind))} for name, kind in dtypes.items()
        }
        files.write_text(folder / "tokenizer.json", tokenizer.definition)
        files.write_json(folder / MANIFEST, manifest | {"tokenizer": tokenizer.settings, "files": entries})
