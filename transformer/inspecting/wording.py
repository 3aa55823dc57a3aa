"""Each layer's formula, and the sentences that explain it. They follow what the layer did, not a family's name."""
# ruff: noqa: RUF001

import math

from transformer.config import Config
from transformer.functional.block import FEED_FORWARD, part_of
from transformer.inspecting.recording import Attending, Layer, Recording
from transformer.inspecting.text import printable
from transformer.part_records import is_built_in
from transformer.parts import Part
from transformer.plurals import counted
from transformer.sublayers.clamped_experts import ClampedExperts
from transformer.sublayers.gated_attention import GatedAttention
from transformer.sublayers.gemma_attention import GemmaAttention
from transformer.sublayers.gemma_feed_forward import GemmaFeedForward
from transformer.sublayers.latent_attention import LatentAttention
from transformer.sublayers.olmo_attention import OlmoAttention
from transformer.sublayers.routed_experts import RoutedExperts
from transformer.sublayers.value_embeddings import ValueEmbeddings

DELTA_RULE = ["state = decay × state", "state += beta × outer(key, value - key · state)", "output = query · state"]
DELTA_NOTES = [
    "This layer is recurrent, so it has no attention weights. Each token in turn updates a state of fixed size.",
    "Queries, keys and values are shown as the rule gets them. The output then passes an RMSNorm and a gate.",
]
ACTIVATIONS = {"gelu": "GELU", "gelu_tanh": "GELU", "relu": "ReLU", "relu2": "ReLU²", "silu": "SiLU"}
GATED = {"gelu": "GeGLU", "gelu_tanh": "GeGLU", "relu": "ReGLU", "silu": "SwiGLU"}


def custom_note(part: Part) -> str:
    return f"This is the custom part {printable(repr(part.name))}."


def cut_note(trace: Recording) -> str | None:
    if not trace.is_cut:
        return None
    length = counted(len(trace.ids) - 1, "{} tokens")
    return f"The model's reply was cut at {length}. To trace a longer one, give it as the target (--target)."


def scale_of(config: Config, size: int) -> float:
    """The factor on query · key."""
    return size**-0.5 if config.attention_scale is None else config.attention_scale


def score_formula(config: Config, size: int) -> str:
    scale, score = scale_of(config, size), "query · key"
    divisor = round(scale**-2)
    if not math.isclose(divisor, scale**-2, rel_tol=1e-6):
        score += f" × {scale:.6g}"
    elif divisor != 1:
        score += f" ÷ √{divisor}"
    if config.attention_cap is not None:
        score = f"{config.attention_cap:g} × tanh({score} ÷ {config.attention_cap:g})"
    if config.relative_buckets:
        score += " + bias"
    return f"score = {score}" if config.score_mod is None else f"score = score_mod({score})"


def score_notes(config: Config, heads: int, kv_heads: int) -> list[str]:
    """What holds for self-attention and cross-attention alike."""
    notes = []
    if config.attention_scale == 1:
        notes.append("This model does not scale its scores by the head size.")
    if config.attention_cap is not None:
        notes.append(f"The tanh is a soft cap of {config.attention_cap:g} on the scores.")
    if config.relative_buckets:
        notes.append("The bias is T5's relative position bias, learned for each head and each bucket of distances.")
    if config.score_mod is not None:
        notes.append("score_mod is the function that the Config gives.")
    if kv_heads < heads:
        notes.append(
            f"Grouped-query attention (GQA): {heads} query heads share {counted(kv_heads, '{} key/value heads')}."
        )
    return notes


def self_attention_notes(trace: Recording, index: int, size: int) -> list[str]:
    layer = trace.layers[index]
    part, last = part_of("attn", layer.config), layer.attended[-1]
    notes = _built_in_attention_notes(layer.config) if is_built_in(part) else _custom_attention_notes(layer)
    notes += _position_notes(layer, last, size)
    if last.config.window is not None:
        notes.append(f"Sliding window: a query sees only keys that are fewer than {last.config.window} positions away.")
    if last.borrowed is not None:
        lender = max(earlier for earlier in range(index + 1) if last.borrowed in trace.layers[earlier].published)
        notes.append(f"KV sharing: the keys and values are those of layer {lender}.")
    return notes


def _custom_attention_notes(layer: Layer) -> list[str]:
    part = part_of("attn", layer.config)
    notes = [custom_note(part)]
    if len(layer.attended) > 1:
        notes.append(f"It attends {len(layer.attended)} times, and the last time is shown.")
    if part.state is not None:
        notes.append("It also keeps a recurrent state, which is not shown.")
    return notes


def _built_in_attention_notes(config: Config) -> list[str]:
    part, notes = config.attention_part, []
    if isinstance(part, LatentAttention):
        notes.append(
            "Multi-head latent attention (MLA): all heads' keys and values are expanded from a latent of "
            f"{part.kv_rank} dimensions, except the keys' last {part.head_sizes(config)[1]}, which the heads share."
        )
    if isinstance(part, GatedAttention):
        notes.append("Gated attention: a sigmoid gate scales each dimension of the head's output.")
    if isinstance(part, ValueEmbeddings):
        notes.append("Each value includes a gated value embedding of its token.")
    if config.qk_norm or isinstance(part, OlmoAttention):
        notes.append("Queries and keys are shown after their RMSNorm (QK-norm).")
    if isinstance(part, GemmaAttention):
        notes.append("Values are shown after their RMSNorm.")
        if part.keys_as_values:
            notes.append("Keys and values come from the same projection.")
    return notes


def _position_notes(layer: Layer, last: Attending, size: int) -> list[str]:
    if last.rotated == size:
        return ["Queries and keys are shown after RoPE."]
    if last.rotated:
        return [f"Queries and keys are shown after partial RoPE, which rotates {last.rotated} of {size} dimensions."]
    may_have_its_own = not is_built_in(part_of("attn", layer.config)) or last.config.score_mod is not None
    if layer.config.positions == "none" and not last.config.relative_buckets and not may_have_its_own:
        return ["This layer has no positional encoding (NoPE)."]
    return []


def feed_forward_formula(config: Config) -> list[str]:
    part = part_of("mlp", config)
    if not is_built_in(part):
        return []
    activation = ACTIVATIONS[config.activation]
    network = f"down({activation}(gate(x)) × up(x))" if config.gated else f"down({activation}(up(x)))"
    if isinstance(part, ClampedExperts):
        network = f"down(gate(x) × sigmoid({part.alpha:g} × gate(x)) × (up(x) + 1))"
    if not has_experts(config):
        return [f"output = {network}"]
    output = "Σ weight × expert(x)"
    if isinstance(part, RoutedExperts) and part.shared:
        output += " + shared weight × shared expert(x)" if part.shared_gate else " + shared expert(x)"
    if isinstance(part, GemmaFeedForward):
        output = f"norm(dense network(x)) + norm({output})"
    return [f"expert(x) = {network}", f"output = {output}"]


def has_experts(config: Config) -> bool:
    return bool(config.num_experts) and part_of("mlp", config) != FEED_FORWARD


def feed_forward_notes(config: Config) -> list[str]:
    part = part_of("mlp", config)
    if not is_built_in(part):
        return [custom_note(part)]
    if not has_experts(config):
        kind = GATED.get(config.activation, "gated") if config.gated else "two-layer"
        return [f"This is a {kind} network with {config.ff_size} hidden units."]

    routed = part if isinstance(part, RoutedExperts) else RoutedExperts()
    weights = f"The weights are the {routed.scoring} of its logits"
    weights += ", normalised over the chosen experts" if config.normalize_gates else ""
    weights += f", times {routed.scale:g}" if routed.scale != 1 else ""
    weights += ", times a learned scale for each expert" if isinstance(part, GemmaFeedForward) else ""
    notes = [f"The router chooses {config.experts_per_token} of {config.num_experts} experts. {weights}."]
    if routed.scoring == "sigmoid":
        notes.append("A selection bias for each expert affects the choice, but not the weights.")
    if routed.top_groups < routed.groups:
        notes.append(f"The choice is limited to the best {routed.top_groups} of {routed.groups} groups of experts.")
    if routed.shared:
        notes.append("Every token also goes through a shared expert.")
    if isinstance(part, ClampedExperts):
        notes.append(f"Each expert clamps gate(x) to at most {part.limit:g}, and up(x) to ±{part.limit:g}.")
    return notes
