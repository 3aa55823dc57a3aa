"""DeepSeek-V3, and Qwen3-MoE with dense layers, against transformers."""

import json

import numpy as np
import pytest
import safetensors.numpy
from against_transformers import assert_matches, random_module
from helpers import same_bits

import transformer as tj

pytestmark = pytest.mark.parity

SHAPE = dict(vocab_size=37, hidden_size=20, num_attention_heads=3, num_key_value_heads=3, max_position_embeddings=64)
SHAPE |= dict(num_hidden_layers=2, intermediate_size=22, moe_intermediate_size=7, num_experts_per_tok=3)
LATENT = dict(kv_lora_rank=9, q_lora_rank=11, qk_nope_head_dim=6, qk_rope_head_dim=8, v_head_dim=5)
ROUTING = dict(n_routed_experts=12, n_group=4, topk_group=2, first_k_dense_replace=1)
YARN = dict(rope_type="yarn", rope_theta=100.0, factor=4.0, original_max_position_embeddings=16)


def deepseek(**changes):
    module = random_module("deepseek_v3", **SHAPE | LATENT | ROUTING | changes)
    for name, buffer in module.named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer.normal_(-0.5, 0.2)  # so that some preferences are negative
    return module


def test_deepseek_v3(tmp_path):
    assert_matches(deepseek(rope_parameters=YARN | dict(mscale=1.3, mscale_all_dim=0.7)), tmp_path)


@pytest.mark.parametrize(
    "changes",
    [
        dict(q_lora_rank=None, rope_interleave=False, norm_topk_prob=False, n_shared_experts=2, rms_norm_eps=1e-2),
        dict(rope_parameters=YARN, attention_bias=True, tie_word_embeddings=True, n_group=1, topk_group=1),
    ],
)
def test_other_settings(changes, tmp_path):
    assert_matches(deepseek(num_hidden_layers=1, first_k_dense_replace=0, **changes), tmp_path, whole=False)


def test_a_folder_as_deepseek_publishes_it(tmp_path):
    """It has older keys, names code of its own, and holds a layer that predicts a further token."""
    deepseek(rope_parameters=YARN | dict(mscale=1.0, mscale_all_dim=1.0)).save_pretrained(tmp_path)
    expected = tj.load(tmp_path)
    settings = json.loads((tmp_path / "config.json").read_text())
    for key in ("rope_parameters", "rope_interleave", "head_dim", "qk_head_dim", "num_mtp_layers"):
        settings.pop(key, None)
    scaling = dict(type="yarn", factor=4, original_max_position_embeddings=16, beta_fast=32, beta_slow=1)
    settings |= dict(rope_theta=100, rope_scaling=scaling | dict(mscale=1.0, mscale_all_dim=1.0))
    settings |= dict(auto_map={"AutoModel": "modeling_deepseek.DeepseekV3Model"}, num_nextn_predict_layers=1)
    settings |= dict(scoring_func="sigmoid", topk_method="noaux_tc", moe_layer_freq=1, ep_size=1)
    (tmp_path / "config.json").write_text(json.dumps(settings))
    tensors = safetensors.numpy.load_file(tmp_path / "model.safetensors")
    assert "model.layers.1.mlp.experts.11.up_proj.weight" in tensors
    tensors |= {f"model.layers.2.{name}.weight": np.ones(3, np.float32) for name in ("eh_proj", "shared_head.head")}
    safetensors.numpy.save_file(tensors, tmp_path / "model.safetensors")

    model = tj.load(tmp_path)
    assert model.config == expected.config and same_bits(model.params, expected.params)
    model.save(tmp_path / "out", format="hf")
    written = json.loads((tmp_path / "out/config.json").read_text())
    assert "auto_map" not in written and written["num_nextn_predict_layers"] == 0


def test_qwen3_moe_with_dense_layers(tmp_path):
    layers = dict(num_hidden_layers=4, decoder_sparse_step=2, mlp_only_layers=[3], num_experts=5, head_dim=6)
    model = assert_matches(random_module("qwen3_moe", **SHAPE | layers), tmp_path, whole=False)
    assert [model.config.layer(index).num_experts for index in range(4)] == [0, 5, 0, 0]
