"""How well a checkpoint validated, and so which of a run's is the best."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class ValidationScore:
    """The highest `metric` wins, and then the lowest loss. None stands for no number, or one that is not finite."""

    loss: float | None = None
    best_by: str | None = None  # the metric's name
    metric: float | None = None

    @classmethod
    def of(cls, manifest: Mapping[str, Any]) -> "ValidationScore":
        loss = manifest.get("val_loss")
        is_finite = loss is not None and math.isfinite(loss)
        return cls(loss if is_finite else None, manifest.get("best_by"), manifest.get("val_metric"))

    @property
    def record(self) -> dict[str, Any]:
        """Its entries in a manifest."""
        if self.best_by is None:
            return {"val_loss": self.loss}
        return {"val_loss": self.loss, "best_by": self.best_by, "val_metric": self.metric}

    def beats(self, other: "ValidationScore") -> bool:
        return self.loss is not None and self._order > other._order

    @property
    def _order(self) -> tuple[float, float]:
        metric = -math.inf if self.metric is None else self.metric
        loss = math.inf if self.loss is None else self.loss
        return metric, -loss
