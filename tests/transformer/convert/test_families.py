"""What the tables of T5, BART, MPNet, Gemma and ModernBERT refuse. test_parity_families.py checks what they compute."""

import pytest
from helpers import MODERN, SMALL, byte_model, same_bits

import transformer as tj
from transformer.convert.hf.families import read_config, write_config

SLIDING, FULL = "sliding_attention", "full_attention"
TWO_SCALINGS = {
    SLIDING: dict(rope_type="linear", factor=2.0),
    FULL: dict(rope_type="llama3", factor=2.0, low_freq_factor=1.0, high_freq_factor=4.0),
}


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("t5", dict(architectures=["T5ForQuestionAnswering"]), "T5ForQuestionAnswering"),
        ("t5", dict(feed_forward_proj="gated-mish"), "mish"),
        ("t5", dict(num_decoder_layers="2"), "num_decoder_layers"),
        ("bart", dict(architectures=["BartForSequenceClassification"]), "BartForSequenceClassification"),
        ("bart", dict(encoder_ffn_dim=8), "encoder_ffn_dim=8"),
        ("bart", dict(num_attention_heads=8), "encoder_attention_heads=8"),
        ("mpnet", dict(relative_attention_num_buckets=64), "relative_attention_num_buckets"),
        ("mpnet", dict(hidden_act="relu"), "hidden_act"),
        ("gemma2", dict(use_bidirectional_attention=True), "use_bidirectional_attention"),
        ("gemma3n", {}, "'gemma3n' is not supported.*gemma3_text"),
        ("gemma3_text", dict(rope_scaling=dict(rope_type="yarn", beta_fast=8)), "beta_fast"),
        ("gemma3", dict(text_config=dict(model_type="llama")), "around a 'llama' text model"),
        ("gemma3", dict(architectures=["Gemma3ForSequenceClassification"]), "Gemma3ForSequenceClassification"),
        ("gpt_oss", dict(rope_scaling=dict(rope_type="yarn", factor=2.0, beta_slow=2)), "beta_slow"),
        ("gpt_oss", dict(sliding_window=None), "sliding_window"),
        ("modernbert", dict(classifier_activation="silu"), "hidden_activation"),
        ("modernbert", dict(layer_types=[FULL]), "layer_types"),
    ],
)
def test_a_setting_that_cannot_be_applied_is_named(family, settings, message):
    with pytest.raises(tj.UserError, match=message):
        read_config({"model_type": family} | settings)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(positions="rotary"), "closest is blenderbot, which cannot have positions='rotary'.*format='orbax'"),
        (dict(norm_position="post", embed_norm=True, final_norm=False, window=3), "closest is bart, .* window=3"),
        (dict(start_token=None), "cannot have start_token=None"),
        (dict(encoder_layers=0, cross_attention=True), "cannot have cross_attention=True"),
    ],
)
def test_an_encoder_decoder_that_fits_no_family_is_told_why(changes, message):
    with pytest.raises(tj.UserError, match=message):
        write_config(SMALL.replace(**dict(encoder_layers=1, start_token=0) | changes), None)


def test_each_kind_of_layer_has_its_own_rotary_scaling():
    settings = dict(num_hidden_layers=2, max_position_embeddings=8192, rope_parameters=TWO_SCALINGS)
    _, config = read_config(dict(model_type="gemma3_text", sliding_window_pattern=2, **settings))
    assert (config.rope_scaling, config.rope_factor) == (("linear", "llama3"), 2)
    assert read_config(write_config(config, None))[1] == config


def test_an_encoder_decoder_with_our_defaults_comes_back_from_an_export(tmp_path):
    model = byte_model(encoder_layers=3, start_token=256)
    model.save(tmp_path, format="hf")
    back = tj.load(tmp_path)
    assert same_bits(back.params, model.params) and (back.config.encoder_layers, back.config.start_token) == (3, 256)


@pytest.mark.parametrize(("declared", "context"), [(32, 128), (200, 200)])
def test_yarn_stretches_the_context_that_a_model_card_leaves_as_it_was(declared, context):
    yarn = dict(rope_type="yarn", factor=4.0, original_max_position_embeddings=32)
    _, config = read_config(dict(model_type="qwen3", max_position_embeddings=declared, rope_scaling=yarn))
    assert config.max_len == context


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ((tj.GatedDeltaNet(), tj.ATTENTION), r"closest is qwen3_5\w*, .* need gated_attention"),
        (tj.ValueEmbeddings(), "none has value_embeddings layers"),
    ],
)
def test_a_refusal_names_the_family_with_the_same_kinds_of_layer(parts, message):
    with pytest.raises(tj.UserError, match=message) as caught:
        write_config(MODERN.replace(attention_part=parts), None)
    assert "tj." not in str(caught.value) and "_settings" not in str(caught.value)
