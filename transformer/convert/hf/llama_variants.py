"""SmolLM3, Phi-3 and OLMo 3."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from transformer.config import Config
from transformer.convert.hf.decoders import LLAMA, ROTARY_FIXED, ROTARY_SETTINGS
from transformer.convert.hf.keys import optional, positive
from transformer.convert.hf.rotary import (
    declared_rope,
    older_scaling,
    read_rope,
    read_rope_by_kind,
    write_rope,
    write_rope_by_kind,
)
from transformer.convert.hf.tables import Tensors, fused, fused_unevenly, norm, table
from transformer.convert.hf.tasks import decoder_tasks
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
from transformer.sublayers.olmo_attention import OlmoAttention
from transformer.sublayers.partial_rope import PartialRope

LONG_ROPE = ("longrope", "su", "yarn")  # in a Phi-3 folder, the last two are older names for the first
OLMO_THETA, OLMO_WINDOW = 500_000.0, 4096
OLMO_BASES = dict.fromkeys((SLIDING, FULL), ("rope_theta", OLMO_THETA))


def _rotary_layers(settings: Mapping[str, Any]) -> list[bool]:
    """Despite its name, no_rope_layers holds 1 for a layer that has RoPE."""
    depth = len(read_kinds(settings, 36, lambda layer: False))
    flags = optional(settings, "no_rope_layers", list, "config.json")
    if flags is None:
        interval = positive(settings, "no_rope_layer_interval", "config.json") or 4
        return [(layer + 1) % interval != 0 for layer in range(depth)]
    if len(flags) < depth or any(flag not in (0, 1) for flag in flags):
        raise UserError(f"no_rope_layers must say 0 or 1 for each of {depth} layers.")
    return [flag == 1 for flag in flags[:depth]]


def _read_smollm3(settings: Mapping[str, Any]) -> dict[str, Any]:
    rotary = _rotary_layers(settings)
    slides = bool(optional(settings, "use_sliding_window", bool, "config.json"))
    kinds = read_kinds(settings, 36, lambda layer: slides and not rotary[layer])
    return read_rope({"rope_theta": 2e6, **settings}) | {
        "positions": shortest_pattern(["rotary" if turns else "none" for turns in rotary]),
        "window": window_by_kind(kinds, positive(settings, "sliding_window", "config.json")),
    }


def _write_smollm3(config: Config) -> dict[str, Any]:
    return write_rope(config) | {
        "no_rope_layers": [int(layer.positions == "rotary") for layer in plan_of(config).layers],
        "layer_types": layer_kinds(config),
        "sliding_window": narrowest_window(config),
        "use_sliding_window": narrowest_window(config) is not None,
    }


SMOLLM3 = dataclasses.replace(
    LLAMA,
    model_type="smollm3",
    architectures=("SmolLM3Model", "SmolLM3ForCausalLM"),
    settings={
        **LLAMA.settings,
        "vocab_size": ("vocab_size", 128256),
        "max_len": ("max_position_embeddings", 32768),
        "d_model": ("hidden_size", 2048),
        "num_layers": ("num_hidden_layers", 36),
        "num_heads": ("num_attention_heads", 16),
        "num_kv_heads": ("num_key_value_heads", 4),
        "tie_embeddings": ("tie_word_embeddings", True),
    },
    read=_read_smollm3,
    write=_write_smollm3,
    rewritten=("no_rope_layers", "no_rope_layer_interval"),
    tasks=decoder_tasks("SmolLM3"),
)


def _read_phi3(settings: Mapping[str, Any]) -> dict[str, Any]:
    rope = {"rope_theta": settings.get("rope_theta", 1e4)} | declared_rope(settings)
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind not in ("default", *LONG_ROPE):
        raise UserError(f"The RoPE scaling {kind!r} is not supported in Phi-3. Only longrope is.")
    fields = read_rope({"rope_theta": rope["rope_theta"]})
    fields["window"] = positive(settings, "sliding_window", "config.json")
    fraction = rope.get("partial_rotary_factor", settings.get("partial_rotary_factor", 1.0))
    if kind in LONG_ROPE:
        return fields | _read_long_rope(settings, rope, fraction)
    return fields | {"attention_part": None if fraction == 1 else PartialRope(fraction)}


def _read_long_rope(settings: Mapping[str, Any], rope: Mapping[str, Any], fraction: float) -> dict[str, Any]:
    longest = positive(settings, "max_position_embeddings", "config.json") or 4096
    original = positive(settings, "original_max_position_embeddings", "config.json") or 4096
    if not rope.get("short_factor") or not rope.get("long_factor"):
        raise UserError("LongRoPE needs short_factor and long_factor in config.json.")
    factor = rope.get("factor") or longest / original
    part = PartialRope(fraction, rope["short_factor"], rope["long_factor"], original, factor)
    amplitude = rope.get("attention_factor")
    if amplitude is not None and not (isinstance(amplitude, int | float) and math.isclose(amplitude, part.amplitude)):
        raise UserError(f"LongRoPE with attention_factor={amplitude!r} is not supported: it would change the result.")
    return {"attention_part": part, "max_len": min(longest, original)}


def _phi3_notice(settings: Mapping[str, Any], config: Config) -> str | None:
    longest = settings.get("max_position_embeddings") or config.max_len
    if longest <= config.max_len:
        return None
    return (
        f"max_len is {config.max_len}, and not config.json's {longest}: "
        "LongRoPE is supported only within the model's original context."
    )


def _write_phi3(config: Config) -> dict[str, Any]:
    first = plan_of(config).period[0]
    keys = {"rope_theta": first.rope_theta, "rope_scaling": None, "sliding_window": narrowest_window(config)}
    part = first.attention_part
    if not isinstance(part, PartialRope):
        return keys
    keys["partial_rotary_factor"] = part.fraction
    if not part.short_factors:
        return keys
    longest = round(part.original_len * part.factor) if config.max_len == part.original_len else config.max_len
    scaling: dict[str, Any] = {
        "type": "longrope",
        "short_factor": list(part.short_factors),
        "long_factor": list(part.long_factors),
    }
    if longest / part.original_len != part.factor:  # older versions of transformers refuse a fourth key
        scaling["factor"] = part.factor
    lengths = {"max_position_embeddings": longest, "original_max_position_embeddings": part.original_len}
    return keys | lengths | {"rope_scaling": scaling}


def _fused_tensors(layer: Config) -> Tensors:
    sizes = [heads * layer.head_size for heads in (layer.num_heads, layer.kv_heads, layer.kv_heads)]
    tensors: Tensors = {}
    for index, name in enumerate("qkv"):
        tensors |= table(f"blocks/attn/{name}/kernel", "layers.{}.self_attn.qkv_proj", fused_unevenly(index, sizes))
    for index, name in enumerate(("gate", "up")):
        tensors |= table(f"blocks/mlp/{name}/kernel", "layers.{}.mlp.gate_up_proj", fused(index, 2))
    return tensors


PHI3 = dataclasses.replace(
    LLAMA,
    model_type="phi3",
    architectures=("Phi3Model", "Phi3ForCausalLM"),
    settings=ROTARY_SETTINGS
    | {
        "vocab_size": ("vocab_size", 32064),
        "max_len": ("max_position_embeddings", 4096),
        "d_model": ("hidden_size", 3072),
        "d_ff": ("intermediate_size", 8192),
        "norm_eps": ("rms_norm_eps", 1e-5),
        "dropout": ("resid_pdrop", 0.0),
    },
    layer_tensors=_fused_tensors,
    required={"is_causal": True},
    accepts=("auto_map",),  # it names a copy of transformers' own code, which is never run
    read=_read_phi3,
    write=_write_phi3,
    notice=_phi3_notice,
    rewritten=("partial_rotary_factor",),
    tasks=decoder_tasks("Phi3"),
)


def _read_olmo3(settings: Mapping[str, Any]) -> dict[str, Any]:
    kinds = read_kinds(settings, 32, lambda layer: (layer + 1) % 4 != 0)
    theta = settings.get("rope_theta", OLMO_THETA)
    if theta != OLMO_THETA and SLIDING in kinds and not settings.get("rope_parameters"):
        raise UserError(
            f"Versions of transformers disagree on whether rope_theta={theta} applies to OLMo 3's sliding layers. "
            f"Give rope_parameters in config.json, with a rope_theta under {FULL} and under {SLIDING}."
        )
    window = positive({"sliding_window": OLMO_WINDOW, **settings}, "sliding_window", "config.json")
    return read_rope_by_kind(settings, kinds, OLMO_BASES, scaled=(FULL,)) | {"window": window_by_kind(kinds, window)}


def _write_olmo3(config: Config) -> dict[str, Any]:
    keys = write_rope_by_kind(config, OLMO_BASES)
    return keys | {
        "rope_scaling": older_scaling(keys["rope_parameters"][FULL]),
        "layer_types": layer_kinds(config),
        "sliding_window": narrowest_window(config) or OLMO_WINDOW,  # it builds the mask even if no layer slides
    }


OLMO3 = dataclasses.replace(
    LLAMA,
    model_type="olmo3",
    architectures=("Olmo3Model", "Olmo3ForCausalLM"),
    fixed=ROTARY_FIXED | {"norm_position": "output", "mlp_bias": False, "attention_part": OlmoAttention()},
    settings=ROTARY_SETTINGS
    | {"vocab_size": ("vocab_size", 50304), "norm_eps": ("rms_norm_eps", 1e-5), "bias": ("attention_bias", False)},
    tensors=LLAMA.tensors
    | norm("blocks/attn_norm", "layers.{}.post_attention_layernorm")
    | norm("blocks/mlp_norm", "layers.{}.post_feedforward_layernorm"),
    read=_read_olmo3,
    write=_write_olmo3,
    tasks=decoder_tasks("Olmo3", tagger=None),
)

FAMILIES = (SMOLLM3, PHI3, OLMO3)
