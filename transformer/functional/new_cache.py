"""An empty KV cache, with room for whatever each layer's attention will put in it."""

import functools
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np

from transformer.config import Config
from transformer.errors import UserError
from transformer.functional.cache import Cache, require_causal
from transformer.functional.call import Call, run_part
from transformer.functional.inputs import Inputs
from transformer.functional.layers import Hidden
from transformer.functional.part_checks import require_cacheable
from transformer.functional.passes import begin
from transformer.parts import Params
from transformer.plan import plan_of


def init_cache(config: Config, batch: int, length: int) -> Cache:
    """An empty cache with room for `length` tokens in each of `batch` rows."""
    return empty_cache(config, batch, length, jnp)


def empty_cache(config: Config, batch: int, length: int, arrays: ModuleType = np) -> Cache:
    """`init_cache` on the host by default, where it compiles nothing."""
    require_causal(config, "A KV cache")
    if batch < 1 or length < 1:
        raise UserError(f"A cache needs at least one row and one slot, got batch={batch}, length={length}.")
    for layer in plan_of(config).kinds:
        if layer.attention_part is not None:
            require_cacheable("attn", layer.attention_part, layer, tuple(_attended(layer, batch)))
        if layer.feed_forward_part is not None:
            require_cacheable("mlp", layer.feed_forward_part, layer, ())
    dtype = jnp.dtype(config.dtype)
    layers = []
    for layer in plan_of(config).layers:
        shapes = [(batch, heads, length, size) for heads, size in _attended(layer, batch)]
        layers.append(tuple(arrays.zeros(shape, dtype) for shape in shapes))
    return Cache(tuple(layers), arrays.zeros((batch, length), np.int32), arrays.zeros(batch, np.int32))


@functools.lru_cache(64)
def _attended(config: Config, batch: int) -> list[tuple[int, ...]]:
    """The heads and their size, for the keys and the values of each attend. A user's part is traced to find out."""
    part = config.attention_part
    if part is None:
        return [(config.kv_heads, config.head_size)] * 2
    config = config.replace(attention="plain")
    attended = []

    def run(params: Params, x: Hidden) -> None:
        call = Call(config, begin(config, Inputs(embeddings=x)), jnp.int32(0))
        run_part("attn", part, params, x, call)
        attended.extend(call.collector.attended)

    params = jax.tree.map(lambda weight: jax.ShapeDtypeStruct(weight.shape, jnp.float32), part.weights(config))
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        jax.eval_shape(run, params, jax.ShapeDtypeStruct((batch, 1, config.d_model), config.dtype))
    return attended
