"""Arranging q, k and v as a kernel needs them: a share for each device, and each document in one piece."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float, Int

from transformer.devices import mesh_around
from transformer.sharding import RULES, constrain, splits_length, splitting

Queries = Float[Array, "B T H K"]
Keys = Float[Array, "B T G K"]
HEAD_AXES = (*RULES["heads"], *RULES["length"])


def by_head(x: Queries) -> Queries:
    """Devices that hold a part of the length trade it for the whole length of some heads.

    So all do the same causal work, and every kernel, mask and window serves as it is (Jacobs et al., 2023).
    """
    if not splits_length(x):
        return constrain(x, "batch", None, "heads")
    x = constrain(x, "batch", "length", "heads")
    return constrain(x, "batch", None, _head_axis(x))


def by_length(x: Queries) -> Queries:
    """The trade back."""
    if not splits_length(x):
        return x
    x = constrain(x, "batch", None, _head_axis(x))
    return constrain(x, "batch", "length", "heads")


def _head_axis(x: Queries) -> tuple[str, ...]:
    """Too few heads, as grouped keys may be, are copied to the devices that split the length."""
    divides = splitting(x, ("heads", "length"), x.shape[2])[1] > 1
    return ("heads", "length") if divides else ("heads",)


def on_each_device(attend: Callable[..., Array], q: Queries, k: Keys, v: Keys, *rows: Any) -> Queries:
    """`attend` on each device's share of the batch and the heads. The partitioner cannot split a fused kernel.

    `rows` are further arrays with a batch axis. Any mesh axis that is not for heads splits the batch.
    """
    mesh = mesh_around(q)
    free = [name for name in mesh.axis_names if name not in mesh.manual_axes]
    if mesh.size <= 1 or not free:
        return attend(q, k, v, *rows)

    def dividing(size: int, names: list[str]) -> tuple[str, ...]:
        taken: tuple[str, ...] = ()
        for name in names:
            if size % mesh.shape[name] == 0:
                size, taken = size // mesh.shape[name], (*taken, name)
        return taken

    batch_axes = dividing(q.shape[0], [name for name in free if name not in HEAD_AXES])
    head_axes = dividing(q.shape[2], [name for name in HEAD_AXES if name in free])
    ways = math.prod(mesh.shape[name] for name in head_axes)
    copies = ways // math.gcd(ways, k.shape[2])  # with fewer key heads than devices, several hold the same one
    if copies > 1:
        k, v = k.repeat(copies, 2), v.repeat(copies, 2)
    headed, by_row = PartitionSpec(batch_axes or None, None, head_axes or None), PartitionSpec(batch_axes or None)
    specs = (headed, headed, headed, *[by_row] * len(rows))
    split = jax.shard_map(attend, mesh=mesh, in_specs=specs, out_specs=headed, axis_names=set(free), check_vma=False)
    return split(q, k, v, *rows)


@jax.custom_vjp
def reorder(x: Float[Array, "B T H K"], order: Int[Array, "B T"]) -> Float[Array, "B T H K"]:
    """Each row's tokens in this order, which is a permutation."""
    return jnp.take_along_axis(x, order[:, :, None, None], 1, mode="promise_in_bounds")


def restore_order(x: Float[Array, "B T H K"], order: Int[Array, "B T"]) -> Float[Array, "B T H K"]:
    return reorder(x, jnp.argsort(order, 1))


# JAX's own derivative would be a scatter, which accelerators do slowly.
reorder.defvjp(lambda x, order: (reorder(x, order), order), lambda order, grad: (restore_order(grad, order), None))
