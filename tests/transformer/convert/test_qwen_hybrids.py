"""Qwen3-Next and Qwen3.5, against transformers."""

import warnings

import jax
import numpy as np
import pytest
import safetensors.numpy
from against_transformers import EAGER, assert_matches, assert_same_logits, random_module, their_logits
from helpers import MODERN, close, random_params, random_tokens, unoptimised

import transformer as tj
from transformer.convert.hf.families import read_config, write_config
from transformer.convert.hf.peft_export import save_adapter
from transformer.convert.hf.tokenizer_classes import QWEN3_5_WORDS
from transformer.storage.stored import Adapters
from transformer.sublayers.delta import GatedDeltaNet
from transformer.sublayers.gated_attention import GatedAttention
from transformer.weights import lora

LINEAR, FULL = "linear_attention", "full_attention"
DENSE = dict(
    vocab_size=37,
    hidden_size=18,
    num_hidden_layers=2,
    layer_types=[LINEAR, FULL],
    num_attention_heads=4,
    num_key_value_heads=2,
    head_dim=16,
    intermediate_size=14,
    linear_num_key_heads=2,
    linear_num_value_heads=6,
    linear_key_head_dim=7,
    linear_value_head_dim=5,
)
SPARSE = DENSE | dict(num_experts=5, num_experts_per_tok=2, moe_intermediate_size=6, shared_expert_intermediate_size=9)
MROPE = dict(rope_type="default", rope_theta=1e7, mrope_section=[2, 1, 1], mrope_interleaved=True)
YARN = dict(rope_type="yarn", rope_theta=100.0, factor=4.0, original_max_position_embeddings=64)
OWN = MODERN.replace(attention_part=(GatedDeltaNet(), GatedAttention()))


@pytest.mark.parity
@pytest.mark.parametrize(
    ("model_type", "settings"), [("qwen3_5_text", DENSE), ("qwen3_5_moe_text", SPARSE), ("qwen3_next", SPARSE)]
)
def test_a_family_matches_transformers(model_type, settings, tmp_path):
    assert_matches(random_module(model_type, **settings), tmp_path)


@pytest.mark.parity
def test_qwen3_next_with_a_dense_layer_biases_and_yarn(tmp_path):
    odd = dict(layer_types=[FULL, LINEAR], mlp_only_layers=[1], norm_topk_prob=False, attention_bias=True)
    odd |= dict(linear_conv_kernel_dim=2, linear_num_key_heads=3, partial_rotary_factor=0.75, rope_parameters=YARN)
    assert_matches(random_module("qwen3_next", **SPARSE | odd), tmp_path, whole=False)


@pytest.mark.parity
@pytest.mark.parametrize(("model_type", "settings", "length"), [("qwen3_5", DENSE, 70), ("qwen3_5_moe", SPARSE, 13)])
@unoptimised()
def test_a_released_folder_has_a_tower_fused_experts_and_a_drafting_layer(model_type, settings, length, tmp_path):
    import torch
    import transformers

    tied = model_type == "qwen3_5"
    text = settings | dict(rope_parameters=MROPE | dict(partial_rotary_factor=0.5), tie_word_embeddings=tied)
    text |= dict(attn_output_gate=True, mlp_only_layers=[], mtp_num_hidden_layers=1, linear_num_value_heads=2)
    vision = dict(depth=1, hidden_size=8, intermediate_size=8, num_heads=2, out_hidden_size=18, patch_size=2)
    config = transformers.AutoConfig.for_model(
        model_type, text_config=text, vision_config=vision, tie_word_embeddings=tied
    )
    torch.manual_seed(0)
    module = transformers.AutoModelForImageTextToText.from_config(config, **EAGER).eval()
    with torch.no_grad():
        for weight in module.parameters():
            weight += 0.2 * torch.randn_like(weight)
    module.save_pretrained(tmp_path)
    tensors = {name: x.detach().numpy() for name, x in module.named_parameters()}
    safetensors.numpy.save_file(tensors | {"mtp.fc.weight": np.ones((2, 2))}, tmp_path / "model.safetensors")
    with pytest.warns(UserWarning, match="Only the text model.*visual"):
        model = tj.load(tmp_path)
    assert_same_logits(model, module, length)


@pytest.mark.parity
@unoptimised()
def test_our_own_hybrid_is_exported_and_peft_reads_its_adapter(tmp_path):
    import peft
    import transformers

    tj.Model(random_params(OWN), OWN).save(tmp_path / "base", format="hf")
    base, random, row = tj.load(tmp_path / "base"), np.random.default_rng(0), random_tokens((9,))
    factors = jax.tree.map(lambda w: random.normal(0, 0.2, w.shape).astype(np.float32), lora.lora_spec(OWN, 2))
    adapters = Adapters(factors, 2, 0.5, OWN, None, base.details, tmp_path)
    save_adapter(tmp_path / "adapter", adapters, str(tmp_path / "base"))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*missing adapter keys")
        module = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
        module = peft.PeftModel.from_pretrained(module, tmp_path / "adapter")
    merged = lora.merge(random_params(OWN), factors, 0.5)
    close(tj.forward(merged, row[None], OWN).logits[0], their_logits(module, row).detach().numpy(), 1e-4)
    close(tj.load(tmp_path / "adapter").params, merged, 1e-6)


@pytest.mark.parity
def test_words_are_split_as_qwen3_5s_tokenizer_splits_them():
    from transformers.models.qwen3_5.tokenization_qwen3_5 import PRETOKENIZE_REGEX

    assert QWEN3_5_WORDS == PRETOKENIZE_REGEX


def test_the_older_keys_of_qwen3_next_are_read():
    older = dict(full_attention_interval=4, partial_rotary_factor=0.25, rope_theta=10_000_000, rope_scaling=None)
    _, config = read_config(dict(model_type="qwen3_next", mlp_only_layers=[], use_sliding_window=False, **older))
    assert config.attention_part == (*[GatedDeltaNet(32, 16, 128, 128)] * 3, GatedAttention(0.25))
    assert config.rope_theta == 1e7 and round(tj.count_params(config) / 1e9) == 80


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (dict(attn_output_gate=False), "attn_output_gate"),
        (dict(hidden_act="gelu"), "hidden_act"),
        (dict(output_gate_type="sigmoid"), "output_gate_type"),
        (dict(norm_topk_prob=False), "norm_topk_prob"),
        (dict(layer_types=["sliding_attention"] * 40), "layer_types"),
        (dict(head_dim=12), "partial_rotary_factor.*rotates 3"),
        (dict(linear_num_key_heads=5), "multiple of key_heads=5"),
    ],
)
def test_a_setting_that_we_do_not_compute_is_named(settings, message):
    with pytest.raises(tj.UserError, match=message):
        tj.count_params(read_config({"model_type": "qwen3_5_moe_text"} | settings)[1])


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [
        dict(attention_part=(GatedDeltaNet(), None)),
        dict(attention_part=(GatedDeltaNet(), GatedDeltaNet(2))),
        dict(window=3),
    ],
)
def test_a_hybrid_that_qwen_cannot_be_is_not_exported(changes):
    with pytest.raises(tj.UserError, match="fits no Hugging Face family"):
        write_config(OWN.replace(**changes), None)
