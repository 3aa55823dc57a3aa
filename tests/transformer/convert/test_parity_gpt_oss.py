"""gpt-oss against transformers, with plain weights and with MXFP4."""

import numpy as np
import pytest
from against_transformers import assert_exports, assert_matches, assert_same_logits, random_module
from folders import edit_json, read_json
from helpers import same_bits, unoptimised

import transformer as tj
from transformer import ops
from transformer.convert.hf import mxfp4
from transformer.weights.typed import Int8

pytestmark = pytest.mark.parity

SHAPE = dict(
    vocab_size=37,
    hidden_size=20,
    intermediate_size=14,
    num_hidden_layers=2,
    num_attention_heads=6,
    num_key_value_heads=2,
    head_dim=10,
    num_local_experts=5,
    num_experts_per_tok=2,
    sliding_window=4,
)
# The scaling in OpenAI's own config.json.
YARN = dict(
    beta_fast=32.0, beta_slow=1.0, factor=32.0, original_max_position_embeddings=4096, rope_type="yarn", truncate=False
)
# With those numbers, truncation would barely show in a short text.
SHORT_YARN = YARN | dict(rope_theta=50.0, original_max_position_embeddings=40)


def test_gpt_oss_matches(tmp_path):
    model = assert_matches(random_module("gpt_oss", **SHAPE, swiglu_limit=0.9, rope_parameters=SHORT_YARN), tmp_path)
    assert model.config.window == (4, None) and not model.config.attention_part.truncate_yarn


@pytest.mark.parametrize(
    "settings",
    [
        dict(rope_parameters=SHORT_YARN | dict(truncate=True), attention_bias=False, swiglu_alpha=1.1, head_dim=8),
        dict(rope_parameters=dict(rope_type="default"), tie_word_embeddings=True, layer_types=["full_attention"]),
    ],
)
def test_other_settings_match(settings, tmp_path):
    shape = SHAPE | dict(num_hidden_layers=1, num_attention_heads=3, num_key_value_heads=1, num_experts_per_tok=3)
    assert_matches(random_module("gpt_oss", **shape | settings), tmp_path, whole=False)


def test_mxfp4_is_decoded_as_transformers_decodes_it():
    import torch
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    rng = np.random.default_rng(0)
    blocks, scales = rng.integers(256, size=(3, 50, 7, 16), dtype="u1"), rng.integers(255, size=(3, 50, 7), dtype="u1")
    expected = convert_moe_packed_tensors(torch.tensor(blocks), torch.tensor(scales))
    np.testing.assert_array_equal(mxfp4.decode(blocks, scales).astype(np.float32), expected.float().numpy())


@unoptimised()
def test_a_directory_in_mxfp4_loads_and_its_export_is_plain(tmp_path):
    import torch
    from safetensors.torch import load_file, save_file
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    module = random_module("gpt_oss", **SHAPE | dict(hidden_size=32, intermediate_size=64))
    source, file = tmp_path / "source", tmp_path / "source" / "model.safetensors"
    module.save_pretrained(source)
    tensors = load_file(file)
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, inputs, outputs = tensors.pop(name).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(121, 125, blocks.shape[:3], dtype=torch.uint8)
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        module.get_parameter(name).data = convert_moe_packed_tensors(blocks, scales).float()
    save_file(tensors, file)
    with pytest.raises(tj.UserError, match="lacks tensor"):
        tj.load(source)

    older = dict(rope_parameters=None, rope_scaling=YARN, rope_theta=150000, experts_per_token=2)
    edit_json(source / "config.json", **older, quantization_config=dict(quant_method="mxfp4"))
    model = tj.load(source)
    assert_same_logits(model, module)
    layer = model.config.layer(0)
    frequencies = ops.rope_frequencies(layer, layer.head_size, truncate=layer.attention_part.truncate_yarn)
    np.testing.assert_allclose(frequencies.radians, module.model.rotary_emb.inv_freq, rtol=1e-5)
    assert_exports(model, module, tmp_path / "out")
    assert "quantization_config" not in read_json(tmp_path / "out" / "config.json")
    rounded = tj.load(source, quantize="int8").params
    assert isinstance(rounded["blocks"]["mlp"]["experts"]["gate"], Int8)
    assert same_bits(rounded, tj.load(tmp_path / "out", quantize="int8").params)

    del tensors["model.layers.1.mlp.experts.down_proj_scales"]
    save_file(tensors, file)
    with pytest.raises(tj.UserError, match="not a pair in MXFP4"):
        tj.load(source)
