"""Refusing weights that were made for another Config."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp

from transformer.config import Config
from transformer.errors import UserError
from transformer.parts import Params, Spec
from transformer.trees import flatten
from transformer.weights.layers import group_name, is_grouped, stacks_of
from transformer.weights.spec import model_spec

# For each top-level entry that only some Configs have, the keys that show it to be ours.
TELLTALES = {
    "embed": ("tokens", "positions", "types", "norm"),
    "head": ("tokens", "transform", "out"),
    "final_norm": ("scale",),
    "relative": ("table",),
}


def _misfit(path: str, found: Any, wanted: Any) -> UserError:
    return UserError(
        f"The params do not fit the Config: {path} is {found}, and should be {wanted}. "
        "Use the Config that they were made with."
    )


def _require_mapping(params: Any) -> None:
    if not isinstance(params, Mapping):
        raise UserError(f"params must be a dict of arrays, got a {type(params).__name__}.")


def _require_shapes(found: Mapping[str, tuple[int, ...]], spec: Spec) -> None:
    wanted = {path: tuple(weight.shape) for path, weight in flatten(spec).items()}
    for path in sorted(wanted.keys() | found.keys()):
        if wanted.get(path) != found.get(path):
            raise _misfit(path, found.get(path, "missing"), wanted.get(path, "absent"))


def check_params(params: Params, spec: Spec, reserved: Iterable[str] = ()) -> None:
    """Refuse weights that were not made for this spec: a stray or missing one would change the result.

    Top-level entries of the caller's own, such as a classifier, may ride along. `reserved` names those that
    another Config would use.
    """
    _require_mapping(params)
    names = {*spec, *reserved, "final_norm"} if "blocks" in spec else {*spec, *reserved}
    ours = {name: entry for name, entry in params.items() if name in names}
    if "encoder" in spec and isinstance(ours.get("encoder"), Mapping):  # its blocks may be a list too
        check_params(ours.pop("encoder"), spec["encoder"], TELLTALES)
        spec = {name: entry for name, entry in spec.items() if name != "encoder"}
    layers = ours.pop("blocks") if isinstance(ours.get("blocks"), list | tuple) else []
    found = {path: tuple(x.shape) for path, x in flatten(ours).items()}
    if layers:
        _require_layers(layers, spec["blocks"])
        spec = {name: entry for name, entry in spec.items() if name != "blocks"}
    _require_shapes(found, spec)


def _require_layers(layers: Sequence[Params], blocks: Spec) -> None:
    """For "blocks" as a list: each layer must fit the stack that it would be in."""
    stacks = stacks_of(blocks)
    depth = sum(len(numbers) for numbers, _ in stacks)
    if len(layers) != depth:
        raise _misfit("blocks", f"a list of {len(layers)} layers", depth)
    for numbers, stack in stacks:
        path = f"blocks/{group_name(numbers)}" if is_grouped(blocks) else "blocks"
        for index in numbers:
            shapes = {name: (len(numbers), *x.shape) for name, x in flatten(layers[index], f"{path}/").items()}
            _require_shapes(shapes, {path: stack})


def _holds_ours(params: Params, name: str) -> bool:
    """Whether this top-level entry is a model's, and not the caller's own under a likely name."""
    entry = params.get(name)
    return isinstance(entry, Mapping) and any(key in entry for key in TELLTALES[name])


def check_model(params: Params, config: Config) -> None:
    """`check_params` for a whole model. A weight that is unused and yet cannot change a result gets a notice."""
    _require_mapping(params)
    spec = model_spec(config)
    strays = [name for name in ("embed", "head", "relative") if name not in spec and _holds_ours(params, name)]
    harmless = []
    if "head" in strays and not config.has_head:
        harmless.append("head")
    if "embed" in strays and set(params["embed"]) == {"tokens"}:
        harmless.append("embed")
    check_params(params, spec, set(strays) - set(harmless))
    for name in harmless:
        warnings.warn(f"params[{name!r}] is not used: this Config has no place for it.", stacklevel=2)


def check_entries(params: Params, spec: Spec, *names: str) -> None:
    """For a function that reads only these top-level entries: each holds the spec's weights, and no others."""
    _require_mapping(params)
    for name in names:
        if name not in spec and not _holds_ours(params, name):
            continue
        wanted, found = (flatten(tree.get(name, {}), f"{name}/") for tree in (spec, params))
        for path in sorted(wanted.keys() ^ found.keys()):
            if path in wanted:
                raise _misfit(path, "missing", wanted[path].shape)
            raise _misfit(path, jnp.shape(found[path]), "absent")
