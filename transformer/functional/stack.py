"""Running all the layers: as a Python loop, or as a scan over each of the plan's runs. The answer is the same."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from transformer.config import Config, parts_of, uses_scan
from transformer.errors import UserError
from transformer.functional.cache import LayerCache, LayerState
from transformer.functional.call import Call
from transformer.functional.hooks import require_sites
from transformer.functional.layers import Hidden
from transformer.functional.passes import Collected, Pass
from transformer.functional.source import SourceHeads
from transformer.parts import Params
from transformer.plan import Run, plan_of
from transformer.weights.layers import layer_params, stacks_of, unstack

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
    """What one layer gives, besides what it hands to the next. A scan gives each with a leading axis of steps."""

    cached: LayerCache
    state: LayerState
    sites: dict[str, Array]
    losses: dict[str, Array]


class Carry(NamedTuple):
    x: Array
    published: dict[str, Any]
    captured: dict[tuple[str, int], Array]  # by site and layer. A scan's outputs would hold all the layers


Stored = tuple[LayerCache | None, SourceHeads | None, LayerState]  # what a cache holds for one layer
Block = Callable[[Params, Hidden, Config, Call], Hidden]
Layer = Callable[..., tuple[Hidden, dict[str, Any], Extras]]  # of x, what is published, its weights, number and cache
Chosen = dict[str, tuple[int, ...] | None]  # for each captured site, its layers or None for all


def run_layers(
    block: Block, weights: Params | Sequence[Params], x: Hidden, config: Config, shared: Pass
) -> tuple[Hidden, Collected]:
    """`weights` are stacked along a layer axis, or are a list of layers, which always runs as a loop."""
    plan = plan_of(config)
    scan = uses_scan(config) and not isinstance(weights, Sequence)
    runs = plan.runs if scan else [Run(0, plan.depth, 1)]
    chosen = {site: layers for site, layers in shared.capture if site != "embed"}
    stored = _by_layer(shared, plan.depth)
    shared = dataclasses.replace(shared, embeddings=x)

    # Layers of one kind share one trace.
    kinds, tapped = plan.layers, {kind: dict[str, None]() for kind in plan.kinds}
    scanned = {kinds[index] for run in runs if run.repeats > 1 for index in run.layers}
    traced = {kind: _layer(block, kind, shared, chosen, kind in scanned, tapped[kind]) for kind in plan.kinds}
    layers = [traced[kind] for kind in kinds]
    listed = {"blocks": weights if scan else unstack(weights)}

    carry, by_run = Carry(x, {}, {}), []
    for run in runs:
        if run.repeats > 1:
            carry, extras = _scan(run, layers, weights, stored, chosen, carry, may_publish=bool(parts_of(config)))
        else:
            inputs = [(layer_params(listed, index), np.int32(index), stored[index]) for index in run.layers]
            carry, extras = _run_period(run, layers, chosen, carry, inputs)
        by_run.append((run, extras))
    require_sites(shared.hooked - {"embed"}, shared.edits, [tapped[kind] for kind in kinds])
    return carry.x, _collect(by_run, carry, chosen)


def _by_layer(shared: Pass, depth: int) -> list[Stored]:
    cache, source, nothing = shared.cache, shared.source, (None,) * depth
    cached = nothing if cache is None else cache.layers
    across = nothing if source is None else source.layers or nothing
    states = cache.states if cache is not None and cache.states else ({},) * depth
    return list(zip(cached, across, states, strict=True))


def _layer(block: Block, config: Config, shared: Pass, chosen: Chosen, scan: bool, tapped: dict[str, None]) -> Layer:
    def layer(x: Hidden, published: Any, weights: Params, index: Array, stored: Stored) -> tuple[Hidden, Any, Extras]:
        call = Call(config, shared, index, *stored, published)
        x = block(weights, x, config, call)
        found = call.collector
        tapped.update(dict.fromkeys(found.sites))
        for edit in shared.edits:
            if edit.layers is not None and edit.site not in found.sites:  # the caller's own jit hid the layers
                x = jnp.where((edit.layers == index).any(), jnp.nan, x)
        sites = {site: found.sites[site] for site in chosen if site in found.sites}
        states = found.kept if shared.cache is not None else {}
        return x, published | found.published, Extras(tuple(found.written), states, sites, found.losses)

    if config.remat != "none":
        layer = jax.checkpoint(layer, policy=REMAT_POLICIES[config.remat], prevent_cse=not scan)
    return jax.jit(layer)


def _run_period(
    run: Run, layers: Sequence[Layer], chosen: Chosen, carry: Carry, inputs: Sequence[Any]
) -> tuple[Carry, list[Extras]]:
    """`run.size` layers, one after another. `inputs` has the weights, the number and the cache of each."""
    x, published, captured = carry
    captured, extras = dict(captured), []
    for place, (weights, index, stored) in enumerate(inputs):
        x, published, extra = layers[run.start + place](x, published, weights, index, stored)
        for site, value in extra.sites.items():
            for wanted in set(chosen[site] or ()).intersection(run.layers[place :: run.size]):
                earlier = captured.get((site, wanted))
                captured[site, wanted] = value if earlier is None else jnp.where(index == wanted, value, earlier)
        extras.append(extra._replace(sites={site: value for site, value in extra.sites.items() if not chosen[site]}))
    return Carry(x, published, captured), extras


def _scan(
    run: Run,
    layers: Sequence[Layer],
    weights: Any,
    stored: Sequence[Stored],
    chosen: Chosen,
    carry: Carry,
    may_publish: bool,
) -> tuple[Carry, list[Extras]]:
    """One step runs one period, and takes from each stack of weights the layers that a period has there."""
    places, stacks = [], []
    for numbers, stack in stacks_of(weights):
        held = [index for index in numbers if index in run.layers]
        if held:
            places.append([index - run.start for index in held[: len(held) // run.repeats]])
            stacks.append(jax.tree.map(functools.partial(_by_step, numbers.index(held[0]), len(held), run), stack))

    def step(carry: Carry, inputs: Any) -> tuple[Carry, list[Extras]]:
        stacks, indices, cached = inputs
        by_place: dict[int, Params] = {}
        for own, stack in zip(places, stacks, strict=True):
            by_place.update(zip(own, unstack(stack) if len(own) > 1 else [stack], strict=True))
        period = [(by_place[place], indices[place], cached[place]) for place in range(run.size)]
        return _run_period(run, layers, chosen, carry, period)

    firsts, stop = run.layers[: run.size], run.layers.stop
    indices = [jnp.arange(first, stop, run.size, dtype=jnp.int32) for first in firsts]
    caches = [jax.tree.map(lambda *rows: jnp.stack(rows), *stored[first : stop : run.size]) for first in firsts]
    inputs = stacks, indices, caches
    if may_publish or any(chosen.values()):  # a carry must hold from the start all that it ever will
        after, _ = jax.eval_shape(
            lambda carry, inputs: step(carry, jax.tree.map(lambda x: x[0], inputs)), carry, inputs
        )
        published, captured = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), (after.published, after.captured))
        carry = Carry(carry.x, published | carry.published, captured | carry.captured)
    with jax.named_scope("layers"):
        return jax.lax.scan(step, carry, inputs)


def _by_step(first: int, count: int, run: Run, stacked: Array) -> Array:
    own = stacked if count == len(stacked) else stacked[first : first + count]
    return own if count == run.repeats else own.reshape(run.repeats, -1, *own.shape[1:])


def _collect(by_run: Sequence[tuple[Run, list[Extras]]], carry: Carry, chosen: Chosen) -> Collected:
    cached, states, losses = [], [], dict[str, Any]()
    for run, extras in by_run:
        for step in range(run.repeats):
            for extra in extras:
                memory = extra.cached, extra.state
                arrays, state = memory if run.repeats == 1 else jax.tree.map(operator.itemgetter(step), memory)
                cached.append(arrays)
                states.append(state)
        for extra in extras:
            for name, value in extra.losses.items():
                losses[name] = losses.get(name, 0) + value.sum()

    activations = {}
    for site, layers in chosen.items():
        if layers is None:
            activations[site] = _of_all_layers(site, by_run)
        else:
            values = [carry.captured.get((site, layer)) for layer in layers]
            _require_alike(site, {layer: getattr(x, "shape", None) for layer, x in zip(layers, values, strict=True)})
            activations[site] = jnp.stack(values)  # type: ignore[arg-type]
    return Collected(tuple(cached), activations, losses, tuple(states))


def _of_all_layers(site: str, by_run: Sequence[tuple[Run, list[Extras]]]) -> Array:
    shapes = {}
    for run, extras in by_run:
        for layer, extra in zip(run.layers, extras, strict=False):
            shapes[layer] = extra.sites[site].shape[run.repeats > 1 :] if site in extra.sites else None
    _require_alike(site, shapes)
    pieces = [jnp.stack([extra.sites[site] for extra in extras], int(run.repeats > 1)) for run, extras in by_run]
    return jnp.concatenate([piece.reshape(-1, *shapes[0] or ()) for piece in pieces])


def _require_alike(site: str, shapes: dict[int, tuple[int, ...] | None]) -> None:
    """A capture is one array, with a leading layer axis."""
    first = next(iter(shapes))
    for layer, shape in shapes.items():
        if shape is None or shape != shapes[first]:
            fault = "has no such site" if shape is None else f"has shape {shape}, and layer {first} {shapes[first]}"
            raise UserError(
                f"Cannot capture {site!r} in these layers: layer {layer} {fault}. "
                f"Choose layers that are alike, as in capture={{{site!r}: [...]}}."
            )
