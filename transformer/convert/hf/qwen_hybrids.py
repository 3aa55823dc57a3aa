"""Qwen3-Next and Qwen3.5: layers of Gated DeltaNet, with a layer of gated attention after every few."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from transformer.config import Config, parts_of
from transformer.convert.hf.decoders import QWEN3
from transformer.convert.hf.keys import positive
from transformer.convert.hf.moe import QWEN3_MOE, read_qwen_layers, write_qwen_layers
from transformer.convert.hf.rotary import declared_rope, read_rope, write_rope
from transformer.convert.hf.tables import LESS_ONE, SAME, Family, Layout, Tensors, fused_unevenly, linear, norm, under
from transformer.convert.hf.tasks import decoder_tasks
from transformer.convert.hf.windows import FULL, read_kinds, shortest_pattern
from transformer.errors import UserError
from transformer.plan import plan_of
from transformer.sublayers.delta import GatedDeltaNet
from transformer.sublayers.gated_attention import GatedAttention
from transformer.sublayers.routed_experts import RoutedExperts

LINEAR = "linear_attention"
DELTA = "layers.{}.linear_attn"
DELTA_SETTINGS = {
    "heads": ("linear_num_value_heads", 32),
    "key_heads": ("linear_num_key_heads", 16),
    "key_size": ("linear_key_head_dim", 128),
    "value_size": ("linear_value_head_dim", 128),
    "conv_size": ("linear_conv_kernel_dim", 4),
}


def _number(settings: Mapping[str, Any], key: str, default: int) -> int:
    return positive(settings, key, "config.json") or default


def _read_mixers(settings: Mapping[str, Any], default_depth: int) -> dict[str, Any]:
    """The mrope keys give images three positions. A text's three are equal, so there they change nothing."""
    for key in ("hidden_act", "output_gate_type"):  # after DeltaNet's convolution, and in its gate
        if settings.get(key) not in (None, "silu", "swish"):
            raise UserError(f"The setting {key}={settings[key]!r} is not supported: Gated DeltaNet uses silu.")
    rope = dict(declared_rope(settings))
    fraction = rope.pop("partial_rotary_factor", settings.get("partial_rotary_factor", 0.25))
    attention = GatedAttention(1.0 if fraction is None else fraction)
    delta = GatedDeltaNet(**{ours: _number(settings, *theirs) for ours, theirs in DELTA_SETTINGS.items()})

    interval = _number(settings, "full_attention_interval", 4)
    kinds = read_kinds(settings, default_depth, lambda layer: (layer + 1) % interval != 0, LINEAR)
    parts = [delta if kind == LINEAR else attention for kind in kinds]
    rotary = read_rope({**settings, "rope_scaling": None, "rope_parameters": rope})
    return rotary | {"attention_part": shortest_pattern(parts)}


def _write_mixers(config: Config) -> dict[str, Any]:
    """One layer speaks for all of its kind, so layers that differ do not survive the round trip of an export."""
    keys, kinds = write_rope(config), []
    for layer in plan_of(config).layers:
        part = layer.attention_part
        if isinstance(part, GatedDeltaNet):
            keys |= {key: getattr(part.explicit(layer), ours) for ours, (key, _) in DELTA_SETTINGS.items()}
        elif isinstance(part, GatedAttention):
            keys["partial_rotary_factor"] = part.rope_fraction
        else:
            raise UserError("a layer other than delta or gated_attention (its attention layers need gated_attention)")
        kinds.append(LINEAR if isinstance(part, GatedDeltaNet) else FULL)
    return {"partial_rotary_factor": 1.0} | keys | {"layer_types": kinds}


def _read_experts(settings: Mapping[str, Any]) -> RoutedExperts:
    return RoutedExperts(shared=_number(settings, "shared_expert_intermediate_size", 512), shared_gate=True)


def _write_experts(config: Config) -> dict[str, Any]:
    keys = _write_mixers(config) | write_qwen_layers(config)
    for part in parts_of(config):
        if isinstance(part, RoutedExperts):
            keys["shared_expert_intermediate_size"] = part.shared
    return keys


def _read_moe(settings: Mapping[str, Any]) -> dict[str, Any]:
    return _read_mixers(settings, 40) | {
        "num_experts": _number(settings, "num_experts", 256),
        "d_ff": _number(settings, "moe_intermediate_size", 512),
        "feed_forward_part": _read_experts(settings),
    }


def _read_next(settings: Mapping[str, Any]) -> dict[str, Any]:
    defaults = {"num_hidden_layers": 48, "num_experts": 512, "intermediate_size": 5632, "moe_intermediate_size": 512}
    fields = _read_mixers(settings, 48) | read_qwen_layers({**defaults, **settings})
    parts = [_read_experts(settings) if count else None for count in np.atleast_1d(fields["num_experts"])]
    return fields | {"feed_forward_part": shortest_pattern(parts)}


def _by_head(name: str, heads: int, sizes: Mapping[str, int]) -> Tensors:
    """Linear layers that share a torch Linear, whose outputs hold all of one head's before any of the next."""
    ends = np.cumsum(list(sizes.values()))

    def read(x: np.ndarray, index: int) -> np.ndarray:
        own = np.split(x.reshape(heads, ends[-1], -1), ends[:-1], 1)[index]
        return own.reshape(-1, *x.shape[1:]).T

    def join(pieces: Sequence[np.ndarray]) -> np.ndarray:
        rest = pieces[0].shape[1:]
        return np.concatenate([piece.reshape(heads, -1, *rest) for piece in pieces], 1).reshape(-1, *rest)

    tensors: Tensors = {}
    for index, ours in enumerate(sizes):
        layout = Layout(functools.partial(read, index=index), np.transpose, len(sizes), axis=0, join=join)
        tensors |= linear(ours, name, layout, layout)
    return tensors


def _taps(index: int, widths: Sequence[int]) -> Layout:
    """The convolution of q, k or v. Theirs is one tensor [columns,1,taps] for the three."""
    own = fused_unevenly(index, widths)
    return dataclasses.replace(own, read=lambda x: own.read(x[:, 0]), write=lambda x: x.T[:, None])


def _projections(part: GatedDeltaNet, layer: Config) -> Tensors:
    """Qwen3.5's."""
    widths = part.widths(layer)
    tensors: Tensors = {}
    for index, name in enumerate(widths):
        tensors |= linear(name, f"{DELTA}.in_proj_qkv", fused_unevenly(index, list(widths.values())))
    for ours, theirs in {"gate": "z", "beta": "b", "step": "a"}.items():
        tensors |= linear(ours, f"{DELTA}.in_proj_{theirs}")
    return tensors


def _projections_by_head(part: GatedDeltaNet, layer: Config) -> Tensors:
    """Qwen3-Next's. Each key head lies beside the heads that share it."""
    own = part.explicit(layer)
    group = own.heads // own.key_heads
    sizes = {"q": own.key_size, "k": own.key_size, "v": group * own.value_size, "gate": group * own.value_size}
    tensors = _by_head(f"{DELTA}.in_proj_qkvz", own.key_heads, sizes)
    return tensors | _by_head(f"{DELTA}.in_proj_ba", own.key_heads, {"beta": group, "step": group})


def _mixer_tensors(layer: Config, by_head: bool = False) -> Tensors:
    part = layer.attention_part
    if not isinstance(part, GatedDeltaNet):
        sizes = dict.fromkeys(("q", "gate"), layer.head_size)
        return under("blocks/attn", _by_head("layers.{}.self_attn.q_proj", layer.num_heads, sizes))
    tensors, widths = (_projections_by_head if by_head else _projections)(part, layer), part.widths(layer)
    for index, name in enumerate(widths):
        tensors[f"conv/{name}"] = (f"{DELTA}.conv1d.weight", _taps(index, list(widths.values())))
    tensors |= {"step_bias": (f"{DELTA}.dt_bias", SAME), "log_rate": (f"{DELTA}.A_log", SAME)}
    return under("blocks/attn", tensors | norm("norm", f"{DELTA}.norm") | linear("out", f"{DELTA}.out_proj"))


# Every norm but DeltaNet's own multiplies by 1 + w.
NORMS = {path: (name, LESS_ONE) for path, (name, _) in QWEN3.tensors.items() if path.endswith("/scale")}
SHARED_EXPERT = (
    linear("blocks/mlp/shared/gate", "layers.{}.mlp.shared_expert.gate_proj")
    | linear("blocks/mlp/shared/up", "layers.{}.mlp.shared_expert.up_proj")
    | linear("blocks/mlp/shared/down", "layers.{}.mlp.shared_expert.down_proj")
    | linear("blocks/mlp/shared_gate", "layers.{}.mlp.shared_expert_gate")
)

QWEN3_5 = dataclasses.replace(
    QWEN3,
    model_type="qwen3_5_text",
    architectures=("Qwen3_5TextModel", "Qwen3_5ForCausalLM"),
    settings={
        **QWEN3.settings,
        "vocab_size": ("vocab_size", 248320),
        "num_heads": ("num_attention_heads", 16),
        "num_kv_heads": ("num_key_value_heads", 4),
        "head_dim": ("head_dim", 256),
        "d_ff": ("intermediate_size", 12288),
    },
    tensors=QWEN3.tensors | NORMS,
    layer_tensors=_mixer_tensors,
    required={"rope_interleaved": False, "is_causal": True, "attn_output_gate": True, "mlp_only_layers": []},
    ignored=rf"{QWEN3.ignored}|mtp\..*",  # a further layer that drafts tokens for speculative decoding
    read=functools.partial(_read_mixers, default_depth=32),
    write=_write_mixers,
    rewritten=(
        *("partial_rotary_factor", "full_attention_interval", "mlp_only_layers", "mtp_num_hidden_layers"),
        *(key for key, _ in DELTA_SETTINGS.values()),
    ),
    tasks=decoder_tasks("Qwen3_5Text", tagger=None),
    wrappers=("qwen3_5",),
)

QWEN3_5_MOE = dataclasses.replace(
    QWEN3_5,
    model_type="qwen3_5_moe_text",
    architectures=("Qwen3_5MoeTextModel", "Qwen3_5MoeForCausalLM"),
    settings={
        **{ours: theirs for ours, theirs in QWEN3_5.settings.items() if ours != "d_ff"},
        "d_model": ("hidden_size", 2048),
        "num_layers": ("num_hidden_layers", 40),
        "num_kv_heads": ("num_key_value_heads", 2),
        "experts_per_token": ("num_experts_per_tok", 8),
        "balance_weight": ("router_aux_loss_coef", 0.001),
    },
    tensors=QWEN3_MOE.tensors | NORMS | SHARED_EXPERT,
    required={**QWEN3_5.required, "norm_topk_prob": True, "decoder_sparse_step": 1},
    read=_read_moe,
    write=_write_experts,
    rewritten=(*QWEN3_5.rewritten, "num_experts", "moe_intermediate_size", "shared_expert_intermediate_size"),
    tasks={},
    wrappers=("qwen3_5_moe",),
)

QWEN3_NEXT = dataclasses.replace(
    QWEN3_5_MOE,
    model_type="qwen3_next",
    architectures=("Qwen3NextModel", "Qwen3NextForCausalLM"),
    settings={
        **QWEN3_5_MOE.settings,
        "vocab_size": ("vocab_size", 151936),
        "num_layers": ("num_hidden_layers", 48),
        "experts_per_token": ("num_experts_per_tok", 10),
        "normalize_gates": ("norm_topk_prob", True),
    },
    layer_tensors=functools.partial(_mixer_tensors, by_head=True),
    required={key: only for key, only in QWEN3_5.required.items() if key != "mlp_only_layers"},
    read=_read_next,
    rewritten=(*QWEN3_5_MOE.rewritten, "decoder_sparse_step"),
    tasks=decoder_tasks("Qwen3Next"),
    wrappers=(),
)

FAMILIES: tuple[Family, ...] = (QWEN3_5, QWEN3_5_MOE, QWEN3_NEXT)
