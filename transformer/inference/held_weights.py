"""A Model's weights, held once: stacked, or in the layout that decoding needs, whichever was last asked for."""

import functools
import operator
import sys
import threading
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from transformer.config import Config
from transformer.inference import layout, memory
from transformer.parts import Params
from transformer.trees import flatten
from transformer.weights.layers import unstack

_MOVING = threading.RLock()  # not one for each model, which could then not be copied


class HeldWeights:
    """Weights move one at a time, and an interrupt between any two statements loses none."""

    def __init__(self, params: Params) -> None:
        self.outline = params  # the stacked tree, with ShapeDtypeStructs for a weight that is only in `_layouts`
        self._layouts: dict[str, layout.Layout] = {}
        self._replicas: list[Params] = []
        self._sources: dict[str, Any] = {}  # the stacked weights that those were made from

    @property
    def mesh(self) -> Mesh | None:
        sharding: Any = getattr(jax.tree.leaves(self.outline)[0], "sharding", None)
        is_on_mesh = isinstance(sharding, NamedSharding) and sharding.num_devices > 1
        return sharding.mesh if is_on_mesh else None

    def stacked(self) -> Params:
        """The tree that the model was given. The caller may change it."""
        with _MOVING:
            for path in [path for path, weight in flatten(self.outline).items() if _has_moved(weight)]:
                like = _get(self.outline, path)
                self._replace(path, layout.restack(self._layouts[path], like, self.mesh), like)
            return self.outline

    def for_decoding(self, config: Config) -> Params:
        """Each stacked weight is let go as it is laid out, unless the caller can still reach the tree and change it."""
        with _MOVING:
            self._forget_replaced()
            lets_go = not self._replicas and _is_private(vars(self), "outline")
            for path in dict.fromkeys([*layout.paths_to_lay_out(self.outline, config, self.mesh), *self._layouts]):
                self._lay_out(path, config, lets_go)
            return layout.with_layouts(self.outline, self._layouts)

    def for_batches(self, config: Config) -> list[Params]:
        """The weights for each device that runs whole batches of its own."""
        with _MOVING:
            if not layout.is_on_cpu(self.mesh):  # there either form serves
                has_moved = any(map(_has_moved, flatten(self.outline).values()))
                return [self.for_decoding(config) if has_moved else self.outline]
            self._forget_replaced()
            if not self._replicas:
                self._sources = flatten(self.stacked())
                self._replicas = layout.replicas(self.outline, config)
            return self._replicas

    def _lay_out(self, path: str, config: Config, lets_go: bool) -> None:
        weight = _get(self.outline, path)
        like = weight if _has_moved(weight) else jax.tree.map(_shape_of, weight)
        if path not in self._layouts:
            self._sources[path] = weight
            # By way of the host, a full accelerator never holds even this one weight twice.
            if self.mesh is None and (layout.is_on_cpu(None) or (lets_go and not memory.has_room_for(weight))):
                self._layouts[path] = layout.layout_on_host(path, weight, config)
            else:
                self._layouts[path] = unstack(weight)
        if lets_go:
            _set(self.outline, path, like)
            self._sources.pop(path, None)
        del weight
        if not isinstance(jax.tree.leaves(self._layouts[path])[0], jax.Array):
            sharding = jax.tree.leaves(like)[0].sharding
            self._layouts[path] = _put(self._layouts[path], sharding and next(iter(sharding.device_set)), lets_go)

    def _replace(self, path: str, stacked: Any, like: Any) -> None:
        """Put a weight back in the tree. Its layout leaves the device first, for the same reason."""
        if self.mesh is None:
            self._layouts[path] = jax.device_get(self._layouts[path])
        self._sources[path] = jax.tree.map(lambda x, target: _put(x, target.sharding), stacked, like)
        _set(self.outline, path, self._sources[path])
        del self._layouts[path], self._sources[path]

    def _forget_replaced(self) -> None:
        """Drop what was made from weights that have since been replaced. NumPy's may have changed in place."""
        weights = flatten(self.outline)
        for path, source in list(self._sources.items()):
            weight = weights.get(path)
            if not _has_moved(weight) and not (weight is source and _is_fixed(weight)):
                self._replicas = []
                self._layouts.pop(path, None)
                del self._sources[path]
        if self._replicas and weights.keys() != self._sources.keys():
            self._replicas = []


def _get(tree: Params, path: str) -> Any:
    return functools.reduce(operator.getitem, path.split("/"), tree)


def _set(tree: Params, path: str, weight: Any) -> None:
    parent, _, name = path.rpartition("/")
    _get(tree, parent)[name] = weight


def _put(tree: Any, place: Any, apart: bool = True) -> Any:
    """A CPU's array may be a view of the host's, and would keep its origin alive, unless it is set `apart`."""

    def put(x: Any) -> jax.Array:
        if isinstance(x, jax.Array):
            return jax.device_put(x, place)
        copies = apart and x.base is not None and x.flags.c_contiguous and jax.default_backend() == "cpu"
        return jax.device_put(np.array(x) if copies else x, place)  # it transposes twice as fast as NumPy does

    return jax.block_until_ready(jax.tree.map(put, tree))


def _shape_of(x: Any) -> jax.ShapeDtypeStruct:
    """An array that may follow others to their device stays free to."""
    sharding = x.sharding if isinstance(x, jax.Array) and x.committed else None
    return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)


def _has_moved(weight: Any) -> bool:
    return any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(weight))


def _is_fixed(weight: Any) -> bool:
    return not any(isinstance(leaf, np.ndarray) for leaf in jax.tree.leaves(weight))


def _is_private(parent: dict[str, Any], key: str) -> bool:
    """Whether nothing can change `parent[key]` but by way of `parent`. A dict takes no weak reference to tell by."""
    if not isinstance(parent[key], Mapping):
        return _is_fixed(parent[key])
    alone: dict[str, Any] = {key: {}}
    if type(parent[key]) is not dict or sys.getrefcount(parent[key]) > sys.getrefcount(alone[key]):
        return False
    return all(_is_private(parent[key], name) for name in parent[key])
