"""A mixture of experts: each token goes through the few feed-forward networks that a router picks for it."""

import functools
from collections.abc import Callable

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
    gates, chosen = route(router_logits(params["router"], x, call), config, call)
    return run_experts(params["experts"], x, chosen, gates, config, call)


def route(logits: Float[Array, "B T E"], config: Config, call: Call) -> tuple[Array, Int[Array, "B T k"]]:
    """Route by softmax and top-k, from [B,T,E] logits, and add the load-balancing loss to `call`.

    It returns the weights and the indices of each token's experts, both [B,T,k], for `run_experts`.
    """
    probs = jax.nn.softmax(logits)
    gates, chosen = top_k(probs, config.experts_per_token)
    if config.normalize_gates:
        gates /= gates.sum(-1, keepdims=True)
    add_balance_loss(probs, chosen, config, call)
    return gates, chosen


def router_logits(
    router: Float[Array, "D E"], x: Hidden, call: Call, bias: Float[Array, " E"] | None = None
) -> Float[Array, "B T E"]:
    """Score x [B,T,D] with a [D,E] router and an optional [E] bias. The float32 [B,T,E] result is the site "router"."""
    logits = matmul(clear_padding(x, call.real).astype(jnp.float32), router)
    return call.tap("router", logits if bias is None else logits + bias[None, None])


def add_balance_loss(probs: Float[Array, "B T E"], chosen: Int[Array, "B T k"], config: Config, call: Call) -> None:
    """Add this layer's share of the load-balancing loss to `call`, weighted by the Config's `balance_weight`.

    `probs` are [B,T,E] probabilities that sum to 1 for each token, and `chosen` the [B,T,k] indices of its experts.
    """
    layers = max(config.num_layers - call.shared.dense_layers, 1)  # so the total is a mean over those with experts
    call.add_loss("balance", config.balance_weight / layers * imbalance(probs, chosen, call.real))


def run_experts(
    params: Params,
    x: Hidden,
    chosen: Int[Array, "B T k"],
    gates: Float[Array, "B T k"],
    config: Config,
    call: Call,
    activate: Callable[..., Array] | None = None,
) -> Hidden:
    """Send each token of x [B,T,D] through its experts, and return the weighted sum of their outputs, [B,T,D].

    `chosen` holds the indices of each token's experts, which must differ, and `gates` their weights. Both are [B,T,k].
    `params` has "up", "down" and perhaps "gate", as [E,in,out], and any of "up_bias", "gate_bias" and "down_bias",
    as [E,out]. `activate(up, gate)` gives the hidden units, in place of the Config's activation.
    """
    chosen = _without_padding(chosen, call.real)
    # A bias is a matrix of one row, so that it follows its expert wherever that goes.
    weights = {name: w[:, None] if name.endswith("_bias") else w for name, w in params.items() if name != "down_bias"}
    network = functools.partial(expert_network, activate or functools.partial(_usual_units, config))
    y = dispatch(network, weights, x, chosen, gates)
    if "down_bias" in params:  # added once, however a mesh splits the units
        shares = (jax.nn.one_hot(chosen, len(params["down_bias"])) * gates[..., None]).sum(-2)
        y += matmul(shares, params["down_bias"]).astype(y.dtype)
    return y


def _usual_units(config: Config, up: Array, gate: Array | None) -> Array:
    activate = ACTIVATIONS[config.activation]
    return activate(up) if gate is None else activate(gate) * up


def expert_network(
    activate: Callable[..., Array], weights: Params, x: Float[Array, "M D"], product: Product
) -> Float[Array, "M D"]:
    """The usual feed-forward network. `product` gives each row its own expert's matrix."""

    def project(name: str) -> Array:
        y = product(x, weights[name])
        return y + product(jnp.ones_like(x[:, :1]), weights[f"{name}_bias"]) if f"{name}_bias" in weights else y

    return product(activate(project("up"), project("gate") if "gate" in weights else None), weights["down"])


def _without_padding(chosen: Int[Array, "B T k"], real: Bool[Array, "B T"] | None) -> Int[Array, "B T k"]:
    return chosen if real is None else jnp.where(real[..., None], chosen, -1)


def imbalance(
    probs: Float[Array, "B T E"], chosen: Int[Array, "B T k"], real: Bool[Array, "B T"] | None
) -> Float[Array, ""]:
    """Compute the load-balancing loss of Fedus et al. (2022), which is k for an even load.

    It is E * sum(an expert's share of the tokens * its mean probability). `probs` are the [B,T,E] probabilities,
    `chosen` the [B,T,k] indices of each token's experts, and `real` a [B,T] padding mask or None.

    Example:
        >>> import numpy as np, transformer as tj
        >>> float(tj.ops.imbalance(np.full((1, 2, 2), 0.5), np.array([[[0], [1]]]), None))
        1.0
    """
    count = probs.shape[-1]
    tokens = probs.size / count if real is None else jnp.maximum(real.sum(), 1)
    load = jax.nn.one_hot(_without_padding(chosen, real), count).sum((0, 1, 2)) / tokens
    mean_probs = clear_padding(probs, real).sum((0, 1)) / tokens
    return count * (load * mean_probs).sum()


def top_k(scores: Float[Array, "*batch E"], count: int) -> tuple[Float[Array, "*batch k"], Int[Array, "*batch k"]]:
    """Return the `count` largest scores along the last axis, and their indices.

    It equals `jax.lax.top_k`, for which XLA would gather the whole batch on each device of a mesh.

    Example:
        >>> import numpy as np, transformer as tj
        >>> tj.ops.top_k(np.array([0.1, 0.7, 0.2]), 2)[1].tolist()
        [1, 2]
    """
    left, picks = scores, []
    for _ in range(count):
        picks.append(left.argmax(-1))
        left = jnp.where(jax.nn.one_hot(picks[-1], scores.shape[-1], dtype=bool), -jnp.inf, left)
    chosen = jnp.stack(picks, -1)
    return jnp.where(jax.nn.one_hot(chosen, scores.shape[-1], dtype=bool), scores[..., None, :], 0).sum(-1), chosen


EXPERTS = Part("experts", experts_spec, mixture, typed_weights=True)
