"""Writing documents' tokens to a prepared folder."""

import contextlib
import itertools
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from train.data.documents import Document
from train.data.special import TypedTokens, warn_unparsed
from train.data.token_files import SCAN_ITEMS, map_array
from train.data.token_store import FORMAT_VERSION, MANIFEST, fingerprint, tokens_of
from train.data.tokenize import Piece, tokenize, tokenize_chats
from transformer.errors import UserError
from transformer.storage import files
from transformer.storage.transfer import at_once
from transformer.text.tokenizer import Tokenizer
from transformer.text.turns import Example

SHARD_TOKENS = 2**28
COPY_BYTES = 2**22


class _Arrays:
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

    def extend(self, other: "_Arrays") -> None:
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


class DocumentWriter:
    """Writes documents between their opening and closing tokens, unless the text has typed those itself."""

    def __init__(self, folder: Path, tokenizer: Tokenizer, parse_special: bool) -> None:
        self.folder, self.arrays = folder, _Arrays(folder, tokenizer)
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

    def write(self, documents: Iterable[Document], tokenizer: Tokenizer, report: Callable[[int], None]) -> None:
        """The last document stays open, since how it ends depends on whether others follow."""
        read_bytes = 0
        for piece, ids in _in_order(documents, tokenizer, self.typed):
            size = len(piece.text.encode())
            if isinstance(ids, list):
                self.prompted = True
                for example in ids:
                    self.add_chat(example)
            else:
                if piece.opens == "completion":
                    self.answer, self.prompted = self.arrays.count, True
                elif piece.opens is not None:
                    self.open(ids)
                    self.sources += piece.opens == "document"
                self.add(ids)
            read_bytes += size
            # A special token stands for no text, so it has no share in bits per byte.
            self.text_bytes += len(tokenizer.special_pattern.sub("", piece.text).encode()) if self.parsed else size
            report(read_bytes)

    def extend(self, other: "DocumentWriter") -> None:
        """Go on as if the documents that another has written had been written here."""
        if other.count:
            self.close(parted=True)
            self.start, self.answer = self.arrays.count + other.start, self.arrays.count + other.answer
            self.last, self.is_open = other.last, other.is_open
        self.arrays.extend(other.arrays)
        self.count += other.count
        self.sources += other.sources
        self.text_bytes += other.text_bytes
        self.prompted |= other.prompted
        self.typed.unparsed = self.typed.unparsed or other.typed.unparsed

    def open(self, first_ids: np.ndarray) -> None:
        self.close(parted=True)
        self.count += 1
        self.is_open = True
        self.start = self.answer = self.arrays.count
        self.last = None
        is_opened = self.parsed and first_ids[: len(self.opening)].tolist() == self.opening
        if not is_opened:
            self.arrays.add(self.opening)

    def add(self, ids: np.ndarray) -> None:
        self.arrays.add(ids)
        if len(ids):
            self.last = int(ids[-1])

    def add_chat(self, example: Example) -> None:
        """Its template has written all the special tokens that it needs."""
        self.close(parted=True)
        self.count += 1
        self.arrays.add_chat(example)

    def close(self, parted: bool) -> None:
        if not self.is_open:
            return
        self.is_open = False
        closing = self.closing
        if not closing and parted and self.end is not None:
            closing = [self.end]
        is_closed = self.parsed and (self.last in self.typed_ends or [self.last] == closing)
        if not is_closed:
            self.arrays.add(closing)
        self.arrays.note(self.start, self.answer)


def _in_order(
    documents: Iterable[Document], tokenizer: Tokenizer, typed: TypedTokens
) -> Iterator[tuple[Piece, np.ndarray | list[Example]]]:
    """Each piece of a text with its ids, and each chat with its examples."""
    for are_chats, group in itertools.groupby(documents, lambda document: document.chat is not None):
        if are_chats:
            yield from tokenize_chats(group, tokenizer)
        else:
            yield from tokenize(group, tokenizer, typed)


@contextlib.contextmanager
def new_prepared(path: Path, tokenizer: Tokenizer, parse_special: bool) -> Iterator[DocumentWriter]:
    with files.new_folder(path) as folder:
        written = DocumentWriter(folder, tokenizer, parse_special)
        with contextlib.closing(written.arrays) as writer:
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
        unparsed = written.typed.unparsed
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
            manifest["described"] = tokens_of(str(path), arrays, manifest).describe()
        files.write_text(folder / "tokenizer.json", tokenizer.definition)
        files.write_json(folder / MANIFEST, manifest | {"tokenizer": tokenizer.settings, "files": entries})
    warn_unparsed(unparsed, tokenizer)
