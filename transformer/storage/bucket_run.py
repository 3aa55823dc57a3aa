"""Writing a run directory in a bucket, where a checkpoint counts only while it has its manifest."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from transformer.errors import UserError
from transformer.storage import checkpoint, files, lease, transfer
from transformer.storage.bucket import in_bucket
from transformer.storage.run_folder import RunFolder


def run_folder_to_write(path: Path) -> RunFolder:
    return BucketRunFolder(path) if in_bucket(path) else RunFolder(path)


class BucketRunFolder(RunFolder):
    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        if not self.exists and (self.path.is_file() or files.contents(self.path)):
            raise UserError(f"{self.path} is not empty, and is not a run directory. Choose another --out.")
        with lease.hold(self.path, f"Another trainer is writing to {self.path}. Stop it, or choose another --out."):
            files.clear_unfinished(self.path)
            yield

    def _discard(self, folder: Path) -> None:
        lease.confirm(folder)
        (folder / checkpoint.MANIFEST).unlink()
        transfer.remove(folder)

    def sweep(self) -> None:
        for folder in (self.path / "checkpoints").iterdir():
            if folder.name.isdecimal() and not checkpoint.is_finished(folder):
                self._discard(folder)

    def _move(self, source: Any, target: Path) -> None:
        with tempfile.TemporaryDirectory(prefix="transformer-") as scratch:
            for name in source.objects():  # one at a time, since a host's disk may not hold them all
                transfer.download(source, Path(scratch), [name])
                transfer.upload(Path(scratch), target, [name])
                Path(scratch, name).unlink()
        self._discard(source)
