"""Low-rank adapters (Hu et al., 2021) on the blocks' linear layers: kernel + scale * a @ b.

A task's head has nothing to adapt, so it trains in full, and is kept with the adapters.
"""

import functools

import jax
from jaxtyping import Array, Float, PRNGKeyArray

from transformer.config import Config
from transformer.parts import Params, Spec, Weight
from transformer.trees import flatten, unflatten
from transformer.weights.init import normal
from transformer.weights.spec import is_stacked, model_spec
from transformer.weights.typed import LowRank, as_arrays


def _by_fan_in(key: PRNGKeyArray, shape: tuple[int, ...]) -> Array:
    return normal(key, shape) / shape[0] ** 0.5


def frozen_spec(config: Config) -> Spec:
    """The weights that do not train."""
    spec = model_spec(config)
    if config.has_task_head:
        del spec["head"]
    return spec


def lora_spec(config: Config, rank: int) -> Spec:
    """A pair of factors beside each kernel. `b` starts at zero, so they start as no change."""
    spec = {}
    for path, weight in flatten(model_spec(config)).items():
        if path.endswith("/kernel") and is_stacked(weight) and len(weight.shape) == 3:
            depth, rows, columns = weight.shape
            _, down, across = weight.axes
            base = path.removesuffix("kernel")
            spec[base + "lora/a"] = Weight((depth, rows, rank), ("layers", down, None), _by_fan_in)
            spec[base + "lora/b"] = Weight((depth, rank, columns), ("layers", None, across), "zeros")
    frozen = frozen_spec(config)
    return unflatten(spec) | {name: entry for name, entry in model_spec(config).items() if name not in frozen}


def factors_by_kernel(adapters: Params) -> dict[str, tuple[Array, Array]]:
    """The path of each adapted kernel, with its two factors."""
    factors = flatten(adapters)
    bases = [path.removesuffix("lora/a") for path in factors if path.endswith("/lora/a")]
    return {base + "kernel": (factors[base + "lora/a"], factors[base + "lora/b"]) for base in bases}


def attach(params: Params, adapters: Params, scale: float) -> Params:
    """The weights with each adapted kernel as a `LowRank`, for training."""
    weights = flatten(params)
    for path, (a, b) in factors_by_kernel(adapters).items():
        weights[path] = LowRank(weights[path], a, b * scale)
    whole = {path: weight for path, weight in flatten(adapters).items() if not path.endswith(("/lora/a", "/lora/b"))}
    return unflatten(weights | whole)


def merge(params: Params, adapters: Params, scale: float) -> Params:
    """Plain weights that compute what `attach` does."""
    return as_arrays(attach(params, adapters, scale))


def merge_in_place(params: Params, adapters: Params, scale: float) -> Params:
    """`merge` with no second copy of the model. It uses up the adapted kernels of `params`."""
    weights = flatten(attach(params, adapters, scale))
    for path, weight in weights.items():
        if isinstance(weight, LowRank):
            weights[path] = add_in_place(weight.base, weight.a, weight.b, 1.0).block_until_ready()
    return unflatten(weights)


def add_in_place(
    kernel: Float[Array, "L I O"], a: Float[Array, "L I R"], b: Float[Array, "L R O"], scale: float
) -> Float[Array, "L I O"]:
    """kernel + scale * a @ b, in the kernel's own memory."""
    return compiled_addition(kernel.sharding)(kernel, a, b, scale)


@functools.cache
def compiled_addition(sharding: jax.sharding.Sharding) -> jax.stages.Wrapped:
    return jax.jit(_add_by_layer, donate_argnums=0, out_shardings=sharding)


def _add_by_layer(kernel: Array, a: Array, b: Array, scale: Array) -> Array:
    """The product of all layers at once would be as large as the kernel."""

    def add(layer: Array, kernel: Array) -> Array:
        merged = LowRank(kernel[layer], a[layer], b[layer] * scale).as_array()
        return jax.lax.dynamic_update_index_in_dim(kernel, merged, layer, 0)

    return jax.lax.fori_loop(0, len(kernel), add, kernel)


def detach(params: Params, config: Config) -> tuple[Params, Params, int] | None:
    """What `attach` was given, with a scale of 1, and the rank. None if there is no adapter."""
    weights, factors = flatten(params), {}
    for path, weight in weights.items():
        if isinstance(weight, LowRank):
            base, rank = path.removesuffix("kernel"), weight.a.shape[-1]
            weights[path], factors[base + "lora/a"], factors[base + "lora/b"] = weight.base, weight.a, weight.b
    if not factors:
        return None
    frozen = unflatten(weights)
    head = {name: frozen.pop(name) for name in frozen.keys() - frozen_spec(config).keys()}
    return frozen, unflatten(factors) | head, rank
