"""The loss and gradient of a whole batch, a micro-batch at a time, with as little traffic as may be."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, PRNGKeyArray

from train.devices.layout import TPU_LANES
from transformer.functional.dropout import ShareKey
from transformer.parts import Params
from transformer.sharding import RULES

Measured = tuple[Array, dict[str, Any]]  # a mean loss, and other means
MeanLoss = Callable[[Params, Params | None, Any, Any], Measured]  # of (weights, frozen weights, micro-batch, key)
Count = Callable[[Any], Array]  # how many things a micro-batch's means are means of


def accumulate(
    loss: MeanLoss,
    count: Count,
    weights: Params,
    frozen: Params | None,
    batch: Any,
    key: PRNGKeyArray,
    total: Array | None = None,
) -> tuple[Measured, Params]:
    """`batch` is [micro-batches, rows, ...]. `total` is the count of the whole, if this batch is a part."""
    gradient = jax.value_and_grad(loss, has_aux=True)
    micro_batches = len(jax.tree.leaves(batch)[0])
    if micro_batches == 1 and total is None:
        return gradient(weights, frozen, jax.tree.map(lambda x: x[0], batch), key)
    shares = jax.vmap(count)(batch)
    shares /= jnp.maximum(shares.sum() if total is None else total, 1)

    def add(sums: Any, inputs: Any) -> tuple[Any, dict[str, Array]]:
        micro, share, key = inputs
        (value, metrics), grads = gradient(weights, frozen, micro, key)

        def weighted(x: Array) -> Array:
            return jnp.where(share > 0, share * x, 0)  # the mean of nothing may be NaN

        return jax.tree.map(lambda sum, x: sum + weighted(x), sums, (value, grads)), jax.tree.map(weighted, metrics)

    zeros = jnp.float32(0), jax.tree.map(jnp.zeros_like, weights)
    keys = key[None] if micro_batches == 1 else jax.random.split(key, micro_batches)
    with jax.named_scope("micro_batches"):
        (value, grads), metrics = jax.lax.scan(add, zeros, (batch, shares, keys), unroll=micro_batches == 1)
    return (value, jax.tree.map(jnp.sum, metrics)), grads


def accumulate_apart(
    loss: MeanLoss, count: Count, weights: Params, frozen: Params | None, batch: Any, key: PRNGKeyArray, mesh: Mesh
) -> tuple[Measured, Params]:
    """The same, but each device of a data-parallel mesh works alone, and gradients are summed once at the end.

    Left to itself, the partitioner sums them for each micro-batch. The loss must treat each row on its own.
    """

    def alone(weights: Params, frozen: Params | None, batch: Any, key: PRNGKeyArray, total: Array, place: Array) -> Any:
        def share_loss(weights: Params, frozen: Params | None, micro: Any, key: PRNGKeyArray) -> Measured:
            return loss(weights, frozen, micro, ShareKey(key, place[0]))

        return jax.lax.psum(accumulate(share_loss, count, weights, frozen, batch, key, total), "data")

    whole, by_row = PartitionSpec(), PartitionSpec(None, "data")
    specs = (whole, whole, by_row, whole, whole, PartitionSpec("data"))
    apart = jax.shard_map(alone, mesh=mesh, in_specs=specs, out_specs=whole, check_vma=False)
    return apart(weights, frozen, batch, key, jax.vmap(count)(batch).sum(), jnp.arange(mesh.shape["data"]))


def scatter_by_row(gradient: Array, sharding: NamedSharding) -> Array:
    """A TPU reduce-scatters a matrix only by rows. One that is stored by columns is summed so, and then moved."""
    mesh, spec = sharding.mesh, sharding.spec
    if len(spec) != gradient.ndim or gradient.ndim < 2 or not set(_names(spec[-1])) & set(RULES["embed"]):
        return gradient
    row_axes = _names(spec[-2]) + _names(spec[-1])
    rows, rest = divmod(gradient.shape[-2], math.prod(mesh.shape[name] for name in row_axes))
    if rest or rows < TPU_LANES:
        return gradient
    summed = jax.lax.with_sharding_constraint(gradient, NamedSharding(mesh, PartitionSpec(*spec[:-2], row_axes)))
    return jax.lax.with_sharding_constraint(summed, sharding)


def _names(entry: str | tuple[str, ...] | None) -> tuple[str, ...]:
    """The mesh axes in one entry of a PartitionSpec."""
    return (entry,) if isinstance(entry, str) else tuple(entry or ())
