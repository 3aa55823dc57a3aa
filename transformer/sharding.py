"""The device mesh, and the one table from logical axes to mesh axes."""

import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array

from transformer.config import Config
from transformer.devices import mesh_around
from transformer.errors import UserError, suggest
from transformer.parts import Params, Spec
from transformer.weights.spec import model_spec

AXES = ("data", "fsdp", "expert", "sequence", "tensor")  # from the least traffic to the most
ALWAYS = ("data", "fsdp", "tensor")  # a mesh of ours has the other axes only if they split something
Rules = Mapping[str | None, tuple[str, ...]]  # for each logical axis, the mesh axes that split it
UserRules = Mapping[str, str | Sequence[str] | None]
Logical = str | tuple[str, ...] | None  # a tuple is split by the mesh axes of all its names
RULES: Rules = {
    "batch": ("data", "fsdp", "expert"),
    "length": ("sequence",),
    "embed": ("fsdp", "expert", "sequence"),
    "experts": ("expert",),
    "heads": ("tensor",),
    "mlp": ("tensor",),
    "vocab": ("tensor",),
}
INPUT_ROWS = ("data", "fsdp")  # a batch arrives split by these, and the model splits it further


def make_mesh(
    data: int | None = None,
    fsdp: int = 1,
    tensor: int = 1,
    *,
    sequence: int = 1,
    expert: int = 1,
    devices: Sequence[Any] | None = None,
) -> Mesh:
    """Make a device mesh. The product of the sizes must be the number of devices.

    Args:
        data: Data parallelism, which splits the batch. None takes all the devices that the other axes leave.
        fsdp: Fully sharded data parallelism, which splits the batch and the weights.
        tensor: Tensor parallelism, which splits the heads, the feed-forward units and the vocabulary.
        sequence: Context parallelism, which splits the sequence and the weights.
        expert: Expert parallelism, which splits a mixture of experts, the batch and the other weights.
        devices: The devices to use. The default is all of them.

    Example:
        >>> import jax, numpy as np, transformer as tj
        >>> tj.make_mesh(fsdp=jax.device_count()).axis_names
        ('data', 'fsdp', 'tensor')
    """
    devices = jax.devices() if devices is None else devices
    asked = {
        "data": 1 if data is None else data,
        "fsdp": fsdp,
        "expert": expert,
        "sequence": sequence,
        "tensor": tensor,
    }
    sizes = {name: size for name, size in asked.items() if name in ALWAYS or size != 1}
    if min(sizes.values()) < 1:
        raise UserError(f"Mesh sizes must be at least 1, got {_in_words(sizes, ', ')}.")
    if data is None:
        sizes["data"] = max(1, len(devices) // math.prod(sizes.values()))
    shape = tuple(sizes.values())
    if math.prod(shape) != len(devices):
        raise UserError(
            f"The mesh {_in_words(sizes, ' x ')} needs {math.prod(shape)} devices, "
            f"but there are {len(devices)}. Choose sizes whose product is {len(devices)}."
        )
    grid = _wired(shape, devices) if devices[0].platform == "tpu" else np.array(devices).reshape(shape)
    return Mesh(grid, tuple(sizes), axis_types=(AxisType.Auto,) * len(shape))


def _in_words(sizes: Mapping[str, int], between: str) -> str:
    return between.join(f"{name}={size}" for name, size in sizes.items())


def count_slices(devices: Sequence[Any]) -> int:
    """The TPU slices that these devices lie in. Only a slow network joins one to another."""
    return len({getattr(device, "slice_index", 0) for device in devices}) if devices[0].platform == "tpu" else 1


def _wired(shape: tuple[int, ...], devices: Sequence[Any]) -> np.ndarray:
    """TPU chips laid out along their wiring. The axes with the least traffic run between slices."""
    slices = count_slices(devices)
    if slices == 1:
        return mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)
    between: list[int] = []
    for size in shape:
        between.append(math.gcd(size, slices // math.prod(between)))
    within = [size // count for size, count in zip(shape, between, strict=True)]
    return mesh_utils.create_hybrid_device_mesh(within, between, devices, allow_split_physical_axes=True)


def _mesh_axes(mesh: Mesh | AbstractMesh, axis: Logical, rules: Rules = RULES) -> tuple[str, ...]:
    """The mesh axes that split a logical one. Inside `shard_map`, its own axes have done so already."""
    logical = axis if isinstance(axis, tuple) else (axis,)
    ruled = [name for each in logical for name in rules.get(each, ())]
    return tuple(n for n in ruled if mesh.shape.get(n, 1) > 1 and n not in mesh.manual_axes)


def partition(
    mesh: Mesh | AbstractMesh, shape: Sequence[int], axes: Sequence[Logical], rules: Rules = RULES
) -> PartitionSpec:
    """Mesh axes for an array's leading logical axes. One that does not divide evenly is replicated."""
    entries: list[tuple[str, ...] | None] = []
    for size, axis in zip(shape, axes, strict=False):
        taken = {name for entry in entries for name in entry or ()}
        names = tuple(name for name in _mesh_axes(mesh, axis, rules) if name not in taken)
        divides = size % math.prod(mesh.shape[name] for name in names) == 0
        entries.append(names if names and divides else None)
    while entries and entries[-1] is None:
        entries.pop()
    return PartitionSpec(*entries)


def _rules_for(mesh: Mesh, given: UserRules | None) -> Rules:
    """Our rules, with the user's in place of those that they name."""
    rules = {**RULES, "batch": INPUT_ROWS}
    for axis, names in (given or {}).items():
        rules[axis] = (names,) if isinstance(names, str) else tuple(names or ())
        for name in rules[axis]:
            if name not in mesh.axis_names:
                raise UserError(f"The rule for {axis!r} names {name!r}, but the mesh's axes are {mesh.axis_names}.")
    if mesh.size > 1 and not given and not set(mesh.axis_names) & set(AXES):
        raise UserError(
            f"No sharding rule matches the mesh's axes {mesh.axis_names}, so nothing would be split. Name them from "
            f"{ALWAYS}, or say what each splits, as in param_shardings(config, mesh, rules="
            f"{{'batch': {mesh.axis_names[0]!r}, 'heads': ..., 'mlp': ..., 'vocab': ..., 'embed': ...}})."
        )
    return rules


def spec_shardings(spec: Spec, mesh: Mesh, given: UserRules | None = None) -> Params:
    rules = _rules_for(mesh, given)
    known = {str(axis) for weight in jax.tree.leaves(spec) for axis in weight.axes or () if axis} | set(map(str, RULES))
    for axis in given or ():
        if axis not in known:
            hint = suggest(axis, sorted(known))
            raise UserError(f"There is a rule for {axis!r}, but no weight has such an axis. {hint}")
    return jax.tree.map(lambda w: NamedSharding(mesh, partition(mesh, w.shape, w.axes or (), rules)), spec)


def param_shardings(config: Config, mesh: Mesh, rules: UserRules | None = None) -> Params:
    """Return a sharding for each weight of `config` on `mesh`, for `jax.device_put` or `jax.jit(out_shardings=...)`.

    A mesh from `make_mesh` needs no `rules`. For a mesh of your own, they map the logical axes "batch", "embed",
    "heads", "mlp" and "vocab", and any that a part declares, to its axis names.

    Example:
        >>> import jax, numpy as np, transformer as tj
        >>> config = tj.Config(vocab_size=100, d_model=32, num_layers=2)
        >>> params = tj.init_params(jax.random.key(0), config)
        >>> params = jax.device_put(params, tj.param_shardings(config, tj.make_mesh(fsdp=jax.device_count())))
    """
    return spec_shardings(model_spec(config), mesh, rules)


def batch_sharding(mesh: Mesh, rules: UserRules | None = None) -> NamedSharding:
    """Return the sharding that splits an array's first axis over the mesh's `data` and `fsdp` axes.

    For a mesh of your own, `rules["batch"]` names the axes.

    Example:
        >>> import jax, numpy as np, transformer as tj
        >>> tokens = jax.device_put(np.zeros((jax.device_count(), 16), np.int32), tj.batch_sharding(tj.make_mesh()))
    """
    merged = _rules_for(mesh, rules)
    spec = partition(mesh, (mesh.size,), ("batch",), merged)
    ruled = {name for names in merged.values() for name in names}
    idle = [name for name, size in mesh.shape.items() if size > 1 and name not in ruled]
    if idle and not spec and "batch" not in (rules or ()):
        warnings.warn(f"No rule splits the batch. To split it, pass rules={{'batch': {idle[0]!r}}}.", stacklevel=2)
    return NamedSharding(mesh, spec)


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
    mesh = mesh_around(x)
    free = {name for name, size in mesh.shape.items() if size > 1 and name not in mesh.manual_axes}
    return mesh if free.intersection(AXES) and not mesh.explicit_axes else None


def splitting(x: Array, axis: Logical, size: int = 0) -> tuple[tuple[str, ...], int]:
    """The mesh axes around x that split a logical axis of this size, and into how many parts."""
    mesh = mesh_of(x)
    if mesh is None:
        return (), 1
    names = _mesh_axes(mesh, axis)
    parts = math.prod(mesh.shape[name] for name in names)
    return (names, parts) if size % parts == 0 else ((), 1)


def constrain(x: Array, *axes: Logical) -> Array:
    """Pin an activation's layout, so that the partitioner moves weights rather than activations."""
    mesh = mesh_of(x)
    if mesh is None:
        return x
    spec = partition(mesh, x.shape, axes)
    if any(size > 1 and name not in AXES for name, size in mesh.shape.items()):
        # What axes of the user's own split is not known here, so the rest is left open.
        entries = [*spec, *[None] * (x.ndim - len(spec))]
        spec = PartitionSpec(*(entry or PartitionSpec.UNCONSTRAINED for entry in entries))
    return jax.lax.with_sharding_constraint(x, NamedSharding(mesh, spec))


def splits_length(x: Array) -> bool:
    """Whether a [B,T,...] array is split along T."""
    return x.ndim > 1 and splitting(x, "length")[1] > 1 and splitting(x, "length", x.shape[1])[1] > 1
