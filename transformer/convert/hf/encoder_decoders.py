"""Encoder-decoder families: T5, its encoder alone, BART and Blenderbot."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

from transformer.config import Config
from transformer.convert.hf.activations import write_activation
from transformer.convert.hf.keys import optional, positive
from transformer.convert.hf.tables import ONE_ROW, Family, Task, Tensors, after_rows, linear, norm, table, under
from transformer.errors import UserError

TOKEN_COPIES = ("encoder.embed_tokens.weight", "decoder.embed_tokens.weight")


def _t5_attention(ours: str, layer: str, module: str) -> Tensors:
    return (
        norm(f"blocks/{ours}_norm", f"{layer}.layer_norm")
        | linear(f"blocks/{ours}/q", f"{layer}.{module}.q")
        | linear(f"blocks/{ours}/k", f"{layer}.{module}.k")
        | linear(f"blocks/{ours}/v", f"{layer}.{module}.v")
        | linear(f"blocks/{ours}/out", f"{layer}.{module}.o")
    )


def _t5_stack(side: str, gated: bool) -> Tensors:
    """Sublayers are numbered, so the decoder's feed-forward network comes one place later."""
    block = side + ".block.{}.layer"
    mlp = f"{block}.2" if side == "decoder" else f"{block}.1"
    return (
        table("relative/table", f"{side}.block.0.layer.0.SelfAttention.relative_attention_bias")
        | _t5_attention("attn", f"{block}.0", "SelfAttention")
        | _t5_attention("cross", f"{block}.1", "EncDecAttention")
        | norm("blocks/mlp_norm", f"{mlp}.layer_norm")
        | linear("blocks/mlp/gate", f"{mlp}.DenseReluDense.wi_0")
        | linear("blocks/mlp/up", f"{mlp}.DenseReluDense.wi_1" if gated else f"{mlp}.DenseReluDense.wi")
        | linear("blocks/mlp/down", f"{mlp}.DenseReluDense.wo")
        | norm("final_norm", f"{side}.final_layer_norm")
    )


def _t5_tensors(gated: bool) -> Tensors:
    return (
        table("embed/tokens", "shared")
        | under("encoder", _t5_stack("encoder", gated))
        | _t5_stack("decoder", gated)
        | table("head/tokens", "lm_head")
    )


def _read_t5_network(settings: Mapping[str, Any]) -> dict[str, Any]:
    """feed_forward_proj is an activation, with "gated-" before it or not. Two newer keys overrule it."""
    declared = optional(settings, "feed_forward_proj", str, "config.json") or "relu"
    activation = "gelu_new" if declared == "gated-gelu" else declared.removeprefix("gated-")
    gated = optional(settings, "is_gated_act", bool, "config.json")
    return {
        "activation": settings.get("dense_act_fn", activation),
        "gated": declared.startswith("gated-") if gated is None else gated,
    }


def _write_t5_network(config: Config) -> dict[str, Any]:
    activation = write_activation(config)
    declared = f"gated-{activation.removesuffix('_new')}" if config.gated else activation
    return {
        "feed_forward_proj": declared,
        "dense_act_fn": activation,
        "is_gated_act": config.gated,
        "is_encoder_decoder": config.encoder_layers > 0,
    }


def _read_t5(settings: Mapping[str, Any]) -> dict[str, Any]:
    """T5 1.0 ties its head and scales the head's input. 1.1 does neither, and transformers 5 tells the two apart."""
    is_scaled = optional(settings, "scale_decoder_outputs", bool, "config.json")
    if is_scaled is None:
        is_scaled = settings.get("tie_word_embeddings") is not False
    width = positive(settings, "d_model", "config.json") or 512
    encoder_layers = positive(settings, "num_layers", "config.json") or 6
    return _read_t5_network(settings) | {
        "encoder_layers": encoder_layers,
        "num_layers": positive(settings, "num_decoder_layers", "config.json") or encoder_layers,
        "logit_scale": width**-0.5 if is_scaled else 1.0,
    }


def _write_t5(config: Config) -> dict[str, Any]:
    return _write_t5_network(config) | {
        "num_layers": config.encoder_layers,
        "num_decoder_layers": config.num_layers,
        "scale_decoder_outputs": config.logit_scale != 1,
    }


T5_FIXED = {"norm": "rms", "bias": False, "positions": "none", "attention_scale": 1.0, "mlp_dropout": None}
T5_SETTINGS: dict[str, tuple[str, Any]] = {
    "vocab_size": ("vocab_size", 32128),
    "max_len": ("n_positions", 512),  # the length that it was trained on; transformers sets no limit
    "d_model": ("d_model", 512),
    "num_heads": ("num_heads", 8),
    "head_dim": ("d_kv", 64),
    "d_ff": ("d_ff", 2048),
    "norm_eps": ("layer_norm_epsilon", 1e-6),
    "relative_buckets": ("relative_attention_num_buckets", 32),
    "relative_distance": ("relative_attention_max_distance", 128),
    "dropout": ("dropout_rate", 0.1),
}
T5_NETWORK_KEYS = ("feed_forward_proj", "dense_act_fn", "is_gated_act", "is_encoder_decoder")

T5 = Family(
    "t5",
    ("T5Model", "T5ForConditionalGeneration", "T5WithLMHeadModel"),
    prefix="",
    fixed=T5_FIXED,
    settings=T5_SETTINGS
    | {"tie_embeddings": ("tie_word_embeddings", True), "start_token": ("decoder_start_token_id", None)},
    tensors=_t5_tensors(gated=False),
    gated_tensors=_t5_tensors(gated=True),
    required={"is_decoder": False, "is_causal": None},
    ignored=r"decoder\.block\.0\.layer\.1\.EncDecAttention\.relative_attention_bias\.weight",
    synonyms={
        "hidden_size": "d_model",
        "num_attention_heads": "num_heads",
        "num_hidden_layers": "num_layers",
        "head_dim": "d_kv",
    },
    token_copies=TOKEN_COPIES,
    read=_read_t5,
    write=_write_t5,
    rewritten=(*T5_NETWORK_KEYS, "num_layers", "num_decoder_layers", "scale_decoder_outputs"),
)

T5_ENCODER = dataclasses.replace(
    T5,
    variant="encoder",
    architectures=("T5EncoderModel", "T5EncoderModel"),
    fixed=T5_FIXED | {"causal": False, "head": "none"},
    settings=T5_SETTINGS | {"num_layers": ("num_layers", 6)},
    tensors=table("embed/tokens", "shared") | _t5_stack("encoder", gated=False),
    gated_tensors=_t5_stack("encoder", gated=True),
    ignored=r"decoder\..*|lm_head\.weight",
    token_copies=TOKEN_COPIES[:1],
    read=_read_t5_network,
    write=_write_t5_network,
    rewritten=T5_NETWORK_KEYS,
    tasks={
        "tagger": Task(
            "T5ForTokenClassification",
            linear("head/out", "classifier"),
            settings={"head_dropout": ("classifier_dropout", 0.0)},
            prefix="transformer.",
        )
    },
)


def _bart_attention(ours: str, module: str) -> Tensors:
    return (
        linear(f"blocks/{ours}/q", f"{module}.q_proj")
        | linear(f"blocks/{ours}/k", f"{module}.k_proj")
        | linear(f"blocks/{ours}/v", f"{module}.v_proj")
        | linear(f"blocks/{ours}/out", f"{module}.out_proj")
        | norm(f"blocks/{ours}_norm", f"{module}_layer_norm")
    )


def _bart_stack(side: str) -> Tensors:
    layer = side + ".layers.{}"
    return (
        table("embed/positions", f"{side}.embed_positions", after_rows(2))
        | norm("embed/norm", f"{side}.layernorm_embedding")
        | _bart_attention("attn", f"{layer}.self_attn")
        | _bart_attention("cross", f"{layer}.encoder_attn")
        | linear("blocks/mlp/up", f"{layer}.fc1")
        | linear("blocks/mlp/down", f"{layer}.fc2")
        | norm("blocks/mlp_norm", f"{layer}.final_layer_norm")
        | norm("final_norm", f"{side}.layer_norm")
    )


def _read_bart(settings: Mapping[str, Any], defaults: Mapping[str, int]) -> dict[str, Any]:
    """`defaults` has the sizes that transformers takes for keys that are left out."""
    sizes = {key: positive(settings, key, "config.json") or default for key, default in defaults.items()}
    for size in ("attention_heads", "ffn_dim"):
        encoder, decoder = sizes[f"encoder_{size}"], sizes[f"decoder_{size}"]
        if encoder != decoder:
            raise UserError(
                f"encoder_{size}={encoder} with decoder_{size}={decoder} is not supported: they must agree."
            )
    is_scaled = optional(settings, "scale_embedding", bool, "config.json")
    return {
        "d_model": sizes["d_model"],
        "encoder_layers": sizes["encoder_layers"],
        "num_layers": sizes["decoder_layers"],
        "num_heads": sizes["decoder_attention_heads"],
        "d_ff": sizes["decoder_ffn_dim"],
        "embed_scale": sizes["d_model"] ** 0.5 if is_scaled else 1.0,
    }


def _bart_sizes(width: int, encoder_layers: int, decoder_layers: int, heads: int, units: int) -> dict[str, int]:
    return {
        "d_model": width,
        "encoder_layers": encoder_layers,
        "decoder_layers": decoder_layers,
        "encoder_attention_heads": heads,
        "decoder_attention_heads": heads,
        "encoder_ffn_dim": units,
        "decoder_ffn_dim": units,
    }


def _write_bart(config: Config) -> dict[str, Any]:
    sizes = _bart_sizes(config.d_model, config.encoder_layers, config.num_layers, config.num_heads, config.ff_size)
    return sizes | {"scale_embedding": config.embed_scale != 1, "is_encoder_decoder": True}


def _write_blenderbot(config: Config) -> dict[str, Any]:
    """transformers takes no null here, so a model with no start token does not survive the round trip."""
    return _write_bart(config) | {"decoder_start_token_id": config.start_token or 0}


BART_SIZES = _bart_sizes(1024, encoder_layers=12, decoder_layers=12, heads=16, units=4096)
BLENDERBOT_SIZES = _bart_sizes(2560, encoder_layers=2, decoder_layers=24, heads=32, units=10240)

BART = Family(
    "bart",
    ("BartModel", "BartForConditionalGeneration"),
    prefix="model.",
    fixed={"norm_position": "post", "final_norm": False, "embed_norm": True, "head": "biased"},
    settings={
        "vocab_size": ("vocab_size", 50265),
        "max_len": ("max_position_embeddings", 1024),
        "activation": ("activation_function", "gelu"),
        "tie_embeddings": ("tie_word_embeddings", True),
        "start_token": ("decoder_start_token_id", 2),
        "dropout": ("dropout", 0.1),
        "attention_dropout": ("attention_dropout", 0.0),
        "mlp_dropout": ("activation_dropout", 0.0),
    },
    tensors=table("embed/tokens", "shared")
    | under("encoder", _bart_stack("encoder"))
    | _bart_stack("decoder")
    | table("head/tokens", "lm_head")
    | {"head/bias": ("final_logits_bias", ONE_ROW)},
    required={"is_decoder": False, "is_causal": None, "is_encoder_decoder": True},
    ignored=r"(en|de)coder\.version",
    synonyms={
        "hidden_size": "d_model",
        "num_attention_heads": "encoder_attention_heads",
        "num_hidden_layers": "encoder_layers",
    },
    token_copies=TOKEN_COPIES,
    unties_copies=True,
    read=functools.partial(_read_bart, defaults=BART_SIZES),
    write=_write_bart,
    rewritten=(*BART_SIZES, "scale_embedding"),
)

# BART with each norm before its sublayer, which is the shape of our own defaults.
BLENDERBOT = dataclasses.replace(
    BART,
    model_type="blenderbot",
    architectures=("BlenderbotModel", "BlenderbotForConditionalGeneration"),
    fixed={"head": "biased"},
    settings={
        **BART.settings,
        "vocab_size": ("vocab_size", 8008),
        "max_len": ("max_position_embeddings", 128),
        "start_token": ("decoder_start_token_id", 1),
    },
    tensors=BART.tensors
    | table("encoder/embed/positions", "encoder.embed_positions")
    | table("embed/positions", "decoder.embed_positions"),
    read=functools.partial(_read_bart, defaults=BLENDERBOT_SIZES),
    write=_write_blenderbot,
)
