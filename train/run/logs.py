"""A live run's metrics.jsonl, samples.jsonl, TensorBoard events and profile."""

import contextlib
import shutil
import tempfile
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from train.run.events import PATTERN, Events
from train.run.metrics import Row
from transformer.storage import files, lease, transfer
from transformer.storage.bucket import in_bucket
from transformer.storage.run_folder import LOGS, METRICS, SAMPLES, RunFolder

UPLOAD_SECONDS = 30.0


def open_logs(folder: RunFolder, step: int) -> "Logs":
    """Lines from after the checkpoint of `step` are dropped, since those steps will be made again."""
    kept = {log: [row for row in folder.lines(log) if row["step"] <= step] for log in LOGS}
    return (BucketLogs if in_bucket(folder.path) else Logs)(folder, kept)


class Logs:
    """They start again with the lines in `kept`."""

    def __init__(self, folder: RunFolder, kept: dict[str, list[Row]]) -> None:
        self.local = folder
        folder.write_lines(METRICS, kept[METRICS])
        if kept[SAMPLES] or (folder.path / SAMPLES).exists():
            folder.write_lines(SAMPLES, kept[SAMPLES])
        with files.writing(folder.events):
            self.events = Events(folder.events, kept[METRICS])

    def write(self, row: Row, samples: Sequence[Row] = ()) -> None:
        with files.writing(self.local.path):
            self.local.append_line(METRICS, row)
            for sample in samples:
                self.local.append_line(SAMPLES, sample)
            self.events.write(row)

    def flush(self) -> None:
        """Called before a checkpoint counts, so that a run that resumes from it has all its lines."""

    def close(self) -> None:
        pass


class BucketLogs(Logs):
    """A bucket cannot append, so they grow on this host's disk and are uploaded from time to time."""

    def __init__(self, folder: RunFolder, kept: dict[str, list[Row]]) -> None:
        super().__init__(RunFolder(Path(tempfile.mkdtemp(prefix="transformer-logs-"))), kept)
        self.target: Any = folder.path
        self.sent: dict[str, int] = {}  # the size of each file
        self.turn, self.stop = threading.Lock(), threading.Event()
        for stale in folder.events.glob(PATTERN):
            stale.unlink()
        self.flush()
        threading.Thread(target=self._keep_flushing, name="logs", daemon=True).start()

    def _keep_flushing(self) -> None:
        while not self.stop.wait(UPLOAD_SECONDS):
            with contextlib.suppress(OSError):  # the next checkpoint reports it
                self.flush()

    def flush(self) -> None:
        with self.turn:
            for name in transfer.names_in(self.local.path):
                file = self.local.path / name
                if self.sent.get(name) != file.stat().st_size:
                    content = file.read_bytes()
                    lease.confirm(self.target)
                    (self.target / name).write_bytes(content)
                    self.sent[name] = len(content)

    def close(self) -> None:
        self.stop.set()
        shutil.rmtree(self.local.path, ignore_errors=True)
