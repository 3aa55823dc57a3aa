"""What generating with a recipe's model needs, by the target's real compiler."""

from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from transformer.config import Config
from transformer.errors import UserError
from transformer.inference import memory
from transformer.inference.decoding import Request, require_decoder
from transformer.inference.layout import with_layouts
from transformer.inference.programs import (
    BATCH_SIZES,
    abstract_past,
    cache_size,
    compiled_advance,
    compiled_prefill,
    prefill_rows,
)
from transformer.inference.rules import Rules, distances
from transformer.inference.sampling import checked_sampling
from transformer.parts import Params
from transformer.profiling import bytes_per_device, program_bytes
from transformer.storage.placing import int8_targets, targets
from transformer.trees import flatten
from transformer.weights.spec import model_spec


def abstract_weights(config: Config, mesh: Mesh, int8: bool = False) -> Params:
    """As a loaded Model holds them while it decodes on an accelerator."""

    def layer(x: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        return x.update(shape=x.shape[1:], sharding=NamedSharding(mesh, PartitionSpec(*x.sharding.spec[1:])))

    spec = model_spec(config)
    params = int8_targets(spec, config, config.dtype, mesh) if int8 else targets(spec, config.dtype, mesh)
    blocks = flatten(params["blocks"], "blocks/")
    return with_layouts(params, {path: [jax.tree.map(layer, x)] * x.shape[0] for path, x in blocks.items()})


def abstract_request(config: Config, rows: int, size: int, mesh: Mesh) -> Request:
    """With every filter and every rule, which need the most."""

    def shape(dtype: str, *sizes: int) -> Any:
        return jax.ShapeDtypeStruct(sizes, np.dtype(dtype), sharding=NamedSharding(mesh, PartitionSpec()))

    by_row, by_slot = shape("int32", rows), shape("int32", rows, size)
    keys, by_token = shape("uint32", rows, 2), shape("bool", config.vocab_size or 0)
    sampling, rules = checked_sampling(1, 1, 1), Rules(np.float32(1), np.int32(3), distances(3), by_row, by_slot)
    return Request(by_slot, by_row, by_row, keys, by_row, by_token, by_token, sampling, (), rules=rules)


def compile_decoding(params: Params, config: Config, rows: int, size: int, mesh: Mesh) -> jax.stages.Compiled:
    past, request = abstract_past(config, rows, size, mesh), abstract_request(config, rows, size, mesh)
    advance: Any = compiled_advance(config, mesh if mesh.size > 1 else None)
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):  # it names the chips, even if there is one
        return advance.lower(params, past, request, np.int32(size), np.int32(0)).compile()


def compile_prefill(params: Params, config: Config, rows: int, size: int, mesh: Mesh) -> jax.stages.Compiled:
    past, request = abstract_past(config, rows, size, mesh), abstract_request(config, rows, size, mesh)
    read: Any = compiled_prefill(config, mesh if mesh.size > 1 else None)
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        return read.lower(params, past, request.prompt, request.prompt_length, request.prompt_length, ()).compile()


def _peak_bytes(params: Params, config: Config, rows: int, size: int, mesh: Mesh) -> int:
    """Of prefill or of decoding. While one runs, the other's cache is held too."""
    ahead = prefill_rows(rows)
    batch, prompts = (bytes_per_device(abstract_past(config, n, size, mesh)) * (rows > 1) for n in (rows, ahead))
    prefill = program_bytes(compile_prefill(params, config, ahead, size, mesh))
    return max(prefill + batch, program_bytes(compile_decoding(params, config, rows, size, mesh)) + prompts)


def plan_generation(config: Config, length: int, mesh: Mesh, limit: int, int8: bool) -> dict[str, Any]:
    """The batch that `generate` would choose for texts of `length` tokens, and what its programs need."""
    require_decoder(config, "--generate")
    if config.has_source:
        raise UserError("--generate plans for a decoder alone, and this model reads a source.")
    config, size = config.replace(attention="auto"), cache_size(length - 1)
    params = abstract_weights(config, mesh, int8)
    weights = bytes_per_device(params)
    room = memory.room_beside(weights, limit)
    rows = max((rows for rows in BATCH_SIZES if memory.batch_bytes(config, rows, size, mesh) <= room), default=1)
    cache = bytes_per_device(abstract_past(config, rows, size, mesh))
    needed = weights + cache  # a TPU's compiler would refuse what is hopeless
    if needed <= limit:
        needed = _peak_bytes(params, config, rows, size, mesh)
    return {
        "rows": rows,
        "tokens": length,
        "dtype": config.dtype,
        "weights": weights,
        "cache": cache,
        "bytes_per_device": needed,
        "device_bytes": limit,
        "fits": needed <= limit,
    }
