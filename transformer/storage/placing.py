"""Where each weight goes when it is read, and as what."""

import dataclasses
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, make_single_device_sharding

from transformer.config import Config
from transformer.parts import Params, Spec
from transformer.sharding import spec_shardings
from transformer.trees import flatten, unflatten
from transformer.weights.int8 import int8_spec, round_like
from transformer.weights.typed import TypedWeight

AS_STORED = "as stored"


class Reader(Protocol):
    """Reads a model's weights. Those that were stored as int8 come as that, whether or not it is asked for.

    A `dtype` of AS_STORED is the one that they were stored in, with bfloat16 in place of float16.
    """

    def __call__(self, dtype: str, mesh: Mesh | None, int8: bool = False) -> Params: ...


def dtype_of(params: Params) -> str:
    """The dtype of the plain weights: bfloat16 only if they all have it."""
    plain = {weight.dtype for weight in flatten(params).values() if not isinstance(weight, TypedWeight)}
    return "bfloat16" if plain == {jnp.dtype("bfloat16")} else "float32"


def targets(spec: Spec, dtype: str, mesh: Mesh | None) -> Params:
    """A ShapeDtypeStruct with a sharding for each weight."""
    here = make_single_device_sharding(jax.local_devices()[0])
    shardings = jax.tree.map(lambda _: here, spec) if mesh is None else spec_shardings(spec, mesh)
    return jax.tree.map(lambda w, s: jax.ShapeDtypeStruct(w.shape, jnp.dtype(dtype), sharding=s), spec, shardings)


def int8_targets(spec: Spec, config: Config, dtype: str, mesh: Mesh | None) -> Params:
    found = flatten(targets(int8_spec(spec, config), "float32", mesh))
    for path, target in found.items():
        if isinstance(target, jax.ShapeDtypeStruct):
            found[path] = target.update(dtype=jnp.dtype(dtype))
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
