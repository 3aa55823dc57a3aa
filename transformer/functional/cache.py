"""The KV cache: a value that goes into `forward` and comes back longer."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from transformer.config import Config
from transformer.errors import UserError
from transformer.explicit import any_mesh
from transformer.functional.checks import check_range, concrete
from transformer.functional.exporting import exportable
from transformer.functional.masks import Side
from transformer.functional.source import Source

LayerCache = tuple[Array, ...]  # keys and values, [B,G,C,K] each, and then those of any further attend
LayerState = dict[str, Any]  # what each recurrent sublayer keeps, under "attn" or "mlp"


@exportable
@jax.tree_util.register_dataclass
@dataclass(frozen=True, repr=False)
class Cache:
    """What the layers remember of each row's real tokens: keys and values, or a recurrent state.

    Keys and values are packed from slot 0, and slots past `length` hold zeros. An array with fewer slots than
    `capacity` is a sliding window's ring, in which token i has slot i modulo its size.
    """

    layers: tuple[LayerCache, ...]
    positions: Int[Array, "B C"]
    length: Int[Array, " B"]
    source: Source | None = None  # what cross-attention reads, from the call that gave `source`
    states: tuple[LayerState, ...] = ()  # one for each layer, if any layer has one

    @property
    def capacity(self) -> int:
        return self.positions.shape[-1]

    @any_mesh
    def select(self, rows: Int[ArrayLike, " N"]) -> "Cache":
        """The cache of these rows, in this order. A row may repeat."""
        rows = jnp.atleast_1d(jnp.asarray(rows))
        check_range("cache row", rows, self.length.shape[0])
        chosen = jax.tree.map(lambda x: x[rows], self)
        valid = (rows >= 0) & (rows < self.length.shape[0])  # under jit, a bad row becomes an overflowed one
        return dataclasses.replace(chosen, length=jnp.where(valid, chosen.length, self.capacity + 1))

    def can_truncate(self, length: Int[ArrayLike, " #B"]) -> Bool[Array, " B"]:
        """For each row, whether `truncate` can go back to `length`. A state cannot, nor can a ring that has wrapped."""
        length = jnp.asarray(length, jnp.int32)
        rings = [x.shape[2] for x in jax.tree.leaves(self.layers) if x.shape[2] != self.capacity]
        valid = (length >= 0) & (length <= self.length)
        if self.states:
            return valid & (length == self.length)
        return valid & ((length == self.length) | (self.length <= min(rings))) if rings else valid

    @any_mesh
    def truncate(self, length: Int[ArrayLike, " #B"]) -> "Cache":
        """Keep the first `length` tokens of each row."""
        length = jnp.broadcast_to(jnp.asarray(length, jnp.int32), self.length.shape)
        valid = self.can_truncate(length)
        if (known := concrete(valid)) is not None and not known.all():
            if ((length < 0) | (length > self.length)).any():
                reason = "they only get shorter"
            elif self.states:
                reason = "a recurrent state cannot go back. Keep the earlier Cache, or read the tokens again"
            else:
                reason = (
                    "a sliding layer has dropped its earlier keys. Make the cache with init_cache(..., rings=False)"
                )
            raise UserError(f"Cannot truncate rows of length {self.length} to {length}: {reason}.")

        def cut(x: Array) -> Array:
            return jnp.where((jnp.arange(x.shape[2])[None] < length[:, None])[:, None, :, None], x, 0)

        length_or_overflow = jnp.where(valid, length, self.capacity + 1)
        return dataclasses.replace(self, layers=jax.tree.map(cut, self.layers), length=length_or_overflow)

    def __repr__(self) -> str:
        return f"Cache(layers={len(self.layers)}, capacity={self.capacity}, length={self.length})"


def require_causal(config: Config, what: str) -> None:
    if not config.causal:
        raise UserError(
            f"{what} needs a causal model, and this one is bidirectional (causal=False): "
            "each token sees the ones after it."
        )


def reserve(cache: Cache, queries: Side) -> tuple[Cache, Int[Array, "B T"], Side]:
    """Make room for new tokens. Returns the longer cache, the tokens' slots, and the keys to attend to."""
    real = jnp.ones(queries.index.shape, bool) if queries.real is None else queries.real
    slots = jnp.where(real, queries.index, cache.capacity)
    length = cache.length + real.sum(1, dtype=jnp.int32)
    rows = jnp.arange(length.shape[0])[:, None]
    positions = cache.positions.at[rows, slots].set(queries.position.astype(jnp.int32), mode="drop")
    longer = dataclasses.replace(cache, positions=positions, length=length)
    return longer, slots, Side(jnp.arange(cache.capacity)[None], positions)


def write(stored: Float[Array, "B G C K"], new: Float[Array, "B T G K"], slots: Int[Array, "B T"]) -> Array:
    """Put new keys or values in their slots. Padding, and whatever overflows, is dropped."""
    if (new.shape[2], new.shape[3]) != (stored.shape[1], stored.shape[3]):
        raise UserError(
            f"The cache holds {stored.shape[1]} key/value heads of size {stored.shape[3]}, but attention made "
            f"{new.shape[2]} of size {new.shape[3]}. Make it with init_cache(config, ...)."
        )
    if slots.size == 1:  # XLA rewrites a scatter of one slot in a way that copies the cache, so write it twice
        new, slots = new.repeat(2, 1), slots.repeat(2, 1)

    def write_row(old: Array, tokens: Array, places: Array) -> Array:
        return old.at[:, places].set(tokens.swapaxes(0, 1), mode="drop")

    return jax.vmap(write_row)(stored, new.astype(stored.dtype), slots)


def ring_slots(slots: Int[Array, "B T"], longer: Cache, size: int) -> Int[Array, "B T"]:
    """Where new tokens go in a ring. Only a row's last `size` stay, so that no two take one slot."""
    stays = (slots < longer.capacity) & (slots >= longer.length[:, None] - size)
    return jnp.where(stays, slots % size, size)


def ring_keys(longer: Cache, size: int) -> Side:
    """The token that each slot of a ring holds."""
    last = longer.length[:, None] - 1
    index = last - (last - jnp.arange(size)[None]) % size
    return Side(index, jnp.take_along_axis(longer.positions, index, 1, mode="clip"), index >= 0)


def unrolled(ring: Float[Array, "B G W K"], capacity: int) -> Float[Array, "B G C K"]:
    """A ring with token i in slot i. The slots of tokens that it has dropped hold others, which the window hides."""
    return ring[:, :, jnp.arange(capacity) % ring.shape[2]]


def spoil_overflow(x: Float[Array, "B T D"], cache: Cache) -> Float[Array, "B T D"]:
    """Under jit nothing can raise, so a row that overflowed turns to NaN."""
    return jnp.where((cache.length > cache.capacity)[:, None, None], jnp.nan, x)
