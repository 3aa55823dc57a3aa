"""Weights laid out for decoding one token at a time, and the way back to the stacked ones."""

import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Float

from transformer.config import Config, uses_scan
from transformer.kernels.products import MOST_SLABS
from transformer.parts import Params
from transformer.plan import encoder_of
from transformer.trees import flatten
from transformer.weights.layers import in_layer_order
from transformer.weights.spec import may_be_typed
from transformer.weights.typed import PaddedTable, Transposed, TypedWeight

Layout = list[Any] | PaddedTable  # of one weight: its layers, or a token table in slabs


def is_on_cpu(mesh: Mesh | None) -> bool:
    return mesh is None and jax.default_backend() == "cpu"


def decoding_config(config: Config, mesh: Mesh | None) -> Config:
    """XLA's CPU products of few rows are slower in bfloat16, so there the weights are widened for decoding."""
    return config.replace(dtype="float32") if is_on_cpu(mesh) else config


def paths_to_lay_out(params: Params, config: Config, mesh: Mesh | None) -> list[str]:
    """Decoding needs per-layer weights, since slicing stacked ones would copy them for each token."""
    paths = list(flatten(params["blocks"], "blocks/"))
    if config.encoder_layers and not uses_scan(encoder_of(config)):
        paths += flatten(params["encoder"]["blocks"], "encoder/blocks/")
    owner = "embed" if config.tie_embeddings else "head"
    if is_on_cpu(mesh) and not isinstance(params[owner]["tokens"], TypedWeight):
        paths.append(f"{owner}/tokens")
    return paths


def layers_on_host(stacked: Any) -> list[Any]:
    """NumPy does this without compiling, and without copying a CPU's arrays."""
    host = jax.tree.map(np.asarray, stacked)
    return [jax.tree.map(operator.itemgetter(index), host) for index in range(stacked.shape[0])]


def layout_on_host(path: str, weight: Any, config: Config) -> Layout:
    """For one device."""
    if not is_on_cpu(None) or path.startswith("encoder/"):
        return layers_on_host(weight)
    weight = jax.tree.map(_widened, weight)
    if not path.startswith("blocks/"):
        return _in_slabs(weight)
    if path.endswith("/kernel") and may_be_typed(path, config) and not isinstance(weight, TypedWeight):
        return [Transposed(layer.T) for layer in weight]
    return layers_on_host(weight)


def _widened(weight: Any) -> np.ndarray:
    array = np.asarray(weight)
    return array.astype(np.float32) if array.dtype == jnp.bfloat16 else array


def _in_slabs(table: Float[np.ndarray, "V D"]) -> PaddedTable:
    spare = -len(table) % MOST_SLABS
    return PaddedTable(np.pad(table, ((0, spare), (0, 0))) if spare else table, len(table))


def restack(layout: Layout, like: Any, mesh: Mesh | None) -> Any:
    """The weight that was laid out, bit for bit. `like` has its ShapeDtypeStructs. Without a mesh it is on the host."""
    arrays = np if mesh is None else jnp
    if isinstance(layout, PaddedTable):
        return np.asarray(layout.rows)[: layout.size].astype(like.dtype, copy=False)
    layers = [np.asarray(layer.rows).T if isinstance(layer, Transposed) else layer for layer in layout]
    return jax.tree.map(lambda x, *parts: arrays.stack(parts).astype(x.dtype, copy=False), like, *layers)


def with_layouts(params: Params, layouts: dict[str, Layout], prefix: str = "") -> Params:
    """The tree with these weights in their layouts, and so with its "blocks" as a list of layers."""
    tree: Params = {}
    for name, entry in params.items():
        path = f"{prefix}{name}"
        is_above = any(laid.startswith(f"{path}/") for laid in layouts)
        tree[name] = with_layouts(entry, layouts, f"{path}/") if is_above else layouts.get(path, entry)
        if is_above and name == "blocks":
            tree[name] = in_layer_order(tree[name], _by_layer)
    return tree


def _by_layer(blocks: Params) -> list[Params]:
    weights, structure = jax.tree.flatten(blocks, is_leaf=lambda entry: isinstance(entry, list))
    return [jax.tree.unflatten(structure, layer) for layer in zip(*weights, strict=True)]


def replicas(params: Params, config: Config) -> list[Params]:
    """The weights on each CPU device, so that each core can run batches of its own. They all share one memory."""
    host = jax.tree.map(np.asarray, params)
    if not uses_scan(config):  # once, not for each batch
        stacks = ("blocks/", "encoder/blocks/") if config.encoder_layers else "blocks/"
        stacked = {path: weight for path, weight in flatten(host).items() if path.startswith(stacks)}
        host = with_layouts(host, {path: layers_on_host(weight) for path, weight in stacked.items()})
    return [jax.device_put(host, device) for device in jax.local_devices()]
