"""Encoder-decoders, experts, MPNet, Gemma and ModernBERT against transformers: unusual settings and real models."""

import json

import numpy as np
import pytest
import tokenizers
from folders import CORPUS, ROBERTA_TOKENS, TOKENIZERS, edit_json, read_json
from helpers import byte_model, close, random_tokens, same_bits, unoptimised
from safetensors.numpy import load_file
from test_parity_folders import assert_round_trip, assert_same_tokens
from test_parity_hf import SIZES, run, theirs
from tokenizers import models, pre_tokenizers

import transformer as tj
from train.data.vocabulary import fetch_tokenizer

pytestmark = [pytest.mark.parity, pytest.mark.filterwarnings("ignore:The tokenizer does not know")]

SLIDING, FULL = "sliding_attention", "full_attention"
PAIRS, CAUSAL, MASKED = "ForSeq2SeqLM", "ForCausalLM", "ForMaskedLM"
T5 = dict(vocab_size=50, d_model=32, d_kv=6, d_ff=48, num_layers=2, num_heads=3, decoder_start_token_id=0)
BUCKETS = dict(relative_attention_num_buckets=12, relative_attention_max_distance=20)
BART = dict(vocab_size=50, d_model=32, encoder_layers=1, decoder_layers=2, max_position_embeddings=40)
BART |= dict(encoder_attention_heads=4, decoder_attention_heads=4, encoder_ffn_dim=48, decoder_ffn_dim=48)
GEMMA = SIZES | dict(num_hidden_layers=3, num_key_value_heads=2, head_dim=12, sliding_window=5, query_pre_attn_scalar=7)
MODERN = SIZES | dict(num_hidden_layers=3, local_attention=6, pad_token_id=0)
LINEAR = dict(rope_type="linear", factor=4.0)
YARN = dict(rope_type="yarn", factor=4.0, original_max_position_embeddings=10, rope_theta=30.0)
EXPERTS = SIZES | dict(num_key_value_heads=2, head_dim=8, num_experts_per_tok=3)

# Each has the settings that it is built with, and edits to its config.json, where None removes a key.
CASES = {
    "t5-1.0": ("t5", PAIRS, T5 | BUCKETS | dict(num_decoder_layers=1, layer_norm_epsilon=0.01), {}),
    "t5-1.1": ("t5", PAIRS, T5 | dict(feed_forward_proj="gated-gelu", tie_word_embeddings=False), {}),
    "t5-1.1-older-keys": (
        "t5",
        PAIRS,
        T5 | dict(num_layers=1, feed_forward_proj="gated-silu", tie_word_embeddings=False),
        dict(tie_word_embeddings=False, scale_decoder_outputs=None, dense_act_fn=None, is_gated_act=None),
    ),
    "t5-tied-unscaled": ("t5", PAIRS, T5 | dict(num_layers=1), dict(scale_decoder_outputs=False, dense_act_fn="gelu")),
    "t5-encoder": ("t5", "ForTextEncoding", T5 | BUCKETS | dict(feed_forward_proj="gated-gelu"), {}),
    "bart": ("bart", PAIRS, BART | dict(scale_embedding=True, activation_function="relu"), {}),
    "bart-untied": ("bart", PAIRS, BART | dict(tie_word_embeddings=False, decoder_layers=1), {}),
    "bart-bare": ("bart", "", BART | dict(decoder_layers=1), {}),
    "blenderbot": ("blenderbot", PAIRS, BART | dict(scale_embedding=True), {}),
    "mpnet": ("mpnet", MASKED, SIZES | dict(layer_norm_eps=0.01, tie_word_embeddings=False), {}),
    "mpnet-bare": ("mpnet", "", SIZES | dict(hidden_act="relu"), {}),
    "gemma2": ("gemma2", CAUSAL, GEMMA | dict(attn_logit_softcapping=2.0, final_logit_softcapping=3.0), {}),
    "gemma2-older-keys": (
        "gemma2",
        CAUSAL,
        GEMMA | dict(attention_bias=True, tie_word_embeddings=False, final_logit_softcapping=None),
        dict(layer_types=None, rope_parameters=None, rope_theta=50.0, hidden_act="relu"),
    ),
    "gemma3": (
        "gemma3_text",
        CAUSAL,
        GEMMA | dict(layer_types=[FULL, SLIDING, SLIDING], attn_logit_softcapping=1.0, final_logit_softcapping=3.0),
        dict(rope_parameters={FULL: dict(rope_type="default", rope_theta=90.0), SLIDING: LINEAR | {"rope_theta": 9.0}}),
    ),
    "gemma3-older-keys": (
        "gemma3_text",
        CAUSAL,
        GEMMA,
        dict(layer_types=None, sliding_window_pattern=2, _sliding_window_pattern=None, rope_parameters=None)
        | dict(rope_theta=300.0, rope_local_base_freq=20.0, rope_scaling=LINEAR),
    ),
    "gemma3-bidirectional": (
        "gemma3_text",
        "",
        GEMMA | dict(use_bidirectional_attention=True, layer_types=[SLIDING, FULL, SLIDING]),
        dict(sliding_window=7),
    ),
    "modernbert": ("modernbert", MASKED, MODERN, {}),
    "modernbert-older-keys": (
        "modernbert",
        MASKED,
        MODERN | dict(norm_bias=True, mlp_bias=True, decoder_bias=False, tie_word_embeddings=False),
        dict(layer_types=None, global_attn_every_n_layers=2, local_attention=9)
        | dict(rope_parameters=None, global_rope_theta=300.0, local_rope_theta=20.0),
    ),
    "modernbert-bare": ("modernbert", "", MODERN | dict(attention_bias=True, hidden_activation="silu"), {}),
    "mixtral": ("mixtral", CAUSAL, EXPERTS | dict(num_local_experts=5, sliding_window=6), {}),
    "qwen3-moe": ("qwen3_moe", CAUSAL, EXPERTS | dict(num_experts=6, moe_intermediate_size=12), {}),
    "qwen3-moe-yarn": (
        "qwen3_moe",
        CAUSAL,
        EXPERTS | dict(num_experts=4, moe_intermediate_size=8, norm_topk_prob=True, rope_parameters=YARN),
        {},
    ),
}


def save_random(folder, family, head, settings):
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **settings)
    module = getattr(transformers, f"AutoModel{head}").from_config(config).requires_grad_(False)
    if family == "t5" and settings.get("tie_word_embeddings") is False:  # transformers 5 always builds it tied
        module.lm_head.weight = torch.nn.Parameter(module.shared.weight.clone(), requires_grad=False)
    for weight in module.parameters():
        weight += 0.2 * torch.randn_like(weight)
    if hasattr(module, "final_logits_bias"):
        module.final_logits_bias.normal_()
    if family == "bart" and not config.tie_word_embeddings:  # that also gives each stack a table of its own
        for stack in (module.model.encoder, module.model.decoder):
            stack.embed_tokens.weight.copy_(module.model.shared.weight)
    module.save_pretrained(folder)
    return folder


def assert_same_outputs(model, module, tokens, logits=True):
    """With a full row and a padded one. An encoder-decoder's source is `tokens`, and its decoder gets other ones."""
    real = np.arange(tokens.shape[1]) < np.array([[tokens.shape[1]], [5]])
    if model.config.encoder_layers:
        target = tokens[::-1, 3:].copy()
        out = tj.forward(model.params, target, model.config, source=tokens, source_mask=real)
        expected, chosen = run(module, tokens, attention_mask=real, decoder_input_ids=target)[0].numpy(), slice(None)
    else:
        out = tj.forward(model.params, tokens, model.config, mask=real)
        expected, chosen = run(module, tokens, attention_mask=real)[0].numpy(), real
    close((out.logits if logits else out.hidden)[chosen], expected[chosen], 1e-4)


@pytest.mark.parametrize("case", CASES)
@unoptimised()
def test_tiny_random_models_import_and_export(case, tmp_path):
    family, head, settings, edits = CASES[case]
    source, out = save_random(tmp_path / "source", family, head, settings), tmp_path / "out"
    removed = [key for key in edits if edits[key] is None]
    edited = read_json(source / "config.json") | edits
    (source / "config.json").write_text(json.dumps({key: edited[key] for key in edited if key not in removed}))

    model = tj.load(source)
    model.save(out, format="hf")
    for folder in (source, out):
        tokens = 2 + random_tokens((2, 40), 48)
        assert_same_outputs(model, theirs(folder, head), tokens, logits=head in (PAIRS, CAUSAL, MASKED))
    back = tj.load(out)
    assert same_bits(back.params, model.params) and back.config == model.config and back.details == model.details

    before, after = (load_file(folder / "model.safetensors") for folder in (source, out))
    if head:  # a bare model with a tied table comes back with a head, and so under other names
        assert not any(after[name].any() for name in after.keys() - before.keys())
        for name in before.keys() - {"lm_head.bias"}:  # beside lm_head.decoder.bias, it is never read
            first = 2 if "position" in name else 0  # nor are these rows
            close(after[name][first:], before[name][first:], 1e-7)  # Gemma's 1 + w is rounded


def test_a_bart_with_two_token_tables_is_refused(tmp_path):
    import transformers

    config = transformers.BartConfig(**BART, tie_word_embeddings=False)
    transformers.BartForConditionalGeneration(config).save_pretrained(tmp_path)
    with pytest.raises(tj.UserError, match="token tables of their own"):
        tj.load(tmp_path)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("blenderbot", {}),
        ("bart", dict(norm_position="post", final_norm=False, embed_norm=True, bias=False)),
        ("t5", dict(norm="rms", bias=False, positions="none", relative_buckets=8, attention_scale=1.0)),
    ],
)
@unoptimised()
def test_an_encoder_decoder_of_our_own_exports_and_generates_there(family, changes, tmp_path):
    import torch

    model = byte_model(encoder_layers=1, num_layers=1, start_token=256, tie_embeddings=False, **changes)
    model.save(tmp_path, format="hf")
    assert_same_tokens(model.tokenizer, tmp_path)
    module, source = theirs(tmp_path, PAIRS), random_tokens((1, 12), 4)
    assert module.config.model_type == family
    written = module.generate(torch.tensor(source).long(), max_new_tokens=12).numpy()
    logits = tj.forward(model.params, written[:, :-1], model.config, source=source).logits
    assert written.tolist() == [[256, *logits[0].argmax(-1).tolist()]]  # with no rule of the family's own


def bare_tokenizer(kind):
    """A vocabulary with few or none of the steps that its class builds."""
    if kind == "T5":
        pieces = ["<pad>", "</s>", "<unk>", "▁", "▁the", "▁grass", "ing", "ee", *sorted(set(CORPUS[0]) - set(" \n"))]
        return tokenizers.Tokenizer(models.Unigram([(piece, -(n**0.5)) for n, piece in enumerate(pieces)], 2, False))
    if kind == "MPNet":
        pieces = [*ROBERTA_TOKENS, *sorted(TOKENIZERS["bert"]().get_vocab())]
        backend = tokenizers.Tokenizer(
            models.WordPiece({piece: i for i, piece in enumerate(pieces)}, unk_token="[UNK]")
        )
        backend.pre_tokenizer = pre_tokenizers.Whitespace()
        return backend
    if kind == "Gemma":
        backend = TOKENIZERS["llama"]()
        backend.add_special_tokens(["<pad>", "<eos>", "<bos>", "<mask>"])
        return backend
    return TOKENIZERS["roberta"]()


@pytest.mark.parametrize(
    ("case", "kind", "settings"),
    [
        ("t5-1.0", "T5", {}),
        ("t5-encoder", "T5", dict(extra_ids=3, add_prefix_space=False, legacy=False)),
        ("bart-bare", "Bart", dict(tokenizer_class="BartTokenizer", add_prefix_space=True)),
        ("mpnet", "MPNet", {}),
        ("mpnet", "MPNet", dict(do_lower_case=False, strip_accents=True)),
        ("gemma2", "Gemma", dict(add_bos_token=True, add_eos_token=True)),
        ("gemma3", "Gemma", dict(tokenizer_class="GemmaTokenizerFast", boi_token="<extra>")),
        ("modernbert", "Bart", dict(tokenizer_class="RobertaTokenizer", add_prefix_space=True)),
    ],
)
def test_tokenizer_classes_are_applied_as_transformers_does(case, kind, settings, tmp_path):
    family, head, sizes, _ = CASES[case]
    backend = bare_tokenizer(kind)
    ids = dict(vocab_size=360, eos_token_id=backend.token_to_id("<eos>" if kind == "Gemma" else "</s>"))
    folder = save_random(tmp_path / "source", family, head, sizes | ids)
    backend.save(str(folder / "tokenizer.json"))
    edit_json(folder / "tokenizer_config.json", **settings)
    assert_round_trip(folder, tmp_path / "out")
    assert_same_tokens(tj.load(folder).tokenizer, folder, ["the <mask> grass<extra_id_2> <extra_id_3>"])


TEXTS = ["translate English to German: The café closed for 12 days.", " a<extra_id_0>  b <mask> ﬁ 中文\n", ""]


@pytest.mark.parametrize("name", ["google-t5/t5-small", "google/flan-t5-small"])
def test_real_t5_models(name, tmp_path):
    model = tj.load(name)
    model.save(tmp_path, format="hf")
    ids = model.tokenizer.encode(TEXTS[0], add_special=True)
    for source in (name, tmp_path):
        assert_same_tokens(model.tokenizer, source, TEXTS)
        assert_same_outputs(model, theirs(source, PAIRS), np.array([ids, ids[::-1]]))


def test_barts_real_tokenizer():
    name = "facebook/bart-large-cnn"
    assert_same_tokens(fetch_tokenizer(name), name, TEXTS)


def test_real_mpnet_sentence_vectors():
    import sentence_transformers

    name = "sentence-transformers/all-mpnet-base-v2"
    model, reference = tj.load(name), sentence_transformers.SentenceTransformer(name, device="cpu")
    assert_same_tokens(model.tokenizer, name, TEXTS)
    texts = [TEXTS[0], "A café."]  # with no typed special token, which embed keeps as text
    close(model.embed(texts), reference.encode(texts))
