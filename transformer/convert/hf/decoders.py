"""Decoder families: GPT-2, Llama, Mistral, Qwen2 and Qwen3."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from transformer.config import Config
from transformer.convert.hf.keys import optional
from transformer.convert.hf.rotary import read_rope, write_rope
from transformer.convert.hf.tables import SAME, Family, linear, norm, table, third
from transformer.convert.hf.tasks import decoder_tasks
from transformer.convert.hf.windows import layer_windows, read_window, write_window
from transformer.errors import UserError

GPT2 = Family(
    "gpt2",
    ("GPT2Model", "GPT2LMHeadModel"),
    prefix="transformer.",
    fixed={},
    settings={
        "vocab_size": ("vocab_size", 50257),
        "max_len": ("n_positions", 1024),
        "d_model": ("n_embd", 768),
        "num_layers": ("n_layer", 12),
        "num_heads": ("n_head", 12),
        "d_ff": ("n_inner", None),
        "activation": ("activation_function", "gelu_new"),
        "norm_eps": ("layer_norm_epsilon", 1e-5),
        "tie_embeddings": ("tie_word_embeddings", True),
        "dropout": ("resid_pdrop", 0.1),
        "attention_dropout": ("attn_pdrop", 0.1),
    },
    tensors=table("embed/tokens", "wte")
    | table("embed/positions", "wpe")
    | norm("blocks/attn_norm", "h.{}.ln_1")
    | linear("blocks/attn/q", "h.{}.attn.c_attn", third(0), third(0))
    | linear("blocks/attn/k", "h.{}.attn.c_attn", third(1), third(1))
    | linear("blocks/attn/v", "h.{}.attn.c_attn", third(2), third(2))
    | linear("blocks/attn/out", "h.{}.attn.c_proj", SAME)
    | norm("blocks/mlp_norm", "h.{}.ln_2")
    | linear("blocks/mlp/up", "h.{}.mlp.c_fc", SAME)
    | linear("blocks/mlp/down", "h.{}.mlp.c_proj", SAME)
    | norm("final_norm", "ln_f")
    | table("head/tokens", "lm_head"),
    required={
        "scale_attn_weights": True,
        "scale_attn_by_inverse_layer_idx": False,
        "add_cross_attention": False,
        "is_causal": True,
    },
    synonyms={
        "hidden_size": "n_embd",
        "max_position_embeddings": "n_positions",
        "num_attention_heads": "n_head",
        "num_hidden_layers": "n_layer",
    },
    ignored=r"h\.\d+\.attn\.(masked_)?bias",  # a stored causal mask
    write=lambda config: {"embd_pdrop": config.dropout},
    tasks=decoder_tasks("GPT2", tagger="classifier"),
)


def write_llama(config: Config) -> dict[str, Any]:
    if config.d_model % config.num_heads:
        raise UserError(f"num_heads={config.num_heads} (it must divide d_model)")
    return write_rope(config)


def _read_mistral(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Given layer_types, transformers builds a Ministral, whose layers slide only where that says so."""
    return read_rope(settings) | {"window": read_window(settings, first_sliding=0)}


def _write_mistral(config: Config) -> dict[str, Any]:
    return write_rope(config) | write_window(config)


def _read_qwen(settings: Mapping[str, Any]) -> dict[str, Any]:
    if not optional(settings, "use_sliding_window", bool, "config.json"):
        return read_rope(settings)
    first = optional(settings, "max_window_layers", int, "config.json")
    return read_rope(settings) | {"window": read_window(settings, 28 if first is None else first)}


def _write_qwen(config: Config) -> dict[str, Any]:
    """Versions of transformers from before layer_types read max_window_layers."""
    sliding = [index for index, window in enumerate(layer_windows(config)) if window is not None]
    switches = {"use_sliding_window": bool(sliding), "max_window_layers": min(sliding, default=0)}
    return write_rope(config) | write_window(config) | switches


ROTARY_FIXED = {"norm": "rms", "gated": True, "positions": "rotary", "bias": False}
ROTARY_SETTINGS: dict[str, tuple[str, Any]] = {
    "vocab_size": ("vocab_size", 32000),
    "max_len": ("max_position_embeddings", 2048),
    "d_model": ("hidden_size", 4096),
    "num_layers": ("num_hidden_layers", 32),
    "num_heads": ("num_attention_heads", 32),
    "num_kv_heads": ("num_key_value_heads", None),
    "head_dim": ("head_dim", None),
    "d_ff": ("intermediate_size", 11008),
    "activation": ("hidden_act", "silu"),
    "norm_eps": ("rms_norm_eps", 1e-6),
    "tie_embeddings": ("tie_word_embeddings", False),
    "attention_dropout": ("attention_dropout", 0.0),
}

LLAMA = Family(
    "llama",
    ("LlamaModel", "LlamaForCausalLM"),
    prefix="model.",
    fixed=ROTARY_FIXED,
    settings=ROTARY_SETTINGS | {"bias": ("attention_bias", False), "mlp_bias": ("mlp_bias", False)},
    tensors=table("embed/tokens", "embed_tokens")
    | norm("blocks/attn_norm", "layers.{}.input_layernorm")
    | linear("blocks/attn/q", "layers.{}.self_attn.q_proj")
    | linear("blocks/attn/k", "layers.{}.self_attn.k_proj")
    | linear("blocks/attn/v", "layers.{}.self_attn.v_proj")
    | linear("blocks/attn/out", "layers.{}.self_attn.o_proj")
    | norm("blocks/attn/q_norm", "layers.{}.self_attn.q_norm")
    | norm("blocks/attn/k_norm", "layers.{}.self_attn.k_norm")
    | norm("blocks/mlp_norm", "layers.{}.post_attention_layernorm")
    | linear("blocks/mlp/gate", "layers.{}.mlp.gate_proj")
    | linear("blocks/mlp/up", "layers.{}.mlp.up_proj")
    | linear("blocks/mlp/down", "layers.{}.mlp.down_proj")
    | norm("final_norm", "norm")
    | table("head/tokens", "lm_head"),
    required={"rope_interleaved": False, "partial_rotary_factor": 1, "is_causal": True},
    ignored=r".*rotary_emb\.inv_freq",
    read=read_rope,
    write=write_llama,
    tasks=decoder_tasks("Llama"),
)

MISTRAL = dataclasses.replace(
    LLAMA,
    model_type="mistral",
    architectures=("MistralModel", "MistralForCausalLM"),
    settings=ROTARY_SETTINGS
    | {"num_kv_heads": ("num_key_value_heads", 8)}
    | {"max_len": ("max_position_embeddings", 131072), "d_ff": ("intermediate_size", 14336)},
    read=_read_mistral,
    write=_write_mistral,
    tasks=decoder_tasks("Mistral"),
)

QWEN2 = dataclasses.replace(
    LLAMA,
    model_type="qwen2",
    architectures=("Qwen2Model", "Qwen2ForCausalLM"),
    fixed=ROTARY_FIXED | {"qkv_bias": True},
    settings=ROTARY_SETTINGS
    | {"vocab_size": ("vocab_size", 151936), "max_len": ("max_position_embeddings", 32768)}
    | {"d_ff": ("intermediate_size", 22016), "num_kv_heads": ("num_key_value_heads", 32)},
    read=_read_qwen,
    write=_write_qwen,
    tasks=decoder_tasks("Qwen2"),
)

QWEN3 = dataclasses.replace(
    QWEN2,
    model_type="qwen3",
    architectures=("Qwen3Model", "Qwen3ForCausalLM"),
    fixed=ROTARY_FIXED | {"qk_norm": True, "mlp_bias": False},
    settings={**QWEN2.settings, "head_dim": ("head_dim", 128), "bias": ("attention_bias", False)},
    tasks=decoder_tasks("Qwen3"),
)
