"""Running a finished model on a task's rows, for `eval` and `predict`. In a run, the trainer's step does this."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from train.data.example_dataset import Rows
from train.devices.layout import make_layout
from train.recipe.sections import MeshSizes
from train.stored_run import NEW_RUN, StoredRun
from train.terminal import progress
from transformer.config import Config
from transformer.errors import UserError
from transformer.inference.batching import ACCELERATOR_TOKENS, CPU_TOKENS, map_batches, split_by_rows, tuned
from transformer.inference.predictions import require_finite
from transformer.model import Model
from transformer.parts import Params
from transformer.sharding import param_shardings

OnBatch = Callable[[Params, Any, Config], Any]


@dataclass(frozen=True)
class Request:
    """What a command says besides its model and its data. None is the task's own default."""

    window: int | None = None
    stride: int | None = None
    mesh: MeshSizes | None = None
    stored: StoredRun = NEW_RUN  # the model's run, if it is one

    def check(self, config: Config) -> None:
        if self.window is not None and not 1 <= self.window <= config.max_len:
            raise UserError(f"--window must be from 1 to the model's context, {config.max_len}. It is {self.window}.")


def perplexity(loss: float) -> float:
    return math.exp(min(loss, 700))


def run_rows(forward: OnBatch, rows: Rows, replicas: list[Params], model: Model) -> list[np.ndarray]:
    """For each row, its part of what `forward` gives. Rows of like length are run together."""
    run, config = tuned(forward, "config"), model.config

    def batch(params: Params, indices: list[int], count: int, length: int) -> jax.Array:
        index = np.pad(indices, (0, count - len(indices)), constant_values=-1)
        return run(params, split_by_rows(rows.batch(index, min(length, config.max_len)), model.mesh), config)

    outputs = map_batches(batch, rows.lengths.tolist(), replicas, model.mesh)
    require_finite(outputs)
    return outputs


class BatchRunner:
    """`outputs` on whole batches of packed rows, over all devices."""

    def __init__(self, outputs: OnBatch, model: Model, rows: int, length: int, sizes: MeshSizes | None) -> None:
        budget = CPU_TOKENS if jax.default_backend() == "cpu" else ACCELERATOR_TOKENS
        self.size = jax.device_count() * max(1, min(budget // length, rows // jax.device_count()))
        self.layout = make_layout(sizes or MeshSizes(), self.size, 1, model.config, jax.devices())
        self.params = jax.device_put(model.params, param_shardings(model.config, self.layout.mesh))
        self.run = jax.jit(lambda params, batch: outputs(params, jax.tree.map(lambda x: x[0], batch), model.config))

    def __call__(self, read: Callable[[np.ndarray], Any], count: int) -> Iterator[Any]:
        """`read` gives rows by number, and padding for those from `count` on."""
        with progress("Scoring", count) as update:
            for first in range(0, count, self.size):
                yield jax.device_get(self.run(self.params, self.layout.place(read, first + self.layout.rows)))
                update(first + self.size)
