"""Low-rank adapters (Hu et al., 2021) on the blocks' linear layers: kernel + scale * a @ b."""

import jax.numpy as jnp

from transformer.config import Config
from transformer.parts import Params, Spec, Weight
from transformer.trees import flatten, unflatten
from transformer.weights.init import normal
from transformer.weights.spec import stack_spec


def lora_spec(config: Config, rank: int) -> Spec:
    """Adapters at the paths where `linear` looks for them. `b` starts at zero, so they start as no change."""
    spec = {}
    for path, weight in flatten(stack_spec(config)).items():
        if path.endswith("/kernel") and len(weight.shape) == 3:
            (depth, rows, columns), (_, down, across) = weight.shape, weight.axes
            base = path.removesuffix("kernel")
            spec[base + "lora/a"] = Weight(
                (depth, rows, rank), ("layers", down, None), lambda key, shape: normal(key, shape) / shape[0] ** 0.5
            )
            spec[base + "lora/b"] = Weight((depth, rank, columns), ("layers", None, across), "zeros")
    return unflatten(spec)


def attach(params: Params, adapters: Params, scale: float) -> Params:
    """The weights with their adapters beside them, for training."""
    scaled = {path: x * scale if path.endswith("/b") else x for path, x in flatten(adapters).items()}
    return unflatten(flatten(params) | scaled)


def merge(params: Params, adapters: Params, scale: float) -> Params:
    """Plain weights that compute what `attach` does."""
    flat = flatten(attach(params, adapters, scale))
    for base in [path.removesuffix("lora/a") for path in flat if path.endswith("/lora/a")]:
        flat[base + "kernel"] += jnp.matmul(flat.pop(base + "lora/a"), flat.pop(base + "lora/b"), precision="highest")
    return unflatten(flat)
