"""Running all the layers: as a Python loop, or as a scan over the plan's period. The answer is the same."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from transformer.config import Config, uses_scan
from transformer.functional.cache import LayerCache
from transformer.functional.call import Call
from transformer.functional.hooks import require_sites
from transformer.functional.layers import Hidden
from transformer.functional.passes import Collected, Pass
from transformer.functional.source import SourceHeads
from transformer.parts import Params
from transformer.plan import plan_of
from transformer.weights.layers import unstack

# What the backward pass keeps from each block, besides its input.
REMAT_POLICIES = {
    "dots": jax.checkpoint_policies.save_from_both_policies(
        jax.checkpoint_policies.dots_with_no_batch_dims_saveable,
        jax.checkpoint_policies.save_only_these_names("attention"),
    ),
    "attention": jax.checkpoint_policies.save_only_these_names("attention"),
    "full": jax.checkpoint_policies.nothing_saveable,
}


class Extras(NamedTuple):
    """What one layer gives, besides the residual stream."""

    cached: LayerCache
    sites: dict[str, Array]
    losses: dict[str, Array]


Stored = tuple[LayerCache | None, SourceHeads | None]  # what a cache holds for one layer
Block = Callable[[Params, Hidden, Config, Call], Hidden]
Layer = Callable[..., tuple[Hidden, Extras]]  # of x, its weights, its number and its cache
Chosen = dict[str, tuple[int, ...] | None]  # for each captured site, its layers or None for all


def run_layers(
    block: Block, weights: Params | Sequence[Params], x: Hidden, config: Config, shared: Pass
) -> tuple[Hidden, Collected]:
    """`weights` are stacked along a layer axis, or are a list of layers, which always runs as a loop."""
    plan = plan_of(config)
    scan = uses_scan(config) and not isinstance(weights, Sequence)
    chosen = {site: layers for site, layers in shared.capture if site != "embed"}
    nothing = (None,) * plan.depth
    cached = nothing if shared.cache is None else shared.cache.layers
    across = nothing if shared.source is None else shared.source.layers or nothing
    stored = list(zip(cached, across, strict=True))

    # Layers of one kind share one trace.
    traced = {kind: _layer(block, kind, shared, chosen, scan) for kind in plan.kinds}
    period = [traced[kind] for kind in plan.period]
    if scan:
        return _scan(period, weights, x, stored, chosen)

    extras = []
    for index, layer_weights in enumerate(unstack(weights)):
        x, extra = period[index % len(period)](x, layer_weights, np.int32(index), stored[index])
        extras.append(extra)
    activations = {
        site: jnp.stack([extras[index].sites[site] for index in layers or range(plan.depth)])
        for site, layers in chosen.items()
    }
    return x, Collected(tuple(extra.cached for extra in extras), activations, _total_losses(extras))


def _layer(block: Block, config: Config, shared: Pass, chosen: Chosen, scan: bool) -> Layer:
    def layer(x: Hidden, weights: Params, index: Array, stored: Stored) -> tuple[Hidden, Extras]:
        call = Call(config, shared, index, *stored)
        x = block(weights, x, config, call)
        found = call.collector
        require_sites(shared.hooked - {"embed"}, found.sites)
        return x, Extras(tuple(found.written), {site: found.sites[site] for site in chosen}, found.losses)

    if config.remat != "none":
        layer = jax.checkpoint(layer, policy=REMAT_POLICIES[config.remat], prevent_cse=not scan)
    return jax.jit(layer)


def _total_losses(extras: Sequence[Extras]) -> dict[str, Array]:
    totals: dict[str, Array] = {}
    for extra in extras:
        for name, value in extra.losses.items():
            totals[name] = totals.get(name, 0) + value.sum()
    return totals


def _scan(
    period: Sequence[Layer], weights: Any, x: Hidden, stored: Sequence[Stored], chosen: Chosen
) -> tuple[Hidden, Collected]:
    """One step runs one period. The layers left over after the last whole period follow the scan."""
    depth, size = len(stored), len(period)
    scanned = depth - depth % size

    def layer_inputs(index: int) -> tuple[Any, ...]:
        return jax.tree.map(lambda w: w[index], weights), np.int32(index), stored[index]

    # Captures of chosen layers ride in the carry: a scan's outputs would hold all the layers.
    few = {site: np.array(layers) for site, layers in chosen.items() if layers is not None}
    shapes = jax.eval_shape(period[0], x, *layer_inputs(0))[1].sites if few else {}
    kept = {site: jnp.zeros((len(few[site]), *shapes[site].shape), shapes[site].dtype) for site in few}

    def run(layers: Sequence[Layer], carry: Any, inputs: Any) -> tuple[Any, list[Extras]]:
        x, kept = carry
        extras = []
        for layer, (layer_weights, index, cached) in zip(layers, inputs, strict=True):
            x, extra = layer(x, layer_weights, index, cached)
            kept = {site: _put(kept[site], few[site] == index, extra.sites.pop(site)) for site in few}
            extras.append(extra)
        return (x, kept), extras

    def step(carry: Any, inputs: Any) -> tuple[Any, list[Extras]]:
        group, indices, cached = inputs
        return run(period, carry, zip(unstack(group) if size > 1 else [group], indices, cached, strict=True))

    groups = weights if size == 1 else jax.tree.map(lambda w: w[:scanned].reshape(-1, size, *w.shape[1:]), weights)
    indices = [jnp.arange(place, scanned, size, dtype=jnp.int32) for place in range(size)]
    caches = [jax.tree.map(lambda *rows: jnp.stack(rows), *stored[place:scanned:size]) for place in range(size)]
    with jax.named_scope("layers"):
        carry, by_place = jax.lax.scan(step, (x, kept), (groups, indices, caches))
    (x, kept), rest = run(period[: depth - scanned], carry, [layer_inputs(index) for index in range(scanned, depth)])

    in_order = functools.partial(_in_layer_order, by_place, rest)
    activations = {site: in_order(site) for site in chosen if site not in few} | kept
    cached = [tuple(array[i // size] for array in by_place[i % size].cached) for i in range(scanned)]
    cached += [extra.cached for extra in rest]
    return x, Collected(tuple(cached), activations, _total_losses([*by_place, *rest]))


def _put(kept: Array, places: Array, value: Array) -> Array:
    return jnp.where(jnp.reshape(places, (-1, *[1] * value.ndim)), value[None], kept)


def _in_layer_order(by_place: Sequence[Extras], rest: Sequence[Extras], site: str) -> Array:
    """A site's values in all layers, from those of each place in the period and of the layers left over."""
    by_step = jnp.stack([extra.sites[site] for extra in by_place], axis=1)
    scanned = by_step.reshape(-1, *by_step.shape[2:])
    return jnp.concatenate([scanned, *(extra.sites[site][None] for extra in rest)])
