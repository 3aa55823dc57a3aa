"""One tree of Weight per Config, and all that follows from it."""

import functools
import math
import warnings
import zlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from transformer.config import ROTARY, Config, idle_fields
from transformer.errors import UserError
from transformer.parts import Params, Spec, Weight
from transformer.settings import warn_idle
from transformer.trees import flatten, unflatten

# For each top-level entry that only some Configs have, the keys that show it to be ours.
TELLTALES = {
    "embed": ("tokens", "positions", "types", "norm"),
    "head": ("tokens", "transform"),
    "final_norm": ("scale",),
}


def norm_spec(config: Config) -> Spec:
    spec = {"scale": Weight((config.d_model,), ("embed",), "ones")}
    if config.norm == "layer" and config.bias:
        spec["bias"] = Weight((config.d_model,), ("embed",), "zeros")
    return spec


def _linear_spec(shape: tuple[int, int], axes: tuple[str, str | None], bias: bool) -> Spec:
    spec = {"kernel": Weight(shape, axes, "residual" if axes[1] == "embed" else "normal")}
    return spec | {"bias": Weight(shape[1:], axes[1:], "zeros")} if bias else spec


def attention_spec(config: Config) -> Spec:
    d, size = config.d_model, config.head_size
    bias = config.bias if config.qkv_bias is None else config.qkv_bias
    heads = {"q": config.num_heads, "k": config.kv_heads, "v": config.kv_heads}
    spec = {name: _linear_spec((d, n * size), ("embed", "heads"), bias) for name, n in heads.items()}
    spec["out"] = _linear_spec((config.num_heads * size, d), ("heads", "embed"), config.bias)
    if config.qk_norm:
        spec |= {name: {"scale": Weight((size,), (None,), "ones")} for name in ("q_norm", "k_norm")}
    return spec


def feed_forward_spec(config: Config) -> Spec:
    d, f = config.d_model, config.ff_size
    bias = config.bias if config.mlp_bias is None else config.mlp_bias
    names = ("up", "gate") if config.gated else ("up",)
    spec = {name: _linear_spec((d, f), ("embed", "mlp"), bias) for name in names}
    return spec | {"down": _linear_spec((f, d), ("mlp", "embed"), bias)}


def block_spec(config: Config) -> Spec:
    attention, mlp = config.attention_part, config.feed_forward_part
    spec = {
        "attn_norm": norm_spec(config),
        "attn": attention.weights(config) if attention else attention_spec(config),
        "mlp_norm": norm_spec(config),
        "mlp": mlp.weights(config) if mlp else feed_forward_spec(config),
    }
    for path, leaf in flatten(spec).items():
        if not isinstance(leaf, Weight):
            raise UserError(f"A part's weights must be a dict of Weight, but {path} is a {type(leaf).__name__}.")
    return {name: entry for name, entry in spec.items() if entry}


def stack_spec(config: Config) -> Spec:
    def stacked(weight: Weight) -> Weight:
        # Unnamed weights still shard, along their first axis of the model's width.
        first = weight.shape.index(config.d_model) if config.d_model in weight.shape else None
        axes = weight.axes or tuple("embed" if i == first else None for i in range(len(weight.shape)))
        return Weight((config.num_layers, *weight.shape), ("layers", *axes), weight.init)

    spec = {"blocks": jax.tree.map(stacked, block_spec(config))}
    return spec | {"final_norm": norm_spec(config)} if config.final_norm else spec


def model_spec(config: Config) -> Spec:
    d, vocab = config.d_model, config.vocab_size or 0
    embed: Spec = {}
    head: Spec = {}
    if vocab:
        embed["tokens"] = Weight((vocab, d), ("vocab", "embed"))
    if config.positions == "learned":
        embed["positions"] = Weight((config.max_len, d), (None, "embed"))
    if config.num_token_types:
        embed["types"] = Weight((config.num_token_types, d), (None, "embed"))
    if config.embed_norm:
        embed["norm"] = norm_spec(config)
    if config.has_head and not config.tie_embeddings:
        head["tokens"] = Weight((vocab, d), ("vocab", "embed"))
    if config.has_head and config.head == "mlm":
        head["transform"] = _linear_spec((d, d), ("embed", None), config.bias)
        head["norm"] = norm_spec(config)
        head["bias"] = Weight((vocab,), ("vocab",), "zeros")
    spec = {"embed": embed, **stack_spec(config), "head": head}
    return {name: entry for name, entry in spec.items() if entry}


def _map_spec(function: Callable[[str, Weight], Any], spec: Spec) -> Params:
    return unflatten({path: function(path, weight) for path, weight in flatten(spec).items()})


def _is_stacked(weight: Weight) -> bool:
    return weight.axes is not None and weight.axes[:1] == ("layers",)


def normal(key: PRNGKeyArray, shape: tuple[int, ...]) -> Float[Array, "..."]:
    return jax.random.normal(key, shape, jnp.float32)


def _init_weight(key: PRNGKeyArray, weight: Weight, config: Config) -> Float[Array, "..."]:
    init, shape = weight.init, weight.shape
    if callable(init):
        if _is_stacked(weight):
            return jax.vmap(lambda k: init(k, shape[1:]))(jax.random.split(key, shape[0]))
        return init(key, shape)
    if init == "ones":
        return jnp.ones(shape, jnp.float32)
    if init == "zeros" or (init == "residual" and config.residual_init == "zeros"):
        return jnp.zeros(shape, jnp.float32)
    std = config.init_std / math.sqrt(2 * config.num_layers) if init == "residual" else config.init_std
    return std * normal(key, shape)


def init_from_spec(key: PRNGKeyArray, spec: Spec, config: Config) -> Params:
    """Each leaf's key comes from its path, so a new option leaves the other weights as they were."""

    def init(path: str, weight: Weight) -> Array:
        return _init_weight(jax.random.fold_in(key, zlib.crc32(path.encode())), weight, config)

    return _map_spec(init, spec)


@functools.partial(jax.jit, static_argnames="config")
def init_params(key: PRNGKeyArray, config: Config) -> Params:
    """New float32 weights, as nested dicts. Those under "blocks" have a leading layer axis."""
    # Only what differs from a default: equal Configs share this trace, whichever fields were given.
    changed = [name for name in ROTARY if getattr(config, name) != getattr(Config, name)]
    warn_idle({name: reason for name, reason in idle_fields(config).items() if name in changed})
    return init_from_spec(key, model_spec(config), config)


def count_params(config: Config) -> int:
    """How many numbers the model holds. Tied weights count once."""
    return count_spec(model_spec(config))


def count_spec(spec: Spec) -> int:
    return sum(math.prod(weight.shape) for weight in jax.tree.leaves(spec))


def layer_params(params: Params, index: int) -> Params:
    """The weights of one block."""
    blocks = params["blocks"]
    depth = len(blocks) if isinstance(blocks, list | tuple) else len(jax.tree.leaves(blocks)[0])
    if isinstance(index, int) and not -depth <= index < depth:
        raise UserError(f"There is no layer {index}: the model has {depth} layers, counted from 0.")
    return blocks[index] if isinstance(blocks, list | tuple) else jax.tree.map(lambda x: x[index], blocks)


def unstack_params(params: Params) -> Params:
    """The same weights with "blocks" as a list of layers, which saves copying them for each decoded token."""
    if isinstance(params["blocks"], list | tuple):
        return params
    leaves, structure = jax.tree.flatten(params["blocks"])
    layers = zip(*(jnp.unstack(leaf) for leaf in leaves), strict=True)
    return {**params, "blocks": [jax.tree.unflatten(structure, layer) for layer in layers]}


def _misfit(path: str, found: Any, wanted: Any) -> UserError:
    return UserError(
        f"The params do not fit the Config: {path} is {found}, and should be {wanted}. "
        "Use the Config that they were made with."
    )


def _require_mapping(params: Any) -> None:
    if not isinstance(params, Mapping):
        raise UserError(f"params must be a dict of arrays, got a {type(params).__name__}.")


def _stacked_shapes(layer: Params, depth: int) -> dict[str, tuple[int, ...]]:
    """The shapes that `depth` such layers have once stacked, with kernels that decoding transposed put back."""
    shapes = {}
    for path, x in flatten(layer, "blocks/").items():
        shape = x.shape[::-1] if path.endswith("/kernel_t") else x.shape
        shapes[path.replace("/kernel_t", "/kernel")] = (depth, *shape)
    return shapes


def _require_shapes(found: Mapping[str, tuple[int, ...]], spec: Spec) -> None:
    wanted = {path: tuple(weight.shape) for path, weight in flatten(spec).items()}
    for path in sorted(wanted.keys() | found.keys()):
        if wanted.get(path) != found.get(path) and "/lora/" not in path:
            raise _misfit(path, found.get(path, "missing"), wanted.get(path, "absent"))


def check_params(params: Params, spec: Spec, reserved: Iterable[str] = ()) -> None:
    """Refuse weights that were not made for this spec: a stray or missing one would change the result.

    Top-level entries of the caller's own, such as a classifier, may ride along. `reserved` names those that
    another Config would use.
    """
    _require_mapping(params)
    names = {*spec, *reserved, "final_norm"} if "blocks" in spec else {*spec, *reserved}
    ours = {name: entry for name, entry in params.items() if name in names}
    layers = ours.pop("blocks") if isinstance(ours.get("blocks"), list | tuple) else []
    found = {path: tuple(x.shape) for path, x in flatten(ours).items()}
    for layer in layers or [{}]:
        _require_shapes(found | _stacked_shapes(layer, len(layers)), spec)


def _holds_ours(params: Params, name: str) -> bool:
    """Whether this top-level entry is a model's, and not the caller's own under a likely name."""
    entry = params.get(name)
    return isinstance(entry, Mapping) and any(key in entry for key in TELLTALES[name])


def check_model(params: Params, config: Config) -> None:
    """`check_params` for a whole model. A weight that is unused and yet cannot change a result gets a notice."""
    _require_mapping(params)
    spec = model_spec(config)
    strays = [name for name in ("embed", "head") if name not in spec and _holds_ours(params, name)]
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
            if "/lora/" not in path:
                raise _misfit(path, jnp.shape(found[path]), "absent")


def _is_matrix(weight: Weight) -> bool:
    return len(weight.shape) - _is_stacked(weight) >= 2


def decay_mask_of(spec: Spec) -> Params:
    return jax.tree.map(_is_matrix, spec)


def muon_axes_of(spec: Spec) -> Params:
    from optax.contrib import MuonDimensionNumbers

    def axes(weight: Weight) -> MuonDimensionNumbers | None:
        rank = len(weight.shape)
        return MuonDimensionNumbers(rank - 2, rank - 1) if _is_stacked(weight) and _is_matrix(weight) else None

    return jax.tree.map(axes, spec)


def weight_decay_mask(config: Config) -> Params:
    """True for matrices and embedding tables; false for biases and norm scales, stacked or not."""
    return decay_mask_of(model_spec(config))


def muon_axes(config: Config) -> Params:
    """Optax's `muon_weight_dimension_numbers`: each block matrix on its own, and None (AdamW) elsewhere."""
    return muon_axes_of(model_spec(config))
