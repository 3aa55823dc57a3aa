"""Gemma 2 and Gemma 3's text model."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from transformer.config import Config
from transformer.convert.hf.decoders import LLAMA, ROTARY_FIXED, write_llama
from transformer.convert.hf.keys import optional, positive
from transformer.convert.hf.rotary import older_scaling, read_rope, read_rope_by_kind, write_rope_by_kind
from transformer.convert.hf.tables import LESS_ONE, Family, norm
from transformer.convert.hf.tasks import decoder_tasks
from transformer.convert.hf.windows import FULL, SLIDING, layer_kinds, narrowest_window, read_kinds, window_by_kind

BASES = {FULL: ("rope_theta", 1e6), SLIDING: ("rope_local_base_freq", 1e4)}
WINDOW = 4096


def _read_scales(settings: Mapping[str, Any]) -> dict[str, Any]:
    width = positive(settings, "hidden_size", "config.json") or 2304
    divisor = settings.get("query_pre_attn_scalar", 256)
    if type(divisor) is not float or not divisor > 0:
        divisor = positive(settings, "query_pre_attn_scalar", "config.json") or 256
    return {"embed_scale": width**0.5, "attention_scale": divisor**-0.5}


def _read_window(settings: Mapping[str, Any]) -> int | None:
    return positive({"sliding_window": WINDOW, **settings}, "sliding_window", "config.json")


def _read_gemma2(settings: Mapping[str, Any]) -> dict[str, Any]:
    kinds = read_kinds(settings, 26, lambda layer: layer % 2 == 0)
    return _read_scales(settings) | read_rope(settings) | {"window": window_by_kind(kinds, _read_window(settings))}


def _write_gemma2(config: Config) -> dict[str, Any]:
    divisor = config.head_size if config.attention_scale is None else round(config.attention_scale**-2)
    keys = {
        "query_pre_attn_scalar": max(divisor, 1),  # transformers takes only a whole number
        "sliding_window": narrowest_window(config) or WINDOW,  # it builds the mask even if no layer slides
        "layer_types": layer_kinds(config),
    }
    if config.activation == "gelu_tanh":
        keys["hidden_activation"] = "gelu_pytorch_tanh"  # some servers take Gemma under no other name for it
    return write_llama(config) | keys


def _read_gemma3(settings: Mapping[str, Any]) -> dict[str, Any]:
    period = positive(settings, "sliding_window_pattern", "config.json") or 6
    kinds = read_kinds(settings, 26, lambda layer: (layer + 1) % period != 0)
    causal = not optional(settings, "use_bidirectional_attention", bool, "config.json")
    window = _read_window(settings)
    if window is not None and not causal:  # it spans both sides
        window = window // 2 + 1
    rope = read_rope_by_kind(settings, kinds, BASES, scaled=(FULL,))
    return _read_scales(settings) | rope | {"causal": causal, "window": window_by_kind(kinds, window)}


def _write_gemma3(config: Config) -> dict[str, Any]:
    keys = _write_gemma2(config) | write_rope_by_kind(config, BASES)
    keys["rope_scaling"] = older_scaling(keys["rope_parameters"][FULL])
    keys["use_bidirectional_attention"] = not config.causal
    if not config.causal:
        keys["sliding_window"] = 2 * (keys["sliding_window"] - 1)
    return keys


SETTINGS: dict[str, tuple[str, Any]] = {
    "vocab_size": ("vocab_size", 256000),
    "max_len": ("max_position_embeddings", 8192),
    "d_model": ("hidden_size", 2304),
    "num_layers": ("num_hidden_layers", 26),
    "num_heads": ("num_attention_heads", 8),
    "num_kv_heads": ("num_key_value_heads", 4),
    "head_dim": ("head_dim", 256),
    "d_ff": ("intermediate_size", 9216),
    "activation": ("hidden_activation", "gelu_pytorch_tanh"),
    "norm_eps": ("rms_norm_eps", 1e-6),
    "bias": ("attention_bias", False),
    "tie_embeddings": ("tie_word_embeddings", True),
    "attention_dropout": ("attention_dropout", 0.0),
}

GEMMA2 = Family(
    "gemma2",
    ("Gemma2Model", "Gemma2ForCausalLM"),
    prefix="model.",
    fixed=ROTARY_FIXED | {"norm_position": "both", "mlp_bias": False},
    settings=SETTINGS
    | {"attention_cap": ("attn_logit_softcapping", 50.0), "logit_cap": ("final_logit_softcapping", 30.0)},
    tensors=LLAMA.tensors
    | norm("blocks/attn_norm", "layers.{}.input_layernorm", LESS_ONE)
    | norm("blocks/attn/q_norm", "layers.{}.self_attn.q_norm", LESS_ONE)
    | norm("blocks/attn/k_norm", "layers.{}.self_attn.k_norm", LESS_ONE)
    | norm("blocks/attn_out_norm", "layers.{}.post_attention_layernorm", LESS_ONE)
    | norm("blocks/mlp_norm", "layers.{}.pre_feedforward_layernorm", LESS_ONE)
    | norm("blocks/mlp_out_norm", "layers.{}.post_feedforward_layernorm", LESS_ONE)
    | norm("final_norm", "norm", LESS_ONE),
    required={**LLAMA.required, "use_bidirectional_attention": False},
    ignored=LLAMA.ignored,
    read=_read_gemma2,
    write=_write_gemma2,
    rewritten=("query_pre_attn_scalar",),
    tasks=decoder_tasks("Gemma2"),
)

GEMMA3 = dataclasses.replace(
    GEMMA2,
    model_type="gemma3_text",
    architectures=("Gemma3TextModel", "Gemma3ForCausalLM"),
    fixed={**GEMMA2.fixed, "qk_norm": True},
    settings=SETTINGS
    | {"vocab_size": ("vocab_size", 262208), "max_len": ("max_position_embeddings", 131072)}
    | {"logit_cap": ("final_logit_softcapping", None)},  # transformers never applies its attn_logit_softcapping
    required={**LLAMA.required, "is_causal": None},
    read=_read_gemma3,
    write=_write_gemma3,
    rewritten=(*GEMMA2.rewritten, "rope_local_base_freq", "use_bidirectional_attention"),
    tasks=decoder_tasks("Gemma3Text", tagger=None),
    wrappers=("gemma3",),
    unused_when_wrapped=("final_logit_softcapping", "use_bidirectional_attention"),
)
