"""Encoder families: BERT, RoBERTa, XLM-RoBERTa, DistilBERT, MPNet and ModernBERT."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from transformer.config import Config
from transformer.convert.hf.activations import read_activation, write_activation
from transformer.convert.hf.keys import optional, positive
from transformer.convert.hf.rotary import read_rope_by_kind, write_rope_by_kind
from transformer.convert.hf.tables import SAME, Family, Task, after_rows, fused, linear, norm, table
from transformer.convert.hf.tasks import encoder_tasks
from transformer.convert.hf.windows import FULL, SLIDING, layer_kinds, narrowest_window, read_kinds, window_by_kind
from transformer.errors import UserError
from transformer.plan import plan_of

FIXED = {"causal": False, "norm_position": "post", "final_norm": False, "embed_norm": True, "head": "mlm"}
HEAD_DROPOUT = {"head_dropout": ("classifier_dropout", None)}
CLASSIFIER, ANSWERS = linear("head/out", "classifier"), linear("head/out", "qa_outputs")
ROBERTA_CLASSIFIER = linear("head/transform", "classifier.dense") | linear("head/out", "classifier.out_proj")

BERT = Family(
    "bert",
    ("BertModel", "BertForMaskedLM", "BertForPreTraining"),
    prefix="bert.",
    fixed=FIXED,
    settings={
        "vocab_size": ("vocab_size", 30522),
        "max_len": ("max_position_embeddings", 512),
        "d_model": ("hidden_size", 768),
        "num_layers": ("num_hidden_layers", 12),
        "num_heads": ("num_attention_heads", 12),
        "d_ff": ("intermediate_size", 3072),
        "activation": ("hidden_act", "gelu"),
        "norm_eps": ("layer_norm_eps", 1e-12),
        "num_token_types": ("type_vocab_size", 2),
        "tie_embeddings": ("tie_word_embeddings", True),
        "dropout": ("hidden_dropout_prob", 0.1),
        "attention_dropout": ("attention_probs_dropout_prob", 0.1),
    },
    tensors=table("embed/tokens", "embeddings.word_embeddings")
    | table("embed/positions", "embeddings.position_embeddings")
    | table("embed/types", "embeddings.token_type_embeddings")
    | norm("embed/norm", "embeddings.LayerNorm")
    | linear("blocks/attn/q", "encoder.layer.{}.attention.self.query")
    | linear("blocks/attn/k", "encoder.layer.{}.attention.self.key")
    | linear("blocks/attn/v", "encoder.layer.{}.attention.self.value")
    | linear("blocks/attn/out", "encoder.layer.{}.attention.output.dense")
    | norm("blocks/attn_norm", "encoder.layer.{}.attention.output.LayerNorm")
    | linear("blocks/mlp/up", "encoder.layer.{}.intermediate.dense")
    | linear("blocks/mlp/down", "encoder.layer.{}.output.dense")
    | norm("blocks/mlp_norm", "encoder.layer.{}.output.LayerNorm")
    | linear("head/transform", "cls.predictions.transform.dense")
    | norm("head/norm", "cls.predictions.transform.LayerNorm")
    | table("head/tokens", "cls.predictions.decoder")
    | {"head/bias": ("cls.predictions.bias", SAME)},
    required={
        "position_embedding_type": "absolute",
        "is_decoder": False,
        "is_causal": False,
        "add_cross_attention": False,
    },
    ignored=r"embeddings\.(position|token_type)_ids",
    spare=r"pooler\..*|cls\.seq_relationship\..*",
    aliases={"cls.predictions.decoder.bias": "cls.predictions.bias"},
    # transformers cannot build a BERT without the table; a row of zeros stands for none.
    write=lambda config: {"type_vocab_size": config.num_token_types or 1},
    tasks=encoder_tasks("Bert", linear("head/transform", "pooler.dense") | CLASSIFIER, "tanh", HEAD_DROPOUT),
)


def _read_roberta(settings: Mapping[str, Any]) -> dict[str, Any]:
    """RoBERTa counts positions from the padding id plus one, which is 2."""
    rows = positive(settings, "max_position_embeddings", "config.json") or 512
    return {"max_len": rows - 2}


ROBERTA = dataclasses.replace(
    BERT,
    model_type="roberta",
    architectures=("RobertaModel", "RobertaForMaskedLM"),
    prefix="roberta.",
    settings={**BERT.settings, "vocab_size": ("vocab_size", 50265)},
    tensors=BERT.tensors
    | table("embed/positions", "embeddings.position_embeddings", after_rows(2))
    | linear("head/transform", "lm_head.dense")
    | norm("head/norm", "lm_head.layer_norm")
    | table("head/tokens", "lm_head.decoder")
    | {"head/bias": ("lm_head.bias", SAME)},
    required={**BERT.required, "pad_token_id": 1, "hidden_act": "gelu"},  # the head's activation is always GELU
    aliases={"lm_head.decoder.bias": "lm_head.bias"},
    read=_read_roberta,
    write=lambda config: BERT.write(config) | {"max_position_embeddings": config.max_len + 2, "pad_token_id": 1},
    tasks=encoder_tasks("Roberta", ROBERTA_CLASSIFIER, "tanh", HEAD_DROPOUT),
)

XLM_ROBERTA = dataclasses.replace(
    ROBERTA,
    model_type="xlm-roberta",
    architectures=("XLMRobertaModel", "XLMRobertaForMaskedLM"),
    settings=BERT.settings,
    tasks=encoder_tasks("XLMRoberta", ROBERTA_CLASSIFIER, "tanh", HEAD_DROPOUT),
)

DISTILBERT = Family(
    "distilbert",
    ("DistilBertModel", "DistilBertForMaskedLM"),
    prefix="distilbert.",
    fixed=FIXED | {"norm_eps": 1e-12},
    settings={
        "vocab_size": ("vocab_size", 30522),
        "max_len": ("max_position_embeddings", 512),
        "d_model": ("dim", 768),
        "num_layers": ("n_layers", 6),
        "num_heads": ("n_heads", 12),
        "d_ff": ("hidden_dim", 3072),
        "activation": ("activation", "gelu"),
        "tie_embeddings": ("tie_word_embeddings", True),
        "dropout": ("dropout", 0.1),
        "attention_dropout": ("attention_dropout", 0.1),
    },
    tensors=table("embed/tokens", "embeddings.word_embeddings")
    | table("embed/positions", "embeddings.position_embeddings")
    | norm("embed/norm", "embeddings.LayerNorm")
    | linear("blocks/attn/q", "transformer.layer.{}.attention.q_lin")
    | linear("blocks/attn/k", "transformer.layer.{}.attention.k_lin")
    | linear("blocks/attn/v", "transformer.layer.{}.attention.v_lin")
    | linear("blocks/attn/out", "transformer.layer.{}.attention.out_lin")
    | norm("blocks/attn_norm", "transformer.layer.{}.sa_layer_norm")
    | linear("blocks/mlp/up", "transformer.layer.{}.ffn.lin1")
    | linear("blocks/mlp/down", "transformer.layer.{}.ffn.lin2")
    | norm("blocks/mlp_norm", "transformer.layer.{}.output_layer_norm")
    | linear("head/transform", "vocab_transform")
    | norm("head/norm", "vocab_layer_norm")
    | table("head/tokens", "vocab_projector")
    | {"head/bias": ("vocab_projector.bias", SAME)},
    required={"is_causal": False},
    ignored=r"embeddings\.position_ids",
    synonyms={"hidden_size": "dim", "num_attention_heads": "n_heads", "num_hidden_layers": "n_layers"},
    tasks={
        "sequence": Task(
            "DistilBertForSequenceClassification",
            linear("head/transform", "pre_classifier") | CLASSIFIER,
            {"head_pooling": "first", "head_layer": "relu"},
            {"head_dropout": ("seq_classif_dropout", 0.2)},
        ),
        "tagger": Task("DistilBertForTokenClassification", CLASSIFIER),
        "span": Task("DistilBertForQuestionAnswering", ANSWERS, settings={"head_dropout": ("qa_dropout", 0.1)}),
    },
)


def _read_head(settings: Mapping[str, Any], bare: str, key: str, head_activation: Any) -> dict[str, Any]:
    """Our masked-token head has the blocks' activation, which `key` names. A bare model may have any."""
    activation = settings.get(key, "gelu")
    if settings.get("architectures") == [bare] and activation != head_activation:
        return {"head": "none"}
    if read_activation(activation) != read_activation(head_activation):
        raise UserError(f"{key}={activation!r} is not supported with a head whose activation is {head_activation!r}.")
    return {}


def _read_mpnet(settings: Mapping[str, Any]) -> dict[str, Any]:
    if settings.get("architectures") in [[task.architecture] for task in MPNET.tasks.values()]:
        return _read_roberta(settings)  # these heads have no activation of the blocks'
    return _read_roberta(settings) | _read_head(settings, "MPNetModel", "hidden_act", "gelu")


MPNET: Family = Family(
    "mpnet",
    ("MPNetModel", "MPNetForMaskedLM"),
    prefix="mpnet.",
    fixed=FIXED | {"relative_buckets": 32, "relative_distance": 128},
    settings={name: row for name, row in BERT.settings.items() if name != "num_token_types"}
    | {"vocab_size": ("vocab_size", 30527)},
    tensors=ROBERTA.tensors
    | table("relative/table", "encoder.relative_attention_bias")
    | linear("blocks/attn/q", "encoder.layer.{}.attention.attn.q")
    | linear("blocks/attn/k", "encoder.layer.{}.attention.attn.k")
    | linear("blocks/attn/v", "encoder.layer.{}.attention.attn.v")
    | linear("blocks/attn/out", "encoder.layer.{}.attention.attn.o")
    | norm("blocks/attn_norm", "encoder.layer.{}.attention.LayerNorm"),
    required={"relative_attention_num_buckets": 32, "is_causal": False},  # transformers uses 32, whatever it says
    ignored=BERT.ignored,
    spare=r"pooler\..*",
    aliases=ROBERTA.aliases,
    read=_read_mpnet,
    write=lambda config: {"max_position_embeddings": config.max_len + 2},
    tasks=encoder_tasks("MPNet", ROBERTA_CLASSIFIER, "tanh", {}),
)

MODERN_BASES = {FULL: ("global_rope_theta", 160_000.0), SLIDING: ("local_rope_theta", 10_000.0)}
# Three switches for what is one `bias` here, each with the tensors that it brings.
MODERN_BIASES = {
    "norm_bias": r".*norm\.bias",
    "attention_bias": r".*\.attn\.W(qkv|o)\.bias",
    "classifier_bias": r"head\.dense\.bias",
}


def _read_modernbert(settings: Mapping[str, Any]) -> dict[str, Any]:
    period = positive(settings, "global_attn_every_n_layers", "config.json") or 3
    kinds = read_kinds(settings, 22, lambda layer: layer % period != 0)
    span = positive(settings, "local_attention", "config.json") or 128  # over both sides
    reach = positive(settings, "sliding_window", "config.json") or span // 2
    head_activation = settings.get("classifier_activation", "gelu")
    return (
        read_rope_by_kind(settings, kinds, MODERN_BASES, scaled=(FULL, SLIDING))
        | _read_head(settings, "ModernBertModel", "hidden_activation", head_activation)
        | {"window": window_by_kind(kinds, reach + 1)}
        | {"bias": any(optional(settings, key, bool, "config.json") for key in MODERN_BIASES)}
    )


def _write_modernbert(config: Config) -> dict[str, Any]:
    window = narrowest_window(config)
    keys = {
        "local_attention": 128 if window is None else max(2 * (window - 1), 1),
        "layer_types": layer_kinds(config),
        "global_attn_every_n_layers": len(plan_of(config).period),  # for versions from before layer_types
        "classifier_activation": write_activation(config),
        "decoder_bias": True,
    }
    biases = dict.fromkeys(MODERN_BIASES, config.bias or bool(config.qkv_bias))
    return write_rope_by_kind(config, MODERN_BASES) | keys | biases


def _absent_in_modernbert(settings: Mapping[str, Any]) -> str:
    absent = [r"layers\.0\.attn_norm\..*"]
    absent += [tensors for key, tensors in MODERN_BIASES.items() if not settings.get(key)]
    if optional(settings, "decoder_bias", bool, "config.json") is False:
        absent.append(r"decoder\.bias")
    return "|".join(absent)


def _modernbert_task(name: str, **settings: tuple[str, Any]) -> Task:
    tensors = linear("head/transform", "head.dense") | norm("head/norm", "head.norm") | CLASSIFIER
    settings["head_dropout"] = ("classifier_dropout", 0.0)
    return Task(f"ModernBertFor{name}", tensors, {"head_layer": "norm"}, settings)


MODERNBERT = Family(
    "modernbert",
    ("ModernBertModel", "ModernBertForMaskedLM"),
    prefix="model.",
    fixed={"causal": False, "embed_norm": True, "first_norm": False, "head": "mlm"}
    | {"positions": "rotary", "gated": True},
    settings={
        "vocab_size": ("vocab_size", 50368),
        "max_len": ("max_position_embeddings", 8192),
        "d_model": ("hidden_size", 768),
        "num_layers": ("num_hidden_layers", 22),
        "num_heads": ("num_attention_heads", 12),
        "d_ff": ("intermediate_size", 1152),
        "activation": ("hidden_activation", "gelu"),
        "norm_eps": ("norm_eps", 1e-5),
        "mlp_bias": ("mlp_bias", False),
        "tie_embeddings": ("tie_word_embeddings", True),
        "dropout": ("embedding_dropout", 0.0),
        "attention_dropout": ("attention_dropout", 0.0),
        "mlp_dropout": ("mlp_dropout", 0.0),
    },
    tensors=table("embed/tokens", "embeddings.tok_embeddings")
    | norm("embed/norm", "embeddings.norm")
    | norm("blocks/attn_norm", "layers.{}.attn_norm")
    | linear("blocks/attn/q", "layers.{}.attn.Wqkv", fused(0, 3), fused(0, 3))
    | linear("blocks/attn/k", "layers.{}.attn.Wqkv", fused(1, 3), fused(1, 3))
    | linear("blocks/attn/v", "layers.{}.attn.Wqkv", fused(2, 3), fused(2, 3))
    | linear("blocks/attn/out", "layers.{}.attn.Wo")
    | norm("blocks/mlp_norm", "layers.{}.mlp_norm")
    | linear("blocks/mlp/gate", "layers.{}.mlp.Wi", fused(0, 2), fused(0, 2))
    | linear("blocks/mlp/up", "layers.{}.mlp.Wi", fused(1, 2), fused(1, 2))
    | linear("blocks/mlp/down", "layers.{}.mlp.Wo")
    | norm("final_norm", "final_norm")
    | linear("head/transform", "head.dense")
    | norm("head/norm", "head.norm")
    | table("head/tokens", "decoder")
    | {"head/bias": ("decoder.bias", SAME)},
    required={"is_causal": False, "partial_rotary_factor": 1},
    absent=_absent_in_modernbert,
    read=_read_modernbert,
    write=_write_modernbert,
    rewritten=(
        *("local_attention", "global_attn_every_n_layers", "global_rope_theta", "local_rope_theta"),
        *("classifier_activation", "decoder_bias", *MODERN_BIASES),
    ),
    tasks={
        "sequence": _modernbert_task("SequenceClassification", head_pooling=("classifier_pooling", "cls")),
        "tagger": _modernbert_task("TokenClassification"),
        "span": _modernbert_task("QuestionAnswering"),
    },
)
