"""The training state and the compiled programs that make, advance and score it."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, PRNGKeyArray

from train.optimizer import make_optimizer
from train.recipe import Recipe
from transformer import lora
from transformer.config import Config
from transformer.errors import UserError
from transformer.formats.stored import targets
from transformer.functional.losses import counted_targets, language_model_loss
from transformer.params import count_params, init_from_spec, model_spec
from transformer.parts import Params
from transformer.runtime import batch_options, quick_options
from transformer.sharding import platform_of, spec_shardings, state_shardings

Loss = Callable[[Params, Any, Config, PRNGKeyArray | None], Array]
State = dict[str, Any]  # weights (those that train), optimizer, step, skipped, streak
MAX_STREAK = 10  # non-finite steps in a row that end a run


def batch_weight(batch: Any) -> Array:
    """What a micro-batch's mean loss is a mean of: its counted targets if it has them, and else itself."""
    targets = batch.get("targets") if isinstance(batch, Mapping) else None
    if targets is None or targets.ndim != 2 or not jnp.issubdtype(targets.dtype, jnp.integer):
        return jnp.float32(1)
    masked = np.shape(batch.get("mask")) == targets.shape
    return ((counted_targets(batch) if masked else targets) >= 0).sum().astype(jnp.float32)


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
        platform, parameters = platform_of(mesh), count_params(config)
        jit = functools.partial(
            jax.jit, compiler_options=batch_options(platform) | quick_options(platform, parameters, 1)
        )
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
        one = jax.value_and_grad(functools.partial(self._mean_loss, loss=self.loss))
        count = len(jax.tree.leaves(batch)[0])
        if count == 1:
            return one(weights, frozen, jax.tree.map(lambda x: x[0], batch), key)
        shares = jax.vmap(batch_weight)(batch)

        def add(total: Any, inputs: Any) -> tuple[Any, None]:
            micro, share, key = inputs
            return jax.tree.map(
                lambda t, x: t + jnp.where(share > 0, share * x, 0), total, one(weights, frozen, micro, key)
            ), None

        zero = jnp.float32(0), jax.tree.map(jnp.zeros_like, weights)
        return jax.lax.scan(add, zero, (batch, shares / jnp.maximum(shares.sum(), 1), jax.random.split(key, count)))[0]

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
