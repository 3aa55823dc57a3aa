"""Running all the blocks: as a Python loop, or as one scanned block."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from transformer.config import Config, uses_scan
from transformer.errors import UserError
from transformer.functional.block import Hidden, run_block
from transformer.functional.cache import LayerCache
from transformer.functional.call import Call, at_layer
from transformer.functional.layers import norm
from transformer.parts import Params
from transformer.weights.layers import unstack_params

Stored = tuple[LayerCache, ...] | None
Result = tuple[Hidden, Stored, dict[str, Array]]  # the stream, each layer's keys and values, and the captures
Chosen = dict[str, tuple[int, ...] | None]

# What the backward pass keeps from each block, besides its input.
REMAT_POLICIES = {
    "dots": jax.checkpoint_policies.save_from_both_policies(
        jax.checkpoint_policies.dots_with_no_batch_dims_saveable,
        jax.checkpoint_policies.save_only_these_names("attention"),
    ),
    "attention": jax.checkpoint_policies.save_only_these_names("attention"),
    "full": jax.checkpoint_policies.nothing_saveable,
}


def run_stack(params: Params, x: Hidden, config: Config, call: Call, stored: Stored = None) -> Result:
    """All the blocks, then the final norm."""
    chosen = {site: layers for site, layers in call.capture if site != "embed"}

    def layer(x: Hidden, weights: Params, index: Array, cached: LayerCache | None) -> tuple[Any, ...]:
        here = at_layer(call, index, cached)
        x = run_block(weights, x, config, here)
        for site in {*chosen, *(edit.site for edit in call.edits)} - {"embed", *here.seen}:
            raise UserError(f"This model has no site {site!r}: a part of your own must call.tap it.")
        return x, here.written, {site: here.seen[site] for site in chosen}

    scan = uses_scan(config) and not isinstance(params["blocks"], list | tuple)
    if config.remat != "none":
        layer = jax.checkpoint(layer, policy=REMAT_POLICIES[config.remat], prevent_cse=not scan)
    x, stored, captures = (_scan if scan else _loop)(jax.jit(layer), params, x, stored, chosen, config.num_layers)
    return norm(params["final_norm"], x, config) if config.final_norm else x, stored, captures


def _loop(layer: Callable[..., Any], params: Params, x: Hidden, stored: Stored, chosen: Chosen, depth: int) -> Result:
    written, seen = [], []
    for index, weights in enumerate(unstack_params(params)["blocks"]):
        x, cached, sites = layer(x, weights, np.int32(index), stored and stored[index])
        written.append(cached)
        seen.append(sites)
    captures = {site: jnp.stack([seen[i][site] for i in layers or range(depth)]) for site, layers in chosen.items()}
    return x, stored and tuple(written), captures


def _scan(layer: Callable[..., Any], params: Params, x: Hidden, stored: Stored, chosen: Chosen, depth: int) -> Result:
    inputs = (
        params["blocks"],
        jnp.arange(depth, dtype=jnp.int32),
        stored and jax.tree.map(lambda *x: jnp.stack(x), *stored),
    )
    # Captures of chosen layers ride in the carry: a scan's outputs would hold all the layers.
    few = {site: np.array(layers) for site, layers in chosen.items() if layers is not None}
    shapes = jax.eval_shape(layer, x, *jax.tree.map(lambda a: a[0], inputs))[2] if few else {}
    kept = {site: jnp.zeros((len(few[site]), *shapes[site].shape), shapes[site].dtype) for site in few}

    def step(carry: Any, inputs: Any) -> Any:
        x, kept = carry
        x, cached, sites = layer(x, *inputs)
        for site, layers in few.items():
            value = sites.pop(site)[None]
            here = (layers == inputs[1]).reshape(-1, *[1] * (value.ndim - 1))
            kept = kept | {site: jnp.where(here, value, kept[site])}
        return (x, kept), (cached, sites)

    with jax.named_scope("layers"):
        (x, kept), (written, captures) = jax.lax.scan(step, (x, kept), inputs)
    return x, stored and tuple(zip(*map(jnp.unstack, written), strict=True)), captures | kept
