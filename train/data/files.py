"""Finding the files that a user means, and turning their bytes into text."""

import codecs
import contextlib
import glob
import gzip
import io
import sys
import warnings
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from transformer.errors import UserError
from transformer.formats.files import local_path

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

TOKEN_SUFFIXES = (".bin", ".npy")
MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
BINARY_STARTS = (b"%PDF-", b"PK\x03\x04", b"\x89PNG", b"\xff\xd8\xff", b"GIF87a", b"GIF89a", b"\xfd7zXZ")


class BinaryFileError(UserError):
    """A file that is not text."""


def suffix(path: Path) -> str:
    """The extension in lower case, without that of a compressor."""
    bare = path.with_suffix("") if path.suffix.lower() in (".gz", ".gzip", ".zst", ".zstd") else path
    return bare.suffix.lower()


def _open_bytes(path: Path) -> Any:
    with path.open("rb") as file:
        magic = file.read(4)
    opener: Any = gzip.open if magic[:2] == b"\x1f\x8b" else zstd.open if magic == b"\x28\xb5\x2f\xfd" else open
    return opener(path, "rb")


@contextlib.contextmanager
def open_text(
    path: Path, encoding: str | None = None, advice: str = "Name its encoding, as in --encoding cp1252."
) -> Iterator[io.TextIOWrapper]:
    """A file's text: decompressed, without a byte-order mark, and with every line ending as a newline."""
    try:
        with _open_bytes(path) as raw:
            head = raw.read(8192)
            raw.seek(0)
            encoding = next((name for mark, name in MARKS.items() if head.startswith(mark)), encoding or "utf-8")
            if head.startswith(BINARY_STARTS):
                raise BinaryFileError(f"{path} is a binary file, not text.")
            before, nul, _ = head.decode(encoding, "ignore").partition("\0")
            if nul:
                line, wide = before.count("\n") + 1, head.count(0) > len(head) // 3
                fix = "UTF-16, pass --encoding utf-16-le" if wide else "text, remove them"
                raise BinaryFileError(f"{path} seems binary: it has NUL characters, from line {line}. If it is {fix}.")
            text = io.TextIOWrapper(raw, encoding)
            try:
                yield text
            except UnicodeDecodeError as error:
                offset = raw.tell() - len(error.object) + error.start
                byte = error.object[error.start]
                raise UserError(
                    f"{path} is not {error.encoding.upper()}: byte {byte:#04x} at offset {offset}. {advice}"
                ) from None
    except (EOFError, gzip.BadGzipFile, zlib.error, zstd.ZstdError) as error:
        raise UserError(f"{path} is a truncated or damaged archive: {error}.") from None


def _is_text(path: Path, encoding: str | None) -> bool:
    if suffix(path) == ".parquet":
        return True
    try:
        with open_text(path, encoding):
            return suffix(path) not in TOKEN_SUFFIXES
    except BinaryFileError:
        return False


def find_files(patterns: Iterable[str], encoding: str | None = None) -> list[Path]:
    """Files in the order given, and by name within a folder or a glob."""
    try:
        "".encode(encoding or "utf-8")
    except LookupError:
        raise UserError(f"Unknown encoding {encoding!r}. Try utf-8, utf-16, cp1252 or latin-1.") from None
    found = []
    for pattern in patterns:
        path = local_path(pattern)
        if path.is_file():
            if path.stat().st_size == 0:
                raise UserError(f"{path} is empty.")
            found.append(path)
            continue
        if path.exists() and not path.is_dir():
            raise UserError(f"{path} is a pipe or a device, and data is read more than once. Save it to a file.")
        search = f"{glob.escape(str(path))}/**" if path.is_dir() else str(path)
        members = sorted(file for file in map(Path, glob.glob(search, recursive=True)) if file.is_file())
        if not members:
            raise UserError(
                f"{path} holds no files." if path.is_dir() else f"{path} does not exist, and matches no file."
            )
        usable = [file for file in members if _is_text(file, encoding)]
        usable = usable or [file for file in members if suffix(file) in TOKEN_SUFFIXES]
        if not usable:
            raise UserError(f"{path} holds only binary files, such as {members[0].name}.")
        if skipped := sorted(set(members) - set(usable)):
            more = f" and {len(skipped) - 5} more" if len(skipped) > 5 else ""
            warnings.warn(f"Skipped binary files: {', '.join(map(str, skipped[:5]))}{more}.", stacklevel=2)
        found += usable
    return found
