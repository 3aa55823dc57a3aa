"""Keeping the validation files out of the training data."""

import hashlib
import warnings
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from train.data import files
from transformer.storage.files import sha256


def _is_text(path: Path) -> bool:
    return files.suffix(path) not in (".parquet", *files.TOKEN_SUFFIXES)


def _start(path: Path, encoding: str | None) -> int:
    """A cheap sign of a file's content. It is 0 for a file with none."""
    if not _is_text(path):
        return path.stat().st_size
    with files.open_text(path, encoding) as file:
        return hash(file.read(4096))


def _content(path: Path, encoding: str | None) -> str:
    """A hash that compression, encoding and line endings do not change."""
    if not _is_text(path):
        return sha256(path)
    digest = hashlib.sha256()
    for block in files.read_blocks(path, encoding):
        digest.update(block.encode(errors="surrogatepass"))
    return digest.hexdigest()


def note_repeats(paths: Sequence[Path]) -> None:
    """Naming a file twice may be meant, to give it more weight, so it is read twice."""
    counts = Counter(path.resolve() for path in paths)
    if repeated := [path for path, count in counts.items() if count > 1]:
        warnings.warn(f"Named more than once, and so read more than once: {files.listed(repeated)}.", stacklevel=2)


def keep_apart(train: Sequence[Path], val: Sequence[Path], encoding: str | None) -> tuple[list[Path], list[Path]]:
    """The two lists, with no file in both, whether under its own name, through a link, or as a copy."""
    val_starts = {path: _start(path, encoding) for path in val}
    train_starts = {path: _start(path, encoding) for path in train}
    shared_starts = set(train_starts.values()).intersection(val_starts.values()) - {0}
    alike = [path for path, start in (train_starts | val_starts).items() if start in shared_starts]
    contents = {path: _content(path, encoding) for path in alike}
    in_train = {contents[path] for path in train if path in contents}
    shared = in_train.intersection(contents.get(path) for path in val)
    repeated = [path for path in train if contents.get(path) in shared]
    only_train = [path for path in train if contents.get(path) not in shared]
    only_val = [path for path in val if contents.get(path) not in shared]
    if not repeated:
        return list(train), list(val)
    # A validation folder that holds all the training files and more gives way instead.
    if any(path.stat().st_size for path in only_train):
        warnings.warn(f"Left out of training, as it is validation data: {files.listed(repeated)}.", stacklevel=2)
        return only_train, list(val)
    if any(path.stat().st_size for path in only_val):
        warnings.warn(f"Left out of validation, as it is training data: {files.listed(repeated)}.", stacklevel=2)
        return list(train), only_val
    return list(train), list(val)  # they are the same data, which a new run refuses once it is read
