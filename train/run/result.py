"""What a run gives back, in memory and from its folder."""

import os
import signal
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from jax.sharding import Mesh

from train.run.metrics import Row
from transformer.errors import UserError
from transformer.model import Model
from transformer.parts import Params
from transformer.storage.files import any_path
from transformer.storage.stored import read_extra_weights


@dataclass(frozen=True, repr=False)
class Run:
    """What `fit` returns.

    Attributes:
        model: The trained Model, with any LoRA adapters merged in.
        metrics: The lines of metrics.jsonl, each a dict with `step`, `loss` and more.
        step: The number of steps done. It is below the recipe's if a signal or a callback stopped the run.
        out: The run directory, or None for a run in memory.
        interrupted: The signal that stopped the run early, or None.
        extra_weights: The trained values of `fit`'s `extra_weights`.
        optimizer_state: The Optax state, as `optax.tree.get(run.optimizer_state, "mu")` reads it.
        ema: A Model with the exponential moving average of the weights, if the recipe has an `ema_decay`.
        samples: The lines of samples.jsonl: a few replies from each logged step of GRPO or distillation.
    """

    model: Model
    metrics: list[Row]
    step: int
    out: Path | None
    interrupted: signal.Signals | None
    extra_weights: Params = field(default_factory=dict)
    optimizer_state: Any = None
    ema: Model | None = None
    samples: list[Row] = field(default_factory=list)

    @property
    def val_loss(self) -> float | None:
        """The latest validation loss: at the end of a run, over the whole validation set."""
        return next((row["val_loss"] for row in reversed(self.metrics) if "val_loss" in row), None)

    @property
    def val_metrics(self) -> dict[str, float | None]:
        """That validation's other numbers, such as "accuracy"."""
        last = next((row for row in reversed(self.metrics) if "val_loss" in row), {})
        names = [name for name in last if name.startswith("val_") and name != "val_loss"]
        return {name.removeprefix("val_"): last[name] for name in names}

    def __repr__(self) -> str:
        loss = "" if self.val_loss is None else f", val_loss={self.val_loss:.4f}"
        return f"Run(step={self.step}{loss}{', interrupted' if self.interrupted else ''}, model={self.model})"


def load_extra_weights(
    source: str | os.PathLike[str], *, step: int | str = "latest", mesh: Mesh | None = None
) -> Params:
    """Read the weights that `fit(extra_weights=...)` trained beside the model's, as a dict of arrays.

    `source` is a run directory, a checkpoint or an export. `step` is "latest", "best" or a number. With a `mesh`, each
    device gets them whole.

    Example:
        >>> from transformer.train import load_extra_weights
        >>> probe = load_extra_weights("runs/probe", step="best")["probe"]  # doctest: +SKIP
    """
    if not any_path(source).is_dir():
        raise UserError(f"{source} is neither a run directory nor a checkpoint.")
    if not (extra := read_extra_weights(any_path(source), step, mesh)):
        raise UserError(f"{source} holds no extra weights. Only a run of fit(..., extra_weights=) and its exports do.")
    return extra
