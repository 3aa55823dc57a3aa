"""Weights laid out for decoding one token at a time."""

import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import ArrayLike, Float

from transformer.config import Config, uses_scan
from transformer.kernels.products import MOST_SLABS
from transformer.parts import Params
from transformer.plan import encoder_of
from transformer.trees import flatten, unflatten
from transformer.weights.layers import unstack, unstack_params
from transformer.weights.typed import PaddedTable, Transposed, TypedWeight


def _is_on_host(mesh: Mesh | None) -> bool:
    return mesh is None and jax.default_backend() == "cpu"


def decoding_config(config: Config, mesh: Mesh | None) -> Config:
    """XLA's CPU products of few rows are slower in bfloat16, so there the weights are widened for decoding."""
    return config.replace(dtype="float32") if _is_on_host(mesh) else config


def _on_host(weight: Any) -> np.ndarray:
    array = np.asarray(weight)
    return array.astype(np.float32) if array.dtype == jnp.bfloat16 else array


def decoding_params(params: Params, config: Config, mesh: Mesh | None) -> Params:
    """Per-layer weights, since slicing stacked ones would copy them for each token."""
    on_host = _is_on_host(mesh)
    own_parts = {"attn": config.attention_part, "mlp": config.feed_forward_part}
    layers: list[Params] = [{} for _ in range(config.num_layers)]
    for path, stacked in flatten(params["blocks"]).items():
        is_ours = own_parts.get(path.split("/")[0]) is None
        transpose = on_host and is_ours and path.endswith("/kernel") and not isinstance(stacked, TypedWeight)
        if not on_host:
            weights: list[Any] = unstack(stacked)
        else:  # NumPy does this without compiling
            host = jax.tree.map(_on_host, stacked)
            weights = [jax.tree.map(operator.itemgetter(index), host) for index in range(config.num_layers)]
        for layer, weight in zip(layers, weights, strict=True):
            layer[path] = jax.device_put(Transposed(np.ascontiguousarray(weight.T)) if transpose else weight)
    ready = {**params, "blocks": [unflatten(layer) for layer in layers]}
    if config.encoder_layers and not uses_scan(encoder_of(config)):
        ready["encoder"] = unstack_params(params["encoder"])
    owner = "embed" if config.tie_embeddings else "head"
    if on_host and not isinstance(params[owner]["tokens"], TypedWeight):
        ready[owner] = {**params[owner], "tokens": _in_slabs(params[owner]["tokens"])}
    return ready


def _in_slabs(table: Float[ArrayLike, "V D"]) -> PaddedTable:
    table = _on_host(table) if jnp.result_type(table) == jnp.bfloat16 else table
    size = np.shape(table)[0]
    spare = -size % MOST_SLABS
    return PaddedTable(jax.device_put(np.pad(table, ((0, spare), (0, 0))) if spare else table), size)
