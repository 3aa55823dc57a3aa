"""The training state and the compiled functions that make, advance and score it."""

import functools
import math
from collections.abc import Callable, Collection, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, PRNGKeyArray

from train.devices.accumulate import accumulate, accumulate_apart, scatter_by_row
from train.optimizer import make_optimizer
from train.recipe.schema import Recipe
from train.tasks.base import Measured, Task
from transformer.config import Config, uses_scan
from transformer.devices import chip_of_mesh
from transformer.errors import UserError
from transformer.parts import Params, Spec, Weight
from transformer.runtime import quick_options, step_options
from transformer.sharding import spec_shardings, state_shardings
from transformer.storage.placing import int8_targets, targets
from transformer.trees import flatten, unflatten
from transformer.weights import int8, lora
from transformer.weights.init import init_from_spec
from transformer.weights.layers import unstack_params
from transformer.weights.spec import count_params, model_spec

State = dict[str, Any]  # weights (those that train), optimizer, step, skipped, streak, and any ema of the weights
Merge = Callable[[Params, Params, float], Params]  # joins frozen weights and adapters, at a scale
MAX_STREAK = 10  # non-finite steps in a row that end a run
MODEL_ENTRIES = ("embed", "blocks", "final_norm", "head")  # of params, in one model or another


class StepFunctions:
    """`init`, `step` and `score`, compiled for a mesh.

    The state's weights are the model's and the task's extra ones, and `frozen` is None. With LoRA they are the
    adapters, a task's head and the extra ones, and `frozen` is the rest of the model's. Without LoRA, a task
    that needs a reference has a copy of the initial model as `frozen`. The frozen weights that a task brings, such as a
    teacher, stand in `frozen` under their own names.
    """

    def __init__(
        self,
        recipe: Recipe,
        config: Config,
        mesh: Mesh,
        task: Task,
        optimizer: optax.GradientTransformation | None = None,
        cpu_library: str | None = None,
    ) -> None:
        self.config, self.mesh, self.task = config, mesh, task
        self.extra_spec = _extra_spec(task, config)
        own_spec = lora.lora_spec(config, recipe.lora_rank) if recipe.lora_rank else model_spec(config)
        self.spec = own_spec | self.extra_spec
        self.has_lora = recipe.lora_rank > 0
        self.lora_scale = recipe.lora_alpha / max(1, recipe.lora_rank)
        self.ema_decay = recipe.ema_decay
        self.own_optimizer = optimizer is not None
        self.optimizer = optimizer or make_optimizer(recipe.optimizer, recipe.steps, self.spec, mesh)
        self.replicated = NamedSharding(mesh, PartitionSpec())
        self.seed = np.array([0, recipe.seed], np.uint32)  # an argument, so that all seeds share their programs

        shapes = jax.eval_shape(self._init, self.seed, {})
        shardings = state_shardings(shapes, shapes["weights"], spec_shardings(self.spec, mesh), mesh)
        self.abstract = jax.tree.map(lambda x, s: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=s), shapes, shardings)
        has_frozen = self.has_lora or task.needs_reference
        self.abstract_initial = targets(lora.frozen_spec(config), "float32", mesh) if has_frozen else None
        self.is_int8 = recipe.quantize == "int8"
        if self.is_int8:
            self.abstract_initial = int8_targets(lora.frozen_spec(config), config, "float32", mesh)
        self.abstract_given = task.frozen_weights(config, mesh)
        _require_free_names(
            self.abstract_given, [*self.extra_spec, *["reference"] * task.needs_reference], config, "frozen weights"
        )
        self.abstract_frozen = (self.abstract_initial or {}) | self.abstract_given or None
        self.chip = chip_of_mesh(mesh)
        options, once = _compiler_options(mesh, count_params(config), cpu_library)
        jit = functools.partial(jax.jit, compiler_options=options)
        init = jax.jit(self._init, out_shardings=shardings, donate_argnums=1, compiler_options=once)
        self.init = functools.partial(init, self.seed)
        self.step = jit(self.train_step, donate_argnums=0, out_shardings=(shardings, self.replicated))
        self.validate = jit(self.validation_outputs, out_shardings=self.replicated)

    def start(self, pretrained: Params, extra: Params) -> tuple[State, Params | None]:
        """The first state, and the model's frozen weights. What trains, and is not among these values, is drawn."""
        if self.abstract_initial is None:
            return self.init(pretrained | extra), None
        frozen = {name: pretrained[name] for name in self.abstract_initial}
        if not self.has_lora:
            return self.init(jax.tree.map(jnp.copy, pretrained) | extra), frozen  # `init` uses up what it is given
        head = {name: entry for name, entry in pretrained.items() if name not in frozen}
        return self.init(head | extra), frozen

    def _init(self, seed: Array, given: Params) -> State:
        """The weights that are not `given` are drawn."""
        known = flatten(given)
        missing = unflatten({path: weight for path, weight in flatten(self.spec).items() if path not in known})
        drawn = init_from_spec(_key_of(seed), missing, self.config)
        weights = unflatten(known | flatten(drawn))
        counters = {name: jnp.zeros((), jnp.int32) for name in ("step", "skipped", "streak")}
        # Weak types would change after one step, and compile it again.
        moments = jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x)), self.optimizer.init(weights))
        return {"weights": weights, "optimizer": moments, **counters} | ({"ema": weights} if self.ema_decay else {})

    def train_step(
        self, state: State, frozen: Params | None, batch: Any, seed: Array, live: Array
    ) -> tuple[State, dict[str, Any]]:
        """One update. If it is not finite, only the counters change. If it is not `live`, nothing does."""
        key = jax.random.fold_in(_key_of(seed), state["step"])
        (loss, metrics), grads = self.gradient(state["weights"], frozen, batch, key)
        with jax.named_scope("optimizer"):
            return self._update(state, loss, metrics, grads, live)

    def _update(
        self, state: State, loss: Array, metrics: dict[str, Any], grads: Params, live: Array
    ) -> tuple[State, dict[str, Any]]:
        with jax.default_matmul_precision("highest" if self.config.dtype == "float32" else "default"):
            updates, moments = self.optimizer.update(grads, state["optimizer"], state["weights"])
        norm = optax.tree.norm(grads)
        finite = jnp.isfinite(loss + norm + (optax.tree.norm(updates) if self.own_optimizer else 0))
        # A full streak is final, so that the run stops in the same state whenever the host notices.
        good = live & finite & (state["streak"] < MAX_STREAK)
        new = {"weights": optax.apply_updates(state["weights"], updates), "optimizer": moments}
        if self.ema_decay:
            new["ema"] = optax.incremental_update(new["weights"], state["ema"], self._ema_rate(state))
        old = {name: state[name] for name in new}
        kept = jax.tree.map(lambda a, b: jnp.where(good, a, b).astype(b.dtype), new, old)
        counters = {"skipped": state["skipped"] + (live & ~good), "streak": jnp.where(good, 0, state["streak"] + live)}
        measured = {"loss": loss, "metrics": metrics, "grad_norm": norm, "finite": finite, **counters}
        return kept | counters | {"step": state["step"] + live}, measured

    def _ema_rate(self, state: State) -> Array:
        """As in Adam's bias correction, the average is of the updated weights alone, and not of the initial ones."""
        updates = state["step"] - state["skipped"] + 1
        return (1 - self.ema_decay) / -jnp.expm1(updates * math.log(self.ema_decay))

    def gradient(
        self, weights: Params, frozen: Params | None, batch: Any, key: PRNGKeyArray
    ) -> tuple[Measured, Params]:
        """The loss, metrics and gradient of a whole [micro-batches, rows, ...] batch."""
        by_row = self.task.is_by_row(self.config)
        accumulates = len(jax.tree.leaves(batch)[0]) > 1
        accelerated = self.chip.platform != "cpu"
        # Summed layer by layer, each gradient is added where it is made, and all layers share their compiled code.
        by_layer = by_row and accelerated and not self.has_lora and not uses_scan(self.config)
        if by_layer:
            weights = unstack_params(weights)
        # With other axes too, shard_map would be partly automatic, and that can crash the TPU compiler.
        only_data = self.mesh.shape["data"] == self.mesh.size > 1
        if by_row and only_data and (accumulates or accelerated):
            measured, grads = accumulate_apart(self.loss, self._count, weights, frozen, batch, key, self.mesh)
        else:
            measured, grads = accumulate(self.loss, self._share, weights, frozen, batch, key)
        if by_layer:
            grads = _restacked(grads)
        if self.chip.platform == "tpu":
            grads = jax.tree.map(scatter_by_row, grads, spec_shardings(self.spec, self.mesh))
        return measured, grads

    def loss(self, weights: Params, frozen: Params | None, micro: Any, key: Any) -> Measured:
        return _in_float32(self.task.loss(self._params(weights, frozen), micro, self.config, key))

    def _count(self, micro: Any) -> Array:
        count = self.task.count(micro)
        return jnp.float32(len(jax.tree.leaves(micro)[0])) if count is None else count

    def _share(self, micro: Any) -> Array:
        count = self.task.count(micro)
        return jnp.float32(1) if count is None else count  # whole micro-batches have equally many rows

    def validation_outputs(self, weights: Params, frozen: Params | None, batch: Any) -> Any:
        """The task's outputs for one [1, rows, ...] batch."""
        return self.task.outputs(self._params(weights, frozen), jax.tree.map(lambda x: x[0], batch), self.config)

    def split(self, weights: Params) -> tuple[Params, Params]:
        """The model's weights or its adapters, and the extra weights."""
        extra = {name: weights[name] for name in self.extra_spec}
        return {name: entry for name, entry in weights.items() if name not in extra}, extra

    def initial_weights(self, frozen: Params | None) -> Params | None:
        """The model's own among the frozen weights. A run stores only these."""
        if frozen is None or self.abstract_initial is None:
            return None
        return {name: frozen[name] for name in self.abstract_initial}

    def _params(self, weights: Params, frozen: Params | None) -> Params:
        """What a task's functions are given."""
        given = {name: entry for name, entry in (frozen or {}).items() if name in self.abstract_given}
        if (initial := self.initial_weights(frozen)) is None:
            return weights | given
        own, extra = self.split(weights)
        initial = int8.for_training(initial)
        params = lora.attach(initial, own, self.lora_scale) if self.has_lora else own
        reference = {"reference": initial} if self.task.needs_reference else {}
        return params | extra | reference | given

    def merged(self, weights: Params, frozen: Params | None, merge: Merge = lora.merge) -> tuple[Params, Params]:
        """The model's weights with any adapters, and the extra weights. Adapters over int8 weights stay apart."""
        own, extra = self.split(weights)
        if not self.has_lora or (initial := self.initial_weights(frozen)) is None:
            return own, extra
        join = lora.attach if self.is_int8 else merge
        return join(initial, own, self.lora_scale), extra


def _compiler_options(mesh: Mesh, parameters: int, cpu_library: str | None) -> tuple[dict[str, Any], dict[str, Any]]:
    """For the step and validation, and for what runs once."""
    platform = mesh.devices.flat[0].platform
    usual = step_options(platform, mesh.size, cpu_library)
    # At level 1, LLVM needs under half the time for the same random weights. A step's sums would round differently.
    less_work = {"xla_backend_optimization_level": 1} if platform == "cpu" else {}
    return usual | quick_options(platform, parameters, 1), usual | less_work | quick_options(platform, parameters, 0)


def _restacked(tree: Params) -> Params:
    """Each list of layers as one tree with a layer axis."""

    def stack(entry: Any) -> Any:
        return jax.tree.map(lambda *layers: jnp.stack(layers), *entry) if isinstance(entry, list) else entry

    return jax.tree.map(stack, tree, is_leaf=lambda entry: isinstance(entry, list))


def _key_of(seed: Array) -> PRNGKeyArray:
    return jax.random.wrap_key_data(seed, impl="threefry2x32")


def _in_float32(measured: Measured) -> Measured:
    return jax.tree.map(lambda x: jnp.asarray(x).astype(jnp.float32), measured)


def _require_free_names(names: Iterable[str], taken: Collection[str], config: Config, what: str) -> None:
    for name in names:
        if name in MODEL_ENTRIES or name in model_spec(config) or name in taken:
            raise UserError(
                f"params already keeps other weights under {name!r}. Give the {what} another name, "
                'as in {"mine": weights}.'
            )


def _extra_spec(task: Task, config: Config) -> Spec:
    spec = task.extra_weights(config)
    _require_free_names(spec, (), config, "extra weight")

    def with_axes(weight: Weight) -> Weight:
        """As in a part, an unnamed weight is sharded along its first axis of the model's width."""
        if weight.axes is not None or config.d_model not in weight.shape:
            return weight
        first = weight.shape.index(config.d_model)
        return Weight(
            weight.shape, tuple("embed" if i == first else None for i in range(len(weight.shape))), weight.init
        )

    return jax.tree.map(with_axes, spec)
