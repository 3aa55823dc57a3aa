"""What each sublayer remembers between calls, found by tracing it, and an empty cache with room for that."""

import dataclasses
import functools
from collections.abc import Sequence
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from transformer.config import PARTS, Config, own_part
from transformer.functional.cache import Cache
from transformer.functional.call import Call, first_state, run_part
from transformer.functional.inputs import Inputs
from transformer.functional.layers import Hidden
from transformer.functional.passes import Attended, begin
from transformer.parts import Params, Part
from transformer.plan import plan_of


class Sublayer(NamedTuple):
    name: str  # "attn" or "mlp"
    config: Config  # its layer's
    attended: tuple[Attended, ...] = ()
    publishes: bool = False
    reads: bool = False

    @property
    def part(self) -> Part | None:
        return own_part(self.config, self.name)


@functools.lru_cache(64)
def sublayers_of(config: Config, batch: int) -> list[list[Sublayer]]:
    """Each layer's sublayers. Those of one kind are traced once."""
    published: dict[str, Any] = {}
    plan = plan_of(config)
    traced = {kind: [_traced(name, kind, batch, published) for name in PARTS] for kind in plan.kinds}
    return [traced[layer] for layer in plan.layers]


def _traced(name: str, layer: Config, batch: int, published: dict[str, Any]) -> Sublayer:
    """`published` holds the shapes that the sublayers so far have published, and gains this one's."""
    part = own_part(layer, name)
    if part is None:
        assert not isinstance(layer.window, tuple)
        keys = Attended(layer.kv_heads, layer.head_size, layer.window)
        return Sublayer(name, layer, (keys, keys) if name == "attn" else ())
    config = layer.replace(attention="plain", relative_buckets=0)
    found = []

    def run(params: Params, x: Hidden, earlier: dict[str, Any]) -> dict[str, Any]:
        shared = dataclasses.replace(begin(config, Inputs(jnp.zeros((batch, 1), int))), embeddings=x)
        call = Call(config, shared, jnp.int32(0), stored=(), published=earlier)  # it is told that it has a cache
        run_part(name, part, params, x, call)
        collector = call.collector
        found.append(Sublayer(name, layer, tuple(collector.attended), bool(collector.published), bool(collector.read)))
        return collector.published

    params = jax.tree.map(lambda weight: jax.ShapeDtypeStruct(weight.shape, jnp.float32), part.weights(config))
    x = jax.ShapeDtypeStruct((batch, 1, config.d_model), config.dtype)
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        published.update(jax.eval_shape(run, params, x, published))
    return found[0]


def cache_for(layers: Sequence[Sequence[Sublayer]], batch: int, length: int, arrays: ModuleType, rings: bool) -> Cache:
    def zeros(attended: Attended, dtype: str) -> Any:
        heads, size, window = attended
        slots = min(window, length) if rings and window is not None and isinstance(length, int) else length
        return arrays.zeros((batch, heads, slots, size), jnp.dtype(dtype))

    def state(part: Part, config: Config) -> Any:
        """Each array is a copy of its own, since decoding donates it."""
        return jax.tree.map(lambda x: arrays.array(x, x.dtype), first_state(part, config, batch))

    cached = tuple(tuple(zeros(a, sub.config.dtype) for sub in layer for a in sub.attended) for layer in layers)
    states = tuple(
        {sub.name: state(sub.part, sub.config) for sub in layer if sub.part and sub.part.state} for layer in layers
    )
    positions, held = arrays.zeros((batch, length), np.int32), arrays.zeros(batch, np.int32)
    return Cache(cached, positions, held, None, states if any(states) else ())
