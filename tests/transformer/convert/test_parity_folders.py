"""Whole folders against transformers and sentence-transformers: every family with every kind of tokenizer."""

import numpy as np
import pytest
from folders import CORPUS, FITS, TOKENIZERS, add_pooling, edit_json, make_folder, read_json
from helpers import byte_model, close, same_bits
from safetensors.numpy import load_file
from test_parity_hf import GPT2, GROUPED, MINILM, SIZES, assert_same_outputs, theirs

import transformer as tj
from train.data.documents import Document
from train.data.vocabulary import alphabet_of, alphabet_tokenizer, byte_tokenizer, fetch_tokenizer

pytestmark = [pytest.mark.parity, pytest.mark.filterwarnings("ignore:The tokenizer does not know")]

TEXTS = ["in 2024", " The grass,  is\nplaying ", "Cafe\u0301 Café 12 中文 한", "the<extra>grass <more> is", CORPUS[0]]
ROLES = ("bos_token", "eos_token", "pad_token", "mask_token")
CLASS_OF = dict(gpt2="GPT2", qwen2="Qwen2", roberta="Roberta", llama="Llama", bert="Bert", unigram="XLMRoberta")
KIND_OF = {"mistral": "llama", "qwen3": "qwen2", "xlm-roberta": "unigram", "distilbert": "bert"}


def their_tokenizer(folder):
    import transformers

    return transformers.AutoTokenizer.from_pretrained(folder)


def assert_same_tokens(tokenizer, folder, texts=TEXTS):
    reference = their_tokenizer(folder)
    ending = tokenizer.role("eos_token") or ""
    for text in [*texts, f"the{ending} grass"]:
        ids = tokenizer.encode(text, add_special=True, parse_special=True)
        assert ids == reference(text).input_ids, text
        assert tokenizer.decode(ids) == reference.decode(ids, clean_up_tokenization_spaces=False)
    return reference


def assert_round_trip(folder, out):
    """We read the folder as transformers does, and both of us read its export the same way."""
    model = tj.load(folder)
    before = assert_same_tokens(model.tokenizer, folder)
    model.save(out, format="hf")
    after, back = assert_same_tokens(model.tokenizer, out), tj.load(out)
    assert_same_tokens(back.tokenizer, folder)
    assert same_bits(back.params, model.params) and back.details == model.details
    for name in ("chat_template", "model_max_length", "truncation_side", "padding_side"):
        assert getattr(after, name) == getattr(before, name)
    assert before.special_tokens_map.items() <= after.special_tokens_map.items()
    assert after("the", "grass") == before("the", "grass")  # with token types, if it gives them


@pytest.mark.parametrize("family", FITS)
def test_a_run_of_any_shape_exports_with_any_tokenizer(family, tmp_path):
    model = byte_model(**FITS[family] | {"vocab_size": 340})
    tokenizers = {"byte": byte_tokenizer(masked=True)}
    tokenizers["char"] = alphabet_tokenizer([alphabet_of(Document(tmp_path, [text]) for text in TEXTS)], masked=False)
    for kind, name in CLASS_OF.items():  # as --tokenizer reads a bare file, and another model's folder
        source = make_folder(tmp_path / kind, "llama", kind, tokenizer_class=f"{name}Tokenizer")
        tokenizers[f"{kind}-file"] = fetch_tokenizer(str(source / "tokenizer.json"))
        tokenizers[f"{kind}-folder"] = fetch_tokenizer(str(source))
    for name, tokenizer in tokenizers.items():
        out = tmp_path / "out" / name
        tj.Model(model.params, model.config, tokenizer).save(out, format="hf")
        reference, back = assert_same_tokens(tokenizer, out), tj.load(out).tokenizer
        assert_same_tokens(back, out)
        assert len(reference) == tokenizer.vocab_size and reference.model_max_length == model.config.max_len
        assert reference.eos_token == back.role("eos_token") == tokenizer.role("eos_token"), name
        assert reference.mask_token == tokenizer.role("mask_token"), name


@pytest.mark.parametrize("family", ["qwen3", "qwen2", "llama"])
def test_gpt2s_tokenizer_survives_in_another_family(family, tmp_path):
    model = byte_model(**FITS[family] | {"vocab_size": 50257})
    tj.Model(model.params, model.config, fetch_tokenizer(GPT2)).save(tmp_path, format="hf")
    reference = their_tokenizer(tmp_path)
    assert reference("in 2024").input_ids == [259, 48609] and reference.eos_token_id == 50256


@pytest.mark.parametrize("family", FITS)
def test_a_folder_that_transformers_saved_loses_nothing(family, tmp_path):
    import torch
    import transformers

    kind, head = KIND_OF.get(family, family), "ForCausalLM" if FITS[family].get("causal", True) else "ForMaskedLM"
    sizes = (GROUPED if "gated" in FITS[family] else SIZES) | {"vocab_size": 340, "id2label": {0: "no", 1: "yes"}}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **sizes, embd_pdrop=0.25)
    module = getattr(transformers, f"AutoModel{head}").from_config(config).eval().requires_grad_(False)
    if head == "ForCausalLM":
        module.generation_config = transformers.GenerationConfig(
            do_sample=True, temperature=0.7, top_p=0.8, repetition_penalty=1.1, eos_token_id=[0, 2], pad_token_id=1
        )
    source, out = tmp_path / "theirs", tmp_path / "ours"
    module.save_pretrained(source)
    TOKENIZERS[kind]().save(str(source / "tokenizer.json"))
    edit_json(source / "tokenizer_config.json", tokenizer_class=f"{CLASS_OF[kind]}Tokenizer", model_max_length=20)
    tokenizer = their_tokenizer(source)
    tokenizer.add_tokens(["<extra>"])
    tokenizer.chat_template = {"default": "{{ messages[0].content }}", "tool_use": "{{ tools }}"}
    tokenizer.save_pretrained(source)

    assert_round_trip(source, out)
    exported = theirs(out, head)
    tokens = torch.tensor([tokenizer(CORPUS[0]).input_ids[:12]])
    close(exported(tokens).logits.numpy(), module(tokens).logits.numpy(), 1e-6)
    assert load_file(out / "model.safetensors").keys() == load_file(source / "model.safetensors").keys()
    before, after = (transformers.AutoConfig.from_pretrained(path).to_dict() for path in (source, out))
    spelled_out = {"_name_or_path", "n_inner", "max_window_layers"}
    assert {key for key in before if before[key] != after.get(key)} <= spelled_out
    if head == "ForCausalLM":
        assert exported.generation_config.to_dict() == theirs(source, head).generation_config.to_dict()


ADDED = {"content": "<extra>", "lstrip": True, "rstrip": False, "normalized": False, "special": False}


@pytest.mark.parametrize(
    ("family", "settings", "files"),
    [
        ("bert", {}, {}),  # the class lowers case unless told not to, whatever tokenizer.json says
        ("bert", dict(do_lower_case=False), {}),
        ("bert", dict(do_lower_case=True, strip_accents=False, tokenize_chinese_chars=False), {}),
        ("distilbert", dict(do_lower_case=False, strip_accents=True, tokenizer_class="DistilBertTokenizerFast"), {}),
        ("bert", dict(do_lower_case=True, tokenizer_class="PreTrainedTokenizerFast"), {}),
        ("bert", dict(sep_token="[MASK]"), {}),
        ("bert", dict(unk_token="[PAD]"), {}),
        ("gpt2", dict(add_prefix_space=True, add_bos_token=True), {}),
        ("gpt2", dict(pad_token="<extra>", additional_special_tokens=["<more>"]), {}),
        ("gpt2", dict(added_tokens_decoder={"330": ADDED | {"content": "<more>"}}), {}),
        ("gpt2", {}, {"added_tokens.json": {"<extra>": 330}, "special_tokens_map.json": {"eos_token": "<extra>"}}),
        ("qwen2", dict(eos_token="<|im_end|>", tokenizer_class="LlamaTokenizer"), {}),
        ("qwen3", dict(add_prefix_space=True, truncation_side="left"), {}),
        ("roberta", dict(add_prefix_space=True), {}),
        ("xlm-roberta", {}, {}),
        ("xlm-roberta", dict(add_prefix_space=False), {}),
        ("llama", dict(tokenizer_class="LlamaTokenizer", add_bos_token=False, add_eos_token=True), {}),
        ("llama", dict(tokenizer_class="LlamaTokenizerFast", legacy=True), {}),
        ("llama", dict(tokenizer_class="LlamaTokenizer", add_prefix_space=False), {}),
        ("llama", {}, {"config.json": {"tokenizer_class": "LlamaTokenizer"}}),
        ("mistral", dict(tokenizer_class="LlamaTokenizer", legacy=False), {}),
    ],
)
def test_tokenizer_settings_are_applied_as_transformers_does(family, settings, files, tmp_path):
    folder = make_folder(tmp_path / "source", family, KIND_OF.get(family, family), **settings)
    for name, content in files.items():
        edit_json(folder / name, **content)
    assert_round_trip(folder, tmp_path / "out")


@pytest.mark.parametrize("family", ["mistral", "qwen2"])
@pytest.mark.parametrize("kinds", ["full full", "sliding sliding", "sliding full", "full sliding"])
def test_layer_types_decide_whether_layers_slide(family, kinds, tmp_path):
    folder, types = make_folder(tmp_path / "source", family, "llama"), [f"{kind}_attention" for kind in kinds.split()]
    edit_json(folder / "config.json", layer_types=types, sliding_window=3, use_sliding_window=True)
    model = tj.load(folder)
    model.save(tmp_path / "out", format="hf")
    for path in (folder, tmp_path / "out"):
        assert_same_outputs(model, theirs(path, "ForCausalLM"), np.arange(24).reshape(2, 12))


def test_an_export_keeps_berts_pooler_and_next_sentence_head(tmp_path):
    import transformers

    transformers.BertForPreTraining(transformers.BertConfig(**SIZES)).save_pretrained(tmp_path / "source")
    tj.load(tmp_path / "source").save(tmp_path / "saved")
    tj.load(tmp_path / "saved").save(tmp_path / "out", format="hf")
    assert same_bits(*(load_file(tmp_path / name / "model.safetensors") for name in ("source", "out")))


def their_vectors(folder, texts):
    import sentence_transformers

    return sentence_transformers.SentenceTransformer(str(folder), device="cpu").encode(texts)


ENCODER, MODEL = "sentence_bert_config.json", "config_sentence_transformers.json"
PROMPT = {MODEL: dict(prompts={"query": "green: "}, default_prompt_name="query")}


@pytest.mark.filterwarnings("ignore:.* (texts were|text was) cut")
@pytest.mark.parametrize(
    ("family", "pooling", "files"),
    [
        ("bert", dict(pooling_mode="mean"), {"tokenizer_config.json": dict(model_max_length=9)}),
        ("bert", dict(pooling_mode_cls_token=True, pooling_mode_mean_tokens=False), {ENCODER: dict(max_seq_length=9)}),
        ("bert", dict(pooling_mode=["max"]), {"tokenizer_config.json": dict(truncation_side="left")}),
        ("bert", dict(pooling_mode="mean", include_prompt=False), PROMPT),
        ("roberta", dict(pooling_mode="mean"), PROMPT | {ENCODER: dict(max_seq_length=30, do_lower_case=True)}),
        ("xlm-roberta", dict(pooling_mode="cls"), {MODEL: dict(truncate_dim=5), ENCODER: dict(max_seq_length=30)}),
        ("qwen3", dict(pooling_mode="lasttoken"), PROMPT | {"tokenizer_config.json": dict(padding_side="left")}),
    ],
)
def test_sentence_settings_are_applied_and_exported(family, pooling, files, tmp_path):
    folder = add_pooling(make_folder(tmp_path / "source", family, KIND_OF.get(family, family)), "Normalize", **pooling)
    for name, content in files.items():
        edit_json(folder / name, **content)
    texts = ["", " The grass is ", CORPUS[0] * 400]
    model, expected = tj.load(folder), their_vectors(folder, texts)
    close(model.embed(texts), expected)
    model.save(tmp_path / "out", format="hf")
    close(their_vectors(tmp_path / "out", texts), expected)
    assert tj.load(tmp_path / "out").details["pooling"].items() >= model.details["pooling"].items()


def test_minilm_saved_again_is_still_cut_at_its_limit(tmp_path):
    import sentence_transformers

    sentence_transformers.SentenceTransformer(MINILM, device="cpu").save(str(tmp_path))
    assert "max_seq_length" not in read_json(tmp_path / ENCODER)
    texts = ["The cat sat on the mat. " * 37 + "Banks raised their rates again. " * 40]
    with pytest.warns(UserWarning, match="cut to fit 256"):
        close(tj.load(tmp_path).embed(texts), their_vectors(tmp_path, texts))
