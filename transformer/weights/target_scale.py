"""Moving a regression head's scale between its weights and its Config."""

import jax.numpy as jnp

from transformer.config import Config
from transformer.parts import Params
from transformer.weights.typed import as_arrays


def with_target_scale(params: Params, config: Config, mean: float, std: float) -> tuple[Params, Config]:
    """The same predictions, under another `target_mean` and `target_std`."""
    if config.head != "regression" or (config.target_mean, config.target_std) == (mean, std):
        return params, config
    shifts = {"kernel": 0.0, "bias": config.target_mean - mean}
    out = {
        name: ((weight.astype(jnp.float32) * config.target_std + shifts[name]) / std).astype(weight.dtype)
        for name, weight in as_arrays(params["head"]["out"]).items()
    }
    return params | {"head": params["head"] | {"out": out}}, config.replace(target_mean=mean, target_std=std)
