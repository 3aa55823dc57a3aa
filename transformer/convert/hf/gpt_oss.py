"""gpt-oss. Its experts may be stored in MXFP4, and are then decoded as they are read."""

from collections.abc import Mapping
from typing import Any

from transformer.config import Config
from transformer.convert.hf.decoders import LLAMA, ROTARY_FIXED
from transformer.convert.hf.keys import optional, positive
from transformer.convert.hf.rotary import read_rope, rope_key, write_rope
from transformer.convert.hf.tables import SAME, TRANSPOSED, Family, interleaved
from transformer.convert.hf.tasks import decoder_tasks
from transformer.convert.hf.windows import SLIDING, layer_kinds, narrowest_window, read_kinds, window_by_kind
from transformer.errors import UserError
from transformer.plan import plan_of
from transformer.sublayers.clamped_experts import ClampedExperts
from transformer.sublayers.sink_attention import SinkAttention

WINDOW, THETA = 128, 150_000.0
YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}
SWIGLU = {"limit": "swiglu_limit", "alpha": "swiglu_alpha"}


def _read(settings: Mapping[str, Any]) -> dict[str, Any]:
    quantization = optional(settings, "quantization_config", dict, "config.json")
    if quantization and (method := quantization.get("quant_method")) != "mxfp4":
        raise UserError(f"A quantization_config with quant_method={method!r} is not supported. Only 'mxfp4' is.")
    kinds = read_kinds(settings, 36, lambda layer: layer % 2 == 0)
    window = positive({"sliding_window": WINDOW, **settings}, "sliding_window", "config.json")
    if window is None and SLIDING in kinds:
        raise UserError("sliding_window in config.json is null, but some layers use a sliding window.")
    experts = ClampedExperts(**{ours: settings[key] for ours, key in SWIGLU.items() if key in settings})
    return _read_rope(settings) | {"window": window_by_kind(kinds, window), "feed_forward_part": experts}


def _read_rope(settings: Mapping[str, Any]) -> dict[str, Any]:
    """A config.json that names no scaling has YaRN. Whether that is truncated is a setting of the attention."""
    key = rope_key(settings)
    declared = optional(settings, key, dict, "config.json")
    rope = dict(YARN if declared is None else declared)
    truncate = bool(rope.pop("truncate", True))
    fields = read_rope({"rope_theta": THETA, **settings, key: rope})
    return fields | {"attention_part": SinkAttention(truncate_yarn=truncate)}


def _write(config: Config) -> dict[str, Any]:
    first = plan_of(config).layers[0]
    attention, experts = first.attention_part, first.feed_forward_part
    if not isinstance(attention, SinkAttention) or not isinstance(experts, ClampedExperts):
        raise UserError("a layer without both sink_attention and clamped_experts")
    keys = write_rope(config)
    keys["rope_scaling"] = keys["rope_scaling"] or {"rope_type": "default"}
    if first.rope_scaling == "yarn":
        keys["rope_scaling"]["truncate"] = attention.truncate_yarn
    keys |= {key: getattr(experts, ours) for ours, key in SWIGLU.items()}
    return keys | {"sliding_window": narrowest_window(config) or WINDOW, "layer_types": layer_kinds(config)}


GPT_OSS = Family(
    "gpt_oss",
    ("GptOssModel", "GptOssForCausalLM"),
    prefix="model.",
    fixed=ROTARY_FIXED | {"activation": "silu"},  # transformers never reads its hidden_act
    settings={
        "vocab_size": ("vocab_size", 201088),
        "max_len": ("max_position_embeddings", 131072),
        "d_model": ("hidden_size", 2880),
        "num_layers": ("num_hidden_layers", 36),
        "num_heads": ("num_attention_heads", 64),
        "num_kv_heads": ("num_key_value_heads", 8),
        "head_dim": ("head_dim", 64),
        "d_ff": ("intermediate_size", 2880),
        "norm_eps": ("rms_norm_eps", 1e-5),
        "bias": ("attention_bias", True),
        "tie_embeddings": ("tie_word_embeddings", False),
        "attention_dropout": ("attention_dropout", 0.0),
        "num_experts": ("num_local_experts", 128),
        "experts_per_token": ("num_experts_per_tok", 4),
        "balance_weight": ("router_aux_loss_coef", 0.001),
    },
    tensors=LLAMA.tensors
    | {
        "blocks/attn/sinks": ("layers.{}.self_attn.sinks", SAME),
        "blocks/mlp/router": ("layers.{}.mlp.router.weight", TRANSPOSED),
        "blocks/mlp/router_bias": ("layers.{}.mlp.router.bias", SAME),
        "blocks/mlp/experts/gate": ("layers.{}.mlp.experts.gate_up_proj", interleaved(0, 2)),
        "blocks/mlp/experts/up": ("layers.{}.mlp.experts.gate_up_proj", interleaved(1, 2)),
        "blocks/mlp/experts/down": ("layers.{}.mlp.experts.down_proj", SAME),
        "blocks/mlp/experts/gate_bias": ("layers.{}.mlp.experts.gate_up_proj_bias", interleaved(0, 2)),
        "blocks/mlp/experts/up_bias": ("layers.{}.mlp.experts.gate_up_proj_bias", interleaved(1, 2)),
        "blocks/mlp/experts/down_bias": ("layers.{}.mlp.experts.down_proj_bias", SAME),
    },
    required=LLAMA.required,
    ignored=LLAMA.ignored,
    synonyms={"num_experts": "num_local_experts"},
    read=_read,
    write=_write,
    rewritten=(*SWIGLU.values(), "experts_per_token"),  # OpenAI's own code reads num_experts_per_tok by that name
    tasks=decoder_tasks("GptOss"),
    accepts=("quantization_config",),
)

FAMILIES = (GPT_OSS,)
