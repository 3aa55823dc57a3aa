"""From the paths that a user gave to tokens and their tokenizer, through a cache keyed by content."""

import array
import atexit
import contextlib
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
from typing import Any

import filelock

from train.data import shards, version_1, vocabulary, workers
from train.data.chat_tokens import write_chats_alike
from train.data.files import TOKEN_SUFFIXES, find_files, suffix
from train.data.notices import Notices
from train.data.overlap import keep_apart, note_repeats
from train.data.records import Document, Reading, note_idle_choices, read_documents, read_group
from train.data.shards import Tokens
from train.terminal import progress
from transformer.caches import cache_folder, trim_cache
from transformer.errors import UserError
from transformer.storage import files
from transformer.storage.transfer import at_once
from transformer.text.tokenizer import END, Tokenizer, read_tokenizer

CACHE_VERSION = 3  # raise it when the same files would give other tokens
PROBE = "The Café's  2024 menu,\n\tunchanged: 日本語!"  # shows a tokenizer's rules


class Source:
    """One `--data` argument: text in any format, token files, or a folder from `transformer prepare`.

    `legacy` reads and tokenises as the first release did. `quiet` leaves the notice of idle choices to the caller.
    `in_processes` reads the files in several processes, if there are enough of them.
    """

    def __init__(
        self,
        patterns: Sequence[str],
        reading: Reading,
        *,
        legacy: bool = False,
        quiet: bool = False,
        in_processes: bool = False,
    ) -> None:
        self.reading, self.legacy, self.in_processes, self.notices = reading, legacy, in_processes, Notices()
        self.name = ", ".join(patterns) or "Python's standard library"
        self.paths: list[Path] = []
        self.prepared: Tokens | None = None
        self.tokenizer: Tokenizer | None = None
        folders = [path for path in map(files.any_path, patterns) if shards.is_prepared(path)]
        if folders and len(patterns) > 1:
            raise UserError(f"{folders[0]} is a prepared folder, which stands alone. Prepare all the data together.")
        if folders:
            self.prepared, self.tokenizer = shards.read_prepared(folders[0])
        elif not patterns:  # real text that every machine has
            self.paths = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
            self.reading = Reading(data_format="text", parse_special=reading.parse_special)
        else:
            find = version_1.find_files if legacy else find_files
            self.paths = find(patterns, reading.encoding)
        if not legacy:
            note_repeats(self.paths)
        token_files = [path for path in self.paths if suffix(path) in TOKEN_SUFFIXES]
        if 0 < len(token_files) < len(self.paths):
            raise UserError("The data mixes token files (.bin, .npy) with text. Give one kind or the other.")
        self.is_text = self.prepared is None and not token_files
        if not quiet:
            note_idle_choices(reading, self.paths if self.is_text else [])

    @functools.cached_property
    def ready(self) -> Tokens | None:
        """The tokens, if the data is not text."""
        if self.is_text or self.prepared is not None:
            return self.prepared
        return shards.read_token_files(self.paths, legacy=self.legacy)

    def documents(self) -> Iterator[Document]:
        if not self.is_text:
            return iter(())
        read = version_1.read_documents if self.legacy else read_documents
        return read(self.paths, self.reading)

    @functools.cached_property
    def groups(self) -> list[list[Path]]:
        """The files that each process reads at a time. There are no groups if this process reads them all."""
        if not self.in_processes or self.legacy or workers.size_of(self.paths) < workers.LEAST_BYTES:
            return []
        groups = workers.group_files(self.paths)
        return groups if len(groups) > 1 else []

    def alphabet(self) -> vocabulary.Alphabet:
        if not self.groups:
            return vocabulary.alphabet_of(self.documents())
        with workers.map_groups(functools.partial(_alphabet_of_group, self.reading), self.groups) as alphabets:
            return functools.reduce(vocabulary.Alphabet.followed_by, alphabets)

    @functools.cached_property
    def key(self) -> list[Any]:
        """All that decides what is read."""
        reading = self.reading
        choices = [reading.text_field, reading.encoding, reading.data_format, reading.parse_special, self.legacy]
        return [choices, at_once(lambda path: (suffix(path), files.sha256(path)), self.paths)]

    def write(self, folder: Path, tokenizer: Tokenizer) -> list[str]:
        """Tokenise into a new folder, and return the notices that this gave."""
        with self.notices.gathered() as notices, progress("Tokenising", workers.size_of(self.paths)) as update:
            if self.groups:
                shards.write_prepared_in_processes(folder, self.groups, self.reading, tokenizer, update)
            else:
                rules = {"parse_special": self.reading.parse_special, "legacy": self.legacy}
                shards.write_prepared(folder, self.documents(), tokenizer, update, **rules)
        return notices

    def tokens(self, tokenizer: Tokenizer | None, refuses: bool = True) -> Tokens:
        """Unless it `refuses`, tokens prepared under other rules get only a notice: a run on them must resume."""
        if self.tokenizer and tokenizer:
            self._compare_tokenizers(self.tokenizer, tokenizer, refuses)
        if self.ready is not None:
            return self.ready
        if tokenizer is None:
            raise UserError(f"There is no tokenizer to read {self.name} with. Name one with --tokenizer.")
        with _cached("tokens", self.key, tokenizer.definition, tokenizer.settings) as folder:
            with contextlib.suppress(UserError, KeyError, TypeError):  # absent or damaged: make it again
                return self._from_cache(folder)
            shutil.rmtree(folder, ignore_errors=True)
            files.write_json(folder / "notices.json", self.write(folder, tokenizer))
            return self._from_cache(folder)

    def _compare_tokenizers(self, prepared: Tokenizer, asked: Tokenizer, refuses: bool) -> None:
        advice = "Prepare it again with this one."
        if prepared.backend.get_vocab() != asked.backend.get_vocab():
            raise UserError(f"{self.name} was prepared with another tokenizer. {advice}")
        if self.prepared is not None and self.prepared.gaps is not None and not write_chats_alike(prepared, asked):
            raise UserError(f"{self.name} holds chats that were prepared with another chat template. {advice}")
        if prepared.backend.encode(PROBE).ids != asked.backend.encode(PROBE).ids:
            message = (
                f"{self.name} was prepared with a tokenizer that has the same tokens but other rules, such as for "
                f"letter case or spaces. {advice}"
            )
            if refuses:
                raise UserError(message)
            warnings.warn(message, stacklevel=2)

    def _from_cache(self, folder: Path) -> Tokens:
        notices = files.read_json(folder / "notices.json", list)
        with self.notices.gathered():
            tokens, _ = shards.read_prepared(folder)
        self.notices.say(notices)
        return dataclasses.replace(tokens, source=self.name)


def _alphabet_of_group(reading: Reading, paths: list[Path]) -> vocabulary.Alphabet:
    return vocabulary.alphabet_of(read_group(paths, reading))


def open_sources(data: Sequence[str], val_data: Sequence[str], reading: Reading, legacy: bool = False) -> list[Source]:
    """The training data, and then the validation data if there is any."""
    sources = [Source(data, reading, legacy=legacy, quiet=True)]
    if val_data:
        sources.append(Source(val_data, reading, legacy=legacy, quiet=True))
    if legacy:
        if val_data and {path.resolve() for path in sources[0].paths} & {path.resolve() for path in sources[1].paths}:
            warnings.warn("This run began by training on its validation files too, and goes on so.", stacklevel=2)
        return sources
    if val_data:
        train, val = sources
        train.paths, val.paths = keep_apart(train.paths, val.paths, reading.encoding)
    if data or val_data:
        note_idle_choices(reading, [path for source in sources if source.is_text for path in source.paths])
    else:
        for name in reading.given():
            warnings.warn(f"--{name.replace('_', '-')} has no effect without --data.", stacklevel=2)
    return sources


@contextlib.contextmanager
def _cached(kind: str, *key: Any) -> Iterator[Path]:
    """The place for this key in the cache, with no other process working there."""
    name = hashlib.sha256(json.dumps([CACHE_VERSION, shards.FORMAT_VERSION, *key]).encode()).hexdigest()[:32]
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


def choose_tokenizer(choice: str | None, sources: Sequence[Source], size: int | None, masked: bool) -> Tokenizer | None:
    """The tokenizer for training data and any validation data. Bare token files may have none."""
    train = sources[0]
    kind = "char" if choice is None else choice.lower()
    if kind not in vocabulary.KINDS:
        return vocabulary.fetch_tokenizer(str(choice))
    if train.tokenizer is not None:
        if choice is not None and not train.legacy:
            _check_prepared(train.name, train.tokenizer, kind, size)
        return train.tokenizer
    if kind == "byte":
        return vocabulary.byte_tokenizer(masked)
    if not train.is_text:
        if choice is not None:
            warnings.warn(f"--tokenizer {kind} has no effect: it cannot be built from token files.", stacklevel=2)
        return None
    if kind == "char":
        return _char_tokenizer(sources, masked)
    with _cached("tokenizers", train.key, size, masked) as file:
        with contextlib.suppress(UserError):
            return read_tokenizer(file)
        with warnings.catch_warnings(action="ignore"):  # tokenising gives the reader's notices
            tokenizer = vocabulary.bpe_tokenizer(_text_to_learn(train), size or vocabulary.BPE_SIZE, masked)
        files.write_text(file, tokenizer.definition)
        return tokenizer


def _text_to_learn(source: Source) -> Iterator[Document]:
    """The documents, or the very sample that BPE would take of them: processes measure all pieces, then fetch a few."""
    groups, reading = source.groups, source.reading
    if not groups:
        yield from _without_ends(source.documents(), reading)
        return
    with workers.map_groups(functools.partial(_piece_lengths, reading), groups) as results:
        pieces = ((group, *piece) for group, lengths in enumerate(results) for piece in enumerate(lengths))
        wanted: list[set[int]] = [set() for _ in groups]
        for group, number, _ in vocabulary.sample(pieces, length=lambda piece: piece[2]):
            wanted[group].add(number)
    with workers.map_groups(functools.partial(_chosen_pieces, reading), groups, wanted) as results:
        documents = [Document(group[0], texts) for group, texts in zip(groups, results, strict=True)]
    yield from documents


def _piece_lengths(reading: Reading, paths: list[Path]) -> Sequence[int]:
    return array.array("H", map(len, vocabulary.bpe_pieces(_without_ends(read_group(paths, reading), reading))))


def _chosen_pieces(reading: Reading, paths: list[Path], wanted: set[int]) -> list[str]:
    pieces = vocabulary.bpe_pieces(_without_ends(read_group(paths, reading), reading))
    return [piece for number, piece in enumerate(pieces) if number in wanted]


def _without_ends(documents: Iterator[Document], reading: Reading) -> Iterator[Document]:
    """An end token that will be parsed is no text, and must not use up merges."""
    for document in documents:
        if reading.parse_special:
            document = dataclasses.replace(document, blocks=(block.replace(END, "\n") for block in document.blocks))
        yield document


def _char_tokenizer(sources: Sequence[Source], masked: bool) -> Tokenizer:
    """It must know the validation set's characters too, and any end token that the text spells out."""
    with warnings.catch_warnings(action="ignore"):  # tokenising gives the reader's notices
        tokenizer = vocabulary.alphabet_tokenizer([source.alphabet() for source in sources], masked)
    if not sources[0].reading.parse_special:
        return tokenizer
    tokenizer.backend.add_special_tokens([END])
    return Tokenizer(tokenizer.backend.to_str())


def _kind_of(tokenizer: Tokenizer) -> str:
    definition = json.loads(tokenizer.definition)
    model = definition["model"]
    if model.get("type") != "BPE":
        return model.get("type", "another")
    if model["merges"]:
        return "bpe"
    return "char" if definition["pre_tokenizer"] is None else "byte"


def _check_prepared(name: str, tokenizer: Tokenizer, kind: str, size: int | None) -> None:
    found = _kind_of(tokenizer)
    if found != kind:
        raise UserError(
            f"{name} was prepared with a {found} tokenizer, not {kind}. "
            f"Leave out --tokenizer, or prepare the text again with --tokenizer {kind}."
        )
    if kind == "bpe" and size is not None and size > tokenizer.vocab_size:
        warnings.warn(
            f"{name} was prepared with {tokenizer.vocab_size:,} tokens, so model.vocab_size={size} only adds unused "
            "rows. For a larger tokenizer, prepare the text again.",
            stacklevel=2,
        )
