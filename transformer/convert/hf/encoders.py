"""Encoder families: BERT, RoBERTa, XLM-RoBERTa and DistilBERT."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from transformer.convert.hf.keys import positive
from transformer.convert.hf.tables import SAME, Family, after_rows, linear, norm, table

FIXED = {"causal": False, "norm_position": "post", "final_norm": False, "embed_norm": True, "head": "mlm"}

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
)

XLM_ROBERTA = dataclasses.replace(
    ROBERTA,
    model_type="xlm-roberta",
    architectures=("XLMRobertaModel", "XLMRobertaForMaskedLM"),
    settings=BERT.settings,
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
)
