"""Local copies, in the cache, of those objects in a bucket that must be memory-mapped."""

import hashlib
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import filelock

from transformer.caches import cache_folder, trim_cache
from transformer.storage import files, transfer
from transformer.storage.bucket import in_bucket

MODEL_SUFFIXES = (".json", ".safetensors", ".txt", ".jinja", ".model")


def _short_hash(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def local_copy(folder: Any, is_wanted: Callable[[str], bool]) -> Path:
    """A local folder as it is. A bucket's is fetched again only if it has changed, and then replaces the old copy."""
    if not in_bucket(folder):
        return folder
    objects = {name: stat for name, stat in folder.objects().items() if is_wanted(name)}
    home = cache_folder() / "buckets" / f"{folder.name}-{_short_hash((str(folder), sorted(objects)))}"
    copy = home / _short_hash(objects)
    home.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(f"{home}.lock"):
        if not copy.exists():
            shutil.rmtree(home, ignore_errors=True)
            with files.new_folder(copy) as scratch:
                transfer.download(folder, scratch, objects)
        trim_cache("buckets", home)
    return copy


def local_model(folder: Path) -> Path:
    """A Hugging Face folder, without pickles and the like."""
    return local_copy(folder, lambda name: name.endswith(MODEL_SUFFIXES) and not name.startswith("."))
