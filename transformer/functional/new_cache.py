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
    """Make an empty KV cache, for `forward(..., cache=)`. It also holds the state of any recurrent layers.

    Args:
        config: The `Config` of a causal model.
        batch: The number of rows.
        length: The most tokens that a row will hold, prompt included.
        rings: Whether a sliding-window layer keeps only its window. Pass False to be able to `truncate` the cache.

    Example:
        >>> import jax, numpy as np, transformer as tj
        >>> config = tj.Config(vocab_size=100, d_model=32, num_layers=2)
        >>> params = tj.init_params(jax.random.key(0), config)
        >>> prompt = tj.forward(params, [[5, 6, 7]], config, cache=tj.init_cache(config, batch=1, length=16))
        >>> tj.forward(params, [[8]], config, cache=prompt.cache).logits.shape
        (1, 1, 100)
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
