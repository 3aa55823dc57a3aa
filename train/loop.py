"""fit: open the run, make or read its state, loop over its steps, and return the result."""

import contextlib
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import optax

from train.devices import cost, failures, hosts
from train.process import split_cpu
from train.recipe.schema import FIELDS, Recipe
from train.recipe.unknown_keys import advise_argument
from train.run.callbacks import Callback, checked_callbacks
from train.run.frozen import FrozenWeights
from train.run.identity import require_same_model
from train.run.metrics import Row
from train.run.report import Report
from train.run.result import Run
from train.run.state import restore
from train.run.step_loop import StepLoop
from train.run.tracker import require_tracker
from train.run.writer import RunWriter
from train.step import State
from train.tasks.custom import Custom, Loss, Validate
from train.tasks.rewards import RewardFunction
from train.trainer import Trainer
from train.validation import run_validation
from transformer.docstrings import plain_signature
from transformer.errors import UserError
from transformer.parts import Params
from transformer.storage import checkpoint
from transformer.storage.bucket_run import run_folder_to_write
from transformer.storage.files import any_path
from transformer.storage.validation_score import ValidationScore
from transformer.unknown_names import explains_keywords


@explains_keywords(lambda name, arguments: advise_argument(name, FIELDS, arguments))
@plain_signature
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
    frozen: Mapping[str, Any] | None = None,
    reward: RewardFunction | None = None,
    callbacks: Sequence[Callback] = (),
    on_metrics: Callable[[Row], Any] | None = None,
) -> Run:
    """Train a model, or resume the run in `recipe.out`. With no `out`, train in memory.

    Args:
        recipe: A Recipe, the name of a built-in recipe, a TOML file or a run directory.
        data: Replaces the recipe's data: paths, a list of dicts, a DataFrame or a datasets.Dataset.
        val_data: The same, for validation.
        loss: `loss(params, batch, config, key)` returns a mean, or that and a dict of means to log.
        optimizer: An Optax optimiser, in place of the recipe's.
        batches: `batches(step)` returns arrays with a leading batch axis, and should depend on `step` alone.
        extra_weights: A dict of Weights or arrays that train beside the model's, and join them in `params`.
        val_batches: Batches that the loss scores at each validation, with `key=None`.
        validate: `validate(params, config)` runs outside jit and returns what a loss does. The lowest value marks
            the best checkpoint.
        frozen: A dict of arrays or trees, such as `{"teacher": model.params}`, that join `params` and never train.
        reward: `reward(prompts, completions, **fields)` returns one number for each completion. It selects GRPO.
        callbacks: Functions that get a TrainState after each step. Each may return a dict of metrics, or stop the run.
        on_metrics: A function that gets each line of metrics once it is logged.

    Returns:
        A Run, with the trained `model` and its `metrics`.

    Example:
        run = fit(Recipe.load("tiny", steps=10), data=[{"text": f"{n} and {n} make {2 * n}."} for n in range(999)])
        print(run.val_loss, run.model.generate("7 and", max_new_tokens=9)[0].text)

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
        frozen=frozen,
        reward=reward,
    )
    with failures.ending_together():
        recipe = recipe if isinstance(recipe, Recipe) else Recipe.load(recipe)
        tables = {name: table for name, table in (("data", data), ("val_data", val_data)) if table is not None}
        if isinstance(data, list | tuple) and not data:  # to a recipe, that means the built-in corpus
            raise UserError("data is an empty list.")
        return run_recipe(recipe.replace(**tables), own, on_metrics, checked_callbacks(callbacks))


def run_recipe(
    recipe: Recipe,
    own: Custom,
    on_metrics: Callable[[Row], Any] | None = None,
    callbacks: Sequence[Callback] = (),
    on_ready: Callable[[Trainer], Any] = lambda trainer: None,
) -> Run:
    """`fit`. `on_ready` is called before the first step."""
    folder = None if recipe.out is None else run_folder_to_write(any_path(recipe.out))
    if recipe.profile and folder is None:
        raise UserError("A profile is written to the run directory. Set out.")
    if own.reward is not None and recipe.objective == "auto":
        recipe = recipe.replace(objective="grpo")
    require_tracker(recipe.tracker)
    split_cpu(recipe)
    hosts.require_joined()
    with hosts.agreed_compilation_cache(), cost.advice_if_out_of_memory():
        trainer = Trainer(recipe, own, folder)
        if trainer.stored.is_parent:
            _check_branch(trainer)
        with contextlib.nullcontext() if folder is None else RunWriter(folder, trainer).claim() as writer:
            return _run(trainer, writer, Report(trainer, writer, on_metrics), callbacks, on_ready)


def _check_branch(trainer: Trainer) -> None:
    require_same_model(trainer)
    if (step := trainer.stored.record["branch"]["step"]) >= trainer.recipe.steps:
        raise UserError(f"A branch goes on counting from its parent's step {step}. Set --steps above that.")


def _first_step(trainer: Trainer, writer: RunWriter | None) -> tuple[int, Callable[[], tuple[State, Params | None]]]:
    """The step that the run goes on from, and what makes or reads its state."""
    if writer is not None and writer.saved_step:
        return writer.saved_step, writer.restore
    if trainer.stored.is_parent and (parent := trainer.stored.folder) is not None:
        step = trainer.stored.record["branch"]["step"]
        checkpoint.verify(parent.checkpoint(step))
        return step, lambda: restore(trainer, FrozenWeights(parent, trainer), step)
    return 0, trainer.new_state


def _run(
    trainer: Trainer,
    writer: RunWriter | None,
    report: Report,
    callbacks: Sequence[Callback],
    on_ready: Callable[[Trainer], Any],
) -> Run:
    step, make_state = _first_step(trainer, writer)
    interrupted = None
    report.introduce(step)
    if step == trainer.recipe.steps:
        trainer.state, trainer.frozen = make_state()
        if not any(row["step"] == step for row in report.rows):  # an error ended the run before its last validation
            report.log({"step": step} | run_validation(trainer, last=True)[0])
    else:
        batch = trainer.batch(step)
        report.say("Compiling the step.")
        trainer.prepare(make_state, batch)
        if trainer.stored.is_parent and writer is not None:  # from here on, the branch does not need its parent
            writer.save(step, ValidationScore())
        on_ready(trainer)
        if trainer.on_policy is not None and not step:
            report.validated(step, run_validation(trainer, last=False)[0], 0)
        with hosts.stop_requests() as stop_request, report.progress(step), report.tracking(), failures.announcing():
            loop = StepLoop(trainer, writer, report, callbacks, step, batch)
            interrupted, step = loop.run(stop_request), loop.step
            if writer is not None:
                writer.wait()
        report.conclude(step)
    ema = trainer.model(trainer.weights(ema=True)[0]) if trainer.recipe.ema_decay else None
    params, extra = trainer.weights(last=ema is None)
    out = None if writer is None else writer.folder.path
    moments = trainer.state["optimizer"]
    return Run(trainer.model(params), report.rows, step, out, interrupted, extra, moments, ema, report.samples)
