"""Reading a table's rows, and scoring against them.

Under FSDP each share of the batch works on a whole copy, and gradients are reduce-scattered.
"""

import functools
import math

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float, Int

from transformer.devices import chip_of, mesh_around
from transformer.kernels.integers import int8_product
from transformer.kernels.products import as_rows, matmul, spread, wide_einsum
from transformer.kernels.token_shards import Shares, shares_of
from transformer.sharding import constrain, splitting
from transformer.weights.typed import Int8, Int8Table, PaddedTable, Transposed

LARGE_TABLE = 4  # rows for each token that is looked up
GPU_ROWS = 128  # a GPU's fast products need aligned sizes, and GPT-2's vocabulary is odd


def look_up(
    table: Float[Array, "N D"] | PaddedTable | Int8Table, ids: Int[Array, "B T"], dtype: str, rows: str | None = None
) -> Float[Array, "B T D"]:
    """Return table[ids] as float32 [B,T,D]. Under jit a bad id cannot raise, so its row is NaN.

    Pass `config.dtype` as `dtype`: a sharded table is sent between devices in it. `rows` is the name of the table's
    first axis, such as "vocab".

    Example:
        >>> import numpy as np, transformer as tj
        >>> tj.ops.look_up(np.ones((100, 8), np.float32), np.array([[5, 6, 7]]), "float32").shape
        (1, 3, 8)
    """
    valid = (ids >= 0) & (ids.astype(jnp.int32) < table.shape[0])
    if isinstance(table, Int8Table):
        values, scale = (jnp.take(part, ids.reshape(-1), axis=0, mode="clip") for part in (table.values, table.scale))
        found = Int8Table(values, scale, None, table.centre, table.spread).as_array().reshape(*ids.shape, -1)
    else:
        found = _take_rows(table.rows if isinstance(table, PaddedTable) else table, ids, rows, dtype)
    return jnp.where(valid[..., None], found.astype(jnp.float32), jnp.nan)


def for_each_row(ids: Int[Array, "#B T"], x: Float[Array, "B T D"]) -> Int[Array, "#B T"]:
    """Ids that all rows share. Looked up once, they can make XLA lay a GPU's whole residual stream out batch-last."""
    return jnp.broadcast_to(ids, x.shape[:2]) if chip_of(x).platform == "gpu" else ids


def table_logits(
    table: Float[Array, "V D"] | PaddedTable | Int8Table, x: Float[Array, "*batch D"]
) -> Float[Array, "*batch V"]:
    """Each vector's product with each row of the table, in float32."""
    size = table.shape[0]
    if isinstance(table, Int8Table):
        x = x.astype(jnp.float32)
        shared = (x * spread(table.centre, x)).sum(-1, keepdims=True)
        return shared + int8_product(x * spread(table.spread, x), Int8(table.values, table.scale, table.totals, 2))
    if isinstance(table, PaddedTable):
        return matmul(x.astype(jnp.float32), Transposed(table.rows))[..., :size]
    table = table.astype(x.dtype)
    count = math.prod(x.shape[:-1])
    if chip_of(x).platform == "gpu" and isinstance(count, int) and count >= GPU_ROWS:
        table = jnp.pad(table, ((0, -size % GPU_ROWS), (0, 0)))
    logits = wide_einsum("...d,vd->...v", as_rows(x), table)
    return logits[..., :size].reshape(*x.shape[:-1], size)


def copy_for_shares(table: Float[Array, "N D"], shares: Shares, rows: str | None) -> Float[Array, "shares N D"]:
    """A copy for each share of the batch. `rows` is the logical axis that splits the table's rows."""
    width_axes, ways = splitting(table, "embed")
    if chip_of(table).platform != "tpu" or shares.count == 1 or ways == 1:
        return constrain(jax.lax.broadcast(table, (shares.count,)), shares.axis, rows)

    # Left to itself, the TPU compiler would all-reduce the whole gradient.
    row_axes, parts = splitting(table, rows, len(table))
    size, width = len(table) // parts, table.shape[1]
    padded = jnp.pad(table.reshape(parts, size, width), ((0, 0), (0, -size % ways), (0, 0))).reshape(-1, width)
    gather = jax.shard_map(
        lambda shard: jax.lax.all_gather(shard, width_axes, tiled=True)[None, :size],
        mesh=mesh_around(table),
        in_specs=PartitionSpec((*row_axes, *width_axes)),
        out_specs=PartitionSpec(splitting(table, shares.axis)[0], row_axes or None),
    )
    return gather(padded)


def _take_rows(table: Float[Array, "N D"], ids: Int[Array, "B T"], rows: str | None, dtype: str) -> Array:
    """table[ids], with ids clipped. Between devices, the table travels in `dtype`."""
    take = functools.partial(jnp.take, axis=0, mode="clip")
    shares = shares_of(table, *ids.shape)
    on_cpu = chip_of(table).platform == "cpu"
    if on_cpu and splitting(table, "embed")[1] > 1 and len(table) > LARGE_TABLE * ids.size:
        # Each device reads its columns for all the tokens, so that those travel and not the table.
        return constrain(take(table, constrain(ids)), None, None, "embed")
    if on_cpu or shares.count == 1 or splitting(table, "embed")[1] == 1:
        return take(constrain(table, rows), ids)
    tables = copy_for_shares(table.astype(dtype), shares, rows)
    tables = tables.astype(jnp.float32)  # a common token's gradient is a long sum
    by_row = shares.split(ids).reshape(shares.count, -1, shares.length // shares.length_ways)
    found = constrain(jax.vmap(take)(tables, by_row), shares.axis)
    return shares.join(found.reshape(shares.count, -1, table.shape[1]))
