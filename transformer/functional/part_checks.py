"""Whether a user's part gives the same result through a KV cache as on a whole text."""

import functools
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from transformer.config import Config
from transformer.errors import UserError
from transformer.functional.cache import Cache
from transformer.functional.call import Call, run_part
from transformer.functional.inputs import Inputs
from transformer.functional.layers import Hidden
from transformer.functional.passes import begin
from transformer.parts import Params, Part, Weight

LENGTH, FIRST_PIECE = 4, 2  # tokens
TOLERANCE = 1e-2  # of the largest value; a part may compute in bfloat16


@functools.lru_cache(64)
def require_cacheable(name: str, part: Part, config: Config, attended: tuple[tuple[int, ...], ...]) -> None:
    """`config` is one layer's, and `attended` holds the heads and size of each array that the part caches."""
    config = config.replace(attention="plain", dtype="float32", relative_buckets=0)
    with ThreadPoolExecutor(1) as pool:  # a new thread is outside the caller's jit and mesh
        whole, in_pieces = pool.submit(_both_ways, name, part, config, attended).result()
    if abs(whole - in_pieces).max() > TOLERANCE * abs(whole).max():
        raise UserError(
            f"The part {part.name!r} gives another result with a KV cache than on a whole text, so it cannot decode "
            "with one. Only call.attend sees earlier tokens, and only call.positions says where a token stands. "
            "To generate without a cache, call forward on the whole text for each new token."
        )


def _both_ways(name: str, part: Part, config: Config, attended: tuple[tuple[int, ...], ...]) -> list[np.ndarray]:
    random = np.random.default_rng(0)

    def draw(weight: Weight) -> np.ndarray:
        """Never zeros, which would hide what a trained weight lets through."""
        if len(weight.shape) < 2:
            return 0.5 + random.random(weight.shape, np.float32)
        return (random.random(weight.shape, np.float32) - 0.5) * np.float32(2 / weight.shape[-2] ** 0.5)

    def run(params: Params, x: Hidden, cache: Cache | None) -> tuple[Hidden, Cache | None]:
        shared = begin(config, Inputs(embeddings=x, cache=cache))
        call = Call(config, shared, jnp.int32(0), None if cache is None else cache.layers[0])
        update, longer = run_part(name, part, params, x, call), shared.cache
        return update, longer and Cache((tuple(call.collector.written),), longer.positions, longer.length)

    @jax.jit
    def both(params: Params, x: Hidden) -> list[Array]:
        stored = tuple(jnp.zeros((1, heads, LENGTH, size)) for heads, size in attended)
        empty = Cache((stored,), jnp.zeros((1, LENGTH), jnp.int32), jnp.zeros(1, jnp.int32))
        first, cache = run(params, x[:, :FIRST_PIECE], empty)
        return [run(params, x, None)[0], jnp.concatenate([first, run(params, x[:, FIRST_PIECE:], cache)[0]], 1)]

    x = random.standard_normal((1, LENGTH, config.d_model), np.float32)
    return jax.device_get(both(jax.tree.map(draw, part.weights(config)), x))
