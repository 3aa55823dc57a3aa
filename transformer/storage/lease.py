"""One writer for a folder in a bucket, which has no locks.

Claims are numbered objects, and the highest counts. Its holder rewrites it every few seconds. One that has not been
rewritten for a minute has expired, and whoever first creates the next number takes over.
"""

import contextlib
import errno
import threading
import time
import uuid
import warnings
from collections.abc import Iterator
from typing import Any

from transformer.errors import UserError
from transformer.storage.bucket import BucketPath

CLAIMS = ".transformer.partial.claims"
RENEW_SECONDS, EXPIRY_SECONDS = 5.0, 60.0
_held: dict[BucketPath, "_Lease"] = {}


class _Lease:
    def __init__(self, folder: BucketPath) -> None:
        self.folder, self.claims = folder, folder / CLAIMS
        self.token = uuid.uuid4().hex
        self.own: BucketPath | None = None

    def _numbers(self) -> list[int]:
        return sorted(int(entry.name) for entry in self.claims.iterdir() if entry.name.isdecimal())

    def _server_time(self) -> float:
        """Machines' clocks differ, so ages are measured by the bucket's."""
        probe = self.claims / f"clock-{self.token}"
        probe.touch()
        now = probe.stat().st_mtime
        probe.unlink()
        return now

    def _is_alive(self, claim: BucketPath) -> bool:
        """Watch it until it is renewed or expires, so that a job that restarts at once is not refused."""
        try:
            seen = claim.read_bytes()
            left = EXPIRY_SECONDS - (self._server_time() - claim.stat().st_mtime)
            deadline, notice_at = time.monotonic() + left, time.monotonic() + 2 * RENEW_SECONDS
            while time.monotonic() < deadline:
                time.sleep(RENEW_SECONDS / 5)
                if claim.read_bytes() != seen:
                    return True
                if time.monotonic() > notice_at:
                    message = f"The last writer of {self.folder} has gone silent. Waiting for its claim to expire."
                    warnings.warn(message, stacklevel=2)
                    notice_at = deadline + EXPIRY_SECONDS
        except FileNotFoundError:  # it was released, or taken over
            return bool(self._numbers())
        return False

    def take(self) -> bool:
        earlier = self._numbers()
        if earlier and self._is_alive(self.claims / str(earlier[-1])):
            return False
        self.own = self.claims / str(max(earlier, default=0) + 1)
        with contextlib.suppress(FileExistsError):  # a rival's, or our own from a request that was repeated
            self.own.write_bytes(self._text(), exclusive=True)
        if not self.is_held():
            return False
        for number in earlier:
            (self.claims / str(number)).unlink()
        return True

    def _text(self) -> bytes:
        return f"{self.token} {time.monotonic_ns()}\n".encode()

    def is_held(self) -> bool:
        assert self.own is not None
        try:
            is_highest = self._numbers()[-1:] == [int(self.own.name)]
            return is_highest and self.own.read_bytes().startswith(self.token.encode())
        except FileNotFoundError:
            return False

    def keep(self, stop: threading.Event) -> None:
        """Renew it until `stop`, and then give it up."""
        assert self.own is not None
        while not stop.wait(RENEW_SECONDS):
            with contextlib.suppress(OSError):  # the writer's own requests report it
                if not self.is_held():
                    return
                self.own.write_bytes(self._text())
        with contextlib.suppress(OSError):
            if self.is_held():
                self.own.unlink()


@contextlib.contextmanager
def hold(folder: Any, refusal: str) -> Iterator[None]:
    lease = _Lease(folder)
    if not lease.take():
        raise UserError(refusal)
    stop = threading.Event()
    keeper = threading.Thread(target=lease.keep, args=(stop,), name="lease", daemon=True)
    _held[folder] = lease
    keeper.start()
    try:
        yield
    finally:
        del _held[folder]
        stop.set()
        keeper.join(2 * RENEW_SECONDS)  # if the bucket is away, the claim expires by itself


def confirm(path: Any) -> None:
    """Called before a change that would harm another writer: one that was paused may have lost its claim."""
    for folder, lease in list(_held.items()):
        if f"{path}/".startswith(f"{folder}/") and not lease.is_held():
            raise OSError(errno.EBUSY, f"Another writer has taken over {folder}, since this one's claim had expired.")
