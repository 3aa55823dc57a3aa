"""A validation: the objective's scores on held-out batches, and then the user's own function."""

from typing import Any

from train.objectives.metrics import finite, loss_and_metrics
from train.trainer import Trainer


def run_validation(trainer: Trainer, last: bool) -> tuple[dict[str, Any], float | None]:
    """The `val_` entries of a line of metrics, and the loss that ranks this step's checkpoint."""
    usual_rows = trainer.recipe.eval_batches * trainer.batch_size
    scores = trainer.score(usual_rows)
    ranking = scores.get("loss")
    # The last validation reads every row, but is ranked on the same ones as the others.
    if last and trainer.data.val_rows > usual_rows:
        scores = trainer.score()
    if trainer.own.validate is not None:
        scores = {"batch_loss" if name == "loss" else name: value for name, value in scores.items()}
        params, extra = trainer.weights()
        ranking, metrics = loss_and_metrics(trainer.own.validate(params | extra, trainer.config), "validate", scores)
        scores = {"loss": ranking} | metrics | scores
    entries = {f"val_{name}": finite(value) for name, value in scores.items()}
    return entries, None if ranking is None else finite(ranking)
