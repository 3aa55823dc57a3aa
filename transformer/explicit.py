"""Meshes with Explicit axes, which `jax.make_mesh` gives by default.

There JAX wants the layout of every product spelled out. Our maths leaves that to the compiler instead.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ParamSpec, TypeVar

import jax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def any_mesh(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Runs a function of arrays with Explicit axes turned into Auto ones. It goes inside `jax.jit`.

    A result is split as an input of its shape is, so that a cache keeps its type; or else by rows, as the batch is.
    """

    @functools.wraps(function)
    def wrapped(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        leaves, structure = jax.tree.flatten((args, kwargs))
        arrays = {place: leaf for place, leaf in enumerate(leaves) if isinstance(leaf, jax.Array)}
        mesh = _explicit_mesh(list(arrays.values()))
        if mesh is None:
            return function(*args, **kwargs)

        def on_arrays(arrays: dict[int, jax.Array]) -> Result:
            args, kwargs = jax.tree.unflatten(structure, [arrays.get(place, x) for place, x in enumerate(leaves)])
            return function(*args, **kwargs)

        def automatic(layouts: Any) -> Callable[..., Result]:
            return jax.sharding.auto_axes(on_arrays, axes=mesh.explicit_axes, out_sharding=layouts)

        has_weights = bool(args) and isinstance(args[0], Mapping)
        data = jax.tree.leaves((args[1:] if has_weights else args, kwargs))
        inputs = [jax.typeof(x) for x in data if isinstance(x, jax.Array) and x.ndim]
        with jax.sharding.use_abstract_mesh(mesh):
            results = jax.eval_shape(automatic(NamedSharding(mesh, PartitionSpec())), arrays)
            layouts = jax.tree.map(lambda result: NamedSharding(mesh, _layout(result.shape, inputs)), results)
            return automatic(layouts)(arrays)

    return wrapped


def _explicit_mesh(arrays: Sequence[jax.Array]) -> AbstractMesh | None:
    around = jax.sharding.get_abstract_mesh()
    meshes = (jax.typeof(x).sharding.mesh for x in arrays) if around.empty else [around]
    return next((mesh for mesh in meshes if mesh.explicit_axes), None)


def _layout(shape: tuple[int, ...], inputs: Sequence[Any]) -> PartitionSpec:
    for given in inputs:
        if given.shape == shape:
            return given.sharding.spec
    for given in inputs:
        if given.shape[:1] == shape[:1] and given.sharding.spec[0] is not None:
            return PartitionSpec(given.sharding.spec[0])
    return PartitionSpec()
