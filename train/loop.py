"""fit: the training loop."""

import contextlib
import math
import os
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import optax

from train.devices import cost, hosts
from train.recipe.schema import Recipe
from train.run.metrics import Meter, finite
from train.run.resume import Keeper, identity_of
from train.step import MAX_STREAK, Loss
from train.terminal import progress, say
from train.trainer import Trainer, set_up
from transformer.errors import UserError
from transformer.model import Model
from transformer.profiling import timed
from transformer.storage.files import local_path
from transformer.storage.run_folder import RunFolder
from transformer.weights.spec import count_params, count_spec

Row = dict[str, Any]
PROFILED_STEPS = 3


@dataclass(frozen=True, repr=False)
class Run:
    """What `fit` returns. `metrics` holds the lines of metrics.jsonl."""

    model: Model
    metrics: list[Row]
    step: int
    out: Path | None
    interrupted: signal.Signals | None  # the signal that stopped it early

    @property
    def val_loss(self) -> float | None:
        """The latest validation loss: at the end of a run, over the whole split."""
        return next((row["val_loss"] for row in reversed(self.metrics) if "val_loss" in row), None)

    def __repr__(self) -> str:
        loss = "" if self.val_loss is None else f", val_loss={self.val_loss:.4f}"
        return f"Run(step={self.step}{loss}{', interrupted' if self.interrupted else ''}, model={self.model})"


def fit(
    recipe: Recipe | str | os.PathLike[str],
    *,
    loss: Loss | None = None,
    optimizer: optax.GradientTransformation | None = None,
    batches: Callable[[int], Any] | None = None,
    on_metrics: Callable[[Row], Any] | None = None,
) -> Run:
    """Train, or resume the run in `recipe.out`. With no `out`, train in memory.

    `loss(params, batch, config, key)` returns a mean. `batches(step)` returns arrays with a leading batch
    axis, and should depend on `step` alone. An interrupt saves, and returns the run so far.
    """
    recipe = recipe if isinstance(recipe, Recipe) else Recipe.load(recipe)
    set_up(recipe)
    hosts.require_joined()
    hosts.agree_on_compilation_cache()
    folder = None if recipe.out is None else RunFolder(local_path(recipe.out))
    if recipe.profile and folder is None:
        raise UserError("A profile is written to the run folder. Set out.")
    try:
        trainer = Trainer(recipe, loss, optimizer, batches, folder)
        if folder is None:
            return _Loop(trainer, None, 0, on_metrics).run()
        own = {
            f"own {name}": x is not None for name, x in (("loss", loss), ("optimizer", optimizer), ("batches", batches))
        }
        identity = identity_of(recipe, trainer.start, own | (trainer.corpus.identity if trainer.corpus else {}))
        keeper = Keeper(folder, recipe, trainer.start, trainer.program)
        with keeper.claim(identity) as step:
            return _Loop(trainer, keeper, step, on_metrics).run()
    except (jax.errors.JaxRuntimeError, MemoryError) as error:
        if isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error) or "Out of memory" in str(error):
            raise UserError(f"Out of memory. {cost.MEMORY_ADVICE}") from error
        raise


class _Loop:
    def __init__(
        self, trainer: Trainer, keeper: Keeper | None, step: int, on_metrics: Callable[[Row], Any] | None
    ) -> None:
        self.trainer, self.keeper, self.recipe, self.on_metrics = trainer, keeper, trainer.recipe, on_metrics
        self.step = self.saved = step
        self.validating = 0.0  # seconds
        self.metrics = keeper.folder.metrics() if keeper else []
        best = keeper.best_loss() if keeper else None
        self.best = math.inf if best is None else best
        self.say = say if hosts.leads() else lambda message: None
        peak = cost.peak_flops(jax.devices()[0].device_kind) if trainer.config.dtype == "bfloat16" else None
        limit = peak and peak * trainer.mesh.size / cost.flops_per_token(trainer.config, trainer.length)
        self.meter = Meter(step, trainer.batch_size * trainer.length, limit)

    def run(self) -> Run:
        trainer, keeper, steps = self.trainer, self.keeper, self.recipe.steps
        self._introduce()
        restore = (lambda: keeper.restore(self.step)) if keeper and self.step else trainer.new_state
        stopped = None
        if self.step == steps:
            trainer.state, trainer.frozen = restore()
        else:
            self.batch = trainer.batch(self.step)
            self.say("Compiling the step.")
            trainer.prepare(restore, self.batch)
            bar = progress("step", steps, line_every=2) if hosts.leads() else contextlib.nullcontext(lambda *_: None)
            with hosts.stop_requests() as requested, bar as self.show:
                first, began = self.step, time.perf_counter()
                stopped = self._train(requested)
                if keeper:
                    keeper.wait()
            count, seconds = self.step - first, time.perf_counter() - began
            speed = count * self.meter.tokens_per_step / seconds
            self.say(
                f"Trained {count} steps in {seconds:.1f} s ({self.validating:.1f} s validating): {speed:,.0f} tokens/s"
            )
        return Run(trainer.model(), self.metrics, self.step, keeper.folder.path if keeper else None, stopped)

    def _train(self, requested: Callable[[int], int | None]) -> signal.Signals | None:
        recipe, first = self.recipe, self.step
        self.meter.restart(first)
        with contextlib.ExitStack() as profiler:
            try:
                while self.step < recipe.steps:
                    if recipe.profile and self.keeper and self.step == min(first + 2, recipe.steps - 1):
                        profiler.enter_context(jax.profiler.trace(self.keeper.folder.profile))
                    self.measured = self.trainer.step(self.batch)
                    self.step += 1
                    self.show(self.step, None)
                    if self.step < recipe.steps:  # on its way to the devices while they work
                        self.batch = self.trainer.batch(self.step)
                    if recipe.profile and self.step in (first + 2 + PROFILED_STEPS, recipe.steps):
                        jax.block_until_ready(self.measured)
                        profiler.close()
                    number = requested(self.step) if self.step < recipe.steps else None
                    self._report(stopping=number is not None)
                    if number is not None:
                        return signal.Signals(number)
            except KeyboardInterrupt:  # from a callback, or a second Ctrl-C
                if self.step > self.saved and not jax.tree.leaves(self.trainer.state)[0].is_deleted():
                    self._save(None)
                return signal.SIGINT
        return None

    def _report(self, stopping: bool) -> None:
        """Log, validate and save, if any is due. Only then does the host wait for the devices."""
        recipe, trainer, step = self.recipe, self.trainer, self.step
        last = step == recipe.steps
        logs, validates, saves = (
            last or (n and step % n == 0) for n in (recipe.log_every, recipe.eval_every, recipe.checkpoint_every)
        )
        if not (logs or validates or saves or stopping):
            return
        measured = jax.device_get(self.measured)
        if measured["streak"] >= MAX_STREAK:
            raise self._diverged(f"{MAX_STREAK} steps in a row had a loss or gradient that is not finite")
        row, ranked = self.meter.row(step, measured), None
        if validates and trainer.validates:
            ranked, seconds = timed(self._validate, row, last)
            self.validating += seconds
        if logs or "val_loss" in row:
            self.metrics.append(row)
            if self.keeper:
                self.keeper.log(row)
            self.show(step, self.meter.describe(row, recipe.steps))
        improved = ranked is not None and ranked < self.best
        if saves or stopping or improved:
            self._save(ranked)
        if self.on_metrics and (logs or "val_loss" in row):
            self.on_metrics(dict(row))
        self.meter.restart(step)

    def _validate(self, row: Row, whole: bool) -> float | None:
        """Returns the loss on the usual windows, which is what ranks checkpoints."""
        windows = self.recipe.eval_batches * self.trainer.batch_size
        usual = loss = self.trainer.validate(windows)
        if whole and self.trainer.corpus.val.count > windows:  # type: ignore[union-attr]
            loss = self.trainer.validate()
        if loss is not None:
            row["val_loss"] = finite(loss)
            if not whole:
                self.say(f"step {self.step}: validation loss {loss:.4f}")
        return None if usual is None else finite(usual)

    def _save(self, val_loss: float | None) -> None:
        last = self.step == self.recipe.steps
        if (self.keeper or last) and not self.trainer.is_sound(self.batch):
            if last:
                raise self._diverged("The last weights give a loss or gradient that is not finite")
            self.say(f"Step {self.step} was not saved: its loss or gradient is not finite.")
        elif self.keeper:
            self.keeper.save(self.step, self.trainer.state, self.trainer.frozen, val_loss)
            self.saved, self.best = self.step, min(self.best, math.inf if val_loss is None else val_loss)

    def _diverged(self, cause: str) -> UserError:
        kept = f" The checkpoint of step {self.saved} is sound." if self.saved else ""
        return UserError(
            f"{cause}, so training stopped at step {self.step}.{kept} Start a new run with a lower "
            "--optimizer.learning-rate, more --optimizer.warmup-steps, or --model.qk-norm true."
        )

    def _introduce(self) -> None:
        trainer, config, corpus, mesh = (self.trainer, self.trainer.config, self.trainer.corpus, self.trainer.mesh)
        adapters = (
            f", of which {count_spec(trainer.program.spec):,} adapter weights train" if self.recipe.lora_rank else ""
        )
        self.say(
            f"Model: {count_params(config):,} parameters{adapters}; "
            f"{config.num_layers} layer{'s' * (config.num_layers > 1)} of width {config.d_model}; {config.dtype}"
        )
        if corpus is not None:
            held_out = 0 if corpus.val is None else corpus.val.stop - corpus.val.start
            self.say(
                f"Data: {corpus.name}; {corpus.train.stop:,} tokens to train, {held_out:,} to validate; "
                f"vocabulary {config.vocab_size:,}"
            )
        sizes = ", ".join(f"{name}={size}" for name, size in mesh.shape.items())
        self.say(f"Devices: {mesh.size} x {jax.devices()[0].device_kind} ({sizes})")
        self.say("Attention: {} ({})".format(*trainer.backend))
        if self.step:
            self.say(
                f"{'Already finished at' if self.step == self.recipe.steps else 'Resuming from'} step {self.step}."
            )
