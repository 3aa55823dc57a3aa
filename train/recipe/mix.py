"""The weights of a mixture, as they are typed and checked."""

import contextlib
import math
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

from transformer.errors import UserError


def typed_weights(typed: Any) -> Any:
    """Flags arrive as text. What is no number is left for `checked_weights`."""
    items = typed if isinstance(typed, list) else [typed]
    if [str(item).strip().lower() for item in items] in (["none"], ["null"]):
        return ()
    return [_number(item) for item in items]


def _number(item: Any) -> Any:
    with contextlib.suppress(ValueError):
        return float(item) if isinstance(item, str) else item
    return item


def checked_weights(value: Any) -> tuple[float, ...]:
    if value is None:
        return ()
    weights = list(value) if isinstance(value, list | tuple) or np.ndim(value) == 1 else [value]
    for weight in weights:
        if isinstance(weight, bool) or not isinstance(weight, numbers.Real):
            raise UserError(f"mix takes numbers, as in --mix 0.7 0.3 or mix = [0.7, 0.3], got {weight!r}.")
        if not 0 <= float(weight) < math.inf:  # false for NaN too
            raise UserError(f"The weights of mix must be finite and not negative, got {weight}.")
    if weights and not any(weights):
        raise UserError("The weights of mix are all 0, which leaves nothing to train on. Raise one.")
    return tuple(map(float, weights))


def check_counts(mix: Sequence[float], data: Sequence[str], val_data: Sequence[str]) -> None:
    quoting = 'A folder is one path, and so is a glob in quotes, as in "web/*.jsonl".'
    if len(mix) != len(data):
        raise UserError(
            f"mix needs one weight for each path of data, but has {len(mix)} for {len(data)}. {quoting} "
            "--mix none reads the data as one corpus."
        )
    if len(val_data) not in (0, 1, len(data)):
        raise UserError(
            f"With mix, val_data is one path for the whole run, or one for each path of data in the same order. "
            f"It has {len(val_data)} for {len(data)}. {quoting}"
        )


def cannot_mix(objective: str) -> UserError:
    return UserError(
        f"The {objective} objective cannot mix sources; next_token and masked can. Leave out mix, or pass --mix none."
    )
