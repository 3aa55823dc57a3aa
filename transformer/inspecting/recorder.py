"""Runs the model's own blocks, and keeps what each layer computed and how it attended.

A capture is one array for all layers, and holds no mask or scale. A trace needs those, and layers that differ.
"""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from transformer.config import Config
from transformer.functional.attention import attention_scores
from transformer.functional.block import part_of, run_block
from transformer.functional.call import Call
from transformer.functional.encoder import read_source
from transformer.functional.experts import EXPERTS, route
from transformer.functional.hooks import CROSS, CROSS_SITES, PART_SITES, SITES
from transformer.functional.inputs import Inputs
from transformer.functional.layers import Hidden
from transformer.functional.masks import Mask
from transformer.functional.network import run_embedding
from transformer.functional.passes import LayerPass, begin
from transformer.functional.positions import Frequencies, bias_by_distance, relative_bias
from transformer.functional.stack import run_layers
from transformer.inspecting.recording import Attending, Layer
from transformer.kernels.choice import Needs
from transformer.part_records import is_built_in
from transformer.parts import Params
from transformer.weights.checks import check_model

ATTENTION_SITES = ("q", "k", "v", "attn_scores", "attn_weights", "head_out")
NOTED = ("visible", "position_bias", "sinks", "cross_k", "cross_v")  # arrays that no hook reaches
KEPT = [site for site in (*SITES, *CROSS_SITES, "router", *NOTED) if site != "mlp_hidden"]


@dataclass
class Log:
    """One layer's attentions so far, and what is known of the next."""

    attended: list[Attending] = field(default_factory=list)
    cross: Attending | None = None
    rotated: int = 0
    borrowed: str | None = None


@dataclass(frozen=True, repr=False)
class Recorder(Call):
    """A Call that notes what attention asks of it, and changes no answer."""

    log: Log = field(default_factory=Log)

    def rotate(
        self,
        x: Float[Array, "B T H K"],
        width: int | None = None,
        *,
        interleaved: bool = False,
        frequencies: Frequencies | None = None,
    ) -> Float[Array, "B T H K"]:
        rotated = super().rotate(x, width, interleaved=interleaved, frequencies=frequencies)
        if rotated is not x:
            self.log.rotated = 2 * sum(map(bool, frequencies.radians)) if frequencies else width or x.shape[-1]
        return rotated

    def attend_to(self, q: Float[Array, "B T H K"], name: str, *more: Any, **named: Any) -> Float[Array, "B T H V"]:
        self.log.borrowed = name
        return super().attend_to(q, name, *more, **named)

    def mask_over(self, keys: Float[Array, "B G S K"]) -> Mask:
        self._note("k", keys.swapaxes(1, 2))
        return super().mask_over(keys)

    def needs(self, q: Float[Array, "B T H K"], v: Float[Array, "B G S V"]) -> Needs:
        self._note("v", v.swapaxes(1, 2))
        return dataclasses.replace(super().needs(q, v), hooks=True)

    def modify_scores(self, scores: Float[Array, "B H T S"], mask: Mask) -> Float[Array, "B H T S"]:
        modified, log = super().modify_scores(scores, mask), self.log
        if self.prefix == CROSS:
            log.cross = Attending(self.config)
            return modified
        log.attended.append(Attending(self.config, log.rotated, log.borrowed))
        log.rotated, log.borrowed = 0, None

        visible, bias = mask.dense(), None
        if self.config.relative_buckets and self.shared.bias_by_distance is not None:
            bias = relative_bias(self.shared.bias_by_distance, mask.queries.position, mask.keys.position)
        self._note("visible", jnp.ones_like(scores[:, 0], bool) if visible is None else visible[:, 0])
        self._note("position_bias", bias)
        self._note("sinks", None if self.sinks is None else self.sinks[None])
        return modified

    def _note(self, site: str, x: Array | None) -> None:
        if x is None:  # an earlier attention of this layer may have had one
            self.collector.sites.pop(self.prefix + site, None)
        else:
            self.collector.sites[self.prefix + site] = x


def _recorded_block(params: Params, x: Hidden, config: Config, call: Call) -> Hidden:
    recorder = Recorder(**vars(call))
    x = run_block(params, x, config, recorder)
    log, found = recorder.log, call.collector.sites
    if part_of("mlp", config) is EXPERTS:
        found["expert_gates"], found["expert_ids"] = route(found["router"], config, call)

    # In a user's part, the same names may mean something else.
    of_parts = [site for name, sites in PART_SITES.items() if is_built_in(part_of(name, config)) for site in sites]
    sites = {site: _first_row(found[site]) for site in KEPT + of_parts if jnp.ndim(found.get(site, 0))}
    if not log.attended and all(jnp.ndim(found.get(site, 0)) == 4 for site in ATTENTION_SITES):
        sites["visible"] = (sites["attn_weights"] != 0).any(0)  # a part with a softmax of its own tells no more
    for prefix in [""] * ("visible" in sites) + [CROSS] * config.has_source:
        keys = found[f"{prefix}k"].swapaxes(1, 2)
        sites[f"{prefix}raw_scores"] = attention_scores(found[f"{prefix}q"], keys, scale=1.0)[0]

    # There is no cache, so its place is free, and the stack returns what lies there layer by layer.
    record: Any = sites, Layer(config, tuple(log.attended), log.cross, tuple(call.collector.published))
    call.collector.written[:] = record
    return x


def _first_row(x: Array) -> Array:
    return x[0].astype(jnp.float32) if jnp.issubdtype(x.dtype, jnp.floating) else x[0]


def record_pass(params: Params, inputs: Inputs, config: Config) -> tuple[Float[Array, "T D"], tuple[Any, ...]]:
    """For one row: the first block's input, and for each layer its arrays by site and its `Layer`."""
    check_model(params, config)
    shared = begin(config, inputs)
    if inputs.source is not None:
        shared = dataclasses.replace(shared, source=read_source(params, inputs, config)[0])
    if config.relative_buckets:
        shared = dataclasses.replace(shared, bias_by_distance=bias_by_distance(params["relative"]["table"], config))
    embedded = run_embedding(params["embed"], inputs, config, LayerPass(config, shared))
    _, collected = run_layers(_recorded_block, params["blocks"], embedded, config, shared)
    return embedded[0], collected.cached
