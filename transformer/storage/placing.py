"""Where each weight goes when it is read, and as what."""

import dataclasses
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, make_single_device_sharding

from transformer.config import Config
from transformer.parts import Params, Spec, Weight
from transformer.sharding import spec_shardings
from transformer.trees import flatten, unflatten
from transformer.weights.int8 import int8_spec, round_like
from transformer.weights.typed import LowRank, TypedWeight

AS_STORED = "as stored"
ALWAYS_FLOAT32 = ("/router_bias",)  # small differences between its values choose the experts


class Reader(Protocol):
    """Reads a model's weights. Those that were stored as int8 come as that, whether or not it is asked for.

    A `dtype` of AS_STORED is the one that they were stored in, with bfloat16 in place of float16.
    """

    def __call__(self, dtype: str, mesh: Mesh | None, int8: bool = False) -> Params: ...


def dtype_of(params: Params) -> str:
    """The dtype of the plain weights: bfloat16 only if they all have it."""
    weights = (weight for path, weight in flatten(params).items() if not path.endswith(ALWAYS_FLOAT32))
    plain = {weight.dtype for weight in weights if not isinstance(weight, TypedWeight)}
    return "bfloat16" if plain == {jnp.dtype("bfloat16")} else "float32"


def targets(spec: Spec, dtype: str, mesh: Mesh | None) -> Params:
    """A ShapeDtypeStruct with a sharding for each weight."""
    here = make_single_device_sharding(jax.local_devices()[0])
    shardings = jax.tree.map(lambda _: here, spec) if mesh is None else spec_shardings(spec, mesh)

    def target(keys: Any, weight: Weight, sharding: jax.sharding.Sharding) -> jax.ShapeDtypeStruct:
        path = jax.tree_util.keystr(keys, simple=True, separator="/")
        return jax.ShapeDtypeStruct(weight.shape, _dtype_at(path, dtype), sharding=sharding)

    return jax.tree.map_with_path(target, spec, shardings)


def _dtype_at(path: str, dtype: str) -> np.dtype:
    return jnp.dtype("float32" if path.endswith(ALWAYS_FLOAT32) else dtype)


def cast(params: Params, dtype: str) -> Params:
    """The weights as `load` would give them in this dtype. int8 values and LoRA's factors stay as they are."""

    def convert(path: str, weight: Any) -> Any:
        if isinstance(weight, LowRank):
            return dataclasses.replace(weight, base=convert(path, weight.base))
        return weight if isinstance(weight, TypedWeight) else weight.astype(_dtype_at(path, dtype))

    return unflatten({path: convert(path, weight) for path, weight in flatten(params).items()})


def int8_targets(spec: Spec, config: Config, dtype: str, mesh: Mesh | None) -> Params:
    found = flatten(targets(int8_spec(spec, config), "float32", mesh))
    for path, target in found.items():
        if isinstance(target, jax.ShapeDtypeStruct):
            found[path] = target.update(dtype=_dtype_at(path, dtype))
        else:
            found[path] = dataclasses.replace(target, values=target.values.update(dtype=jnp.dtype("int8")))
    return unflatten(found)


def place(host: Any, target: Any) -> Any:
    """A weight from the host, straight onto its devices. It is rounded first if `target` is int8, and it is not."""
    if isinstance(target, TypedWeight) and not isinstance(host, TypedWeight):
        host = round_like(target, np.asarray(host))  # type: ignore[arg-type]

    def put(part: Any, where: jax.ShapeDtypeStruct) -> jax.Array:
        array = np.ascontiguousarray(part, where.dtype).reshape(where.shape)  # with no copy, if none is needed
        return jax.make_array_from_callback(where.shape, where.sharding, array.__getitem__).block_until_ready()

    return jax.tree.map(put, host, target)
