"""A run's folder while it trains: claiming it, resuming from it, and saving to it in the background."""

import atexit
import contextlib
import errno
import os
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self

from train import base_model
from train.devices import failures, hosts
from train.migrate import DATA_RULES, open_run
from train.recipe.file import to_toml
from train.run.frozen import FrozenWeights
from train.run.identity import extra_shapes, identity_of, require_same
from train.run.logs import Logs, open_logs
from train.run.metrics import Row
from train.run.own_code import probe_own_code
from train.run.state import restore, shapes_of, trees_of
from train.step import State
from train.stored_run import tokenizer_source
from train.terminal import say
from train.trainer import Trainer
from train.validation import ranking_metric
from transformer.config import EXECUTION, to_record
from transformer.errors import UserError
from transformer.parts import Params
from transformer.storage import checkpoint, files
from transformer.storage.bucket import in_bucket
from transformer.storage.run_folder import RunFolder
from transformer.storage.stored import EXTRA
from transformer.storage.validation_score import ValidationScore
from transformer.weights.spec import count_params, count_spec


class RunWriter:
    """Everything that a run writes. Only the leading process touches files other than Orbax's."""

    def __init__(self, folder: RunFolder, trainer: Trainer) -> None:
        self.folder, self.trainer, self.recipe = folder, trainer, trainer.recipe
        self.pool = ThreadPoolExecutor(1, "checkpoint")
        self.saving: Future[None] | None = None
        self.logs: Logs | None = None
        self.tracker_id: str | None = None
        self.saved_step = 0  # of the last checkpoint
        self.best = ValidationScore()
        self.frozen = FrozenWeights(folder, trainer)
        # Here, since every host must take part.
        self.probes = probe_own_code(trainer, trainer.stored.record.get("own_code", {}))

    @contextlib.contextmanager
    def claim(self) -> Iterator[Self]:
        """Lock the folder, and find the step to resume from. On the way out, wait for the last save."""
        with contextlib.ExitStack() as stack:
            hosts.from_leader(lambda: stack.enter_context(self.folder.lock()))
            stack.callback(self._close)
            hosts.require_shared(self.folder.path)
            self.saved_step = hosts.from_leader(self._open)
            self.best = ValidationScore.of(hosts.from_leader(lambda: self.folder.best()[1].record))
            try:
                with failures.announcing():
                    yield self
                    self.wait()
            finally:
                if self.saving is not None and not failures.wait_until(self.saving.done):
                    # The error must reach the caller, but the save goes on. So the lock ends with the process.
                    atexit.register(stack.pop_all().close)

    def _close(self) -> None:
        self.pool.shutdown()
        if self.logs is not None:
            self.logs.close()

    def profile_folder(self) -> Path | None:
        """In a bucket, only the leader's trace is kept, with its logs."""
        if self.logs is not None:
            return self.logs.local.profile
        return None if in_bucket(self.folder.path) else self.folder.profile

    def _open(self) -> int:
        folder, recipe, tokenizer = self.folder, self.recipe, self.trainer.initial.tokenizer
        if self.trainer.stored.is_new:  # another trainer may have begun it before this one had the lock
            self.trainer.stored = open_run(folder, recipe)
        is_branching, before = self.trainer.stored.is_parent, self.trainer.stored.record or None
        if is_branching and folder.exists and folder.steps():
            raise UserError(f"Another trainer has begun a run in {folder.path}. Choose another --out.")
        if before is not None and not is_branching:
            require_same(folder.path, self.trainer, self.probes)
        step = self._last_whole_step()
        if before is not None and "branch" in before and not (step or is_branching):
            raise UserError(f"{folder.path} has no whole checkpoint. Run this again to begin from its parent anew.")
        if step > recipe.steps:
            raise UserError(f"{folder.path} is already at step {step}. Raise --steps, or choose another --out.")
        if before is not None and not is_branching and before["steps"] != recipe.steps:
            say(
                f"The run now ends at step {recipe.steps}, not {before['steps']}. From step {step} on, the learning "
                f"rate is that of a {recipe.steps}-step schedule, so it may jump."
            )
        self.tracker_id = None if before is None or is_branching else before.get("tracker_id")
        if self.tracker_id is None and recipe.tracker != "none":
            self.tracker_id = uuid.uuid4().hex
        folder.write(self._record(before, step), to_toml(recipe), None if tokenizer is None else tokenizer.definition)
        folder.sweep()
        self.logs = open_logs(folder, step)
        return step

    def _record(self, before: Mapping[str, Any] | None, step: int) -> dict[str, Any]:
        """run.json."""
        trainer, recipe = self.trainer, self.recipe
        config, tokenizer = trainer.initial.config, trainer.initial.tokenizer
        execution = {f"model.{name}": getattr(config, name) for name in EXECUTION}
        execution |= {"mesh": "x".join(map(str, trainer.mesh.shape.values())), "micro_batches": recipe.micro_batches}
        execution |= trainer.cpu.record
        return {
            "identity": identity_of(trainer),
            "execution": execution,
            **({"own_code": self.probes} if self.probes else {}),
            "data_rules": DATA_RULES,
            **{
                key: before[key]
                for key in ("separates_equals", "keeps_tokenizer", "init_unchecked", "branch")
                if before and key in before
            },
            "steps": recipe.steps,
            "best_by": ranking_metric(trainer),
            "parameters": count_params(config) + count_spec(trainer.functions.extra_spec),
            **base_model.describe(recipe.init, before if step or trainer.stored.is_parent else None),
            "tokenizer": None if tokenizer is None else tokenizer.settings,
            "tokenizer_source": tokenizer_source(recipe),
            **({} if self.tracker_id is None else {"tracker_id": self.tracker_id}),
        }

    def _last_whole_step(self) -> int:
        for step in reversed(self.folder.steps()):
            try:
                checkpoint.verify(self.folder.checkpoint(step))
                return step
            except checkpoint.DamagedError as error:
                aside = self.folder.set_aside(step)
                say(
                    f"The checkpoint of step {step} is damaged: {error.cause}. It is kept as {aside}; "
                    "falling back to the one before."
                )
        return 0

    def restore(self) -> tuple[State, Params | None]:
        """The last checkpoint's state, and the frozen weights."""
        state, frozen = restore(self.trainer, self.frozen, self.saved_step)
        if (initial := self.trainer.functions.initial_weights(frozen)) is not None:
            with self._saving_errors():
                self.frozen.keep(initial)
        return state, frozen

    def log(self, row: Row, samples: Sequence[Row]) -> None:
        if self.logs is not None:
            self.logs.write(row, samples)

    def check(self) -> None:
        """Report a failed save now, not at the next one."""
        if self.saving is not None and self.saving.done():
            self.wait()

    def save(self, step: int, val_score: ValidationScore) -> None:
        trainer, rank = self.trainer, self.recipe.lora_rank
        self.wait()
        hosts.from_leader(lambda: None)  # the leader has finished tidying up after the last save
        trees = trees_of(trainer, trainer.state)
        record = {
            "config": to_record(trainer.initial.config),
            "details": trainer.initial.details,
            "step": step,
            **val_score.record,
            "optimizer": shapes_of(trees["state"]),
            "lora": {"rank": rank, "scale": trainer.functions.lora_scale} if rank else None,
        }
        if self.recipe.quantize != "none":
            record[checkpoint.QUANTIZE] = self.recipe.quantize
        if EXTRA in trees:
            record[EXTRA] = extra_shapes(trainer)
        if self.recipe.ema_decay:
            record[checkpoint.EMA] = self.recipe.ema_decay
        with self._saving_errors():
            if (initial := trainer.functions.initial_weights(trainer.frozen)) is not None:
                record[checkpoint.FROZEN] = self.frozen.keep(initial)
            finish = checkpoint.start_save(self.folder.checkpoint(step), trees, record, trainer.initial.tokenizer)
        self.saving = self.pool.submit(self._finish, finish)
        self.saved_step = step
        if val_score.beats(self.best):
            self.best = val_score

    def _finish(self, finish: Callable[[], None]) -> None:
        with failures.announcing(), self._saving_errors():
            if self.logs is not None:
                self.logs.flush()
            finish()
            if hosts.leads():
                self.folder.prune(self.recipe.keep_checkpoints)

    def wait(self) -> None:
        saving, self.saving = self.saving, None
        if saving is not None:
            saving.result()

    @contextlib.contextmanager
    def _saving_errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError
            if hosts.leads() and not in_bucket(self.folder.path):  # a bucket may be away, or another trainer's by now
                self.folder.sweep()
            code = files.full_disk_code(error)
            said = getattr(error, "strerror", None) if in_bucket(self.folder.path) else None
            cause = f"the disk is full ({os.strerror(code)})" if code else (said or str(error))[:400].rstrip(".")
            raise OSError(
                code or errno.EIO,
                f"A checkpoint could not be saved in {self.folder.path}: {cause}. "
                f"The earlier ones are whole. {'Make room' if code else 'Fix that'}, then run the same command again.",
            ) from error
