"""TensorBoard event files, for scalars only."""

import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

PATTERN = "events.out.tfevents.*.transformer"


class Events:
    """One event file. It starts with the lines kept so far, and replaces any that a dead run left."""

    def __init__(self, folder: Path, rows: Iterable[Mapping[str, Any]]) -> None:
        folder.mkdir(exist_ok=True)
        for stale in folder.glob(PATTERN):
            stale.unlink()
        self.path = folder / f"events.out.tfevents.{int(time.time())}.transformer"
        self._append([{"file_version": "brain.Event:2"}, *map(_event, rows)])

    def write(self, row: Mapping[str, Any]) -> None:
        self._append([_event(row)])

    def _append(self, events: Iterable[Mapping[str, Any]]) -> None:
        """Not by TensorBoard's own thread, which would hide a full disk. A run in memory never imports these."""
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        with self.path.open("ab") as file:
            for fields in events:
                RecordWriter(file).write(Event(wall_time=time.time(), **fields).SerializeToString())


def _event(row: Mapping[str, Any]) -> dict[str, Any]:
    scalars = [{"tag": name, "simple_value": x} for name, x in row.items() if name != "step" and x is not None]
    return {"step": row["step"], "summary": {"value": scalars}}
