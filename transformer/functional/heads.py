"""Heads: from final hidden states to float32 logits. `HEAD_SPECS` in weights/spec.py describes their weights."""

from collections.abc import Callable
from typing import Protocol

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from transformer.config import TASK_HEADS, Config
from transformer.functional.layers import ACTIVATIONS, Hidden, linear, norm
from transformer.kernels.products import spread
from transformer.kernels.tables import table_logits
from transformer.parts import Params


class Head(Protocol):
    """`params` is the whole model's, since a head may share the token table. Its own are `params["head"]`."""

    def __call__(self, params: Params, x: Float[Array, "*batch D"], config: Config) -> Float[Array, "*batch V"]: ...


def token_head(params: Params, x: Float[Array, "*batch D"], config: Config) -> Float[Array, "*batch V"]:
    """A token's logit is the product of x with that token's row."""
    owner = "embed" if config.tie_embeddings else "head"
    return table_logits(params[owner]["tokens"], x)


def biased_head(params: Params, x: Float[Array, "*batch D"], config: Config) -> Float[Array, "*batch V"]:
    return token_head(params, x, config) + spread(params["head"]["bias"], x)


def masked_token_head(params: Params, x: Float[Array, "*batch D"], config: Config) -> Float[Array, "*batch V"]:
    """BERT's: one more layer first, and a bias for each token."""
    head = params["head"]
    activate = ACTIVATIONS[config.activation]
    x = norm(head["norm"], activate(linear(head["transform"], x)), config)
    return biased_head(params, x, config)


def pool_tokens(hidden: Hidden, real: Bool[Array, "B T"] | None, pooling: str) -> Float[Array, "B D"]:
    """Each row's "first" or "last" real token, or their "mean". Padding may lie anywhere."""
    if real is None and pooling != "mean":
        return hidden[:, 0 if pooling == "first" else -1]
    real = jnp.ones((1, hidden.shape[1]), bool) if real is None else real
    if pooling == "mean":
        total = jnp.where(real[..., None], hidden, 0).sum(1, dtype=jnp.float32)
        return (total / jnp.maximum(real.sum(1, keepdims=True), 1)).astype(hidden.dtype)
    index = real.argmax(1) if pooling == "first" else jnp.where(real, jnp.arange(real.shape[1])[None], 0).max(1)
    return jnp.take_along_axis(hidden, index[:, None, None], 1)[:, 0]


def task_head(
    params: Params, x: Float[Array, "*batch D"], config: Config, drop: Callable[[Array], Array] = lambda x: x
) -> Float[Array, "*batch C"]:
    """A logit for each label, or for an answer's start and end. `x` is a token's state, or a text's pooled one."""
    head = params["head"]
    if config.head_layer == "tanh":
        x = jnp.tanh(linear(head["transform"], x))
    elif config.head_layer == "relu":
        x = jax.nn.relu(linear(head["transform"], x))
    elif config.head_layer == "norm":
        x = norm(head["norm"], ACTIVATIONS[config.activation](linear(head["transform"], x)), config)
    logits = linear(head["out"], drop(x).astype(jnp.float32))
    return logits * config.target_std + config.target_mean if config.head == "regression" else logits


HEADS: dict[str, Head] = {"linear": token_head, "biased": biased_head, "mlm": masked_token_head}
HEADS |= dict.fromkeys(TASK_HEADS, task_head)
