"""fit: the training loop."""

import contextlib
import os
import signal
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import optax

from train.devices import cost, failures, hosts
from train.process import split_cpu
from train.recipe.schema import Recipe
from train.run.metrics import Row
from train.run.report import Report
from train.run.result import Run
from train.run.tracker import require_tracker
from train.run.writer import RunWriter
from train.step import MAX_STREAK
from train.tasks.custom import Custom, Loss, Validate
from train.trainer import Trainer
from train.validation import run_validation
from transformer.errors import UserError
from transformer.storage.bucket_run import run_folder_to_write
from transformer.storage.files import any_path
from transformer.storage.validation_score import ValidationScore

PROFILED_STEPS = 3


def fit(
    recipe: Recipe | str | os.PathLike[str],
    *,
    data: Any = None,
    val_data: Any = None,
    loss: Loss | None = None,
    optimizer: optax.GradientTransformation | None = None,
    batches: Callable[[int], Any] | None = None,
    extra_weights: Mapping[str, Any] | None = None,
    val_batches: Iterable[Any] | None = None,
    validate: Validate | None = None,
    on_metrics: Callable[[Row], Any] | None = None,
) -> Run:
    """Train, or resume the run in `recipe.out`. With no `out`, train in memory.

    `data` and `val_data` replace the recipe's. Each is a list of dicts, a DataFrame, a datasets.Dataset, or paths.

    `loss(params, batch, config, key)` returns a mean, or that and a dict of means to log. `batches(step)` returns
    arrays with a leading batch axis, and should depend on `step` alone. `extra_weights`, a dict of Weights or arrays,
    train beside the model's and join them in `params`. `val_batches` are scored by the loss, with `key=None`.
    `validate(params, config)` runs outside jit, and returns what a loss does; the lowest marks the best checkpoint.

    An interrupt saves, and returns the run so far. If JAX has not started, the CPU is split as by `use_all_cores`.
    Nothing else about the process is left changed. With several processes, an error that only some of them meet is
    raised there, and all processes exit 15 seconds later.
    """
    own = Custom(
        loss=loss,
        optimizer=optimizer,
        batches=batches,
        extra_weights=extra_weights,
        val_batches=val_batches,
        validate=validate,
    )
    with failures.ending_together():
        recipe = recipe if isinstance(recipe, Recipe) else Recipe.load(recipe)
        tables = {name: table for name, table in (("data", data), ("val_data", val_data)) if table is not None}
        if isinstance(data, list | tuple) and not data:  # to a recipe, that means the built-in corpus
            raise UserError("data is an empty list.")
        return run_recipe(recipe.replace(**tables), own, on_metrics)


def run_recipe(
    recipe: Recipe,
    own: Custom,
    on_metrics: Callable[[Row], Any] | None = None,
    on_ready: Callable[[Trainer], Any] = lambda trainer: None,
) -> Run:
    """`fit`. `on_ready` is called before the first step."""
    folder = None if recipe.out is None else run_folder_to_write(any_path(recipe.out))
    if recipe.profile and folder is None:
        raise UserError("A profile is written to the run folder. Set out.")
    require_tracker(recipe.tracker)
    split_cpu(recipe)
    hosts.require_joined()
    with hosts.agreed_compilation_cache(), cost.advice_if_out_of_memory():
        trainer = Trainer(recipe, own, folder)
        with contextlib.nullcontext() if folder is None else RunWriter(folder, trainer).claim() as writer:
            return _run(trainer, writer, Report(trainer, writer, on_metrics), on_ready)


def _run(trainer: Trainer, writer: RunWriter | None, report: Report, on_ready: Callable[[Trainer], Any]) -> Run:
    step = 0 if writer is None else writer.saved_step
    make_state = writer.restore if writer is not None and step else trainer.new_state
    interrupted = None
    report.introduce(step)
    if step == trainer.recipe.steps:
        trainer.state, trainer.frozen = make_state()
    else:
        batch = trainer.batch(step)
        report.say("Compiling the step.")
        trainer.prepare(make_state, batch)
        on_ready(trainer)
        with hosts.stop_requests() as stop_request, report.progress(step), report.tracking(), failures.announcing():
            step, interrupted = _train(trainer, writer, report, step, batch, stop_request)
            if writer is not None:
                writer.wait()
        report.conclude(step)
    params, extra = trainer.weights(last=True)
    out = None if writer is None else writer.folder.path
    return Run(trainer.model(params), report.rows, step, out, interrupted, extra)


def _train(
    trainer: Trainer,
    writer: RunWriter | None,
    report: Report,
    step: int,
    batch: Any,
    stop_request: Callable[[int], int | None],
) -> tuple[int, signal.Signals | None]:
    """Go on from `step`, whose batch this is. Returns the step reached, and the signal that stopped it early."""
    recipe = trainer.recipe
    profile_folder = writer.profile_folder() if recipe.profile and writer is not None else None
    profile_from = min(step + 2, recipe.steps - 1)  # the first steps are not typical
    profile_to = min(step + 2 + PROFILED_STEPS, recipe.steps)
    with contextlib.ExitStack() as profiler:
        try:
            while step < recipe.steps:
                if profile_folder is not None and step == profile_from:
                    profiler.enter_context(jax.profiler.trace(profile_folder))
                measured = trainer.step(batch)
                step += 1
                report.advance(step, batch)
                last = step == recipe.steps
                if not last:
                    batch = trainer.batch(step)  # on its way to the devices while they work
                if recipe.profile and step == profile_to:
                    jax.block_until_ready(measured)
                    profiler.close()

                if writer is not None:
                    writer.check()
                stop = None if last else stop_request(step)
                logs = last or _is_due(step, recipe.log_every)
                validates = last or _is_due(step, recipe.eval_every)
                saves = last or _is_due(step, recipe.checkpoint_every) or stop is not None
                if not (logs or validates or saves):
                    continue
                measured = jax.device_get(measured)  # only now does the host wait for the devices
                if measured["streak"] >= MAX_STREAK:
                    cause = f"{MAX_STREAK} steps in a row had a loss or gradient that is not finite"
                    raise _diverged(cause, step, writer)

                row, val_score = report.meter.row(step, measured), ValidationScore()
                if validates:
                    began = time.perf_counter()
                    scores, val_score = run_validation(trainer, last)
                    report.validated(step, scores, time.perf_counter() - began)
                    row |= scores
                logs = logs or "val_loss" in row
                if logs:
                    report.log(row)
                is_best = writer is not None and val_score.beats(writer.best)
                if saves or is_best:
                    _save(trainer, writer, report, step, batch, val_score)
                if logs and hosts.on_any(report.call_back(row)):  # after the save, since it may interrupt
                    break
                if stop is not None:
                    return step, signal.Signals(stop)
                report.meter.restart()
            else:
                return step, None
        except KeyboardInterrupt:  # a second Ctrl-C
            if jax.process_count() > 1:  # the others may be at another step, so there can be no save
                raise
        is_unsaved = step > (0 if writer is None else writer.saved_step)
        if is_unsaved and not jax.tree.leaves(trainer.state)[0].is_deleted():
            _save(trainer, writer, report, step, batch, ValidationScore())
    return step, signal.SIGINT


def _is_due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0


def _save(
    trainer: Trainer, writer: RunWriter | None, report: Report, step: int, batch: Any, val_score: ValidationScore
) -> None:
    """A ruined state is never saved, and never returned as a finished run."""
    if step == trainer.recipe.steps:
        if not trainer.is_sound(batch):
            raise _diverged("The last weights give a loss or gradient that is not finite", step, writer)
    elif writer is not None and not trainer.is_sound(batch):
        report.say(f"Step {step} was not saved: its loss or gradient is not finite.")
        return
    if writer is not None:
        writer.save(step, val_score)


def _diverged(cause: str, step: int, writer: RunWriter | None) -> UserError:
    if writer is not None:
        writer.wait()  # the message names the last checkpoint, and a job that has failed may not wait for it
    kept = f" The checkpoint of step {writer.saved_step} is sound." if writer is not None and writer.saved_step else ""
    return UserError(
        f"{cause}, so training stopped at step {step}.{kept} Start a new run with a lower "
        "--optimizer.learning-rate, more --optimizer.warmup-steps, or --model.qk-norm true."
    )
