"""A call's arguments as JAX's cache sees them, by name. The description keeps no array or object alive."""

import dataclasses
import enum
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from transformer.compilation.jax_state import JitCall

_MAX_DEPTH = 12  # of a static value, which may contain itself
_SCALARS = (bool, int, float, complex, str, type(None), np.number)


class Array(NamedTuple):
    shape: tuple[Any, ...]
    dtype: str
    is_weak: bool

    def __str__(self) -> str:
        return f"{'weak ' * self.is_weak}{self.dtype}[{','.join(map(str, self.shape))}]"


class Node(NamedTuple):
    """A container in a pytree."""

    text: str

    def __str__(self) -> str:
        return self.text


class Static(NamedTuple):
    text: str
    digest: int  # tells apart objects that read the same

    def __str__(self) -> str:
        return self.text


Value = Array | Node | Static
Arguments = dict[str, Value]  # by path, such as "batch['x']"; a container comes before what it holds


def array(aval: Any) -> Array:
    return Array(tuple(aval.shape), str(aval.dtype), bool(getattr(aval, "weak_type", False)))


def _static_leaf(value: Any) -> Static:
    has_equality = type(value).__eq__ is not object.__eq__
    if inspect.isroutine(value) or isinstance(value, type):
        text = getattr(value, "__qualname__", "a function")
    elif has_equality or value is None or isinstance(value, enum.Enum):
        with np.printoptions(legacy="1.25"):  # 3, not np.int64(3)
            text = repr(value)
    else:
        text = f"<{type(value).__name__} object>"
    try:
        return Static(text, hash(value))
    except TypeError:  # what a pytree's node holds need not be hashable
        return Static(text, 0)


def _is_named(item: Any) -> bool:
    return type(item) is tuple and len(item) == 2 and isinstance(item[0], str) and item[0].isidentifier()


def _static_parts(value: Any) -> dict[str, Any]:
    """What a static value is made of, so that a cause can name one field of a config."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type) and type(value).__eq__ is not object.__eq__:
        return {
            f".{field.name}": getattr(value, field.name, None) for field in dataclasses.fields(value) if field.compare
        }
    if isinstance(value, Mapping):
        return {f"[{key!r}]": item for key, item in value.items()}
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return {f".{name}": item for name, item in zip(value._fields, value, strict=True)}
    if isinstance(value, tuple | list) and not all(isinstance(item, _SCALARS) for item in value):
        if all(map(_is_named, value)) and len(dict(value)) == len(value):
            return {f".{name}": item for name, item in value}
        return {f"[{index}]": item for index, item in enumerate(value)}
    return {}


def static(path: str, value: Any, depth: int = 0) -> Iterator[tuple[str, Value]]:
    parts = _static_parts(value) if depth < _MAX_DEPTH else {}
    yield path, Static(f"a {type(value).__name__}", 0) if parts else _static_leaf(value)
    for key, part in parts.items():
        yield from static(path + key, part, depth + 1)


def _as_nnx_module(value: Any) -> Any:
    """`nnx.jit` hands JAX a module's graph and a list of its arrays. Put together again, they have their names."""
    nnx = sys.modules.get("flax.nnx")
    if nnx is not None and isinstance(value, getattr(nnx, "NodeStates", ())):
        try:
            return nnx.merge(value.graphdef, *value.states)
        except (KeyError, ValueError):  # it shares a variable with another argument
            pass
    return value


def _node_settings(node: Any, keys: list[Any], metadata: Any) -> dict[str, Any]:
    """The static part of a pytree's node, by the attributes' names where it has them."""
    if isinstance(node, dict | list | tuple) or metadata is None:
        return {}
    if metadata is node:  # a class of `register_static`
        return {".<static>": node}
    is_dataclass = dataclasses.is_dataclass(node)
    names = [field.name for field in dataclasses.fields(node)] if is_dataclass else list(getattr(node, "__dict__", ()))
    if not names or not all(isinstance(key, jax.tree_util.GetAttrKey) for key in keys):
        return {".<static>": metadata}
    children = {key.name for key in keys}
    return {f".{name}": getattr(node, name, None) for name in names if name not in children and "__" not in name}


def _tree(path: str, value: Any, traces_scalars: bool) -> Iterator[tuple[str, Value]]:
    if isinstance(value, jax.core.ShapedArray):
        yield path, array(value)
        return
    value = _as_nnx_module(value)
    is_root = iter([True])
    children, structure = jax.tree.flatten_with_path(value, is_leaf=lambda _: not next(is_root, False))
    if (node := structure.node_data()) is None:
        if traces_scalars or isinstance(value, jax.Array | np.ndarray | np.generic):
            yield path, array(jax.typeof(value))
        else:
            yield from static(path, value)
        return
    keys = [key for (key,), _ in children]
    if isinstance(value, dict):
        yield path, Node(f"a {type(value).__name__} with keys {[getattr(key, 'key', key) for key in keys]}")
    elif isinstance(value, list | tuple):
        yield path, Node(f"a {type(value).__name__} of {len(keys)}")
    else:
        yield path, Node("None" if value is None else f"a {type(value).__name__}")
    for name, setting in _node_settings(value, keys, node[1]).items():
        yield from static(path + name, setting)
    for key, (_, child) in zip(keys, children, strict=True):
        yield from _tree(f"{path}{key}", child, traces_scalars)


def _positional_names(function: Callable[..., Any], count: int) -> list[str]:
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    names = [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    rest = next((each.name for each in parameters if each.kind is each.VAR_POSITIONAL), "args")
    return (names + [f"{rest}[{index}]" for index in range(count)])[:count]


def _equinox_call(call: JitCall) -> tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]:
    """`filter_jit` hands JAX two dicts of arrays, and all other leaves apart, of the function and its arguments."""
    donated, kept, others = call.args

    def whole(name: str, leaves: tuple[Any, ...], structure: Any) -> Any:
        arrays = (donated | kept)[name]
        return structure.unflatten([x if leaf is None else leaf for x, leaf in zip(arrays, leaves, strict=True)])

    function, first, (rest, kwargs) = (whole(name, *others[at]) for at, name in enumerate(("fun", "first", "rest")))
    return function, (first, *rest)[:-1], kwargs


def describe(call: JitCall) -> tuple[Callable[..., Any], Arguments]:
    """The function that the user jitted, and its arguments."""
    function, args, kwargs = call.function, call.args, call.kwargs
    arguments: Arguments = {}
    is_equinox = getattr(function, "__module__", None) == "equinox._jit"
    if is_equinox:
        function, args, kwargs = _equinox_call(call)
        arguments.update(_tree("self", function, False))
    is_static = [index in call.static or index - len(args) in call.static for index in range(len(args))]
    is_static += [name in call.static for name in kwargs]
    names = [*_positional_names(function, len(args)), *kwargs]
    for name, value, fixed in zip(names, [*args, *kwargs.values()], is_static, strict=True):
        arguments.update(static(name, value) if fixed and not is_equinox else _tree(name, value, not is_equinox))
    arguments["<keywords>"] = Node(f"{', '.join(sorted(kwargs)) or 'nothing'}")
    return function, arguments
