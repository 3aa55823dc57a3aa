"""Checking the numbers that a loss returns beside itself."""

import math
import numbers
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from transformer.errors import UserError

# What the trainer itself logs. Validation puts "val_" before a name.
OUR_NAMES = ("step", "loss", "tokens_per_second", "grad_norm", "skipped_steps", "mfu", "batch_loss")


def finite(value: Any) -> float | None:
    """JSON has no NaN."""
    return float(value) if math.isfinite(value) else None


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) or getattr(value, "shape", None) == ()


def _described(value: Any) -> str:
    return f"an array of shape {np.shape(value)}" if hasattr(value, "shape") else f"a {type(value).__name__}"


def check_metrics(metrics: Mapping[Any, Any], source: str, taken: Collection[str] = ()) -> dict[str, Any]:
    """Numbers under names that hide none of a line's other entries."""
    for name, value in metrics.items():
        if not isinstance(name, str) or not name:
            raise UserError(f"{source} names a metric {name!r}. Name each with text.")
        if name in OUR_NAMES or name in taken:
            raise UserError(f"{source} names a metric {name!r}, which is logged already. Choose another name.")
        if name.startswith("val_"):
            raise UserError(f"{source} names a metric {name!r}. Leave out 'val_', which validation adds.")
        if not _is_number(value):
            raise UserError(f"The metric {name!r} must be one number, got {_described(value)}. Take the mean.")
    return dict(metrics)


def loss_and_metrics(result: Any, source: str, taken: Collection[str] = ()) -> tuple[Any, dict[str, Any]]:
    """What a user's function returned: a number, or a number and a dict of them."""
    has_metrics = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)
    loss, metrics = result if has_metrics else (result, {})
    if not _is_number(loss):
        advice = " Take the mean." if hasattr(loss, "shape") else ""
        raise UserError(
            f"{source} must return one number, or (number, dict of metrics), got {_described(loss)}.{advice}"
        )
    return loss, check_metrics(metrics, source, taken)
