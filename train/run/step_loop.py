"""The loop over a run's steps, and what is due after each: validation, callbacks, logs and checkpoints."""

import contextlib
import functools
import signal
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax

from train.devices import hosts
from train.run.callbacks import Callback, run_callbacks
from train.run.metrics import Row
from train.run.report import Report
from train.run.writer import RunWriter
from train.step import MAX_STREAK
from train.trainer import Trainer
from train.validation import run_validation
from transformer.errors import UserError
from transformer.storage.validation_score import ValidationScore

PROFILED_STEPS = 3
UNSCORED = ValidationScore()


@dataclass
class StepLoop:
    trainer: Trainer
    writer: RunWriter | None
    report: Report
    callbacks: Sequence[Callback]
    step: int  # how many are done
    batch: Any  # the next step's. Replies are sampled only when their step begins, so there it is the last step's

    def run(self, stop_request: Callable[[int], int | None]) -> signal.Signals | None:
        """Train to the recipe's last step. Returns the signal that stopped it early."""
        recipe, writer = self.trainer.recipe, self.writer
        profile_folder = writer.profile_folder() if recipe.profile and writer is not None else None
        profile_from = min(self.step + 2, recipe.steps - 1)  # the first steps are not typical
        profile_to = min(self.step + 2 + PROFILED_STEPS, recipe.steps)
        with contextlib.ExitStack() as profiler:
            try:
                while self.step < recipe.steps:
                    if profile_folder is not None and self.step == profile_from:
                        profiler.enter_context(jax.profiler.trace(profile_folder))
                    measured, samples = self._take_step()
                    if recipe.profile and self.step == profile_to:
                        jax.block_until_ready(measured)
                        profiler.close()
                    if writer is not None:
                        writer.check()
                    stop = None if self.step == recipe.steps else stop_request(self.step)
                    is_stopped = self._log_and_save(measured, samples, must_save=stop is not None)
                    if stop is not None or is_stopped:
                        return None if stop is None else signal.Signals(stop)
                return None
            except _AgreedInterrupt:
                pass
            except KeyboardInterrupt:  # a second Ctrl-C
                if jax.process_count() > 1:  # the others may be at another step, so there can be no save
                    raise
            self._save_if_new()
        return signal.SIGINT

    def _take_step(self) -> tuple[dict[str, Any], Sequence[Mapping[str, Any]]]:
        """Start a step. Returns what it will measure, and a few of the replies that it trains on, if it samples any."""
        trainer, rollouts = self.trainer, None
        if trainer.on_policy is not None:
            with self._saving_on_error():
                rollouts = trainer.rollouts(self.step)
            self.batch = trainer.layout.place(rollouts.batch)
        measured = trainer.step(self.batch)
        self.step += 1
        self.report.advance(self.step, self.batch)
        if rollouts is not None:
            return measured | {"metrics": {**rollouts.metrics, **measured["metrics"]}}, rollouts.samples
        if self.step < trainer.recipe.steps:
            self.batch = trainer.batch(self.step)  # on its way to the devices while they work
        return measured, ()

    def _log_and_save(self, measured: dict[str, Any], samples: Sequence[Mapping[str, Any]], must_save: bool) -> bool:
        """Whatever is due after this step. Returns whether a callback has stopped the run."""
        trainer, report, recipe, step = self.trainer, self.report, self.trainer.recipe, self.step
        last = step == recipe.steps
        logs = last or _is_due(step, recipe.log_every)
        validates = last or _is_due(step, recipe.eval_every)
        saves = last or _is_due(step, recipe.checkpoint_every) or must_save
        line, val_score = functools.cache(lambda: self._line(measured)), UNSCORED
        if validates:
            row, began = line(), time.perf_counter()
            with self._saving_on_error(is_agreed=trainer.own.validate is None):
                scores, val_score = run_validation(trainer, last)
            report.validated(step, scores, time.perf_counter() - began)
            row |= scores
        with self._saving_on_error(is_agreed=False, val_score=val_score):
            try:
                adds, stops = run_callbacks(self.callbacks, trainer, step, line)
            except Exception:
                if logs or validates:  # a resumed run will not make this step again
                    report.log(line(), samples)
                raise
        if not (logs or validates or saves or adds or stops):
            return False

        row = line()
        logs = logs or adds or stops or "val_loss" in row
        if logs:
            report.log(row, samples)
        if saves or stops or (self.writer is not None and val_score.beats(self.writer.best)):
            self._save(val_score)
        if logs and hosts.on_any(report.call_back(row)):  # after the save, since it may interrupt
            raise _AgreedInterrupt
        report.meter.restart()
        return stops

    def _line(self, measured: dict[str, Any]) -> Row:
        fetched = jax.device_get(measured)  # only now does the host wait for the devices
        if fetched["streak"] >= MAX_STREAK:
            raise self._diverged(f"{MAX_STREAK} steps in a row had a loss or gradient that is not finite")
        return self.report.meter.row(self.step, fetched)

    @contextlib.contextmanager
    def _saving_on_error(self, is_agreed: bool = True, val_score: ValidationScore = UNSCORED) -> Iterator[None]:
        """A fault in the user's code costs no step. Several processes can save only if all of them have met it."""
        try:
            yield
        except _DivergedError:
            raise
        except Exception as error:
            can_save = jax.process_count() == 1 or (is_agreed and isinstance(error, UserError))
            if self.writer is not None and can_save:
                self._save_if_new(val_score)
                self.writer.wait()
                if self.step and self.writer.saved_step == self.step:
                    self.report.say(f"Step {self.step} is saved. Fix the error below, and run the same command again.")
            raise

    def _save_if_new(self, val_score: ValidationScore = UNSCORED) -> None:
        is_unsaved = self.step > (0 if self.writer is None else self.writer.saved_step)
        if is_unsaved and not jax.tree.leaves(self.trainer.state)[0].is_deleted():
            self._save(val_score)

    def _save(self, val_score: ValidationScore) -> None:
        """A ruined state is never saved, and never returned as a finished run."""
        if self.step == self.trainer.recipe.steps:
            if not self.trainer.is_sound(self.batch):
                raise self._diverged("The last weights give a loss or gradient that is not finite")
        elif self.writer is not None and not self.trainer.is_sound(self.batch):
            self.report.say(f"Step {self.step} was not saved: its loss or gradient is not finite.")
            return
        if self.writer is not None:
            self.writer.save(self.step, val_score)

    def _diverged(self, cause: str) -> UserError:
        writer, kept = self.writer, ""
        if writer is not None:
            writer.wait()  # the message names the last checkpoint, and a job that has failed may not wait for it
            kept = f" The checkpoint of step {writer.saved_step} is sound." if writer.saved_step else ""
        return _DivergedError(
            f"{cause}, so training stopped at step {self.step}.{kept} Start a new run with a lower "
            "--optimizer.learning-rate, more --optimizer.warmup-steps, or --model.qk-norm true."
        )


class _DivergedError(UserError):
    """The state is not worth saving."""


class _AgreedInterrupt(BaseException):
    """`on_metrics` raised KeyboardInterrupt, and every process knows of it."""


def _is_due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0
