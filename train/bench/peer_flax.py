"""The plain Flax peer: linen's own layers, one jitted step, and JAX's default settings."""

import functools
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import numpy as np
import optax

from train.bench import shapes
from train.bench.worker import Workload, repeated
from transformer.config import Config
from transformer.trees import unflatten


class _Model(nn.Module):
    config: Config

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        c = self.config
        norm = functools.partial(nn.LayerNorm, epsilon=c.norm_eps, use_bias=False)
        dense = functools.partial(nn.Dense, use_bias=False)
        table = nn.Embed(c.vocab_size or 0, c.d_model, name="tokens")
        x = table(tokens) + nn.Embed(c.max_len, c.d_model, name="positions").embedding[None]
        for i in range(c.num_layers):
            attention = nn.MultiHeadDotProductAttention(c.num_heads, use_bias=False, name=f"attn{i}")
            x += attention(norm(name=f"attn_norm{i}")(x), mask=nn.make_causal_mask(tokens))
            hidden = dense(c.ff_size, name=f"up{i}")(norm(name=f"mlp_norm{i}")(x))
            x += dense(c.d_model, name=f"down{i}")(nn.gelu(hidden, approximate=False))
        return table.attend(norm(name="final_norm")(x))


def _params(ours: dict[str, np.ndarray], c: Config) -> Any:
    flat = {f"{name}/embedding": ours[f"embed/{name}"] for name in ("tokens", "positions")}
    flat["final_norm/scale"] = ours["final_norm/scale"]
    for i in range(c.num_layers):
        for name in ("query", "key", "value"):
            flat[f"attn{i}/{name}/kernel"] = ours[f"blocks/attn/{name[0]}/kernel"][i].reshape(
                c.d_model, c.num_heads, -1
            )
        flat[f"attn{i}/out/kernel"] = ours["blocks/attn/out/kernel"][i].reshape(c.num_heads, -1, c.d_model)
        flat |= {f"{name}{i}/kernel": ours[f"blocks/mlp/{name}/kernel"][i] for name in ("up", "down")}
        flat |= {f"{name}{i}/scale": ours[f"blocks/{name}/scale"][i] for name in ("attn_norm", "mlp_norm")}
    return jax.device_put(unflatten(flat))


def train(shape: str, folder: str) -> Workload:
    recipe, start = shapes.shape_recipe(shape), dict(np.load(Path(folder, "start.npz")))
    model, settings, params = _Model(recipe.model), recipe.optimizer, _params(start, recipe.model)
    decays = jax.tree.map(lambda x: x.ndim >= 2, params)
    adamw = optax.adamw(
        settings.learning_rate, settings.beta1, settings.beta2, weight_decay=settings.weight_decay, mask=decays
    )
    optimizer = optax.chain(optax.clip_by_global_norm(settings.clip), adamw)
    state, batch = (params, optimizer.init(params)), jax.device_put((start["tokens"], start["targets"]))

    def loss_of(params: Any, tokens: jax.Array, targets: jax.Array) -> jax.Array:
        logits: Any = model.apply({"params": params}, tokens)
        return optax.softmax_cross_entropy_with_integer_labels(logits, targets).mean()

    @functools.partial(jax.jit, donate_argnums=0)
    def update(state: Any, batch: Any) -> Any:
        loss, grads = jax.value_and_grad(loss_of)(state[0], *batch)
        updates, moments = optimizer.update(grads, state[1], state[0])
        return (optax.apply_updates(state[0], updates), moments), loss

    def step() -> jax.Array:
        nonlocal state
        state, loss = update(state, batch)
        return loss

    return Workload(repeated(step, float), [float(step()) for _ in range(shapes.CHECKED_STEPS)])
