"""DeepSeek-V3: latent attention, a few dense layers, and then sigmoid-routed experts beside a shared one."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from transformer.config import Config
from transformer.convert.hf.decoders import LLAMA, ROTARY_FIXED
from transformer.convert.hf.keys import optional, positive
from transformer.convert.hf.moe import QWEN3_MOE, by_density, dense_and_sparse
from transformer.convert.hf.rotary import read_rope, rope_key, write_rope
from transformer.convert.hf.tables import SAME, Family, Tensors, linear, norm
from transformer.errors import UserError
from transformer.plan import plan_of
from transformer.sublayers.latent_attention import LatentAttention
from transformer.sublayers.routed_experts import RoutedExperts

SIZES = {  # their key: its default
    "num_hidden_layers": 61,
    "intermediate_size": 18432,
    "moe_intermediate_size": 2048,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "n_group": 8,
    "topk_group": 4,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
}
# DeepSeek's own code reads these, and transformers does not.
ROUTING = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}
MSCALES = ("mscale", "mscale_all_dim")


def _size(settings: Mapping[str, Any], key: str) -> int:
    size = positive({key: SIZES[key], **settings}, key, "config.json")
    if size is None:
        raise UserError(f"{key}=null in config.json is not supported.")
    return size


def _read_rope(settings: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The Config's rotary fields, and the part's."""
    key = rope_key(settings)
    rope = optional(settings, key, dict, "config.json") or {}
    fields = read_rope({**settings, key: {name: value for name, value in rope.items() if name not in MSCALES}})
    mscales = {name: rope[name] for name in MSCALES if rope.get(name)}
    if mscales in ({}, {"mscale": 1}):
        return fields, {}
    if len(mscales) == 1 or fields.get("rope_scaling") != "yarn":  # transformers and DeepSeek's code then disagree
        raise UserError(f"mscale and mscale_all_dim are supported only together and with yarn. {key} has {mscales}.")
    return fields, mscales


def _read(settings: Mapping[str, Any]) -> dict[str, Any]:
    size = {key: _size(settings, key) for key in SIZES}
    rope, mscales = _read_rope(settings)
    attention = LatentAttention(
        kv_rank=size["kv_lora_rank"],
        query_rank=positive({"q_lora_rank": 1536, **settings}, "q_lora_rank", "config.json"),
        rope_dim=size["qk_rope_head_dim"],
        value_dim=size["v_head_dim"],
        interleaved=bool(optional({"rope_interleave": True, **settings}, "rope_interleave", bool, "config.json")),
        **mscales,
    )
    experts = RoutedExperts(
        shared=size["n_shared_experts"] * size["moe_intermediate_size"],
        scoring="sigmoid",
        groups=size["n_group"],
        top_groups=size["topk_group"],
        scale=settings.get("routed_scaling_factor", 2.5),
    )
    first_sparse = optional({"first_k_dense_replace": 3, **settings}, "first_k_dense_replace", int, "config.json") or 0
    layers = by_density(
        size["num_hidden_layers"],
        lambda layer: layer < first_sparse,
        num_experts=(0, size["n_routed_experts"]),
        d_ff=(size["intermediate_size"], size["moe_intermediate_size"]),
        feed_forward_part=(None, experts),
    )
    head_dim = size["qk_nope_head_dim"] + size["qk_rope_head_dim"]
    return rope | layers | {"head_dim": head_dim, "attention_part": attention}


def _write(config: Config) -> dict[str, Any]:
    dense, sparse = dense_and_sparse(config)
    attention, experts = sparse.attention_part, sparse.feed_forward_part
    if not isinstance(attention, LatentAttention) or not isinstance(experts, RoutedExperts):
        raise UserError("parts other than LatentAttention and RoutedExperts")
    plain, rotary, value = attention.head_sizes(sparse)
    rope = write_rope(config)
    if sparse.rope_scaling == "yarn" and attention.mscale_all_dim:
        rope["rope_scaling"] |= {name: getattr(attention, name) for name in MSCALES}
    keys = {
        "kv_lora_rank": attention.kv_rank,
        "q_lora_rank": attention.query_rank,
        "qk_nope_head_dim": plain,
        "qk_rope_head_dim": rotary,
        "v_head_dim": value,
        "rope_interleave": attention.interleaved,
        "first_k_dense_replace": sum(not layer.num_experts for layer in plan_of(config).layers),
        "intermediate_size": dense.ff_size,
        "moe_intermediate_size": sparse.ff_size,
        "n_routed_experts": sparse.num_experts,
        "n_shared_experts": max(experts.shared // sparse.ff_size, 1),
        "n_group": experts.groups,
        "topk_group": experts.top_groups,
        "routed_scaling_factor": experts.scale,
        "num_nextn_predict_layers": 0,
    }
    return rope | ROUTING | keys


def _prediction_layers(settings: Mapping[str, Any]) -> str:
    """The layers after the last, which predict further tokens for speculative decoding."""
    depth = _size(settings, "num_hidden_layers")
    count = optional({"num_nextn_predict_layers": 1, **settings}, "num_nextn_predict_layers", int, "config.json") or 0
    numbers = "|".join(str(depth + extra) for extra in range(min(count, depth)))
    return rf"layers\.({numbers})\..*"


def _query_tensors(layer: Config) -> Tensors:
    has_rank = isinstance(layer.attention_part, LatentAttention) and layer.attention_part.query_rank is not None
    return linear("blocks/attn/q", "layers.{}.self_attn.q_b_proj") if has_rank else {}


DEEPSEEK_V3 = dataclasses.replace(
    LLAMA,
    model_type="deepseek_v3",
    architectures=("DeepseekV3Model", "DeepseekV3ForCausalLM"),
    fixed=ROTARY_FIXED | {"mlp_bias": False},
    settings={
        "vocab_size": ("vocab_size", 129280),
        "max_len": ("max_position_embeddings", 4096),
        "d_model": ("hidden_size", 7168),
        "num_layers": ("num_hidden_layers", SIZES["num_hidden_layers"]),
        "num_heads": ("num_attention_heads", 128),
        "num_kv_heads": ("num_key_value_heads", 128),
        "activation": ("hidden_act", "silu"),
        "norm_eps": ("rms_norm_eps", 1e-6),
        "bias": ("attention_bias", False),
        "tie_embeddings": ("tie_word_embeddings", False),
        "attention_dropout": ("attention_dropout", 0.0),
        "experts_per_token": ("num_experts_per_tok", 8),
        "normalize_gates": ("norm_topk_prob", True),
        "balance_weight": ("aux_loss_alpha", 0.001),
    },
    tensors=QWEN3_MOE.tensors
    | linear("blocks/attn/q_down", "layers.{}.self_attn.q_a_proj")
    | norm("blocks/attn/q_norm", "layers.{}.self_attn.q_a_layernorm")
    | linear("blocks/attn/kv_down", "layers.{}.self_attn.kv_a_proj_with_mqa")
    | norm("blocks/attn/kv_norm", "layers.{}.self_attn.kv_a_layernorm")
    | linear("blocks/attn/kv_up", "layers.{}.self_attn.kv_b_proj")
    | {"blocks/mlp/router_bias": ("layers.{}.mlp.gate.e_score_correction_bias", SAME)}
    | linear("blocks/mlp/shared/gate", "layers.{}.mlp.shared_experts.gate_proj")
    | linear("blocks/mlp/shared/up", "layers.{}.mlp.shared_experts.up_proj")
    | linear("blocks/mlp/shared/down", "layers.{}.mlp.shared_experts.down_proj"),
    layer_tensors=_query_tensors,
    required={**LLAMA.required, **ROUTING},
    unused=_prediction_layers,
    synonyms={"num_local_experts": "n_routed_experts"},
    accepts=("auto_map",),  # it names DeepSeek's own code for this architecture, which is never run
    read=_read,
    write=_write,
    rewritten=(
        *SIZES,
        *("q_lora_rank", "head_dim", "qk_head_dim", "rope_interleave", "first_k_dense_replace"),
        *("routed_scaling_factor", "num_nextn_predict_layers", "num_mtp_layers"),
    ),
    tasks={},
)

FAMILIES: tuple[Family, ...] = (DEEPSEEK_V3,)
