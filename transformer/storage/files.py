"""Small file operations that must be whole or not happen, on a disk or in a bucket."""

import contextlib
import errno
import hashlib
import io
import json
import os
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import filelock

from transformer.errors import UserError
from transformer.storage import lease, transfer
from transformer.storage.bucket import bucket_path, in_bucket, is_url

FULL_DISK = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# An existing folder may be a mount point or someone's current folder, so it is filled from within, not replaced.
INNER_SCRATCH = ".transformer.partial"
MOVING = f"{INNER_SCRATCH}.moving"  # lists the entries that are on their way out of the scratch folder
MANIFESTS = ("config.json", "manifest.json", "transformer.json")  # a reader takes a folder with one to be whole
_claimed: set[tuple[int, Path]] = set()  # by which thread


def local_path(path: str | os.PathLike[str]) -> Path:
    if is_url(path):
        raise UserError(f"{path} is a URL, and this takes a path on this machine.")
    return Path(path).expanduser()


def any_path(path: str | os.PathLike[str]) -> Path:
    """On this machine, or in a bucket."""
    return bucket_path(str(path)) if is_url(path) else local_path(path)


def absolute(path: str | os.PathLike[str]) -> str:
    """A name that means the same from any current folder. Links are not followed."""
    return str(path).rstrip("/") if is_url(path) else os.path.abspath(os.path.expanduser(path))


def read_json(path: Path, kind: type = dict) -> Any:
    try:
        value = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise UserError(f"{path} is missing.") from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(value, kind):
        raise UserError(f"{path} should hold a JSON {'object' if kind is dict else 'array'}.")
    return value


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Report a full disk in one way. TensorStore and safetensors raise errors of their own kinds for it."""
    try:
        yield
    except Exception as error:
        code = full_disk_code(error)
        if code is None:
            raise
        raise OSError(code, f"{path} could not be written: the disk is full ({os.strerror(code)}).") from error


def full_disk_code(error: Exception) -> int | None:
    if isinstance(error, UserError):
        return None
    return next((code for code in FULL_DISK if os.strerror(code) in str(error)), None)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Write a file so that a crash leaves the old one or the new one."""
    if in_bucket(path):
        yield (buffer := io.BytesIO())
        path.write_bytes(buffer.getvalue())
        return
    if not path.parent.is_dir():
        raise UserError(f"{path} cannot be written: the folder {path.parent} does not exist.")
    if path.is_dir():
        raise UserError(f"{path} is a folder. Name a file.")
    partial = _beside(path)
    try:
        # To a write-only file, np.save writes through C, which loses the cause of a failure, or all word of it.
        with writing(path), partial.open("w+b") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode(errors="backslashreplace"))


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def hashes(folder: Path, names: Iterable[str]) -> dict[str, str]:
    names = sorted(names)
    return dict(zip(names, transfer.at_once(lambda name: sha256(folder / name), names), strict=True))


def sync(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on the disk."""
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _remove(path: Path) -> None:
    if in_bucket(path):
        transfer.remove(path)
    elif path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def contents(folder: Path) -> set[str]:
    """The names in a folder, without a new disk's own and those of an unfinished `new_folder`."""
    names = {entry.name for entry in folder.iterdir() if INNER_SCRATCH not in entry.name}
    return names - {"lost+found"} - _half_moved(folder)


def _half_moved(folder: Path) -> set[str]:
    try:
        return set(read_json(folder / MOVING, list))
    except UserError:
        return set()


def require_empty(path: Path) -> None:
    if path.exists() and (not path.is_dir() or contents(path)):
        raise UserError(f"{path} already exists and is not empty. Choose a new folder; nothing was overwritten.")


def scratch_of(path: Path) -> Path:
    """Where the output `path` is put together."""
    path = path.resolve()
    return path / INNER_SCRATCH if path.is_dir() else _beside(path)


def _beside(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")


def clear_unfinished(path: Path) -> None:
    """Remove what a writer of `path` left. Only for the holder of its claim."""
    if path.is_dir():
        leftovers = {*_half_moved(path), INNER_SCRATCH, _beside(path / MOVING).name}
        for entry in list(path.iterdir()):
            if entry.name in leftovers:
                _remove(entry)
        (path / MOVING).unlink(missing_ok=True)  # last, in case this is cut short too
    if not in_bucket(path):
        _remove(_beside(path))


@contextlib.contextmanager
def claim(path: Path) -> Iterator[None]:
    """Be the only writer of the output `path`, and clear what a killed one left. Claims of one thread may nest.

    The claim ends with the process, however that ends. In a bucket, that of a killed one takes a minute to expire.
    """
    target = path.resolve()
    holder = (threading.get_ident(), target)
    if holder in _claimed:
        yield
        return
    refusal = f"Another command is writing {path}. Wait for it, or choose another name."
    with lease.hold(target, refusal) if in_bucket(path) else _hold_on_disk(path, refusal):
        clear_unfinished(target)
        _claimed.add(holder)
        try:
            yield
        finally:
            _claimed.remove(holder)


@contextlib.contextmanager
def _hold_on_disk(path: Path, refusal: str) -> Iterator[None]:
    target = path.resolve()
    with contextlib.ExitStack() as stack:
        with writing(path):
            for parent in reversed(target.parents):
                if not parent.exists():
                    parent.mkdir(exist_ok=True)
                    stack.callback(_tidy, parent.rmdir)  # fails, rightly, once the output is in it
            own, outer = (Path(f"{scratch}.lock") for scratch in (scratch_of(target), _beside(target)))
            stack.enter_context(_locked(own, refusal))
            if outer != own and outer.exists():  # of a writer that began before the folder was made
                stack.enter_context(_locked(outer, refusal))
        stack.callback(_tidy, clear_unfinished, target)
        yield


@contextlib.contextmanager
def _locked(lock_file: Path, refusal: str) -> Iterator[None]:
    lock = filelock.FileLock(lock_file)
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise UserError(refusal) from None
    try:
        yield
    finally:
        _tidy(lock_file.unlink)  # while it is held, so that nobody locks a file that has lost its name
        lock.release()


def _tidy(action: Callable[..., Any], *args: Any) -> None:
    """A failure to tidy up must not hide how the work itself ended."""
    with contextlib.suppress(OSError):
        action(*args)


def require_new(path: Path) -> None:
    """No output ever replaces a file. A command checks this before its work too."""
    if path.exists():
        raise UserError(f"{path} already exists. Choose a new name; nothing was overwritten.")


def write_new_text(path: Path, text: str) -> None:
    with new_file(path) as file:
        file.write(text.encode(errors="backslashreplace"))


@contextlib.contextmanager
def new_file(path: Path) -> Iterator[BinaryIO]:
    """Claim `path`, which must not exist. It appears once the block has written it."""
    if path.is_dir():  # so that a refusal touches nothing in it
        require_new(path)
    with claim(path):
        require_new(path)
        with replacing(path.resolve()) as file:
            yield file
            require_new(path)  # another program may have made it meanwhile


@contextlib.contextmanager
def claim_folder(path: Path) -> Iterator[None]:
    """Claim a folder that is absent or empty. A command does this before the work that leads to `new_folder`."""
    require_empty(path)  # so that a refusal touches nothing
    with claim(path):
        require_empty(path)
        yield


@contextlib.contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """A scratch folder whose files become those of `path` once the block has filled it."""
    if in_bucket(path):
        with claim_folder(path), tempfile.TemporaryDirectory(prefix="transformer-") as name:
            with writing(scratch := Path(name)):
                yield scratch
            _upload(scratch, path)
        return
    with claim_folder(path), writing(path):
        (scratch := scratch_of(path)).mkdir()
        try:
            yield scratch
            _move_into_place(scratch, path)
        finally:
            _remove(scratch)


@contextlib.contextmanager
def arriving(path: Path, names: Iterable[str]) -> Iterator[None]:
    """These entries of a claimed folder come one by one, and count as left-overs until the block has ended."""
    write_json(path / MOVING, sorted(names))
    yield
    (path / MOVING).unlink()


def _upload(scratch: Path, path: Path) -> None:
    names = transfer.names_in(scratch)
    with arriving(path, os.listdir(scratch)):
        transfer.upload(scratch, path, [name for name in names if name not in MANIFESTS])
        lease.confirm(path)
        transfer.upload(scratch, path, [name for name in names if name in MANIFESTS])


def _move_into_place(scratch: Path, path: Path) -> None:
    for entry in scratch.rglob("*"):
        sync(entry)
    require_empty(path)
    if scratch.parent == path.resolve():
        names = sorted(os.listdir(scratch), key=lambda name: name in MANIFESTS)
        with arriving(path, names):
            for name in names:
                (scratch / name).replace(path / name)
            scratch.rmdir()
    else:
        scratch.replace(path.resolve())
    sync(scratch.parent)


def check_version(record: dict[str, Any], known: int, path: Path) -> None:
    """`known` is the newest version. Each earlier one is read too."""
    if (found := record.get("format_version")) not in range(1, known + 1):
        raise UserError(
            f"{path} has format version {found!r}, and this release reads up to version {known}. "
            "Upgrade transformer-jax to open it."
        )
