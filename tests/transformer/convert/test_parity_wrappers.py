"""A Gemma 3 with a vision tower against transformers, on text."""

import re

import pytest
from against_transformers import assert_exports, assert_same_logits, random_module, their_logits
from folders import read_json
from helpers import close, random_tokens, same_bits, unoptimised

import transformer as tj

pytestmark = pytest.mark.parity

SIZES = dict(hidden_size=12, intermediate_size=10, num_hidden_layers=2, num_attention_heads=2)
TEXT = SIZES | dict(vocab_size=41, num_key_value_heads=1, head_dim=8, sliding_window=4, sliding_window_pattern=2)
VISION = SIZES | dict(image_size=8, patch_size=4, num_hidden_layers=1)


def gemma(tied=True):
    text = TEXT | dict(tie_word_embeddings=not tied)  # which transformers does not read
    outer = dict(mm_tokens_per_image=4, tie_word_embeddings=tied, eos_token_id=[1, 6])
    module = random_module("gemma3", text_config=text, vision_config=VISION, **outer)
    assert type(module).__name__ == "Gemma3ForConditionalGeneration"
    return module


def load_text(folder):
    with pytest.warns(UserWarning, match="Only the text model.*multi_modal_projector, vision_tower") as warned:
        model = tj.load(folder)
    assert len(warned) == 1
    return model


@pytest.mark.parametrize("tied", [True, False])
@unoptimised()
def test_the_text_model_loads_under_each_spelling_and_is_exported_alone(tied, tmp_path):
    from safetensors.numpy import load_file, save_file

    module, source = gemma(tied), tmp_path / "source"
    module.save_pretrained(source, save_original_format=False)
    (source / "generation_config.json").unlink()
    model = load_text(source)
    assert model.config.tie_embeddings == tied
    assert_same_logits(model, module)
    assert_exports(model, module, tmp_path / "out")
    written = read_json(tmp_path / "out" / "config.json")
    assert (written["model_type"], written["eos_token_id"]) == ("gemma3_text", [1, 6])

    def older(name):
        name = re.sub(r"^lm_head", "language_model.lm_head", name)
        return name.replace("model.language_model.", "language_model.model.").removeprefix("model.")

    tensors = load_file(source / "model.safetensors")
    assert "model.language_model.norm.weight" in tensors
    save_file({older(name): x for name, x in tensors.items()}, source / "model.safetensors")
    assert same_bits(load_text(source).params, model.params)


@unoptimised()
def test_an_adapter_of_the_whole_model_changes_its_text_model(tmp_path):
    import peft

    module = gemma()
    module.save_pretrained(tmp_path / "base")
    module.name_or_path = str(tmp_path / "base")
    settings = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    adapted = peft.get_peft_model(module, settings)
    adapted.save_pretrained(tmp_path / "adapter")
    model, row = load_text(tmp_path / "adapter"), 2 + random_tokens((9,), 30)
    close(tj.forward(model.params, row[None], model.config).logits[0], their_logits(adapted, row).detach(), 1e-4)


@pytest.mark.parametrize("int8", [None, "int8"])
def test_fused_experts_load_as_separate_ones_do(int8, tmp_path):
    import torch
    from safetensors import safe_open

    shape = dict(vocab_size=41, num_key_value_heads=1, num_experts=3, num_experts_per_tok=2, moe_intermediate_size=6)
    module = random_module("qwen3_moe", **SIZES, **shape).to(torch.bfloat16)
    module.save_pretrained(tmp_path / "separate")
    module.save_pretrained(tmp_path / "fused", save_original_format=False)
    with safe_open(tmp_path / "fused" / "model.safetensors", "numpy") as file:
        assert file.get_slice("model.layers.0.mlp.experts.gate_up_proj").get_shape() == [3, 12, 12]
    assert same_bits(*(tj.load(tmp_path / name, quantize=int8).params for name in ("fused", "separate")))
