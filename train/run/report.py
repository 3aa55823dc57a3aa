"""What a run tells as it goes: to the terminal, to its folder's logs, to a tracker and to `on_metrics`."""

import contextlib
import math
import sys
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax

from train import terminal
from train.devices import cost, hosts
from train.recipe.file import to_flat
from train.run.metrics import Meter, Row, describe_validation
from train.run.tracker import Tracker
from train.run.writer import RunWriter
from train.trainer import Trainer
from transformer.config import to_record
from transformer.plurals import counted
from transformer.storage.run_folder import SAMPLES, RunFolder
from transformer.weights.spec import count_params, count_spec

FORECAST_STEPS, FORECAST_SECONDS = 3, 5  # what a forecast of the run's time rests on, at least


class Report:
    """Only the leading process writes to the terminal."""

    def __init__(self, trainer: Trainer, writer: RunWriter | None, on_metrics: Callable[[Row], Any] | None) -> None:
        self.trainer, self.writer, self.on_metrics = trainer, writer, on_metrics
        self.steps = trainer.recipe.steps
        self.rows = [] if writer is None else writer.folder.metrics()
        self.samples = [] if writer is None else writer.folder.lines(SAMPLES)
        self.meter = Meter(_peak_tokens_per_second(trainer), self._epochs)
        self.seconds_validating = 0.0
        self.tracker: Tracker | None = None
        self._has_forecast = False
        self._timed_from = (0, 0, 0.0)  # the programs compiled, the steps done and the time, at the last compilation
        self._update_bar: Callable[[int, str | None], None] = lambda done, note: None

    def say(self, message: str) -> None:
        if hosts.leads():
            terminal.say(message)

    def _epochs(self, step: int) -> dict[str, float]:
        return self.trainer.data.epochs(step * self.trainer.batch_size)

    def introduce(self, step: int) -> None:
        trainer, config, mesh = self.trainer, self.trainer.config, self.trainer.mesh
        trained, extra = trainer.functions.split(trainer.functions.spec)
        weights = f"{count_params(config):,} parameters"
        if trainer.recipe.lora_rank:
            kind = "adapter and head" if "head" in trained else "adapter"
            weights += " in int8" if trainer.recipe.quantize == "int8" else ""
            weights += f"; only {count_spec(trained):,} {kind} weights are trained"
        if extra:
            weights += f", and {count_spec(extra):,} extra weights"
        layers = "1 layer" if config.num_layers == 1 else f"{config.num_layers} layers"
        if config.encoder_layers:
            layers = f"{config.encoder_layers} encoder and {config.num_layers} decoder layers"
        self.say(f"Model: {weights}; {layers} of width {config.d_model}; {config.dtype}")
        if trainer.data.summary is not None:
            self.say(f"Data: {trainer.data.summary}")
        for line in trainer.data.describe_sources(self.steps * trainer.batch_size):
            self.say(f"  {line}")
        self.say(f"Steps: {self._describe_steps()}")
        sizes = ", ".join(f"{name}={size}" for name, size in mesh.shape.items())
        library = f"; XLA's matmul library: {trainer.cpu.library}" if trainer.cpu.library else ""
        self.say(f"Devices: {mesh.size} x {jax.devices()[0].device_kind} ({sizes}){library}")
        self.say("Attention: {} ({})".format(*trainer.backend))
        if trainer.stored.is_parent:
            self.say(f"Branching from step {step} of {trainer.stored.record['branch']['run']}.")
        elif step:
            self.say(f"{'Already finished at' if step == self.steps else 'Resuming from'} step {step}.")

    def _describe_steps(self) -> str:
        trainer, parts = self.trainer, self.trainer.recipe.micro_batches
        *texts, length = trainer.row_shape
        sequences = counted(trainer.batch_size * math.prod(texts), "{} sequences")
        longest = max(length, trainer.initial.source_length or 0)
        text = f"{self.steps:,}, each of {sequences} of up to {longest:,} tokens"
        if parts > 1:
            text += f", in {parts} micro-batches"
        if trainer.own.batches is None and not trainer.recipe.mix:
            text += f"; {self.steps * trainer.batch_size / trainer.data.train_rows:,.2f} epochs"
        return text

    @contextlib.contextmanager
    def progress(self, first_step: int) -> Iterator[None]:
        """Show a bar, and start the clocks."""
        with contextlib.ExitStack() as stack:
            if hosts.leads():
                self._update_bar = stack.enter_context(terminal.progress("step", self.steps, line_every=2))
            self.first_step, self.began = first_step, time.perf_counter()
            self.meter.restart()
            yield

    @contextlib.contextmanager
    def tracking(self) -> Iterator[None]:
        recipe, writer = self.trainer.recipe, self.writer
        if recipe.tracker == "none" or not hosts.leads():
            yield
            return
        run_id, name = (writer.tracker_id, writer.folder.path.name) if writer is not None else (None, None)
        settings = {key: value for key, value in to_flat(recipe).items() if value is not None}
        settings |= {f"model.{key}": value for key, value in to_record(self.trainer.config).items()}
        self.tracker = Tracker(run_id or uuid.uuid4().hex, name, settings)
        try:
            yield
        finally:
            self.tracker.close(has_failed=sys.exception() is not None)

    def advance(self, step: int, batch: Any) -> None:
        length = self.trainer.length
        if isinstance(batch, Mapping) and hasattr(batch.get("tokens"), "shape"):  # batches may differ in length
            length = math.prod(batch["tokens"].shape[2:])
        self.meter.count(self.trainer.batch_size * length)
        done = step - self.trainer.unfinished_steps
        self._update_bar(done, None)
        if not self._has_forecast:
            self._forecast(done)

    def _forecast(self, done: int) -> None:
        """Say once how long the run will take, as soon as a few steps in a row had nothing to compile."""
        now = time.perf_counter() - self.seconds_validating
        programs, first, since = self._timed_from
        if programs != len(self.trainer.programs):
            self._timed_from = (len(self.trainer.programs), done, now)
        elif done - first >= FORECAST_STEPS and now - since >= FORECAST_SECONDS:
            self._has_forecast = True
            seconds = (self.steps - done) * (now - since) / (done - first)
            self.say(f"Time: about {terminal.duration(seconds)} for the other {self.steps - done:,} steps")

    def validated(self, step: int, scores: Row, seconds: float) -> None:
        self.seconds_validating += seconds
        if scores and (step < self.steps or len(scores) > 1):  # the command prints the last loss as its result
            for line in describe_validation(step, scores, self._epochs(step)):
                self.say(line)

    def log(self, row: Row, samples: Sequence[Mapping[str, Any]] = ()) -> None:
        lines = [{"step": row["step"], **sample} for sample in samples]
        self.rows.append(row)
        self.samples += lines
        if self.writer is not None:
            self.writer.log(row, lines)
        if self.tracker is not None:
            self.tracker.log(row)
        if "loss" in row:
            self._update_bar(row["step"], self.meter.describe(row, self.steps))

    def call_back(self, row: Row) -> bool:
        """Whether the callback asked for a stop, which it does by raising KeyboardInterrupt."""
        try:
            if self.on_metrics is not None:
                self.on_metrics(dict(row))
        except KeyboardInterrupt:
            return True
        return False

    def conclude(self, step: int) -> None:
        count, seconds = step - self.first_step, time.perf_counter() - self.began
        speed = self.meter.tokens / seconds
        validating = f"{self.seconds_validating:.1f} s validating"
        self.say(f"Trained {count} steps in {seconds:.1f} s ({validating}): {speed:,.0f} tokens/s")
        if self.writer is not None and hosts.leads():
            self._name_best(self.writer.folder, step)

    def _name_best(self, folder: RunFolder, last_step: int) -> None:
        step, best = folder.best()
        if best.metric is not None and step != last_step:
            score = f"{best.best_by}, {best.metric:.4f}, on the rows that rank checkpoints"
            self.say(f"Step {step} has the best validation {score}. Use it with --step best.")


def _peak_tokens_per_second(trainer: Trainer) -> float | None:
    """What the chips' published bfloat16 rate would allow."""
    peak = cost.peak_flops(jax.devices()[0].device_kind)
    if peak is None or trainer.config.dtype != "bfloat16":
        return None
    work = cost.flops_per_token(trainer.config, trainer.length, trainer.initial.source_length)
    return peak * trainer.mesh.size / work
