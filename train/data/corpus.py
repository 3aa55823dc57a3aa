"""Corpus: a Source as a language model's documents and tokens, through a cache that is keyed by content."""

import atexit
import contextlib
import copy
import dataclasses
import functools
import hashlib
import json
import shutil
import sysconfig
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import filelock

from train.data import token_store, token_writer, workers
from train.data.documents import Document, read_documents
from train.data.files import size_of
from train.data.read import Reading, Source
from train.data.special import warn_unparsed
from train.data.tally import recorded_warnings, tally, warn_again
from train.data.token_store import Tokens
from train.terminal import progress
from transformer.caches import cache_folder, trim_cache
from transformer.errors import UserError
from transformer.settings import flag, warn_idle
from transformer.storage import files
from transformer.text.chat import default_template
from transformer.text.tokenizer import Tokenizer, has_template

CACHE_VERSION = 4  # raise it when the same files would give other tokens
PROBE = "The Café's  2024 menu,\n\tunchanged: 日本語!"  # shows a tokenizer's rules


class Corpus(Source):
    """Text in any format, token files, or a prepared folder. With no patterns, it is Python's standard library."""

    in_processes = False  # whether several processes read the files, if there are enough of them
    is_part = False  # whether it is one process's share, which may hold no text

    def __init__(self, patterns: Sequence[str], reading: Reading) -> None:
        super().__init__(patterns, reading)
        self.prepared: Tokens | None = None
        self.tokenizer: Tokenizer | None = None
        if self.prepared_folder is not None:
            self.prepared, self.tokenizer = token_store.read_prepared(self.prepared_folder)
        if not patterns:  # real text that every machine has
            warn_idle({flag(name): "there is no --data" for name in reading.given if name != "parse_special"})
            self.name = "Python's standard library"
            self.paths = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
            self.reading = Reading(data_format="text", parse_special=reading.parse_special)
            self.reading = dataclasses.replace(self.reading, inherited=frozenset({"data_format"}))

    def with_paths(self, paths: list[Path]) -> Self:
        other = copy.copy(self)
        other.paths = paths
        return other

    def documents(self, has_template: bool = False) -> Iterator[Document]:
        found = self.is_part or not self.is_text
        with tally() as note:
            for table in self.tables() if self.is_text else ():
                for document in read_documents(table, note, has_template):
                    found = True
                    yield document
        if not found:
            raise UserError(f"{self.name} holds no text: it is empty, or its text field is.")

    def parts(self) -> list[Self]:
        """The files that each process reads at a time. There are none if this process reads them all."""
        if not self.in_processes or size_of(self.paths) < workers.LEAST_BYTES:
            return []
        parts = [self.with_paths(paths) for paths in workers.group_files(self.paths)]
        for part in parts:
            part.is_part = True
        return parts if len(parts) > 1 else []

    def write(self, folder: Path, tokenizer: Tokenizer) -> None:
        """Tokenise into a new folder, which appears whole or not at all."""
        with (
            progress("Tokenising", size_of(self.paths)) as update,
            token_writer.new_prepared(folder, tokenizer, self.reading.parse_special) as writer,
        ):
            parts, done = self.parts(), 0
            if not parts:
                writer.write(self.documents(has_template(tokenizer)), tokenizer, update)
                return
            with workers.map_parts(functools.partial(_write_part, writer.folder, tokenizer), parts) as results:
                for part, result in zip(parts, results, strict=True):
                    writer.extend(result)
                    done += size_of(part.paths)
                    update(done)

    def ready_tokens(self) -> Tokens | None:
        """None if the data is text."""
        return self.prepared if self.is_text or self.prepared is not None else token_store.read_token_files(self.paths)

    def tokens(self, tokenizer: Tokenizer | None, refuses: bool = True) -> Tokens:
        """Unless it `refuses`, tokens prepared under other rules get only a warning: a run on them must resume."""
        if self.tokenizer and tokenizer:
            self._compare_tokenizers(self.tokenizer, tokenizer, refuses)
        if (ready := self.ready_tokens()) is not None:
            if self.tokenizer is not None:
                warn_unparsed(ready.unparsed, self.tokenizer)
            return ready
        if tokenizer is None:
            raise UserError(f"There is no tokenizer to read {self.name} with. Name one with --tokenizer.")
        with cached("tokens", self.content_key, tokenizer.definition, tokenizer.settings) as folder:
            try:
                messages = files.read_json(folder / "warnings.json", list)
                tokens, _ = token_store.read_prepared(folder)
            except (UserError, KeyError, TypeError):  # absent or damaged: make it again
                shutil.rmtree(folder, ignore_errors=True)
                with recorded_warnings() as messages:
                    self.write(folder, tokenizer)
                files.write_json(folder / "warnings.json", messages)
                tokens, _ = token_store.read_prepared(folder)
        warn_again(messages)
        return dataclasses.replace(tokens, source=self.name)

    def _compare_tokenizers(self, prepared: Tokenizer, asked: Tokenizer, refuses: bool) -> None:
        advice = "Prepare it again with this one."
        if prepared.backend.get_vocab() != asked.backend.get_vocab():
            raise UserError(f"{self.name} was prepared with another tokenizer. {advice}")
        if self.prepared is not None and self.prepared.gaps is not None and not _write_chats_alike(prepared, asked):
            raise UserError(f"{self.name} holds chats that were prepared with another chat template. {advice}")
        if prepared.backend.encode(PROBE).ids != asked.backend.encode(PROBE).ids:
            message = (
                f"{self.name} was prepared with a tokenizer that has the same tokens but other rules, such as for "
                f"letter case or spaces. {advice}"
            )
            if refuses:
                raise UserError(message)
            warnings.warn(message, stacklevel=2)


def _write_chats_alike(prepared: Tokenizer, asked: Tokenizer) -> bool:
    """Whether two tokenizers of one vocabulary have the same template, and the same tokens for it to name."""
    if not has_template(asked):
        return False
    template = default_template(prepared.settings)
    named = [role for role in ("bos_token", "eos_token") if role in template]
    return template == default_template(asked.settings) and all(prepared.role(r) == asked.role(r) for r in named)


def _write_part(scratch: Path, tokenizer: Tokenizer, part: Corpus) -> token_writer.DocumentWriter:
    writer = token_writer.DocumentWriter(Path(tempfile.mkdtemp(dir=scratch)), tokenizer, part.reading.parse_special)
    with contextlib.closing(writer.arrays):
        writer.write(part.documents(has_template(tokenizer)), tokenizer, lambda done: None)
    return writer


@contextlib.contextmanager
def cached(kind: str, *key: Any) -> Iterator[Path]:
    """The place for this key in the cache, with no other process working there."""
    name = hashlib.sha256(json.dumps([CACHE_VERSION, token_store.FORMAT_VERSION, *key]).encode()).hexdigest()[:32]
    folder = cache_folder() / kind
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(folder / f"{name}.lock").acquire()
    except OSError:  # an unwritable cache costs only time
        folder = _scratch()
        lock = contextlib.nullcontext()  # type: ignore[assignment]
    with lock:
        trim_cache(kind, folder / name)
        yield folder / name


@functools.cache
def _scratch() -> Path:
    folder = tempfile.mkdtemp(prefix="transformer-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)
