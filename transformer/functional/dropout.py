"""Dropout from a keyed hash of each element's index.

The hash fuses into the arithmetic around it, where JAX's Threefry costs more than the rest of a small layer.
An element's fate depends on its index alone, so any mesh, and any split into blocks, drops the same ones.
"""

import math
import zlib
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray, UInt32


class ShareKey(NamedTuple):
    """A dropout key for one of a batch's equal shares, which drops what the whole batch would drop there."""

    key: PRNGKeyArray
    share: Int[Array, ""]


class Seed(NamedTuple):
    bits: UInt32[Array, "2"]
    share: UInt32[Array, ""] | int = 0


def _mix(x: UInt32[Array, "..."]) -> UInt32[Array, "..."]:
    """MurmurHash3's finaliser: a bijection in which each input bit flips about half of the output."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def seed_from(key: PRNGKeyArray | ShareKey | None) -> Seed | None:
    if key is None:
        return None
    if isinstance(key, ShareKey):
        return Seed(jax.random.bits(key.key, (2,), jnp.uint32), key.share.astype(jnp.uint32))
    return Seed(jax.random.bits(key, (2,), jnp.uint32))


def fold(seed: Seed, name: str, layer: Array | int) -> Seed:
    """The seed of one place in one layer."""
    named = _mix(seed.bits ^ np.uint32(zlib.crc32(name.encode())))
    return Seed(_mix(named + jnp.asarray(layer).astype(jnp.uint32)), seed.share)


def dropout(
    x: Float[Array, "*batch T S"], rate: float, seed: Seed | None, origin: tuple[Array | int, int] = (0, 0)
) -> Float[Array, "*batch T S"]:
    """Zero a share `rate` of x and scale up the rest. `origin` places x in a larger [T,S] array."""
    if seed is None or rate == 0:
        return x
    *batch, height, width = x.shape
    count = math.prod(batch)
    sheets = (seed.share * jnp.asarray(count, jnp.uint32) + jnp.arange(count, dtype=jnp.uint32)).reshape(*batch, 1, 1)
    rows = (jnp.arange(height) + origin[0]).astype(jnp.uint32).reshape(*[1] * len(batch), height, 1)
    columns = jnp.arange(origin[1], origin[1] + width, dtype=jnp.uint32).reshape(*[1] * len(batch), 1, width)
    bits = _mix(_mix(_mix(sheets ^ seed.bits[0]) + rows) ^ (columns * np.uint32(0x9E3779B9) + seed.bits[1]))
    return jnp.where(bits >= np.uint32(rate * 2**32), x * (1 / (1 - rate)), 0)
