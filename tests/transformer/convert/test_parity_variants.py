"""SmolLM3, Phi-3, OLMo 3 and Gemma 4 against transformers."""

import json

import numpy as np
import pytest
import safetensors.numpy
from against_transformers import assert_matches, assert_same_logits, assert_same_replies, random_module
from helpers import same_bits, unoptimised

import transformer as tj

pytestmark = pytest.mark.parity

SLIDING, FULL = "sliding_attention", "full_attention"
SHAPE = dict(vocab_size=37, hidden_size=24, intermediate_size=20, num_hidden_layers=2, max_position_embeddings=64)
SHAPE |= dict(num_attention_heads=3, num_key_value_heads=1, pad_token_id=0, bos_token_id=1, eos_token_id=1)
LONG_ROPE = dict(type="longrope", short_factor=[1.0, 1.3, 2.5], long_factor=[2.0, 5.0, 9.0])
YARN = dict(rope_type="yarn", factor=8.0, original_max_position_embeddings=8, attention_factor=1.2079441541679836)
GEMMA = SHAPE | dict(vocab_size_per_layer_input=37, head_dim=6, global_head_dim=16, sliding_window=4)
CASES = {
    "smollm3": ("smollm3", True, dict(no_rope_layer_interval=2, use_sliding_window=True, sliding_window=4)),
    "smollm3-biased": (
        "smollm3",
        False,
        dict(no_rope_layers=[0, 1], attention_bias=True, mlp_bias=True, tie_word_embeddings=False, head_dim=6),
    ),
    "phi3-partial": ("phi3", True, dict(partial_rotary_factor=0.5, sliding_window=5, num_hidden_layers=1)),
    "phi3-plain": ("phi3", False, dict(num_attention_heads=4, num_key_value_heads=2, tie_word_embeddings=True)),
    "olmo3": ("olmo3", True, dict(layer_types=[SLIDING, FULL], sliding_window=4, rope_scaling=YARN)),
    "olmo3-two-scalings": (
        "olmo3",
        False,
        dict(layer_types=[FULL, SLIDING], sliding_window=3, attention_bias=True, num_key_value_heads=3)
        | dict(rope_parameters={FULL: YARN | {"rope_theta": 90.0}, SLIDING: dict(rope_type="linear", factor=2.0)}),
    ),
}


def edit_config(folder, without=(), **changes):
    settings = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({k: v for k, v in settings.items() if k not in without} | changes))


@pytest.mark.parametrize("case", CASES)
def test_a_variant_of_llama_matches(case, tmp_path):
    model_type, whole, settings = CASES[case]
    assert_matches(random_module(model_type, **SHAPE | settings), tmp_path, whole)
    assert json.loads((tmp_path / "out/config.json").read_text())["model_type"] == model_type


def test_long_rope_matches_within_the_original_context_and_an_export_keeps_the_long_one(tmp_path):
    keys = dict(partial_rotary_factor=0.75, original_max_position_embeddings=16, rope_scaling=LONG_ROPE)
    module = random_module("phi3", **SHAPE | keys | dict(num_hidden_layers=1, rope_scaling=dict(LONG_ROPE)))
    with pytest.warns(UserWarning, match="max_len is 16, and not config.json's 64"):
        model = assert_matches(module, tmp_path, whole=False)
        released = dict(rope_theta=1e4, auto_map={"AutoConfig": "configuration_phi3.Phi3Config"}, **keys)
        edit_config(tmp_path / "source", without=["rope_parameters"], **released)
        again = tj.load(tmp_path / "source")
    assert again.config == model.config
    again.save(tmp_path / "again", format="hf")
    written = json.loads((tmp_path / "again/config.json").read_text())
    assert (written["rope_scaling"], written["max_position_embeddings"]) == (LONG_ROPE, 64)
    assert "auto_map" not in written


def random_gemma(**settings):
    module = random_module("gemma4_text", **GEMMA | settings)
    for number, layer in enumerate(module.model.layers):
        layer.layer_scalar.fill_(0.6 + 0.3 * number)
    return module


def test_gemma4_with_shared_keys_and_per_layer_embeddings_matches(tmp_path):
    layers = dict(num_hidden_layers=4, layer_types=[SLIDING, FULL] * 2, num_kv_shared_layers=2)
    module = random_gemma(
        **layers, hidden_size_per_layer_input=5, use_double_wide_mlp=True, final_logit_softcapping=3.0
    )
    model = assert_matches(module, tmp_path)

    # As it was released: inside a model with towers, with older keys, and with matrices that no layer reads.
    source = tmp_path / "source"
    tensors = safetensors.numpy.load_file(source / "model.safetensors")
    tensors = {name.replace("model.", "model.language_model.", 1): x for name, x in tensors.items()}
    for name in ("language_model.layers.3.self_attn.k_proj", "vision_tower.patch_embedder", "embed_audio.projection"):
        tensors[f"model.{name}.weight"] = np.ones((2, 2), np.float32)
    safetensors.numpy.save_file(tensors, source / "model.safetensors")
    edit_config(source, without=["per_layer_config", "architectures"], global_head_dim=16)
    outer = dict(model_type="gemma4", architectures=["Gemma4ForConditionalGeneration"])
    text = json.loads((source / "config.json").read_text())
    (source / "config.json").write_text(json.dumps(outer | {"text_config": text}))
    with pytest.warns(UserWarning, match="Only the text model"):
        wrapped = tj.load(source)
    assert wrapped.config == model.config and same_bits(wrapped.params, model.params)


@pytest.mark.parametrize("whole", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_gemma4_with_experts_and_keys_as_values_matches(whole, tmp_path):
    proportional = dict(rope_type="proportional", partial_rotary_factor=0.4, rope_theta=50.0, factor=2.0)
    module = random_gemma(
        **dict(layer_types=[SLIDING, FULL], hidden_size_per_layer_input=0, attention_bias=True),
        **dict(attention_k_eq_v=True, num_attention_heads=4, num_key_value_heads=4, num_global_key_value_heads=2),
        **dict(enable_moe_block=True, num_experts=5, top_k_experts=2, moe_intermediate_size=7),
        rope_parameters={FULL: proportional, SLIDING: dict(rope_type="default", rope_theta=20.0)},
    )
    assert_matches(module, tmp_path, whole)


@pytest.mark.slow
@unoptimised()
def test_a_deep_gemma4_matches_under_scan(tmp_path):
    layers = dict(num_hidden_layers=12, layer_types=[SLIDING, FULL] * 6, num_kv_shared_layers=4)
    module = random_gemma(**layers, hidden_size_per_layer_input=3, tie_word_embeddings=False)
    for layer in module.model.layers:
        layer.layer_scalar.fill_(0.9)
    module.save_pretrained(tmp_path)
    model = tj.load(tmp_path)
    assert_same_logits(model, module)
    assert_same_replies(model, module)
