"""The training state and the compiled programs that make, advance and score it."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, PRNGKeyArray

from train.devices.accumulate import accumulate, accumulate_apart, batch_weight, scatter_by_row
from train.optimizer import make_optimizer
from train.recipe.schema import Recipe
from transformer.config import Config, uses_scan
from transformer.devices import chip_of_mesh
from transformer.errors import UserError
from transformer.functional.losses import language_model_loss
from transformer.parts import Params
from transformer.runtime import quick_options, step_options
from transformer.sharding import spec_shardings, state_shardings
from transformer.storage.stored import targets
from transformer.weights import lora
from transformer.weights.init import init_from_spec
from transformer.weights.layers import unstack_params
from transformer.weights.spec import count_params, model_spec

Loss = Callable[[Params, Any, Config, PRNGKeyArray | None], Array]
State = dict[str, Any]  # weights (those that train), optimizer, step, skipped, streak
MAX_STREAK = 10  # non-finite steps in a row that end a run


class Program:
    """With LoRA the state's weights are the adapters, and `frozen` is the model. Otherwise `frozen` is None."""

    def __init__(
        self,
        recipe: Recipe,
        config: Config,
        mesh: Mesh,
        loss: Loss | None = None,
        optimizer: optax.GradientTransformation | None = None,
    ) -> None:
        self.recipe, self.config, self.mesh = recipe, config, mesh
        self.loss = loss or language_model_loss
        self.spec = lora.lora_spec(config, recipe.lora_rank) if recipe.lora_rank else model_spec(config)
        self.lora_scale = recipe.lora_alpha / max(1, recipe.lora_rank)
        self.own_optimizer = optimizer is not None
        self.optimizer = optimizer or make_optimizer(recipe.optimizer, recipe.steps, self.spec, mesh)
        self.replicated = NamedSharding(mesh, PartitionSpec())
        self.seed = np.array([0, recipe.seed], np.uint32)  # an argument, so that all seeds share their programs

        shapes = jax.eval_shape(self._init, self.seed, None)
        shardings = state_shardings(shapes, shapes["weights"], spec_shardings(self.spec, mesh), mesh)
        self.abstract = jax.tree.map(lambda x, s: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=s), shapes, shardings)
        self.abstract_frozen = targets(model_spec(config), "float32", mesh) if recipe.lora_rank else None
        self.chip = chip_of_mesh(mesh)
        platform = mesh.devices.flat[0].platform
        options = step_options(platform, mesh.size) | quick_options(platform, count_params(config), 1)
        jit = functools.partial(jax.jit, compiler_options=options)
        self.init = functools.partial(jit(self._init, out_shardings=shardings, donate_argnums=1), self.seed)
        self.step = jit(self.train_step, donate_argnums=0, out_shardings=(shardings, self.replicated))
        self.score = jit(self.score_batch, out_shardings=self.replicated)

    def _init(self, seed: Array, weights: Params | None) -> State:
        if weights is None:
            weights = init_from_spec(jax.random.wrap_key_data(seed, impl="threefry2x32"), self.spec, self.config)
        counters = {name: jnp.zeros((), jnp.int32) for name in ("step", "skipped", "streak")}
        # Weak types would change after one step, and compile it again.
        moments = jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x)), self.optimizer.init(weights))
        return {"weights": weights, "optimizer": moments, **counters}

    def _mean_loss(self, weights: Params, frozen: Params | None, batch: Any, key: Any, loss: Loss) -> Array:
        params = weights if frozen is None else lora.attach(frozen, weights, self.lora_scale)
        value = loss(params, batch, self.config, key)
        if getattr(value, "shape", None) != ():
            raise UserError(f"The loss must return one number, got {jax.tree.map(jnp.shape, value)}. Take the mean.")
        return value.astype(jnp.float32)

    def gradient(self, weights: Params, frozen: Params | None, batch: Any, key: PRNGKeyArray) -> tuple[Array, Params]:
        """The loss and gradient of a whole [micro-batches, rows, ...] batch."""
        loss = functools.partial(self._mean_loss, loss=self.loss)
        # A user's loss or part may mix rows, as a contrastive loss or a router does, so it sees them all.
        config = self.config
        by_row = self.loss is language_model_loss and config.attention_part is None and config.feed_forward_part is None
        accumulates = len(jax.tree.leaves(batch)[0]) > 1
        accelerated = self.chip.platform != "cpu"
        # Summed layer by layer, each gradient is added where it is made, and all layers share their compiled code.
        by_layer = by_row and accelerated and frozen is None and not uses_scan(config)
        if by_layer:
            weights = unstack_params(weights)
        # With other axes too, shard_map would be partly automatic, and that can crash the TPU compiler.
        only_data = self.mesh.shape["data"] == self.mesh.size > 1
        if by_row and only_data and (accumulates or accelerated):
            value, grads = accumulate_apart(loss, weights, frozen, batch, key, self.mesh)
        else:
            value, grads = accumulate(loss, weights, frozen, batch, key)
        if by_layer:
            grads["blocks"] = jax.tree.map(lambda *layers: jnp.stack(layers), *grads["blocks"])
        if self.chip.platform == "tpu":
            grads = jax.tree.map(scatter_by_row, grads, spec_shardings(self.spec, self.mesh))
        return value, grads

    def train_step(
        self, state: State, frozen: Params | None, batch: Any, seed: Array, live: Array
    ) -> tuple[State, dict[str, Array]]:
        """One update. If it is not finite, only the counters change. If it is not `live`, nothing does."""
        key = jax.random.fold_in(jax.random.wrap_key_data(seed, impl="threefry2x32"), state["step"])
        loss, grads = self.gradient(state["weights"], frozen, batch, key)
        with jax.default_matmul_precision("highest" if self.config.dtype == "float32" else "default"):
            updates, moments = self.optimizer.update(grads, state["optimizer"], state["weights"])
        norm = optax.tree.norm(grads)
        finite = jnp.isfinite(loss + norm + (optax.tree.norm(updates) if self.own_optimizer else 0))
        # A full streak is final, so that the run stops in the same state whenever the host notices.
        good = live & finite & (state["streak"] < MAX_STREAK)
        new = {"weights": optax.apply_updates(state["weights"], updates), "optimizer": moments}
        kept = jax.tree.map(
            lambda a, b: jnp.where(good, a, b).astype(b.dtype), new, {name: state[name] for name in new}
        )
        counters = {"skipped": state["skipped"] + (live & ~good), "streak": jnp.where(good, 0, state["streak"] + live)}
        return kept | counters | {"step": state["step"] + live}, {
            "loss": loss,
            "grad_norm": norm,
            "finite": finite,
            **counters,
        }

    def score_batch(self, weights: Params, frozen: Params | None, batch: Any) -> Array:
        """The summed language-model loss of one micro-batch, without dropout, and its counted targets."""
        micro = jax.tree.map(lambda x: x[0], batch)
        mean = self._mean_loss(weights, frozen, micro, None, language_model_loss)
        return jnp.stack([mean, jnp.float32(1)]) * batch_weight(micro)

    def params(self, state: State, frozen: Params | None) -> Params:
        return state["weights"] if frozen is None else lora.merge(frozen, state["weights"], self.lora_scale)
