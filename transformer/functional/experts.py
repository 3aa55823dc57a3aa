"""A mixture of experts: each token goes through the few feed-forward networks that a router picks for it."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from transformer.config import Config
from transformer.functional.call import Call
from transformer.functional.layers import ACTIVATIONS, Hidden
from transformer.functional.masks import clear_padding
from transformer.kernels.dispatch import Product, dispatch
from transformer.kernels.products import matmul
from transformer.parts import Params, Part
from transformer.weights.spec import experts_spec


def mixture(params: Params, x: Hidden, config: Config, call: Call) -> Hidden:
    logits = call.tap("router", matmul(clear_padding(x, call.real).astype(jnp.float32), params["router"]))
    chances = jax.nn.softmax(logits)
    gates, chosen = _likeliest(chances, config.experts_per_token)
    if config.normalize_gates:
        gates /= gates.sum(-1, keepdims=True)
    if call.real is not None:
        chosen = jnp.where(call.real[..., None], chosen, -1)
    call.add_loss("balance", config.balance_weight / config.num_layers * imbalance(chances, chosen, call.real))
    return dispatch(functools.partial(expert_network, config), params["experts"], x, chosen, gates)


def expert_network(config: Config, weights: Params, x: Float[Array, "M D"], product: Product) -> Float[Array, "M D"]:
    """The usual feed-forward network. `product` gives each row its own expert's matrix."""
    activate = ACTIVATIONS[config.activation]
    up = product(x, weights["up"])
    units = activate(product(x, weights["gate"])) * up if config.gated else activate(up)
    return product(units, weights["down"])


def imbalance(
    chances: Float[Array, "B T E"], chosen: Int[Array, "B T k"], real: Bool[Array, "B T"] | None
) -> Float[Array, ""]:
    """E * sum(an expert's share of the tokens * its mean chance), which is k for an even load (Fedus et al., 2022)."""
    count = chances.shape[-1]
    tokens = chances.size / count if real is None else jnp.maximum(real.sum(), 1)
    load = jax.nn.one_hot(chosen, count).sum((0, 1, 2)) / tokens
    mean_chance = clear_padding(chances, real).sum((0, 1)) / tokens
    return count * (load * mean_chance).sum()


def _likeliest(chances: Float[Array, "B T E"], count: int) -> tuple[Float[Array, "B T k"], Int[Array, "B T k"]]:
    """`jax.lax.top_k`, for which the partitioner would gather the whole batch on each device."""
    left, picks = chances, []
    for _ in range(count):
        picks.append(left.argmax(-1))
        left = jnp.where(jax.nn.one_hot(picks[-1], chances.shape[-1], dtype=bool), -1, left)
    chosen = jnp.stack(picks, -1)
    return (jax.nn.one_hot(chosen, chances.shape[-1]) * chances[..., None, :]).sum(-1), chosen


EXPERTS = Part("experts", experts_spec, mixture)
