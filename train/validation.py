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
    # The last validation reads every row, but is ranked on the same ones as the others.
    limit = None if last and trainer.data.val_rows > usual_rows else usual_rows
    ranked = scores = _scores(trainer, limit, ema=False)
    if limit is None and trainer.own.validate is None:
        ranked = trainer.score(usual_rows)
    if trainer.recipe.ema_decay:
        scores = scores | {f"ema_{name}": value for name, value in _scores(trainer, limit, ema=True).items()}
    entries = {f"val_{name}": finite(value) for name, value in scores.items()}
    return entries, _ranking_score(ranked, ranking_metric(trainer))


def _scores(trainer: Trainer, limit: int | None, ema: bool) -> dict[str, Any]:
    scores = trainer.score(limit, ema)
    if trainer.own.validate is None:
        return scores
    scores = {"batch_loss" if name == "loss" else name: value for name, value in scores.items()}
    params, extra = trainer.weights(ema=ema)
    loss, metrics = loss_and_metrics(trainer.own.validate(params | extra, trainer.config), "validate", scores)
    return {"loss": loss} | metrics | scores


def _ranking_score(scores: dict[str, Any], best_by: str | None) -> ValidationScore:
    if not scores:
        return ValidationScore()
    if best_by is None or best_by not in scores:
        return ValidationScore(finite(scores["loss"]))
    return ValidationScore(finite(scores["loss"]), best_by, finite(scores[best_by]))
