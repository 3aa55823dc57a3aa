"""Decoders with experts: Mixtral and Qwen3-MoE."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from transformer.config import Config
from transformer.convert.hf.decoders import LLAMA, QWEN3, ROTARY_FIXED, ROTARY_SETTINGS
from transformer.convert.hf.keys import checked, optional, positive
from transformer.convert.hf.rotary import read_rope, write_rope
from transformer.convert.hf.tables import TRANSPOSED, Tensors, table
from transformer.convert.hf.tasks import decoder_tasks
from transformer.convert.hf.windows import DEEPEST, narrowest_window, shortest_pattern
from transformer.plan import plan_of


def _experts(module: str, **names: str) -> Tensors:
    """Their names have a place for the layer, and then one for the expert."""
    tensors = LLAMA.tensors | table("blocks/mlp/router", f"layers.{{}}.{module}.gate", TRANSPOSED)
    for ours, theirs in names.items():
        tensors |= table(f"blocks/mlp/experts/{ours}", f"layers.{{}}.{module}.experts.{{}}.{theirs}", TRANSPOSED)
    return tensors


def by_density(depth: int, is_dense: Callable[[int], bool], **fields: tuple[Any, Any]) -> dict[str, Any]:
    """Config fields, each given as (its value in a dense layer, its value in a layer with experts)."""
    layers = range(min(depth, DEEPEST))
    return {
        name: shortest_pattern([dense if is_dense(layer) else sparse for layer in layers])
        for name, (dense, sparse) in fields.items()
    }


def dense_and_sparse(config: Config) -> tuple[Config, Config]:
    """A dense layer and a layer with experts, each to speak for its kind. If there is none, the other stands in."""
    layers = sorted(plan_of(config).layers, key=lambda layer: layer.num_experts)
    return layers[0], layers[-1]


def _read_mixtral(settings: Mapping[str, Any]) -> dict[str, Any]:
    window = positive(settings, "sliding_window", "config.json")
    return read_rope({"rope_theta": 1e6, **settings}) | {"window": window}


def _write_mixtral(config: Config) -> dict[str, Any]:
    return write_rope(config) | {"sliding_window": narrowest_window(config)}


def _read_qwen(settings: Mapping[str, Any]) -> dict[str, Any]:
    slides = optional(settings, "use_sliding_window", bool, "config.json")
    window = positive({"sliding_window": 4096, **settings}, "sliding_window", "config.json") if slides else None
    return read_rope(settings) | {"window": window} | read_qwen_layers(settings)


def read_qwen_layers(settings: Mapping[str, Any]) -> dict[str, Any]:
    step = positive(settings, "decoder_sparse_step", "config.json") or 1
    listed = optional(settings, "mlp_only_layers", list, "config.json") or []
    dense = [checked(layer, int, "each of mlp_only_layers", "config.json") for layer in listed]
    count = positive(settings, "num_experts", "config.json") or 128
    dense_width = positive(settings, "intermediate_size", "config.json") or 6144
    width = positive(settings, "moe_intermediate_size", "config.json") or 768
    return by_density(
        positive(settings, "num_hidden_layers", "config.json") or 24,
        lambda layer: layer in dense or (layer + 1) % step != 0,
        num_experts=(0, count),
        d_ff=(dense_width, width),
    )


def write_qwen_layers(config: Config) -> dict[str, Any]:
    dense, sparse = dense_and_sparse(config)
    keys = {
        "num_experts": sparse.num_experts,
        "moe_intermediate_size": sparse.ff_size,
        "decoder_sparse_step": 1,
        "mlp_only_layers": [index for index, layer in enumerate(plan_of(config).layers) if not layer.num_experts],
    }
    return keys | ({} if dense.num_experts else {"intermediate_size": dense.ff_size})


def _write_qwen(config: Config) -> dict[str, Any]:
    slides = narrowest_window(config) is not None
    return _write_mixtral(config) | {"use_sliding_window": slides} | write_qwen_layers(config)


MIXTRAL = dataclasses.replace(
    LLAMA,
    model_type="mixtral",
    architectures=("MixtralModel", "MixtralForCausalLM"),
    settings=ROTARY_SETTINGS
    | {
        "max_len": ("max_position_embeddings", 131072),
        "num_kv_heads": ("num_key_value_heads", 8),
        "d_ff": ("intermediate_size", 14336),
        "norm_eps": ("rms_norm_eps", 1e-5),
        "num_experts": ("num_local_experts", 8),
        "experts_per_token": ("num_experts_per_tok", 2),
        "balance_weight": ("router_aux_loss_coef", 0.001),
    },
    tensors=_experts("block_sparse_moe", gate="w1", down="w2", up="w3"),
    synonyms={"num_experts": "num_local_experts"},
    read=_read_mixtral,
    write=_write_mixtral,
    tasks=decoder_tasks("Mixtral"),
)

QWEN3_MOE = dataclasses.replace(
    QWEN3,
    model_type="qwen3_moe",
    architectures=("Qwen3MoeModel", "Qwen3MoeForCausalLM"),
    fixed=ROTARY_FIXED | {"qk_norm": True, "mlp_bias": False},
    settings={
        **QWEN3.settings,
        "d_model": ("hidden_size", 2048),
        "num_layers": ("num_hidden_layers", 24),
        "num_kv_heads": ("num_key_value_heads", 4),
        "head_dim": ("head_dim", None),
        "d_ff": ("moe_intermediate_size", 768),
        "num_experts": ("num_experts", 128),
        "experts_per_token": ("num_experts_per_tok", 8),
        "normalize_gates": ("norm_topk_prob", False),
        "balance_weight": ("router_aux_loss_coef", 0.001),
    },
    tensors=_experts("mlp", gate="gate_proj", down="down_proj", up="up_proj"),
    synonyms={"num_local_experts": "num_experts"},
    read=_read_qwen,
    write=_write_qwen,
    rewritten=("decoder_sparse_step", "mlp_only_layers", "intermediate_size"),
    tasks=decoder_tasks("Qwen3Moe"),
)
