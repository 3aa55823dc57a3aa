"""What SmolLM3, Phi-3, OLMo 3 and Gemma 4 refuse, and which models export as them."""

import pytest
from helpers import MODERN

import transformer as tj
from transformer.convert.hf.families import read_config, write_config
from transformer.sublayers.olmo_attention import OlmoAttention
from transformer.sublayers.partial_rope import PartialRope

LONG_ROPE = dict(type="su", short_factor=[1.0] * 48, long_factor=[2.0] * 48)
LLAMA = MODERN.replace(qk_norm=False)
OLMO = LLAMA.replace(attention_part=OlmoAttention(), norm_position="output", window=(4, None))


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("smollm3", dict(no_rope_layers=[1, 0]), "no_rope_layers"),
        ("smollm3", dict(auto_map={"AutoModel": "own.Model"}), "auto_map"),
        ("phi3", dict(rope_scaling=dict(type="linear", factor=2.0)), "'linear'"),
        ("phi3", dict(rope_scaling=dict(type="yarn", factor=2.0)), "short_factor"),
        ("phi3", dict(rope_scaling=LONG_ROPE | dict(attention_factor=1.5)), "attention_factor"),
        ("phi3", dict(rope_scaling=LONG_ROPE | dict(short_factor=[1.0])), "48 short_factors"),
        ("phi3", dict(partial_rotary_factor=0.01), "rotates 0"),
        ("olmo3", dict(rope_theta=1e4), "rope_theta"),
        ("olmo3", dict(rope_scaling=dict(rope_type="yarn", factor=8.0, attention_factor=1.0)), "attention_factor"),
        ("gemma4_text", dict(use_bidirectional_attention="all"), "use_bidirectional_attention"),
        ("gemma4_text", dict(vocab_size_per_layer_input=7), "vocab_size_per_layer_input"),
        ("gemma4_text", dict(num_kv_shared_layers=28), "num_kv_shared_layers"),
        ("gemma4_text", dict(per_layer_config={"05": {"skip": ["mlp"]}}), "skip in per_layer_config"),
        ("gemma4_text", dict(enable_moe_block=True), "num_experts"),
    ],
)
def test_a_setting_that_cannot_be_applied_is_named(family, settings, message):
    with pytest.raises(tj.UserError, match=message):
        tj.count_params(read_config({"model_type": family} | settings)[1])


@pytest.mark.parametrize(
    ("config", "family"),
    [
        (LLAMA, "llama"),
        (LLAMA.replace(positions=("rotary", "none")), "smollm3"),
        (LLAMA.replace(attention_part=PartialRope(0.5)), "phi3"),
        (OLMO.replace(rope_scaling=("none", "yarn"), rope_factor=(1, 2), rope_original_len=16), "olmo3"),
    ],
)
def test_a_model_exports_as_the_plainest_family_that_computes_it(config, family):
    assert write_config(config, None)["model_type"] == family


def test_widths_that_differ_by_layer_fit_no_family_that_has_one_key_for_them():
    with pytest.raises(tj.UserError, match="fits no Hugging Face family"):
        write_config(LLAMA.replace(d_ff=(8, 16)), None)


def test_long_rope_stays_within_its_original_context():
    _, config = read_config(dict(model_type="phi3", max_position_embeddings=131072, rope_scaling=LONG_ROPE))
    assert config.max_len == 4096
    assert write_config(config.replace(max_len=512), None)["max_position_embeddings"] == 512
    with pytest.raises(tj.UserError, match="original context of 4096"):
        tj.count_params(config.replace(max_len=4097))
