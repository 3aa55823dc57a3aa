"""Finding the files that a user means, and opening them as text."""

import contextlib
import glob
import itertools
import json
import types
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from transformer.errors import UserError
from transformer.storage.bucket import in_bucket
from transformer.storage.files import any_path, read_json

TOKEN_SUFFIXES = (".bin", ".npy")
ARROW_SUFFIXES = (".parquet", ".arrow")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
BINARY_TABLES = (*ARROW_SUFFIXES, *WORKBOOK_SUFFIXES)
COMPRESSED_SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")
MAX_RECORD = 2**26  # characters
BLOCK = 2**16  # characters of a text file read at a time
HEAD = 2**13  # bytes that show whether a file is text
MARK = "\ufeff"  # a byte-order mark, which stays in the middle of files joined with `cat`
TEXTS_IN_MEMORY = "In Python, give texts as records, as in [{'text': ...}]."


class BinaryFileError(UserError):
    """A file that is not text."""


def suffix(path: Path) -> str:
    """The extension in lower case, without that of a compressor."""
    bare = path.with_suffix("") if path.suffix.lower() in COMPRESSED_SUFFIXES else path
    return bare.suffix.lower()


def listed(paths: Sequence[Any]) -> str:
    more = f" and {len(paths) - 5:,} more" if len(paths) > 5 else ""
    return ", ".join(str(path)[:200] for path in paths[:5]) + more


def size_of(paths: Sequence[Path]) -> int:
    return sum(path.stat().st_size for path in paths)


def is_prepared(path: Path) -> bool:
    """Whether it is a folder from `transformer prepare`."""
    return (path / "manifest.json").is_file() and (path / "tokenizer.json").is_file()


def _compression(path: Path) -> str | None:
    """fsspec goes by the name alone, and downloads are often renamed or unpacked. So gzip and zstd go by content."""
    with path.open("rb", HEAD) as file:
        start = file.read(4)
    if start.startswith(b"\x1f\x8b"):
        return "gzip"
    if start == b"\x28\xb5\x2f\xfd":
        return "zstd"
    return "infer" if path.suffix.lower() in (".bz2", ".xz") else None


@contextlib.contextmanager
def _open(path: Path, mode: str, encoding: str | None = None, newline: str | None = None) -> Iterator[IO]:
    import fsspec.core  # here, so that --help answers at once

    compression = _compression(path)
    # This is `fsspec.open` without its reading of "[1]" and "::" in a file's name as patterns.
    only_path = types.SimpleNamespace(open=lambda name, mode: path.open(mode))
    opener = fsspec.core.OpenFile(only_path, path.name, mode, compression, encoding, newline=newline)
    try:
        with opener as file:
            yield file
    except (UserError, UnicodeError, MemoryError):
        raise
    except Exception as error:  # each decompressor has errors of its own
        if compression is None or getattr(error, "errno", None):
            raise
        raise UserError(f"{path} is a truncated or damaged archive: {error}.") from None


def _head(path: Path) -> bytes:
    with _open(path, "rb") as file:
        return file.read(HEAD)


def _marked_encoding(head: bytes) -> str | None:
    detected = json.detect_encoding(head)
    return detected if detected in ("utf-8-sig", "utf-16", "utf-32") else None  # the others are its guesses


def states_its_encoding(path: Path) -> bool:
    return suffix(path) in BINARY_TABLES or _marked_encoding(_head(path)) is not None


@contextlib.contextmanager
def open_text(
    path: Path,
    encoding: str | None = None,
    advice: str = "Name its encoding, as in --encoding cp1252.",
    newline: str | None = None,
) -> Iterator[IO[str]]:
    """A file's text: decompressed, and without a byte-order mark. `newline` is as for `open`."""
    head = _head(path)
    encoding = _marked_encoding(head) or encoding or "utf-8"
    try:
        # Git's test. A library's statistical one could drop a file of unusual text from a corpus.
        if "\0" in head.decode(encoding, "ignore") or head.startswith(b"%PDF-"):
            raise BinaryFileError(
                f"{path} is a binary file, or text with NUL characters in it. "
                "Save it as plain text, or if it is UTF-16, pass --encoding utf-16-le."
            )
        with _open(path, "rt", encoding, newline) as file:
            yield file
    except UnicodeDecodeError as error:
        near = error.object[: error.end + 20][-50:].decode(error.encoding, "replace")
        problem = f"byte {error.object[error.start]:#04x} near {near!r}"
        raise UserError(f"{path} is not {encoding.upper().removesuffix('-SIG')}: {problem}. {advice}") from None
    except UnicodeError as error:
        raise UserError(f"{path} is not {encoding.upper()}: {error}. For UTF-16, try --encoding utf-16-le.") from None


def read_blocks(path: Path, encoding: str | None) -> Iterator[str]:
    with open_text(path, encoding) as file:
        while block := file.read(BLOCK):
            yield block


def read_lines(path: Path, encoding: str | None, newline: str | None = None) -> Iterator[str]:
    with open_text(path, encoding, newline=newline) as file:
        for number in itertools.count(1):
            line = file.readline(MAX_RECORD + 1)
            if not line:
                return
            if len(line) > MAX_RECORD:
                raise UserError(f"{path}, line {number}: a record is limited to {MAX_RECORD:,} characters. Split it.")
            yield line


def read_aligned_lines(path: Path, encoding: str | None) -> Iterator[str]:
    """The lines that `wc -l` counts, without their endings. A stray carriage return must not shift all below it."""
    has_line_feed = any(line.endswith("\n") for line in itertools.islice(read_lines(path, encoding, "\n"), 1))
    for line in read_lines(path, encoding, "\n" if has_line_feed else "\r"):
        yield line.removeprefix(MARK).rstrip("\r\n")


def _is_text(path: Path, encoding: str | None) -> bool:
    if suffix(path) in (*BINARY_TABLES, *TOKEN_SUFFIXES):
        return suffix(path) in BINARY_TABLES and not path.name.startswith("~$")  # Excel's mark of an open workbook
    try:
        with open_text(path, encoding):
            return True
    except BinaryFileError:
        return False


def matches(path: Any) -> list[Path]:
    """The files of a folder or a glob, in the same order on a disk and in a bucket."""
    if in_bucket(path):
        return sorted(path.matches(), key=lambda file: file.key.split("/"))
    search = f"{glob.escape(str(path))}/**" if path.is_dir() else str(path)
    return sorted(file for file in map(Path, glob.glob(search, recursive=True)) if file.is_file())


def _without_dataset_files(members: list[Path]) -> list[Path]:
    """A folder from the datasets library's `save_to_disk` lists the files that hold its records."""
    for file in [file for file in members if file.name in ("dataset_dict.json", "state.json")]:
        folder = file.parent
        if file.name == "dataset_dict.json":
            if len(splits := read_json(file).get("splits", ())) > 1:
                raise UserError(f"{folder} holds the splits {listed(splits)}. Name one, as in {folder / splits[0]}.")
            members.remove(file)
        elif folder / "dataset_info.json" in members:
            own = {entry["filename"] for entry in read_json(file).get("_data_files", ())}
            members = [each for each in members if each.parent != folder or each.name in own]
    return members


def _members(path: Path, encoding: str | None) -> list[Path]:
    """The text files of a folder or a glob, or else its token files."""
    members = _without_dataset_files(matches(path))
    if not members:
        if path.is_dir():
            raise UserError(f"{path} holds no files.")
        may_be_text = " " in path.name and not suffix(path)
        advice = f" {TEXTS_IN_MEMORY}" if may_be_text else ""
        raise UserError(f"{path} does not exist, and matches no file.{advice}")
    usable = [file for file in members if _is_text(file, encoding)]
    if not usable:
        usable = [file for file in members if suffix(file) in TOKEN_SUFFIXES]
    if not usable:
        raise UserError(f"{path} holds only binary files, such as {members[0].name}.")
    if skipped := sorted(set(members) - set(usable)):
        warnings.warn(f"Skipped binary files: {listed(skipped)}.", stacklevel=2)
    return usable


def find_files(patterns: Iterable[str], encoding: str | None = None) -> list[Path]:
    """Files in the order given, and by name within a folder or a glob."""
    try:
        "".encode(encoding or "utf-8")
    except LookupError:
        raise UserError(f"Unknown encoding {encoding!r}. Try utf-8, utf-16, cp1252 or latin-1.") from None
    found = []
    for path in map(any_path, patterns):
        if str(path).endswith(" in memory>"):
            raise UserError("This run was given its data in memory. Resume it from Python, with the same table.")
        if path.is_file():
            if path.stat().st_size == 0:
                raise UserError(f"{path} is empty.")
            found.append(path)
        elif path.exists() and not path.is_dir():
            raise UserError(f"{path} is a pipe or a device, and data is read more than once. Save it to a file.")
        else:
            found += _members(path, encoding)
    return found
