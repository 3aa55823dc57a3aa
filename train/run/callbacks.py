"""A caller's functions that run after each step. They see the weights, and may add metrics or stop the run."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from train.devices import hosts
from train.run.metrics import Row
from train.tasks.metrics import check_metrics, finite
from train.trainer import Trainer
from transformer.errors import UserError
from transformer.model import Model
from transformer.parts import Params


class TrainState:
    """What a callback of `fit` is given after each step.

    Attributes:
        step: The number of steps done so far.
        params: A copy of the weights, with any LoRA adapters merged in and any extra weights beside them.
        model: A Model of those weights, which can generate, score or be saved.
        metrics: This step's line of metrics.jsonl. It has `val_loss` at the steps that validate.

    Each is fetched when it is first read, so a callback that reads only `step` does not slow training. What was
    read stays valid after the callback has returned.

    Example:
        def stop_when_good(state):
            if state.metrics.get("val_loss", 9.0) < 2.0:
                state.stop()
    """

    def __init__(self, trainer: Trainer, step: int, line: Callable[[], Row]) -> None:
        self.step, self._trainer, self._line = step, trainer, line
        self._is_current, self._stops = True, False

    def stop(self) -> None:
        """End the run after this step. It is saved, and the same call of `fit` would resume it."""
        self._stops = True

    @functools.cached_property
    def _weights(self) -> tuple[Params, Params]:
        self._require_current()
        return jax.tree.map(jnp.copy, self._trainer.weights())  # the next step overwrites the trainer's own

    @property
    def params(self) -> Params:
        own, extra = self._weights
        return own | extra

    @functools.cached_property
    def model(self) -> Model:
        return self._trainer.model(self._weights[0])

    @functools.cached_property
    def metrics(self) -> Row:
        self._require_current()
        return dict(self._line())

    def _require_current(self) -> None:
        if not self._is_current:
            raise UserError(f"Training has moved on from step {self.step}. Read a TrainState inside the callback.")


Callback = Callable[[TrainState], Mapping[str, Any] | None]


def checked_callbacks(callbacks: Any) -> list[Callback]:
    if not isinstance(callbacks, list | tuple) or not all(map(callable, callbacks)):
        raise UserError("callbacks must be a list of functions, each of which takes a TrainState.")
    return list(callbacks)


def run_callbacks(
    callbacks: Sequence[Callback], trainer: Trainer, step: int, line: Callable[[], Row]
) -> tuple[bool, bool]:
    """Whether any added metrics to this step's `line`, and whether any stops the run. All processes get the same."""
    if not callbacks:
        return False, False
    state, adds = TrainState(trainer, step, line), False
    for callback in callbacks:
        added = callback(state)
        if added is not None and not isinstance(added, Mapping):
            raise UserError(
                f"A callback returned a {type(added).__name__}. Return None or a dict of metrics, and call "
                "state.stop() to end the run."
            )
        if added:
            line().update({name: finite(x) for name, x in check_metrics(added, "A callback", line()).items()})
            adds = True
    state._is_current = False
    return hosts.on_any(adds), hosts.on_any(state._stops)
