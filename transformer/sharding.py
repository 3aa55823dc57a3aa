"""The device mesh, and the one table from logical axes to mesh axes."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array

from transformer.config import Config
from transformer.errors import UserError
from transformer.params import model_spec
from transformer.parts import Params, Spec

AXES = ("data", "fsdp", "tensor")
RULES: dict[str | None, tuple[str, ...]] = {
    "batch": ("data", "fsdp"),
    "embed": ("fsdp",),
    "heads": ("tensor",),
    "mlp": ("tensor",),
    "vocab": ("tensor",),
}


def make_mesh(data: int | None = None, fsdp: int = 1, tensor: int = 1, *, devices: Sequence[Any] | None = None) -> Mesh:
    """A (data, fsdp, tensor) mesh over all devices. `data=None` takes what the other two leave."""
    devices = jax.devices() if devices is None else devices
    if min(fsdp, tensor, 1 if data is None else data) < 1:
        raise UserError(f"Mesh sizes must be at least 1, got data={data}, fsdp={fsdp}, tensor={tensor}.")
    shape = (data or max(1, len(devices) // (fsdp * tensor)), fsdp, tensor)
    if math.prod(shape) != len(devices):
        raise UserError(
            f"The mesh data={shape[0]} x fsdp={fsdp} x tensor={tensor} needs {math.prod(shape)} devices, "
            f"but there are {len(devices)}. Choose sizes whose product is {len(devices)}."
        )
    if devices[0].platform == "tpu":  # follow the chips' wiring
        return jax.make_mesh(shape, AXES, (AxisType.Auto,) * 3, devices=devices)
    return Mesh(np.array(devices).reshape(shape), AXES, axis_types=(AxisType.Auto,) * 3)


def partition(mesh: Mesh | AbstractMesh, shape: Sequence[int], axes: Sequence[str | None]) -> PartitionSpec:
    """Mesh axes for an array's leading logical axes. One that does not divide evenly is replicated."""
    entries: list[tuple[str, ...] | None] = []
    for size, axis in zip(shape, axes, strict=False):
        taken = {name for entry in entries for name in entry or ()}
        names = tuple(n for n in RULES.get(axis, ()) if mesh.shape.get(n, 1) > 1 and n not in taken)
        entries.append(names if names and size % math.prod(mesh.shape[n] for n in names) == 0 else None)
    while entries and entries[-1] is None:
        entries.pop()
    return PartitionSpec(*entries)


def spec_shardings(spec: Spec, mesh: Mesh) -> Params:
    return jax.tree.map(lambda w: NamedSharding(mesh, partition(mesh, w.shape, w.axes or ())), spec)


def param_shardings(config: Config, mesh: Mesh) -> Params:
    """A sharding for each weight, for `jax.jit(out_shardings=...)` or `jax.device_put`."""
    return spec_shardings(model_spec(config), mesh)


def batch_sharding(mesh: Mesh) -> NamedSharding:
    """The sharding that splits an array's first axis over `data` and `fsdp`."""
    return NamedSharding(mesh, partition(mesh, (mesh.size,), ("batch",)))


def state_shardings(state: Any, params: Any, shardings: Any, mesh: Mesh) -> Any:
    """Shardings for an optimiser's state: a leaf that mirrors a weight is split like that weight."""
    weights = zip(jax.tree.leaves_with_path(params), jax.tree.leaves(shardings), strict=True)
    known = {(path, weight.shape): sharding for (path, weight), sharding in weights}

    def find(path: tuple[Any, ...], leaf: Any) -> NamedSharding:
        matches = (known.get((path[start:], leaf.shape)) for start in range(len(path)))
        return next(filter(None, matches), NamedSharding(mesh, PartitionSpec()))

    return jax.tree.map_with_path(find, state)


def mesh_of(x: Array) -> AbstractMesh | None:
    """The mesh that a traced value lives on, if the partitioner is free to place it there."""
    if not isinstance(x, jax.core.Tracer) or jax.config.jax_disable_jit:  # type: ignore[attr-defined]
        return None  # it is already placed
    mesh = jax.sharding.get_abstract_mesh()
    mesh = jax.typeof(x).sharding.mesh if mesh.empty else mesh
    return mesh if mesh.size > 1 and mesh.are_all_axes_auto and set(AXES) <= set(mesh.axis_names) else None


def constrain(x: Array, *axes: str | None) -> Array:
    """Pin an activation's layout, so that the partitioner moves weights rather than activations."""
    mesh = mesh_of(x)
    if mesh is None:
        return x
    return jax.lax.with_sharding_constraint(x, NamedSharding(mesh, partition(mesh, x.shape, axes)))


def platform_of(mesh: Mesh | AbstractMesh | None) -> str:
    """Where a program will run: "cpu", "gpu" or "tpu". A mesh may describe chips that are not here."""
    device = None if mesh is None else (mesh if isinstance(mesh, AbstractMesh) else mesh.abstract_mesh).abstract_device
    if device is not None and device.device_kind.lower().startswith(("tpu", "cpu")):
        return device.device_kind[:3].lower()
    return jax.default_backend()
