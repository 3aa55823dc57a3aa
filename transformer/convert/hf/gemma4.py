"""Gemma 4's text model."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from transformer.config import Config
from transformer.convert.hf.decoders import LLAMA, ROTARY_FIXED
from transformer.convert.hf.gemma import BASES, SETTINGS
from transformer.convert.hf.keys import checked, optional, positive
from transformer.convert.hf.rotary import read_rope_by_kind, write_rope_by_kind
from transformer.convert.hf.tables import SAME, TRANSPOSED, Family, Layout, Tensors, linear, norm, table, under
from transformer.convert.hf.windows import (
    FULL,
    SLIDING,
    layer_kinds,
    narrowest_window,
    read_kinds,
    shortest_pattern,
    window_by_kind,
)
from transformer.errors import UserError
from transformer.plan import plan_of
from transformer.sublayers.gemma_attention import GemmaAttention
from transformer.sublayers.gemma_feed_forward import GemmaFeedForward

WINDOW, VOCABULARY = 512, 262144
ROPE = {
    SLIDING: {"rope_type": "default", "rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
}
HEAD_KEYS = {"head_dim": ("head_dim", 256), "num_kv_heads": ("num_key_value_heads", 4)}  # they may differ by layer


def _flag(settings: Mapping[str, Any], key: str) -> bool:
    return bool(optional(settings, key, bool, "config.json"))


def _kinds(settings: Mapping[str, Any]) -> list[str]:
    """transformers makes the last layer full, whatever layer_types says."""
    return [*read_kinds(settings, 30, lambda layer: (layer + 1) % 6 != 0)[:-1], FULL]


def _sharing(settings: Mapping[str, Any], kinds: list[str]) -> list[str]:
    """The last layers borrow keys and values, each from the last layer of its kind that has its own."""
    count = optional(settings, "num_kv_shared_layers", int, "config.json") or 0
    first = len(kinds) - count
    if not 0 < first <= len(kinds) or set(kinds[:first]) != set(kinds):
        raise UserError(f"num_kv_shared_layers={count} is not supported: a layer of each kind must have its own keys.")
    last_of_kind = {kind: layer for layer, kind in enumerate(kinds[:first])}
    lenders = {last_of_kind[kind] for kind in kinds[first:]}
    return ["lends" if layer in lenders else "none" for layer in range(first)] + ["borrows"] * count


def _read_heads(settings: Mapping[str, Any], kinds: list[str]) -> dict[str, Any]:
    """Newer folders list the layers that differ. Older ones have two keys for the full layers."""
    changes: dict[int, Any] = {}
    if "per_layer_config" not in settings:
        full = {"head_dim": settings.get("global_head_dim", 512)}
        if _flag(settings, "attention_k_eq_v") and settings.get("num_global_key_value_heads") is not None:
            full["num_key_value_heads"] = settings["num_global_key_value_heads"]
        changes = {layer: full for layer, kind in enumerate(kinds) if kind == FULL}
    for layer, own in (optional(settings, "per_layer_config", dict, "config.json") or {}).items():
        if not layer.isdecimal() or int(layer) >= len(kinds):
            raise UserError(f"per_layer_config names the layer {layer!r}, and the model has {len(kinds)} layers.")
        changes[int(layer)] = checked(own, dict, f"per_layer_config.{layer}", "config.json")
        for key in own.keys() - {key for key, _ in HEAD_KEYS.values()}:
            raise UserError(f"{key} in per_layer_config is not supported: it would change the result.")

    layers = [{**settings, **changes.get(layer, {})} for layer in range(len(kinds))]
    return {
        ours: shortest_pattern([positive(layer, key, "config.json") or default for layer in layers])
        for ours, (key, default) in HEAD_KEYS.items()
    }


def _read_rope(settings: Mapping[str, Any], kinds: list[str]) -> tuple[dict[str, Any], dict[str, float]]:
    """Config's fields, and for each kind of layer the share of its waves that turn."""
    usual: dict[str, Any] = {}
    fractions: dict[str, Any] = {}
    for kind, rope in (optional(settings, "rope_parameters", dict, "config.json") or ROPE).items():
        usual[kind] = rope
        if isinstance(rope, dict) and rope.get("rope_type") == "proportional":
            fractions[kind] = rope.get("partial_rotary_factor", 1.0)
            scaling = "default" if rope.get("factor", 1) == 1 else "linear"
            usual[kind] = rope | {"rope_type": scaling, "partial_rotary_factor": 1}
    return read_rope_by_kind({**settings, "rope_parameters": usual}, kinds, BASES, scaled=()), fractions


def _read_feed_forward(settings: Mapping[str, Any], sharing: list[str]) -> dict[str, Any]:
    width = optional(
        {"hidden_size_per_layer_input": 256, **settings}, "hidden_size_per_layer_input", int, "config.json"
    )
    rows = settings.get("vocab_size_per_layer_input", VOCABULARY)
    if width and rows != settings.get("vocab_size", VOCABULARY):
        raise UserError(f"vocab_size_per_layer_input={rows} is not supported. It must equal vocab_size.")
    part, fields = GemmaFeedForward(embedding_width=width or 0), {}
    if _flag(settings, "enable_moe_block"):
        count, chosen, units = (
            checked(positive(settings, key, "config.json"), int, key, "config.json")
            for key in ("num_experts", "top_k_experts", "moe_intermediate_size")
        )
        part = dataclasses.replace(part, expert_width=units)
        balance = settings.get("router_aux_loss_coef", 0.0)
        fields = {"num_experts": count, "experts_per_token": chosen, "balance_weight": balance}

    d_ff = positive(settings, "intermediate_size", "config.json") or 9216
    borrowers_d_ff = 2 * d_ff if _flag(settings, "use_double_wide_mlp") else d_ff
    return fields | {
        "d_ff": shortest_pattern([borrowers_d_ff if role == "borrows" else d_ff for role in sharing]),
        "feed_forward_part": (dataclasses.replace(part, embeds=bool(width)), *[part] * (len(sharing) - 1)),
    }


def _read(settings: Mapping[str, Any]) -> dict[str, Any]:
    both_ways = settings.get("use_bidirectional_attention")
    if both_ways not in (None, "vision"):  # which concerns only an image's tokens
        raise UserError(f"use_bidirectional_attention={both_ways!r} is not supported: it would change the result.")
    kinds = _kinds(settings)
    sharing = _sharing(settings, kinds)
    rope, fractions = _read_rope(settings, kinds)
    keys_as_values = _flag(settings, "attention_k_eq_v")
    attention = [
        GemmaAttention(fractions.get(kind, 1.0), keys_as_values and kind == FULL, role)  # type: ignore[arg-type]
        for kind, role in zip(kinds, sharing, strict=True)
    ]
    return {
        **rope,
        **_read_heads(settings, kinds),
        **_read_feed_forward(settings, sharing),
        "attention_part": shortest_pattern(attention),
        "window": window_by_kind(kinds, positive(settings, "sliding_window", "config.json") or WINDOW),
        "embed_scale": (positive(settings, "hidden_size", "config.json") or 2304) ** 0.5,
    }


def _write_rope(config: Config, examples: Mapping[str, Config]) -> dict[str, Any]:
    by_kind = write_rope_by_kind(config, BASES)["rope_parameters"]
    for kind, layer in examples.items():
        assert isinstance(layer.attention_part, GemmaAttention)
        if layer.attention_part.fraction != 1:
            by_kind[kind] |= {"rope_type": "proportional", "partial_rotary_factor": layer.attention_part.fraction}
    return by_kind


def _write(config: Config) -> dict[str, Any]:
    """One layer speaks for all of its kind, so other differences do not survive the round trip of an export."""
    layers, kinds = plan_of(config).layers, layer_kinds(config)
    attention = [layer.attention_part for layer in layers if isinstance(layer.attention_part, GemmaAttention)]
    first, last, feed_forward = layers[0], layers[-1], layers[0].feed_forward_part
    if len(attention) < len(layers) or not isinstance(feed_forward, GemmaFeedForward):
        raise UserError("parts other than GemmaAttention and GemmaFeedForward")
    examples = dict(zip(kinds, layers, strict=True))
    sliding = examples.get(SLIDING, last)
    full_heads = {"head_dim": last.head_size, "num_key_value_heads": last.kv_heads}
    keys = {
        "layer_types": kinds,
        "sliding_window": narrowest_window(config) or WINDOW,
        "rope_parameters": _write_rope(config, examples),
        "head_dim": sliding.head_size,
        "num_key_value_heads": sliding.kv_heads,
        "per_layer_config": {str(layer): full_heads for layer, kind in enumerate(kinds) if kind == FULL},
        "global_head_dim": last.head_size,  # this and the next are for older versions of transformers
        "num_global_key_value_heads": last.kv_heads,
        "attention_k_eq_v": attention[-1].keys_as_values,
        "num_kv_shared_layers": sum(part.sharing == "borrows" for part in attention),
        "intermediate_size": first.ff_size,
        "use_double_wide_mlp": last.ff_size == 2 * first.ff_size,
        "hidden_size_per_layer_input": feed_forward.embedding_width,
        "vocab_size_per_layer_input": config.vocab_size,
        "enable_moe_block": first.num_experts > 0,
    }
    if first.num_experts:
        keys |= {
            "num_experts": first.num_experts,
            "top_k_experts": first.experts_per_token,
            "moe_intermediate_size": feed_forward.expert_width or first.ff_size,
            "router_aux_loss_coef": config.balance_weight,
        }
    if config.activation == "gelu_tanh":
        keys["hidden_activation"] = "gelu_pytorch_tanh"  # some servers take Gemma under no other name for it
    return keys


def _unused_tensors(settings: Mapping[str, Any]) -> str:
    """Released checkpoints hold matrices for keys and values even in the layers that borrow them."""
    roles = _sharing(settings, _kinds(settings))
    borrowers = "|".join(str(layer) for layer, role in enumerate(roles) if role == "borrows")
    return rf"layers\.({borrowers})\.self_attn\.(k_proj|v_proj|k_norm)\.\w+"


def _of_experts(index: int, count: int) -> Layout:
    """One of `count` matrices that lie above each other in a tensor of [experts, outputs, inputs]."""
    return Layout(
        lambda x: x.reshape(len(x), count, -1, x.shape[-1])[:, index].swapaxes(1, 2),
        lambda x: x.swapaxes(1, 2),
        pieces=count,
        axis=1,
    )


FEED_FORWARD: Tensors = under(
    "blocks/mlp",
    norm("in_norm", "layers.{}.pre_feedforward_layernorm")
    | norm("out_norm", "layers.{}.post_feedforward_layernorm")
    | {"stream_scale": ("layers.{}.layer_scalar", SAME)}
    | linear("embedding_gate", "layers.{}.per_layer_input_gate")
    | linear("embedding_out", "layers.{}.per_layer_projection")
    | norm("embedding_out_norm", "layers.{}.post_per_layer_input_norm")
    | table("table", "embed_tokens_per_layer")
    | linear("projection", "per_layer_model_projection")
    | norm("projection_norm", "per_layer_projection_norm"),
)
EXPERTS: Tensors = under(
    "blocks/mlp",
    table("router", "layers.{}.router.proj", TRANSPOSED)
    | norm("dense_out_norm", "layers.{}.post_feedforward_layernorm_1")
    | norm("experts_in_norm", "layers.{}.pre_feedforward_layernorm_2")
    | norm("experts_out_norm", "layers.{}.post_feedforward_layernorm_2")
    | {
        "router_norm/scale": ("layers.{}.router.scale", SAME),
        "gate_scales": ("layers.{}.router.per_expert_scale", SAME),
        "experts/gate": ("layers.{}.experts.gate_up_proj", _of_experts(0, 2)),
        "experts/up": ("layers.{}.experts.gate_up_proj", _of_experts(1, 2)),
        "experts/down": ("layers.{}.experts.down_proj", _of_experts(0, 1)),
    },
)

GEMMA4 = Family(
    "gemma4_text",
    ("Gemma4TextModel", "Gemma4ForCausalLM"),
    prefix="model.",
    fixed=ROTARY_FIXED | {"norm_position": "both", "mlp_bias": False, "qk_norm": True, "attention_scale": 1.0},
    settings=SETTINGS
    | {
        "vocab_size": ("vocab_size", VOCABULARY),
        "max_len": ("max_position_embeddings", 131072),
        "num_layers": ("num_hidden_layers", 30),
        "logit_cap": ("final_logit_softcapping", None),
    },
    tensors=LLAMA.tensors | norm("blocks/attn_out_norm", "layers.{}.post_attention_layernorm") | FEED_FORWARD,
    layer_tensors=lambda layer: EXPERTS,
    required=LLAMA.required,
    accepts=("per_layer_config",),
    wrappers=("gemma4",),
    ignored=LLAMA.ignored,
    unused=_unused_tensors,
    read=_read,
    write=_write,
    rewritten=(
        *("global_head_dim", "num_global_key_value_heads", "attention_k_eq_v"),
        *("num_kv_shared_layers", "use_double_wide_mlp", "hidden_size_per_layer_input", "vocab_size_per_layer_input"),
        *("enable_moe_block", "num_experts", "top_k_experts", "moe_intermediate_size", "router_aux_loss_coef"),
    ),
)
# An export offers a model with experts only to the families whose table has them.
GEMMA4_EXPERTS = dataclasses.replace(GEMMA4, variant="experts", tensors=GEMMA4.tensors | EXPERTS)

FAMILIES = (GEMMA4, GEMMA4_EXPERTS)
