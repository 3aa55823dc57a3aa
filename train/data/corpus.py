"""From the paths that a user gave to tokens and their tokenizer, through a cache keyed by content."""

import atexit
import contextlib
import dataclasses
import functools
import hashlib
import json
import shutil
import sysconfig
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import filelock

from train.data import shards, vocabulary
from train.data.files import TOKEN_SUFFIXES, find_files, suffix
from train.data.records import Document, Reading, read_documents
from train.data.shards import Tokens
from train.terminal import progress
from transformer.errors import UserError
from transformer.formats import files
from transformer.formats.tokenizer import Tokenizer, read_tokenizer
from transformer.runtime import cache_folder


class Source:
    """One `--data` argument: text in any format, token files, or a folder from `transformer prepare`."""

    def __init__(self, patterns: Sequence[str], reading: Reading) -> None:
        self.reading, self.paths = reading, []
        self.ready: Tokens | None = None
        self.tokenizer: Tokenizer | None = None
        prepared = [path for path in map(files.local_path, patterns) if shards.is_prepared(path)]
        if prepared and len(patterns) > 1:
            raise UserError(f"{prepared[0]} is a prepared folder, which stands alone. Prepare all the data together.")
        if prepared:
            self.ready, self.tokenizer = shards.read_prepared(prepared[0])
        elif not patterns:  # real text that every machine has
            self.paths = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
            self.reading = Reading(data_format="text")
        else:
            self.paths = find_files(patterns, reading.encoding)
            binary = {suffix(path) in TOKEN_SUFFIXES for path in self.paths}
            if len(binary) > 1:
                raise UserError("The data mixes token files (.bin, .npy) with text. Give one kind or the other.")
            self.ready = shards.read_token_files(self.paths) if True in binary else None
        self.name = ", ".join(patterns) or "Python's standard library"

    def documents(self) -> Iterator[Document]:
        return iter(()) if self.ready is not None else read_documents(self.paths, self.reading)

    @functools.cached_property
    def key(self) -> Any:
        """All that decides what is read."""
        return self.ready is None and [vars(self.reading), [(suffix(p), files.sha256(p)) for p in self.paths]]

    def write(self, folder: Path, tokenizer: Tokenizer) -> None:
        with progress("Tokenising", sum(path.stat().st_size for path in self.paths)) as update:
            shards.write_prepared(folder, self.documents(), tokenizer, update)

    def tokens(self, tokenizer: Tokenizer | None) -> Tokens:
        if self.tokenizer and tokenizer and self.tokenizer.backend.get_vocab() != tokenizer.backend.get_vocab():
            raise UserError(f"{self.name} was prepared with another tokenizer. Prepare it again with this one.")
        if self.ready is not None:
            return self.ready
        if tokenizer is None:
            raise UserError(f"There is no tokenizer to read {self.name} with. Name one with --tokenizer.")
        with _cached("tokens", self.key, tokenizer.definition, tokenizer.role("eos_token")) as folder:
            with contextlib.suppress(UserError, KeyError, TypeError):  # absent or damaged: make it again
                return self._named(folder)
            shutil.rmtree(folder, ignore_errors=True)
            self.write(folder, tokenizer)
            return self._named(folder)

    def _named(self, folder: Path) -> Tokens:
        return dataclasses.replace(shards.read_prepared(folder)[0], source=self.name)


@contextlib.contextmanager
def _cached(kind: str, *key: Any) -> Iterator[Path]:
    """The place for this key in the cache, with no other process working there."""
    name = hashlib.sha256(json.dumps([shards.FORMAT_VERSION, *key]).encode()).hexdigest()[:32]
    folder = cache_folder() / kind
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(folder / f"{name}.lock").acquire()
    except OSError:  # an unwritable cache costs only time
        folder = _scratch()
        lock = contextlib.nullcontext()  # type: ignore[assignment]
    with lock:
        for leftover in folder.glob(f".{name}.*.partial"):
            shutil.rmtree(leftover, ignore_errors=True)
        yield folder / name


@functools.cache
def _scratch() -> Path:
    folder = tempfile.mkdtemp(prefix="transformer-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def choose_tokenizer(choice: str | None, sources: Sequence[Source], size: int | None, masked: bool) -> Tokenizer | None:
    """The tokenizer for training data and any validation data. Bare token files may have none."""
    kind = "char" if choice is None else choice.lower()
    if kind not in vocabulary.KINDS:
        return vocabulary.fetch_tokenizer(str(choice))
    if sources[0].tokenizer is not None:
        return sources[0].tokenizer
    if kind == "byte":
        return vocabulary.byte_tokenizer(masked)
    if sources[0].ready is not None:
        return None
    if kind == "char":  # it must know the validation set's characters too
        return vocabulary.char_tokenizer([source.documents() for source in sources], masked)
    with _cached("tokenizers", sources[0].key, size, masked) as file:
        with contextlib.suppress(UserError):
            return read_tokenizer(file)
        tokenizer = vocabulary.bpe_tokenizer(sources[0].documents(), size or vocabulary.BPE_SIZE, masked)
        files.write_text(file, tokenizer.definition)
        return tokenizer
