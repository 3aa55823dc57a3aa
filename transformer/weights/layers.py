"""Block weights are stacked along a layer axis. These take them apart."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from transformer.errors import UserError
from transformer.parts import Params


def layer_params(params: Params, index: int) -> Params:
    """The weights of one block."""
    blocks = params["blocks"]
    depth = len(blocks) if isinstance(blocks, list | tuple) else len(jax.tree.leaves(blocks)[0])
    if isinstance(index, int) and not -depth <= index < depth:
        raise UserError(f"There is no layer {index}: the model has {depth} layers, counted from 0.")
    return blocks[index] if isinstance(blocks, list | tuple) else jax.tree.map(lambda x: x[index], blocks)


def unstack_params(params: Params) -> Params:
    """The same weights with "blocks" as a list of layers, which saves copying them for each decoded token."""
    if isinstance(params["blocks"], list | tuple):
        return params
    unstacked = {**params, "blocks": unstack(params["blocks"])}
    if "cross" in params["blocks"] and "encoder" in params:
        unstacked["encoder"] = unstack_params(params["encoder"])
    return unstacked


def unstack(blocks: Params | Sequence[Params]) -> list[Params]:
    if isinstance(blocks, Sequence):
        return list(blocks)
    leaves, structure = jax.tree.flatten(blocks)
    layers = zip(*(jnp.unstack(leaf) for leaf in leaves), strict=True)
    return [jax.tree.unflatten(structure, layer) for layer in layers]
