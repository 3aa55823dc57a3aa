"""Paths in gs:// and s3:// buckets. Every request goes through `BucketPath._ask`, which outlasts an outage."""

import errno
import fnmatch
import functools
import glob
import io
import posixpath
import time
import types
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, cast

from pathlib_abc import JoinablePath

from transformer.errors import UserError
from transformer.storage import bucket_errors

T = TypeVar("T")
SCHEMES = {"gs": "gcsfs", "s3": "'transformer-jax[s3]'"}  # and what to install for each
PATIENCE = 900.0  # seconds for which a bucket that has answered before may be away
FIRST_PATIENCE = 60.0  # for one that has so far answered only with errors that may pass
BUFFER = 2**22
_reached: set[tuple[str, str]] = set()


class Stat(NamedTuple):
    st_size: int
    st_mtime: float  # by the server's clock
    version: str  # it changes with the content


def in_bucket(path: object) -> bool:
    return isinstance(path, BucketPath)


def is_url(path: object) -> bool:
    return "://" in str(path)


def bucket_path(url: str) -> Path:
    """A BucketPath, once its bucket has answered. It has that part of Path's interface which this project uses."""
    scheme, _, rest = url.partition("://")
    name, *parts = rest.split("/")
    if scheme not in SCHEMES or not name or ".." in parts:
        raise UserError(f"{url} is not a folder, nor a URL of the form gs://bucket/path or s3://bucket/path.")
    path = BucketPath(scheme, name, "/".join(part for part in parts if part not in ("", ".")))
    if (scheme, name) not in _reached:
        path.reach()
    return cast(Path, path)


@functools.cache
def _client(scheme: str) -> Any:
    import fsspec

    try:
        return fsspec.filesystem(scheme, use_listings_cache=False)  # other hosts write there too
    except ImportError:
        raise UserError(f"{scheme}:// needs a client: pip install {SCHEMES[scheme]}.") from None


def _stat(info: dict[str, Any]) -> Stat:
    changed = info.get("LastModified") or datetime.fromisoformat(info["updated"])
    return Stat(int(info["size"]), changed.timestamp(), str(info.get("ETag") or info.get("generation")))


@dataclass(frozen=True, order=True)
class BucketPath(JoinablePath):
    """An object, or the prefix of some. A write is whole or absent. There is no rename, append or empty folder.

    UPath has the same base, but its `is_file` takes an outage for an absence, and it reads `::` in a key as a protocol.
    """

    scheme: str
    bucket: str
    key: str
    parser = posixpath

    def __str__(self) -> str:
        return f"{self.scheme}://{self._full}"

    __fspath__ = __str__

    def __vfspath__(self) -> str:
        return f"{self.bucket}/{self.key}".rstrip("/")

    _full = property(__vfspath__)

    def with_segments(self, *segments: str) -> "BucketPath":
        _, _, key = posixpath.join(*segments).partition("/")
        return BucketPath(self.scheme, self.bucket, key.strip("/"))

    def resolve(self) -> "BucketPath":
        return self

    def _ask(self, request: Callable[[Any], T]) -> T:
        """Failures are OSErrors, so that no caller takes one for a damaged file."""
        client, began, pause = _client(self.scheme), time.monotonic(), 0.25
        while True:
            try:
                return request(client)
            except Exception as error:
                if (self.scheme, self.bucket) in _reached:
                    patience = PATIENCE
                else:  # silence at the start is most likely a wrong address
                    patience = 0 if bucket_errors.status(error) is None else FIRST_PATIENCE
                if not bucket_errors.may_pass(error) or time.monotonic() - began >= patience:
                    raise bucket_errors.translate(error, str(self)) from None
            if pause == 4:
                where = f"{self.scheme}://{self.bucket}"
                warnings.warn(f"{where} does not answer. Trying for {patience / 60:.0f} min.", stacklevel=2)
            time.sleep(pause)
            pause = min(2 * pause, 16)

    def reach(self) -> None:
        """One raw listing: the clients' own calls take a missing bucket for an empty one."""

        def list_one(client: Any) -> None:
            if self.scheme == "s3":
                client.call_s3("list_objects_v2", Bucket=self.bucket, Prefix=self.key, MaxKeys=1)
            else:
                client.call("GET", "b/{}/o", self.bucket, prefix=self.key, maxResults=1)

        try:
            self._ask(list_one)
        except FileNotFoundError:
            raise UserError(f"The bucket {self.scheme}://{self.bucket} does not exist. Check its name.") from None
        _reached.add((self.scheme, self.bucket))

    def _info(self) -> dict[str, Any]:
        if not self.key:
            return {"type": "directory"}
        try:
            return self._ask(lambda client: client.info(self._full))
        except FileNotFoundError:
            return {"type": None}

    def exists(self) -> bool:
        return self._info()["type"] is not None

    def is_file(self) -> bool:
        return self._info()["type"] == "file"

    def is_dir(self) -> bool:
        return self._info()["type"] == "directory"

    def stat(self) -> Stat:
        info = self._info()
        if info["type"] != "file":
            raise FileNotFoundError(errno.ENOENT, "No such object", str(self))
        return _stat(info)

    def mkdir(self, exist_ok: bool = True) -> None:
        """A prefix needs no making."""

    def iterdir(self) -> Iterator["BucketPath"]:
        try:
            names = self._ask(lambda client: client.ls(self._full, detail=False))
        except FileNotFoundError:
            names = []
        return iter(sorted(set(map(self.with_segments, names)) - {self}))

    def glob(self, pattern: str) -> Iterator["BucketPath"]:
        """Among a folder's own entries."""
        return (entry for entry in self.iterdir() if fnmatch.fnmatchcase(entry.name, pattern))

    def objects(self) -> dict[str, Stat]:
        """All below this folder, by relative name, without the markers that consoles write for folders."""
        found = self._ask(lambda client: client.find(self._full, detail=True))
        prefix = f"{self._full}/"
        real = {name: info for name, info in found.items() if info["type"] == "file" and not name.endswith("/")}
        return {name.removeprefix(prefix): _stat(real[name]) for name in sorted(real) if name.startswith(prefix)}

    def matches(self) -> list["BucketPath"]:
        """The files of this folder or glob. As on a disk, hidden ones are left out."""
        root, is_folder = self, self.is_dir()
        while not is_folder and glob.has_magic(root.key):
            root = root.parent
        visible = (root / name for name in root.objects() if "/." not in f"/{name}")
        return [path for path in visible if root == self or path.full_match(self._full)]

    def read_range(self, start: int, stop: int) -> bytes:
        data = self._ask(lambda client: client.cat_file(self._full, start=start, end=stop)) if stop > start else b""
        if len(data) != stop - start:
            raise OSError(errno.EIO, f"{self} changed while it was being read.")
        return data

    def read_bytes(self) -> bytes:
        return self._ask(lambda client: client.cat_file(self._full))

    def read_text(self, encoding: str, errors: str = "strict") -> str:
        return self.read_bytes().decode(encoding, errors)

    def open(self, mode: str, buffering: int = BUFFER) -> io.BufferedReader:
        """Each read is a request of its own, so an outage in the middle of a file loses nothing."""
        from fsspec.spec import AbstractBufferedFile

        assert mode == "rb"
        size = self.stat().st_size
        ranges = types.SimpleNamespace(cat_file=lambda path, start, end: self.read_range(start, min(end, size)))
        return io.BufferedReader(AbstractBufferedFile(ranges, str(self), size=size, cache_type="none"), buffering)

    def write_bytes(self, data: bytes, exclusive: bool = False) -> None:
        mode = "create" if exclusive else "overwrite"
        self._ask(lambda client: client.pipe_file(self._full, data, mode=mode))

    def touch(self) -> None:
        self.write_bytes(b"\n")

    def upload(self, file: Path) -> None:
        self._ask(lambda client: client.put_file(str(file), self._full))

    def unlink(self, missing_ok: bool = True) -> None:
        """Always `missing_ok`, since a request that is repeated may find its own work done."""
        try:
            self._ask(lambda client: client.rm_file(self._full))
        except FileNotFoundError:
            return
