"""Capturing and editing activations. Site names are static; what an edit selects and writes is traced."""

import dataclasses
import operator
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Int

from transformer.config import Config, distinct_layers
from transformer.errors import UserError
from transformer.functional.checks import broadcasts, check_range, concrete
from transformer.plan import encoder_of, plan_of

# Each site's axes, for one layer.
SITES = {
    "embed": "BTD",
    "q": "BTHK",
    "k": "BTGK",
    "v": "BTGK",
    "attn_scores": "BHTS",
    "attn_weights": "BHTS",
    "head_out": "BTHK",
    "attn_out": "BTD",
    "resid_mid": "BTD",
    "mlp_hidden": "BTF",
    "mlp_out": "BTD",
    "resid": "BTD",
}
CROSS, ENCODER = "cross_", "encoder_"  # an encoder has all the sites above, with its prefix
CROSS_SITES = {CROSS + site: SITES[site] for site in ("q", "attn_scores", "attn_weights", "head_out")}
CROSS_SITES["cross_out"] = "BTD"
# What the parts in sublayers/ tap. Like a user's sites, they are edited by layer and position, and not by head.
PART_SITES = {
    "attn": ("attn_gate", "kv_latent", "delta_q", "delta_k", "delta_v", "delta_beta", "delta_log_decay", "delta_out"),
    "mlp": ("expert_ids", "expert_gates", "shared_gate", "per_layer_out", "layer_scale"),
}
Selection = Int[ArrayLike, "..."] | Sequence[int] | None
Capture = str | Iterable[str] | Mapping[str, int | Sequence[int] | None]
Captures = tuple[tuple[str, tuple[int, ...] | None], ...]  # (site, its layers or None for all), hashable


def site_axes(site: str) -> str:
    """Of a part's own site, all that is assumed is that rows and tokens come first."""
    return (SITES | CROSS_SITES).get(site.removeprefix(ENCODER), "BT")


def _check_site(site: str, config: Config) -> None:
    """Which sites a user's part has is known only once it is traced."""
    has_own_parts = config.attention_part is not None or config.feed_forward_part is not None
    of_mlp = dict.fromkeys("router" if layer.num_experts else "mlp_hidden" for layer in distinct_layers(config))
    in_stack = [each for name in SITES for each in (of_mlp if name == "mlp_hidden" else [name])]
    sites = [*in_stack, *CROSS_SITES] if config.has_source else list(in_stack)
    if config.encoder_layers:
        sites += [ENCODER + name for name in in_stack]
    if site not in sites and not has_own_parts:
        raise UserError(f"Unknown site {site!r}. The sites are: {', '.join(sites)}.")


def in_encoder(site: str, config: Config) -> bool:
    return config.encoder_layers > 0 and site.startswith(ENCODER)


def require_sites(wanted: Iterable[str], edits: Iterable["Edit"], by_layer: Sequence[Collection[str]]) -> None:
    """`by_layer` has the sites that each layer has tapped."""
    tapped = dict.fromkeys(site for sites in by_layer for site in sites)
    for site in wanted:
        if site not in tapped:
            raise UserError(
                f"This model has no site {site!r}: a part of your own must call.tap it. "
                f"Its sites are: embed, {', '.join(tapped)}."
            )
    for edit in edits:
        if any(edit.site not in by_layer[index] for index in edit._required_in):
            others = [index for index, sites in enumerate(by_layer) if edit.site in sites]
            raise UserError(f"An edit of {edit.site!r} names a layer that lacks it. These layers have it: {others}.")


def _replace(x: Array, value: Array) -> Array:
    return value


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Edit:
    """A change to one site. Make it with `replace`, `add`, `scale`, `zero` or `apply`.

    Each takes `layers`, `heads` and `positions`: a number or several, and all by default. A value
    broadcasts to the site's shape in one layer, or has a leading layer axis, as captures do.
    """

    site: str = field(metadata={"static": True})
    function: Callable[..., Array] = field(metadata={"static": True})
    value: Any = None
    layers: Any = None
    heads: Any = None
    positions: Any = None
    # `layers` is traced, so this says which kinds of layer must have the site. Each is known by its first layer.
    _required_in: frozenset[int] = field(default=frozenset(), metadata={"static": True}, repr=False)

    @classmethod
    def apply(
        cls,
        site: str,
        function: Callable[..., Array],
        value: Any = None,
        *,
        layers: Selection = None,
        heads: Selection = None,
        positions: Selection = None,
    ) -> "Edit":
        """Put `function(x)` in place of x, or `function(x, value)` if a value is given."""
        if heads is not None and not {"H", "G"} & set(site_axes(site)):
            raise UserError(f"The site {site!r} has no heads. To edit a head's output, use 'head_out'.")
        if layers is not None and site.removeprefix(ENCODER) == "embed":
            raise UserError(f"The site {site!r} comes before the layers, so leave out layers.")
        if isinstance(value, list | tuple):
            value = jnp.asarray(value)
        return cls(site, function, value, *(_indices(x) for x in (layers, heads, positions)))

    @classmethod
    def replace(cls, site: str, value: ArrayLike, **where: Selection) -> "Edit":
        """Put `value` in place of the activations. `where` takes `layers`, `heads` and `positions`."""
        return cls.apply(site, _replace, value, **where)

    @classmethod
    def add(cls, site: str, value: ArrayLike, **where: Selection) -> "Edit":
        """Add `value` to the activations. `where` takes `layers`, `heads` and `positions`."""
        return cls.apply(site, operator.add, value, **where)

    @classmethod
    def scale(cls, site: str, factor: ArrayLike, **where: Selection) -> "Edit":
        """Multiply the activations by `factor`. `where` takes `layers`, `heads` and `positions`."""
        return cls.apply(site, operator.mul, factor, **where)

    @classmethod
    def zero(cls, site: str, **where: Selection) -> "Edit":
        """Set the activations to zero. `where` takes `layers`, `heads` and `positions`."""
        return cls.replace(site, 0.0, **where)


def _indices(chosen: Any) -> Any:
    if chosen is None:
        return None
    traced = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(chosen))
    indices = (jnp if traced else np).asarray(chosen).reshape(-1)
    if indices.size and not jnp.issubdtype(indices.dtype, jnp.integer):
        raise UserError(f"layers, heads and positions are chosen by whole numbers, got {indices.dtype}.")
    return indices.astype(np.int32)


def _layers(layers: Any, site: str, config: Config) -> Any:
    """Layer numbers from 0, where -1 is the last."""
    depth = config.encoder_layers if in_encoder(site, config) else config.num_layers
    known = concrete(layers)
    if known is not None:
        from_the_end = (known < 0) & (known >= -depth)
        check_range("Layer", known[~from_the_end], depth)
    return layers + depth * (layers < 0)


def _fewest_heads(edit: Edit, config: Config) -> int:
    """Of the layers that an edit selects."""
    known = None if in_encoder(edit.site, config) else concrete(edit.layers)
    layers = distinct_layers(config) if known is None or not known.size else map(config.layer, known.tolist())
    return min(layer.kv_heads if "G" in site_axes(edit.site) else layer.num_heads for layer in layers)


def _with_required_layers(edit: Edit, config: Config) -> Edit:
    """Only in a hybrid model can a layer lack a site that another has. Elsewhere, one program serves all layers."""
    layers = plan_of(encoder_of(config) if in_encoder(edit.site, config) else config).layers
    sublayers = {(layer.attention_part, layer.feed_forward_part, bool(layer.num_experts)) for layer in set(layers)}
    if len(sublayers) == 1 or (known := concrete(edit.layers)) is None:
        return edit
    return dataclasses.replace(edit, _required_in=frozenset(layers.index(layers[index]) for index in known.tolist()))


def check_edits(edits: Edit | Iterable[Edit], config: Config, length: int | None) -> tuple[Edit, ...]:
    """Refuse an edit that would select nothing. `length` bounds positions, where it is known."""
    checked = []
    for edit in [edits] if isinstance(edits, Edit) else edits:
        if not isinstance(edit, Edit):
            raise UserError(f"edits must hold Edit values, such as Edit.zero('head_out'), got {edit!r}.")
        _check_site(edit.site, config)
        check_range("Position", edit.positions, 2**31 if length is None or in_encoder(edit.site, config) else length)
        if edit.layers is not None:
            edit = dataclasses.replace(edit, layers=_layers(edit.layers, edit.site, config))
            edit = _with_required_layers(edit, config)
        if edit.heads is not None:
            check_range("Head", edit.heads, _fewest_heads(edit, config))
        checked.append(edit)
    return tuple(checked)


def check_capture(capture: Capture, config: Config) -> Captures:
    names = [capture] if isinstance(capture, str) else capture
    wanted = names if isinstance(names, Mapping) else dict.fromkeys(names)
    captures = []
    for site, layers in wanted.items():
        _check_site(site, config)
        if layers is not None and not _indices(layers).size:
            raise UserError(f"The capture of {site!r} names no layer. Give some, or None for all.")
        captures.append((site, None if layers is None else tuple(_layers(_indices(layers), site, config).tolist())))
    return tuple(captures)


def apply_edit(edit: Edit, x: Array, layer: Array | int, positions: Int[Array, "#B T"], depth: int) -> Array:
    axes = site_axes(edit.site).replace("G", "H").ljust(x.ndim, "_")

    def along(names: str, flags: Array) -> Array:
        return flags.reshape([flags.shape[names.index(a)] if a in names else 1 for a in axes])

    value = edit.value
    if hasattr(value, "ndim") and edit.function in (_replace, operator.add, operator.mul):
        if value.ndim == x.ndim + 1 and len(value) in (1, depth):
            value = value[0] if len(value) == 1 else value[layer]
        if not broadcasts(value.shape, x.shape):
            raise UserError(f"An edit's value of shape {value.shape} does not fit {edit.site!r}, which is {x.shape}.")
        value = jnp.broadcast_to(value, x.shape)
    new = edit.function(x) if value is None else edit.function(x, value)
    if jnp.shape(new) != x.shape:
        raise UserError(f"An edit of {edit.site!r} returned shape {jnp.shape(new)} for one of {x.shape}.")
    chosen = jnp.ones([1] * x.ndim, bool)
    if edit.layers is not None:
        chosen &= (edit.layers == layer).any()
    if edit.heads is not None:
        chosen &= along("H", jnp.isin(jnp.arange(x.shape[axes.index("H")]), edit.heads))
    if edit.positions is not None:
        if site_axes(edit.site) == "BT" and (x.ndim < 2 or not broadcasts(positions.shape, x.shape[:2])):
            raise UserError(f"To edit {edit.site!r} by position, it must be [batch, length, ...], not {x.shape}.")
        chosen &= along("BT", jnp.isin(positions, edit.positions))
    return jnp.where(chosen, new.astype(x.dtype), x)
