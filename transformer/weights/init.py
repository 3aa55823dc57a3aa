"""New weights."""

import functools
import math
import zlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from transformer.config import ROTARY, Config, idle_fields
from transformer.parts import Params, Spec, Weight
from transformer.settings import warn_idle
from transformer.trees import flatten, unflatten
from transformer.weights.spec import is_stacked, model_spec


def _map_spec(function: Callable[[str, Weight], Any], spec: Spec) -> Params:
    return unflatten({path: function(path, weight) for path, weight in flatten(spec).items()})


def normal(key: PRNGKeyArray, shape: tuple[int, ...]) -> Float[Array, "..."]:
    return jax.random.normal(key, shape, jnp.float32)


def _init_weight(key: PRNGKeyArray, weight: Weight, config: Config) -> Float[Array, "..."]:
    init, shape = weight.init, weight.shape
    if callable(init):
        if is_stacked(weight):
            return jax.vmap(lambda k: init(k, shape[1:]))(jax.random.split(key, shape[0]))
        return init(key, shape)
    if init == "ones":
        return jnp.ones(shape, jnp.float32)
    if init == "zeros" or (init == "residual" and config.residual_init == "zeros"):
        return jnp.zeros(shape, jnp.float32)
    std = config.init_std / math.sqrt(2 * config.num_layers) if init == "residual" else config.init_std
    return std * normal(key, shape)


def init_from_spec(key: PRNGKeyArray, spec: Spec, config: Config) -> Params:
    """Each leaf's key comes from its path, so a new option leaves the other weights as they were."""

    def init(path: str, weight: Weight) -> Array:
        return _init_weight(jax.random.fold_in(key, zlib.crc32(path.encode())), weight, config)

    return _map_spec(init, spec)


@functools.partial(jax.jit, static_argnames="config")
def init_params(key: PRNGKeyArray, config: Config) -> Params:
    """Make new float32 weights for `config`, from a random `key`.

    They are nested dicts of arrays. Those under "blocks" are stacked along a leading layer axis.

    Example:
        >>> import jax, numpy as np, transformer as tj
        >>> config = tj.Config(vocab_size=100, d_model=32, num_layers=2)
        >>> params = tj.init_params(jax.random.key(0), config)
        >>> params["blocks"]["mlp"]["up"]["kernel"].shape  # [layers, d_model, d_ff]
        (2, 32, 128)
    """
    # Only what differs from a default: equal Configs share this trace, whichever fields were given.
    changed = [name for name in ROTARY if getattr(config, name) != getattr(Config, name)]
    warn_idle({name: reason for name, reason in idle_fields(config).items() if name in changed})
    return init_from_spec(key, model_spec(config), config)
