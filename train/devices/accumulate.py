"""The loss and gradient of a whole batch, a micro-batch at a time, with as little traffic as may be."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Float, PRNGKeyArray

from train.devices.layout import TPU_LANES
from transformer.functional.dropout import ShareKey
from transformer.functional.losses import counted_targets
from transformer.parts import Params

MeanLoss = Callable[[Params, Params | None, Any, Any], Array]  # of (weights, frozen weights, micro-batch, key)


def batch_weight(batch: Any) -> Float[Array, ""]:
    """What a micro-batch's mean loss is a mean of: its counted targets if it has them, and else itself."""
    targets = batch.get("targets") if isinstance(batch, Mapping) else None
    if targets is None or targets.ndim != 2 or not jnp.issubdtype(targets.dtype, jnp.integer):
        return jnp.float32(1)
    masked = np.shape(batch.get("mask")) == targets.shape
    return ((counted_targets(batch) if masked else targets) >= 0).sum().astype(jnp.float32)


def accumulate(
    loss: MeanLoss, weights: Params, frozen: Params | None, batch: Any, key: PRNGKeyArray, total: Array | None = None
) -> tuple[Array, Params]:
    """`batch` is [micro-batches, rows, ...]. `total` is the weight of the whole, if this batch is a part."""
    one = jax.value_and_grad(loss)
    count = len(jax.tree.leaves(batch)[0])
    if count == 1 and total is None:
        return one(weights, frozen, jax.tree.map(lambda x: x[0], batch), key)
    shares = jax.vmap(batch_weight)(batch)
    shares /= jnp.maximum(shares.sum() if total is None else total, 1)

    def add(sums: Any, inputs: Any) -> tuple[Any, None]:
        micro, share, key = inputs
        result = one(weights, frozen, micro, key)
        return jax.tree.map(lambda sum, x: sum + jnp.where(share > 0, share * x, 0), sums, result), None

    zeros = jnp.float32(0), jax.tree.map(jnp.zeros_like, weights)
    keys = key[None] if count == 1 else jax.random.split(key, count)
    with jax.named_scope("micro_batches"):
        return jax.lax.scan(add, zeros, (batch, shares, keys), unroll=count == 1)[0]


def accumulate_apart(
    loss: MeanLoss, weights: Params, frozen: Params | None, batch: Any, key: PRNGKeyArray, mesh: Mesh
) -> tuple[Array, Params]:
    """The same, but each device of a data-parallel mesh works alone, and gradients are summed once at the end.

    Left to itself, the partitioner sums them for each micro-batch. The loss must treat each row on its own.
    """

    def alone(weights: Params, frozen: Params | None, batch: Any, key: PRNGKeyArray, total: Array, place: Array) -> Any:
        def share_loss(weights: Params, frozen: Params | None, micro: Any, key: PRNGKeyArray) -> Array:
            return loss(weights, frozen, micro, ShareKey(key, place[0]))

        return jax.lax.psum(accumulate(share_loss, weights, frozen, batch, key, total), "data")

    whole, by_row = PartitionSpec(), PartitionSpec(None, "data")
    specs = (whole, whole, by_row, whole, whole, PartitionSpec("data"))
    apart = jax.shard_map(alone, mesh=mesh, in_specs=specs, out_specs=whole, check_vma=False)
    return apart(weights, frozen, batch, key, jax.vmap(batch_weight)(batch).sum(), jnp.arange(mesh.shape["data"]))


def scatter_by_row(gradient: Array, sharding: NamedSharding) -> Array:
    """A TPU reduce-scatters a matrix only by rows. One that is stored by columns is summed so, and then moved."""
    mesh, spec = sharding.mesh, sharding.spec
    if len(spec) != gradient.ndim or gradient.ndim < 2 or spec[-1] != "fsdp":
        return gradient
    row_axes = ("fsdp",) if spec[-2] is None else (spec[-2], "fsdp")
    rows, rest = divmod(gradient.shape[-2], math.prod(mesh.shape[name] for name in row_axes))
    if rest or rows < TPU_LANES:
        return gradient
    summed = jax.lax.with_sharding_constraint(gradient, NamedSharding(mesh, PartitionSpec(*spec[:-2], row_axes)))
    return jax.lax.with_sharding_constraint(summed, sharding)
