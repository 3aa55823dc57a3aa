"""Where tokens, compiled programs and copies are cached, and how large each cache may grow."""

import contextlib
import os
import shutil
import time
from pathlib import Path

import filelock
import platformdirs

LIMITS = {"compiled": 2 * 2**30, "tokens": 20 * 2**30, "tokenizers": 2**30, "buckets": 50 * 2**30}  # bytes
KEPT_SECONDS = 7 * 24 * 3600  # what was used so lately may belong to a run that is still going


def cache_folder() -> Path:
    """Deleting it costs only time."""
    return Path(os.environ.get("TRANSFORMER_CACHE_DIR") or platformdirs.user_cache_dir("transformer-jax"))


def trim_cache(kind: str, used: Path | None = None) -> None:
    """Mark an entry as used, and delete the least recently used ones until the cache is within its limit."""
    with contextlib.suppress(OSError):  # it may be read-only, or another process may be trimming it
        if used is not None and used.exists():
            os.utime(used)
        entries = [path for path in (cache_folder() / kind).iterdir() if path.suffix != ".lock"]
        sizes = {path: _size(path) for path in entries}
        excess = sum(sizes.values()) - LIMITS[kind]
        for path in sorted(entries, key=_last_use):
            if excess <= 0 or time.time() - _last_use(path) < KEPT_SECONDS:
                return
            _evict(path)
            excess -= sizes[path]


def _size(path: Path) -> int:
    return sum(file.stat().st_size for file in (path.rglob("*") if path.is_dir() else [path]))


def _last_use(path: Path) -> float:
    """Measuring a directory counts as reading it, so only a file's time of access means anything."""
    stat = path.stat()
    return stat.st_mtime if path.is_dir() else max(stat.st_mtime, stat.st_atime)


def _evict(path: Path) -> None:
    if not path.is_dir():
        path.unlink()
        return
    with contextlib.suppress(filelock.Timeout), filelock.FileLock(f"{path}.lock", blocking=False):
        doomed = path.rename(path.with_name(f"{path.name}.evicted"))  # so that no reader finds half of it
        shutil.rmtree(doomed)
