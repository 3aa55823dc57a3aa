"""Token tables under FSDP: each share of the batch works on a whole copy, and gradients are reduce-scattered."""

import functools

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float, Int

from transformer.devices import chip_of, mesh_around
from transformer.sharding import constrain, splitting


def copy_for_shares(table: Float[Array, "N D"], shares: int, rows: str | None) -> Float[Array, "shares N D"]:
    """A copy for each share of the batch. `rows` is the logical axis that splits the table's rows."""
    width_axes, ways = splitting(table, "embed")
    if chip_of(table).platform != "tpu" or shares == 1 or ways == 1:
        return constrain(jax.lax.broadcast(table, (shares,)), "batch", rows)

    # Left to itself, the TPU compiler would all-reduce the whole gradient.
    row_axes, parts = splitting(table, rows, len(table))
    size, width = len(table) // parts, table.shape[1]
    padded = jnp.pad(table.reshape(parts, size, width), ((0, 0), (0, -size % ways), (0, 0))).reshape(-1, width)
    gather = jax.shard_map(
        lambda shard: jax.lax.all_gather(shard, width_axes, tiled=True)[None, :size],
        mesh=mesh_around(table),
        in_specs=PartitionSpec((*row_axes, *width_axes)),
        out_specs=PartitionSpec(splitting(table, "batch")[0], row_axes or None),
    )
    return gather(padded)


def take_rows(table: Float[Array, "N D"], ids: Int[Array, "B T"], rows: str | None, dtype: str) -> Array:
    """table[ids], with ids clipped. Between devices, the table travels in `dtype`."""
    take = functools.partial(jnp.take, axis=0, mode="clip")
    _, shares = splitting(table, "batch", len(ids))
    if chip_of(table).platform == "cpu" or shares == 1 or splitting(table, "embed")[1] == 1:
        return take(constrain(table, rows), ids)
    tables = copy_for_shares(table.astype(dtype), shares, rows)
    tables = tables.astype(jnp.float32)  # a common token's gradient is a long sum
    found = jax.vmap(take)(tables, constrain(ids.reshape(shares, -1, ids.shape[1]), "batch"))
    return constrain(found, "batch").reshape(*ids.shape, -1)
