"""A validation: the task's scores on held-out batches, and then the user's own function."""

from typing import Any

from train.tasks.metrics import finite, loss_and_metrics
from train.trainer import Trainer
from transformer.storage.validation_score import ValidationScore


def ranking_metric(trainer: Trainer) -> str | None:
    """The metric that marks the best checkpoint. None: the lowest loss, which is what a user's `validate` returns."""
    return trainer.task.best_by if trainer.own.validate is None else None


def run_validation(trainer: Trainer, last: bool) -> tuple[dict[str, Any], ValidationScore]:
    """The `val_` entries of a line of metrics, and what ranks this step's checkpoint."""
    usual_rows = trainer.recipe.eval_batches * trainer.batch_size
    scores = trainer.score(usual_rows)
    ranked = scores
    # The last validation reads every row, but is ranked on the same ones as the others.
    if last and trainer.data.val_rows > usual_rows:
        scores = trainer.score()
    if trainer.own.validate is not None:
        scores = {"batch_loss" if name == "loss" else name: value for name, value in scores.items()}
        params, extra = trainer.weights()
        loss, metrics = loss_and_metrics(trainer.own.validate(params | extra, trainer.config), "validate", scores)
        ranked = scores = {"loss": loss} | metrics | scores
    entries = {f"val_{name}": finite(value) for name, value in scores.items()}
    return entries, _ranking_score(ranked, ranking_metric(trainer))


def _ranking_score(scores: dict[str, Any], best_by: str | None) -> ValidationScore:
    if not scores:
        return ValidationScore()
    if best_by is None or best_by not in scores:
        return ValidationScore(finite(scores["loss"]))
    return ValidationScore(finite(scores["loss"]), best_by, finite(scores[best_by]))
