"""An empty cache, with room for whatever each layer will put in it."""

from types import ModuleType

import jax.numpy as jnp
import numpy as np

from transformer.config import Config
from transformer.errors import UserError
from transformer.functional.cache import Cache, require_causal
from transformer.functional.memories import cache_for, sublayers_of
from transformer.functional.part_checks import require_cacheable


def init_cache(config: Config, batch: int, length: int, *, rings: bool = True) -> Cache:
    """An empty cache with room for `length` tokens in each of `batch` rows.

    A sliding layer keeps only its window. With `rings=False` it keeps every token, so that `truncate` can go back.
    """
    return empty_cache(config, batch, length, jnp, rings)


def empty_cache(config: Config, batch: int, length: int, arrays: ModuleType = np, rings: bool = True) -> Cache:
    """`init_cache` on the host by default, where it compiles nothing."""
    require_causal(config, "A KV cache")
    if batch < 1 or length < 1:
        raise UserError(f"A cache needs at least one row and one slot, got batch={batch}, length={length}.")
    layers = sublayers_of(config, batch)
    require_cacheable(layers)
    return cache_for(layers, batch, length, arrays, rings)
