"""Which devices a run uses, and which rows of a batch each one gets."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Int

from train.recipe.sections import MeshSizes
from transformer.config import Config, distinct_layers
from transformer.errors import UserError
from transformer.runtime import TINY_MODEL
from transformer.settings import given
from transformer.sharding import RULES, batch_sharding, count_slices, make_mesh
from transformer.weights.spec import count_params

REPLICATE_UP_TO = 2**28  # parameters; above this an accelerator run shards its weights by default
BRIEF_STEP = 2**27  # parameters x tokens; in a smaller step, CPU devices wait for each other longer than they work
LARGE_ON_CPU, FEW_CORES = 2**23, 4  # parameters, and cores
TPU_LANES = 128  # the TPU compiler all-reduces a gradient whose shards are narrower, and that is twice the traffic
SMALL_SHARE = 2**28  # parameters that any TPU chip can train, with room left for activations


@dataclass(frozen=True)
class Layout:
    """A batch as [micro-batches, rows, ...], with the rows split over the mesh."""

    mesh: Mesh
    rows: Int[np.ndarray, "A M"]  # the row of the batch at each place, or -1 for a filler that counts for nothing

    @property
    def sharding(self) -> NamedSharding:
        return NamedSharding(self.mesh, PartitionSpec(None, *batch_sharding(self.mesh).spec))

    def place(self, read: Callable[[Int[np.ndarray, " N"]], Any], rows: Int[np.ndarray, "A M"] | None = None) -> Any:
        """Put `read(row numbers)` on the devices. Each host reads only the rows that its devices hold."""
        rows = self.rows if rows is None else rows
        if jax.process_count() == 1:
            return jax.device_put(_read_block(read, rows), self.sharding)
        spans = self.sharding.addressable_devices_indices_map(rows.shape).values()
        local = np.unique(np.concatenate([np.arange(rows.shape[1])[span[1]] for span in spans]))  # type: ignore[index]

        def assemble(x: np.ndarray) -> jax.Array:
            return jax.make_array_from_process_local_data(self.sharding, x, (*rows.shape, *x.shape[2:]))

        return jax.tree.map(assemble, _read_block(read, rows[:, local]))

    def place_whole(self, batch: Any) -> Any:
        """A batch of any size, which every host holds, as one micro-batch. If it does not split, it is replicated."""
        rows = len(jax.tree.leaves(batch)[0])
        splits = rows % batch_ways(self.mesh) == 0
        sharding = self.sharding if splits else NamedSharding(self.mesh, PartitionSpec())
        return jax.tree.map(lambda x: jax.make_array_from_callback((1, *x.shape), sharding, x[None].__getitem__), batch)


def _read_block(read: Callable[[np.ndarray], Any], rows: np.ndarray) -> Any:
    return jax.tree.map(lambda x: x.reshape(*rows.shape, *x.shape[1:]), read(rows.reshape(-1)))


def _default_fsdp(config: Config, devices: Sequence[Any]) -> int:
    """The widest split of the weights that is also fast, or else the narrowest that leaves each chip a small share."""
    parameters, most = count_params(config), math.gcd(len(devices), config.d_model)
    if parameters <= REPLICATE_UP_TO:
        return 1
    if devices[0].platform != "tpu":
        return most
    splits = [n for n in range(1, most + 1) if most % n == 0]
    per_slice = len(devices) // count_slices(devices)
    fast = max(n for n in splits if n == 1 or (n <= per_slice and config.d_model // n >= TPU_LANES))
    return next((n for n in splits if n >= fast and parameters / n <= SMALL_SHARE), most)


def is_large_on_cpu(config: Config, cores: int) -> bool:
    """Large products keep a few cores busy by themselves, and large weights are costly to pass around."""
    return count_params(config) >= LARGE_ON_CPU and cores <= FEW_CORES


def suits_one_device(config: Config, batch_size: int, cores: int) -> bool:
    """On a CPU, where nothing was measured."""
    is_brief = count_params(config) * batch_size * config.max_len < BRIEF_STEP
    return is_brief or is_large_on_cpu(config, cores)


def cpu_mesh(
    config: Config, rows: int, devices: Sequence[Any], one_device: bool, may_fill: bool = True, replicate: bool = False
) -> Mesh:
    usable = (n for n in range(1, len(devices) + 1) if may_fill or rows % n == 0)
    count = 1 if one_device else min(usable, key=lambda n: math.ceil(rows / n))
    # Cores share one memory bus, so each should update only its own part of the weights.
    fsdp = math.gcd(count, config.d_model) if count_params(config) >= TINY_MODEL and not replicate else 1
    return make_mesh(fsdp=fsdp, devices=devices[:count])


def batch_ways(mesh: Mesh) -> int:
    return math.prod(mesh.shape.get(name, 1) for name in RULES["batch"])


def _require_even_split(sizes: MeshSizes, config: Config) -> None:
    """Otherwise the answer would be right, but each device would repeat the others' work."""
    layers = distinct_layers(config)
    if sizes.expert > 1 and not any(layer.num_experts for layer in layers):
        raise UserError(f"mesh.expert={sizes.expert} splits experts, and this model has none. Use mesh.fsdp.")
    if any(layer.num_experts % sizes.expert for layer in layers):
        raise UserError(f"mesh.expert={sizes.expert} must divide model.num_experts={config.num_experts}.")
    if sizes.sequence > 1 and any(layer.num_heads % (sizes.sequence * sizes.tensor) for layer in layers):
        raise UserError(
            f"Attention is split by heads, so mesh.sequence x mesh.tensor = {sizes.sequence * sizes.tensor} "
            f"must divide model.num_heads={config.num_heads}."
        )


def make_layout(
    sizes: MeshSizes,
    batch_size: int,
    micro_batches: int,
    config: Config,
    devices: Sequence[Any],
    may_fill: bool = True,
    one_device: bool | None = None,
) -> Layout:
    """A mesh that was asked for must fit the batch. The default one adapts to it."""
    rows, rest = divmod(batch_size, micro_batches)
    if rest:
        raise UserError(f"micro_batches={micro_batches} must divide the batch of {batch_size}.")
    asked = sizes != MeshSizes()
    replicate = "fsdp" in given(sizes)  # as 1, unless a mesh was asked for
    if asked:
        _require_even_split(sizes, config)
        mesh = make_mesh(**dataclasses.asdict(sizes), devices=devices)
    elif devices[0].platform == "cpu" and jax.process_count() == 1:
        if one_device is None:
            one_device = suits_one_device(config, batch_size, len(devices))
        mesh = cpu_mesh(config, rows, devices, one_device, may_fill, replicate)
    else:
        mesh = make_mesh(fsdp=1 if replicate else _default_fsdp(config, devices), devices=devices)
    ways = batch_ways(mesh)
    if rows % ways and (asked or not may_fill):
        axes = " x ".join(name for name in RULES["batch"] if name in mesh.shape)
        raise UserError(
            f"The mesh splits each batch {ways} ways ({axes}), which does not divide {rows} rows. "
            f"Make batch_size a multiple of {ways * micro_batches}, or change the mesh."
        )
    table = np.arange(batch_size).reshape(micro_batches, rows)
    return Layout(mesh, np.pad(table, ((0, 0), (0, -rows % ways)), constant_values=-1))
