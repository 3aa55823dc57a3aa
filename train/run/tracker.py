"""Sending a run's metrics to Weights & Biases. Nothing that goes wrong there stops training."""

import contextlib
import importlib.util
import os
import queue
import threading
import warnings
from collections.abc import Mapping
from typing import Any

from train.run.metrics import Row
from transformer.caches import cache_folder
from transformer.errors import UserError

LAST_WAIT = 60.0  # seconds that a finished run waits for its tracker


def require_tracker(name: str) -> None:
    if name != "none" and importlib.util.find_spec(name) is None:
        raise UserError(f"--tracker {name} needs its extra: pip install 'transformer-jax[{name}]'.")


class Tracker:
    """It has a thread of its own, so a tracker that hangs holds nothing up. `run_id` is the same when a run resumes."""

    def __init__(self, run_id: str, name: str | None, settings: Mapping[str, Any]) -> None:
        self.rows: queue.SimpleQueue[Row | None] = queue.SimpleQueue()
        self.has_failed = False
        self.thread = threading.Thread(target=self._send, args=(run_id, name, settings), name="tracker", daemon=True)
        self.thread.start()

    def log(self, row: Row) -> None:
        if self.thread.is_alive():
            self.rows.put(dict(row))

    def close(self, has_failed: bool) -> None:
        self.has_failed = has_failed
        self.rows.put(None)
        self.thread.join(LAST_WAIT)
        if self.thread.is_alive():
            _note("it did not finish in time")

    def _send(self, run_id: str, name: str | None, settings: Mapping[str, Any]) -> None:
        try:
            run = _start(run_id, name, settings)
            while (row := self.rows.get()) is not None:
                run.log(row)
            run.finish(exit_code=int(self.has_failed))
        except Exception as error:
            _note(str(error)[:300] or type(error).__name__)


def _start(run_id: str, name: str | None, settings: Mapping[str, Any]) -> Any:
    import wandb

    folder = os.environ.get("WANDB_DIR") or cache_folder()
    with contextlib.suppress(OSError):  # wandb then takes a temporary one
        os.makedirs(folder, exist_ok=True)
    run = wandb.init(
        id=run_id,
        resume="allow",
        name=os.environ.get("WANDB_NAME", name),
        project=os.environ.get("WANDB_PROJECT", "transformer-jax"),
        dir=folder,
        reinit="create_new",
        settings=wandb.Settings(console="off"),
    )
    run.config.update(dict(settings), allow_val_change=True)
    # wandb drops a line whose own step goes back, as ours does after a kill. So ours is a metric, and the x axis.
    run.define_metric("*", step_metric="step")
    return run


def _note(cause: str) -> None:
    warnings.warn(f"wandb failed ({cause}). Training does not depend on it, and metrics.jsonl is whole.", stacklevel=3)
