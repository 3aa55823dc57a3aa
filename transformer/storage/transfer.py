"""Many objects at a time: to a bucket, from it, and out of it."""

import shutil
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from transformer.storage.bucket import BUFFER, in_bucket

T = TypeVar("T")
REQUESTS = 16  # in flight at once


def at_once(function: Callable[[Any], T], items: Iterable[Any]) -> list[T]:
    with ThreadPoolExecutor(REQUESTS, "bucket") as pool:
        return list(pool.map(function, items))


def names_in(folder: Any) -> list[str]:
    """The files below a folder, by relative name."""
    if in_bucket(folder):
        return list(folder.objects())
    return sorted(entry.relative_to(folder).as_posix() for entry in folder.rglob("*") if entry.is_file())


def upload(folder: Path, target: Any, names: Iterable[str]) -> None:
    at_once(lambda name: (target / name).upload(folder / name), names)


def download(source: Any, folder: Path, names: Iterable[str]) -> None:
    def fetch(name: str) -> None:
        if not (folder / name).resolve().is_relative_to(folder.resolve()):
            raise OSError(f"{source} holds an object named {name!r}, which is outside its folder.")
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with (source / name).open("rb") as remote, (folder / name).open("wb") as local:
            shutil.copyfileobj(remote, local, 4 * BUFFER)

    at_once(fetch, names)


def remove(path: Any) -> None:
    """An object, or all below a prefix."""
    at_once(lambda name: (path / name).unlink(), path.objects())
    path.unlink()
