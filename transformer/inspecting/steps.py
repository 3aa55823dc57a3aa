"""A trace's steps, as titled numbers. The page and the terminal only lay these out, so they always agree.

T tokens, S keys, H heads. An array with fewer heads than its mixer has one for each group of neighbouring heads.
"""
# ruff: noqa: RUF001

from dataclasses import dataclass, field

import numpy as np
from jaxtyping import Bool, Float, Int

from transformer.config import Config
from transformer.functional.block import part_of
from transformer.functional.hooks import CROSS
from transformer.inspecting import wording
from transformer.inspecting.recording import Recording, sites_of
from transformer.part_records import is_built_in
from transformer.sublayers.gemma_feed_forward import GemmaFeedForward
from transformer.sublayers.routed_experts import RoutedExperts

Sites = dict[str, np.ndarray]
Vectors = dict[str, np.ndarray]  # by title


@dataclass(frozen=True)
class Scores:
    """From query · key to the attention weights."""

    terms: dict[str, Float[np.ndarray, "H T S"]]  # by title: the dot product first, and the score last
    weights: Float[np.ndarray, "H T S"]
    visible: Bool[np.ndarray, "T S"]
    scale: float = 1.0
    sinks: Float[np.ndarray, " H"] | None = None

    @property
    def sink_weights(self) -> Float[np.ndarray, "H T"]:
        return np.maximum(1 - self.weights.sum(-1), 0)


@dataclass(frozen=True)
class Mixer:
    """A sublayer in which tokens meet: attention, which has `scores`, or a recurrence. Its vectors are [T,H,size]."""

    title: str
    notes: list[str]
    formula: list[str] = field(default_factory=list)
    inputs: Vectors = field(default_factory=dict)  # of the token that is followed
    columns: Vectors = field(default_factory=dict)  # of each token that it reads
    outputs: Vectors = field(default_factory=dict)
    scores: Scores | None = None

    @property
    def heads(self) -> int:
        return max((x.shape[1] for x in self.inputs.values()), default=0)


@dataclass(frozen=True)
class Routing:
    """Each token's k experts."""

    experts: Int[np.ndarray, "T k"]
    logits: Float[np.ndarray, "T k"]
    weights: Float[np.ndarray, "T k"]
    shared: Float[np.ndarray, " T"] | None  # the weight of a shared expert


@dataclass(frozen=True)
class FeedForward:
    title: str
    notes: list[str]
    formula: list[str]
    routing: Routing | None


@dataclass(frozen=True)
class LayerSteps:
    mixer: Mixer
    cross: Mixer | None
    feed_forward: FeedForward
    stream: Vectors  # [T,size]: from the layer's input to its output
    stream_notes: list[str]

    @property
    def heads(self) -> int:
        return max(self.mixer.heads, self.cross.heads if self.cross else 0)


def input_steps(trace: Recording) -> Vectors:
    """From the token's embedding to the first layer's input. A title's sign says what it does to those above."""
    config, steps = trace.config, {"token embedding": trace.token_rows}
    total = trace.token_rows * np.float32(config.embed_scale)
    if config.embed_scale != 1:
        steps[f"scaled by {config.embed_scale:.4g}"] = total
    for title, rows in (("+ position", trace.position_rows), ("+ token type", trace.type_rows)):
        if rows is not None:
            steps[title], total = rows, total + rows
    if config.embed_norm:
        return steps | {"= sum": total, "normalised: input to layer 0": trace.activations["embed"]}
    return steps | {"= input to layer 0": trace.activations["embed"]}


def layer_steps(trace: Recording, index: int) -> LayerSteps:
    layer, sites = trace.layers[index], sites_of(trace, index)
    mixer = _self_attention(trace, index, sites) if "raw_scores" in sites else _without_attention(trace, index, sites)
    cross = None
    if layer.cross is not None:
        crossing = {site.removeprefix(CROSS): x for site, x in sites.items() if site.startswith(CROSS)}
        everything = np.ones(crossing["attn_weights"].shape[1:], bool)
        cross = _attention("Cross-attention", [], crossing, everything, layer.cross.config)
    return LayerSteps(mixer, cross, _feed_forward(layer.config, sites), *_stream(trace, index, sites))


def _self_attention(trace: Recording, index: int, sites: Sites) -> Mixer:
    layer, visible = trace.layers[index], trace.visible_by_layer[index]
    if not layer.attended:
        notes = [wording.custom_note(part_of("attn", layer.config)), "It computes its own scores and weights."]
        return _attention("Self-attention", notes, sites, visible, None)
    notes = wording.self_attention_notes(trace, index, sites["q"].shape[-1])
    return _attention("Self-attention", notes, sites, visible, layer.attended[-1].config)


def _attention(title: str, notes: list[str], sites: Sites, visible: np.ndarray, config: Config | None) -> Mixer:
    """`config` is the one that the formula got, if the part used that formula."""
    _, heads, size = sites["q"].shape
    formula, scale, output = [], 1.0, "output"
    if config is not None:
        softmax = "softmax(scores and the sink's score)" if "sinks" in sites else "softmax(scores)"
        formula, scale = [wording.score_formula(config, size), f"weights = {softmax}"], wording.scale_of(config, size)
        notes = notes + wording.score_notes(config, heads, sites["k"].shape[1])
        output = "Σ weight × value"
    if "sinks" in sites:
        notes = [*notes, "The attention sink has a learned score and no value. It takes its share of the weight."]

    inputs = _titled(sites, {"q": "query", "kv_latent": "its KV latent"})
    outputs = {output: sites["head_out"]}
    if "attn_gate" in sites:
        outputs |= {"× sigmoid gate": sites["attn_gate"], "= gated output": sites["head_out"] * sites["attn_gate"]}
    terms = _titled(sites, {"raw_scores": "query · key", "position_bias": "bias", "attn_scores": "score"})
    scores = Scores(terms, sites["attn_weights"], visible, scale, sites.get("sinks"))
    return Mixer(title, notes, formula, inputs, _titled(sites, {"k": "key", "v": "value"}), outputs, scores)


def _without_attention(trace: Recording, index: int, sites: Sites) -> Mixer:
    if "delta_out" in sites:
        gates = {"decay": np.exp(sites["delta_log_decay"])[..., None], "beta": sites["delta_beta"][..., None]}
        columns = {"key": sites["delta_k"], **gates, "value": sites["delta_v"]}
        inputs, outputs = {"query": sites["delta_q"]}, {"query · state": sites["delta_out"]}
        return Mixer("Gated DeltaNet", wording.DELTA_NOTES, wording.DELTA_RULE, inputs, columns, outputs)
    part = part_of("attn", trace.layers[index].config)
    notes = [wording.custom_note(part)]
    if part.state is not None:
        return Mixer("Recurrent layer", [*notes, "It keeps a recurrent state, and has no attention weights."])
    return Mixer("Token mixer", [*notes, "It does not use call.attend, so the trace has no attention weights for it."])


def _feed_forward(config: Config, sites: Sites) -> FeedForward:
    title, routing = "Feed-forward network (MLP)", None
    if {"router", "expert_ids", "expert_gates"} <= sites.keys():
        shared = None
        if isinstance(config.feed_forward_part, RoutedExperts) and config.feed_forward_part.shared:
            shared = sites["shared_gate"][:, 0] if "shared_gate" in sites else np.ones(len(sites["router"]))
        logits = np.take_along_axis(sites["router"], sites["expert_ids"], -1)
        title, routing = "Mixture of experts (MoE)", Routing(sites["expert_ids"], logits, sites["expert_gates"], shared)
    return FeedForward(title, wording.feed_forward_notes(config), wording.feed_forward_formula(config), routing)


def _stream(trace: Recording, index: int, sites: Sites) -> tuple[Vectors, list[str]]:
    """The residual stream before a layer, each update, and the stream after it."""
    config = trace.layers[index].config
    is_gemma = isinstance(config.feed_forward_part, GemmaFeedForward)
    parts = (part_of("attn", config), part_of("mlp", config))
    notes = []
    if any(part.owns_residual and not is_built_in(part) for part in parts):
        notes.append("A custom part rewrites the residual stream, so these rows need not add up.")
    elif config.norm_position == "post":
        notes.append("The residual stream is normalised after each addition (post-norm), so these rows do not add up.")
    result = f"output of layer {index}" if notes else f"= output of layer {index}"
    if config.norm_position in ("both", "output"):
        notes.append("Each update is shown after its own norm.")
    elif is_gemma:
        notes.append("The feed-forward update is shown after its own norm.")

    rows = {f"input to layer {index}": trace.activations["resid"][index - 1] if index else trace.activations["embed"]}
    rows |= {f"+ {title}": x for title, x in _titled(sites, _update_titles("raw_scores" in sites)).items()}
    return rows | _titled(sites, {"layer_scale": "× layer scalar", "resid": result}), notes


def _update_titles(is_attention: bool) -> dict[str, str]:
    return {
        "attn_out": "attention" if is_attention else "token mixer",
        "cross_out": "cross-attention",
        "mlp_out": "feed-forward",
        "per_layer_out": "per-layer embedding",
    }


def norms_by_layer(trace: Recording) -> dict[str, Float[np.ndarray, "L T"]]:
    """The L2 norm of each update and of the residual stream, by title. It is NaN in a layer without that update."""
    all_attend = all("raw_scores" in sites_of(trace, index) for index in range(len(trace.layers)))
    by_title = _titled(trace.activations, _update_titles(all_attend) | {"resid": "residual stream"})
    missing = np.full(len(trace.ids), np.nan)
    return {
        title: np.stack([missing if x is None else np.linalg.norm(x, axis=-1) for x in layers])
        for title, layers in by_title.items()
    }


def decimals(vectors: Vectors) -> int:
    """How many to show in a table of these, so that small numbers do not all read 0.00."""
    return 4 if all(abs(x).mean() < 0.03 for x in vectors.values()) else 2


def _titled(sites: Sites, titles: dict[str, str]) -> Vectors:
    return {title: sites[site] for site, title in titles.items() if site in sites}
