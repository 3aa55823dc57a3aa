"""What a batch of replies needs of an accelerator's memory, and how much is free."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from transformer.config import Config, distinct_layers, has_state
from transformer.inference.decoding import chunk_size
from transformer.inference.programs import abstract_past, prefill_rows
from transformer.parts import Params
from transformer.profiling import bytes_per_device

USABLE = 0.9  # of the free memory, which is in pieces, and must also hold the program and cuBLAS's workspace


def free_bytes(params: Params, mesh: Mesh | None) -> int | None:
    """On each device of the weights. None if it does not say, as a CPU does not."""
    stats = [device.memory_stats() for device in jax.tree.leaves(params["blocks"])[0].sharding.addressable_devices]
    if not all(found and "bytes_limit" in found for found in stats):
        return None
    if mesh is not None and mesh.is_multi_process:  # all must choose the same batches, whatever else each one holds
        return room_beside(bytes_per_device(params), stats[0]["bytes_limit"])
    return min(room_beside(found["bytes_in_use"], found["bytes_limit"]) for found in stats)


def has_room_for(weight: Any) -> bool:
    """Whether the device of a weight says that it has room for a second copy."""
    first = jax.tree.leaves(weight)[0]
    stats = next(iter(first.devices())).memory_stats() if isinstance(first, jax.Array) else None
    if not stats or "bytes_limit" not in stats:
        return False
    return 2 * bytes_per_device(weight) <= room_beside(stats["bytes_in_use"], stats["bytes_limit"])


def room_beside(used: int, limit: int) -> int:
    return int(USABLE * (limit - used))


@functools.lru_cache(256)
def batch_bytes(config: Config, rows: int, size: int, mesh: Mesh | None, beams: int = 1, source: int = 0) -> int:
    """The KV caches of `size` slots, and an upper estimate of the scratch space, as if no mesh split that."""
    scratch = _layer_bytes(config, max(chunk_size(size), beams), size) + 32 * beams * (config.vocab_size or 0)
    if config.encoder_layers:
        across = 2 * config.num_layers * config.kv_heads * config.head_size * source * jnp.dtype(config.dtype).itemsize
        scratch += 2 * across + _layer_bytes(config, source, source)  # they are copied once, to pad them
    if beams > 1 and has_state(config):  # each beam has a row, and reordering them copies the cache
        return 2 * bytes_per_device(abstract_past(config, rows * beams, size, mesh)) + rows * scratch
    caches = [abstract_past(config, rows, size, mesh, rings=beams == 1)]
    if beams == 1 and rows > 1:
        caches.append(abstract_past(config, prefill_rows(rows), size, mesh))
    return bytes_per_device(caches) + rows * scratch


def _layer_bytes(config: Config, queries: int, keys: int) -> int:
    return max(_one_layer_bytes(layer, queries, keys) for layer in distinct_layers(config))


def _one_layer_bytes(config: Config, queries: int, keys: int) -> int:
    """One row in one layer: the attention scores and their softmax, the other activations, and a copy of its keys."""
    units = (config.ff_size + config.d_model) * (config.experts_per_token if config.num_experts else 1)
    return (
        8 * queries * (config.num_heads * keys + units + config.d_model) + 8 * keys * config.kv_heads * config.head_size
    )
