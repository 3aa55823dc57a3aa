"""Opening a recipe's data and its validation data, with no file in both."""

import hashlib
import itertools
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

from train.data import files
from train.data.read import Reading, Source, warn_of_choices
from train.recipe.schema import Recipe
from transformer.storage.files import sha256

S = TypeVar("S", bound=Source)


def open_sources(recipe: Recipe, kind: type[S]) -> tuple[list[S], list[S]]:
    """Those that train, and those that validate. There is one of each, or with `mix` one for each path."""

    def sources(patterns: Sequence[str]) -> list[S]:
        return [
            kind(each, Reading.of(recipe)) for each in ([[path] for path in patterns] if recipe.mix else [patterns])
        ]

    train, val = sources(recipe.data), sources(recipe.val_data) if recipe.val_data else []
    for first, second in itertools.product(train, val):
        kept = keep_apart(first.leading_paths, second.leading_paths, recipe.encoding)
        first.keep(kept[0])
        second.keep(kept[1])
    warn_of_choices([*train, *val], together=len(train))
    return train, val


def _is_text(path: Path) -> bool:
    return files.suffix(path) not in (*files.BINARY_TABLES, *files.TOKEN_SUFFIXES)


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
