"""Block weights are stacked along a layer axis. These take them apart.

Layers whose weights differ cannot share a stack. Then "blocks" holds a group for each kind, named for its layers:
"layers_0-2_4-6" and "layers_3_7". So a tree says by itself where each layer is.
"""

import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from transformer.errors import UserError
from transformer.parts import Params

GROUP = re.compile(r"layers(?:_\d+(?:-\d+)?)+")


def group_name(layers: Sequence[int]) -> str:
    spans = []
    for _, neighbours in itertools.groupby(enumerate(layers), lambda pair: pair[1] - pair[0]):
        first, *others = (layer for _, layer in neighbours)
        spans.append(f"{first}-{others[-1]}" if others else str(first))
    return "_".join(["layers", *spans])


def group_layers(name: str) -> list[int]:
    """The inverse of `group_name`."""
    spans = [span.split("-") for span in name.split("_")[1:]]
    return [layer for span in spans for layer in range(int(span[0]), int(span[-1]) + 1)]


def is_grouped(blocks: Any) -> bool:
    return isinstance(blocks, Mapping) and bool(blocks) and all(GROUP.fullmatch(name) for name in blocks)


def without_group(path: str) -> str:
    """The path that a weight would have if all layers were alike, such as "blocks/attn/q/kernel"."""
    return re.sub(rf"(?<=blocks/){GROUP.pattern}/", "", path, count=1)


def stacks_of(blocks: Params) -> list[tuple[list[int], Params]]:
    """Each stack of weights, after the numbers of its layers."""
    if is_grouped(blocks):
        return [(group_layers(name), stack) for name, stack in blocks.items()]
    return [(list(range(jax.tree.leaves(blocks)[0].shape[0])), blocks)]


def layer_params(params: Params, index: int) -> Params:
    """Return the weights of the block at `index`, without the layer axis. A negative index counts from the end.

    Example:
        >>> import jax, numpy as np, transformer as tj
        >>> config = tj.Config(vocab_size=100, d_model=32, num_layers=2)
        >>> params = tj.init_params(jax.random.key(0), config)
        >>> tj.layer_params(params, 0)["attn"]["q"]["kernel"].shape
        (32, 32)
    """
    blocks = params["blocks"]
    is_list = isinstance(blocks, list | tuple)
    depth = len(blocks) if is_list else sum(len(layers) for layers, _ in stacks_of(blocks))
    if isinstance(index, int) and not -depth <= index < depth:
        raise UserError(f"There is no layer {index}: the model has {depth} layers, counted from 0.")
    if is_list:
        return blocks[index]
    if is_grouped(blocks):
        if isinstance(index, jax.core.Tracer):
            raise UserError("This model's layers have different weights, so a layer's index cannot be traced.")
        layer = int(index) + depth * (int(index) < 0)
        blocks, index = next((stack, layers.index(layer)) for layers, stack in stacks_of(blocks) if layer in layers)
    return jax.tree.map(lambda x: x[index], blocks)


def unstack_params(params: Params) -> Params:
    """Return the same weights with "blocks" as a list that has one dict for each layer.

    `forward` takes either form. In a decoding loop this one is faster, since no step must slice the stacked arrays.

    Example:
        >>> import jax, numpy as np, transformer as tj
        >>> config = tj.Config(vocab_size=100, d_model=32, num_layers=2)
        >>> params = tj.init_params(jax.random.key(0), config)
        >>> len(tj.unstack_params(params)["blocks"])
        2
    """
    if isinstance(params["blocks"], list | tuple):
        return params
    unstacked = {**params, "blocks": unstack(params["blocks"])}
    if "cross" in unstacked["blocks"][0] and "encoder" in params:
        unstacked["encoder"] = unstack_params(params["encoder"])
    return unstacked


def unstack(blocks: Params | Sequence[Params]) -> list[Params]:
    return list(blocks) if isinstance(blocks, Sequence) else in_layer_order(blocks, _split_stack)


def in_layer_order(blocks: Params, split: Callable[[Params], list[Params]]) -> list[Params]:
    """All the layers, given a function that splits one stack into its own."""
    if not is_grouped(blocks):
        return split(blocks)
    layers: dict[int, Params] = {}
    for name, stack in blocks.items():
        layers.update(zip(group_layers(name), split(stack), strict=True))
    return [layers[index] for index in range(len(layers))]


def _split_stack(stack: Params) -> list[Params]:
    leaves, structure = jax.tree.flatten(stack)
    layers = zip(*(jnp.unstack(leaf) for leaf in leaves), strict=True)
    return [jax.tree.unflatten(structure, layer) for layer in layers]
