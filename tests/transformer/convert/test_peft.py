"""LoRA adapters in PEFT's format, in both directions. PEFT itself is the reference."""

import json
import warnings

import jax
import numpy as np
import pytest
import safetensors.numpy
from folders import edit_json, read_json
from helpers import byte_model, close, normal, random_tokens, unoptimised

import transformer as tj
from transformer.convert.hf.peft_export import save_adapter
from transformer.convert.new_head import head_config
from transformer.storage.stored import Adapters
from transformer.trees import flatten, unflatten
from transformer.weights import lora

TOKENS = random_tokens((2, 7), 40) + 3
BERT = dict(hidden_size=16, num_hidden_layers=2, num_attention_heads=2, intermediate_size=24, initializer_range=0.3)
LLAMA = BERT | dict(num_key_value_heads=1)
BART = dict(d_model=16, encoder_layers=1, decoder_layers=2, encoder_ffn_dim=8, decoder_ffn_dim=8, init_std=0.3)
SHAPES = {
    "gpt2": dict(n_embd=16, n_layer=2, n_head=2, initializer_range=0.3, bos_token_id=0, eos_token_id=0),
    "llama": LLAMA,
    "qwen3": LLAMA | dict(head_dim=8, tie_word_embeddings=True),
    "gemma2": LLAMA | dict(head_dim=8),
    "bert": BERT,
    "roberta": BERT,
    "distilbert": dict(dim=16, n_layers=2, n_heads=2, hidden_dim=24, initializer_range=0.3),
    "modernbert": BERT | dict(pad_token_id=0, bos_token_id=1, eos_token_id=2, cls_token_id=1, sep_token_id=2),
    "t5": dict(d_model=16, d_kv=8, d_ff=24, num_layers=2, num_heads=2, decoder_start_token_id=0),
    "bart": BART | dict(encoder_attention_heads=2, decoder_attention_heads=2),
}
SAVED_AS = {"t5": "Seq2SeqLM", "bart": "Seq2SeqLM"} | {name: "MaskedLM" for name in SHAPES if "bert" in name}


def random_adapters(model, config=None, rank=2):
    """Adapters for `model`, and the weights that they make of it."""
    config = config or model.config
    spec = flatten(lora.lora_spec(config, rank))
    weights = unflatten({path: 0.2 * normal(*x.shape, seed=n) for n, (path, x) in enumerate(spec.items())})
    merged = lora.merge({name: model.params[name] for name in lora.frozen_spec(config)}, weights, 1.5)
    return Adapters(weights, rank, 1.5, config, model.tokenizer, model.details, None), tj.Model(merged, config)


def ours(model):
    source = {"source": TOKENS[:, ::-1]} if model.config.encoder_layers else {}
    with unoptimised():
        out = jax.jit(lambda params: tj.forward(params, TOKENS, model.config, **source))(model.params)
    return out.hidden if model.config.head == "none" else out.logits


def theirs(model):
    import torch

    inputs = {"input_ids": torch.tensor(TOKENS).long()}
    if model.config.is_encoder_decoder:
        inputs = {"input_ids": inputs["input_ids"].flip(1), "decoder_input_ids": inputs["input_ids"]}
    with torch.no_grad():
        out = model.eval()(**inputs)
    return np.stack([out.start_logits, out.end_logits], -1) if "start_logits" in out else out[0].numpy()


def save_base(path, family):
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, vocab_size=50, **SHAPES[family])
    getattr(transformers, f"AutoModelFor{SAVED_AS.get(family, 'CausalLM')}").from_config(config).save_pretrained(path)
    return str(path)


def open_base(path, architecture, **settings):
    import transformers

    return getattr(transformers, architecture).from_pretrained(path, attn_implementation="eager", **settings)


@pytest.mark.parity
@pytest.mark.parametrize(
    ("family", "head"),
    [
        *((family, None) for family in ("gpt2", "llama", "bert", "modernbert", "t5", "bart")),
        *((family, "classifier") for family in ("bert", "roberta", "distilbert", "modernbert", "llama")),
        *(("bert", head) for head in ("tagger", "span", "none")),
    ],
)
def test_peft_computes_what_we_export(tmp_path, family, head):
    import peft

    base = tj.load(save_base(tmp_path / "base", family))
    labels = ("b", "c", "a") if head in ("classifier", "tagger") else ()
    adapters, merged = random_adapters(base, head and head_config(base.config, base.details, head, labels))
    architecture = save_adapter(tmp_path / "adapter", adapters, str(tmp_path / "base"))
    settings = {"num_labels": 3, "pad_token_id": 1} if labels else {}
    body = open_base(tmp_path / "base", architecture, **settings)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*(missing adapter keys|fan_in_fan_out|Unexpected keyword)")
        close(theirs(peft.PeftModel.from_pretrained(body, tmp_path / "adapter")), ours(merged), 1e-4)
    again = tj.load(tmp_path / "adapter")
    assert again.config == merged.config
    close(again.params, merged.params, 1e-6)


@pytest.mark.parity
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("family", "kind", "settings"),
    [
        ("gpt2", "CausalLM", dict(task_type="CAUSAL_LM", bias="all", use_rslora=True)),
        ("llama", "CausalLM", dict(target_modules="all-linear", rank_pattern={"up_proj": 5, "0.self_attn.q_proj": 1},
            alpha_pattern={r"layers\.1\..*o_proj": 3, "o_proj": 20}, modules_to_save=["norm", "lm_head"])),
        ("qwen3", "CausalLM", dict(layers_to_transform=[1], modules_to_save=["embed_tokens"])),
        ("qwen3", "CausalLM", dict(target_modules=["v_proj", "lm_head"])),
        ("qwen3", "CausalLM", dict(more_tokens=3)),
        ("gemma2", "CausalLM", dict(target_modules=["embed_tokens", "k_proj"], modules_to_save=["input_layernorm"])),
        ("bert", "SequenceClassification", dict(task_type="SEQ_CLS", modules_to_save=["pooler"])),
        ("roberta", "TokenClassification", dict(task_type="TOKEN_CLS")),
        ("bert", "", dict(task_type="FEATURE_EXTRACTION", target_modules=["dense", "query"])),
        ("t5", "Seq2SeqLM", dict(task_type="SEQ_2_SEQ_LM")),
    ],
)  # fmt: skip
def test_we_compute_what_peft_saves(tmp_path, family, kind, settings):
    import peft
    import torch

    base = save_base(tmp_path / "base", family)
    body = open_base(base, f"AutoModelFor{kind}" if kind else "AutoModel", num_labels=3)
    settings = dict(settings)
    body.resize_token_embeddings(50 + settings.pop("more_tokens", 0), mean_resizing=False)
    model = peft.get_peft_model(body, peft.LoraConfig(r=3, lora_alpha=5, **settings))
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.2 * torch.randn_like(weight) * weight.requires_grad
    model.save_pretrained(tmp_path / "adapter")
    close(ours(tj.load(tmp_path / "adapter")), theirs(model), 1e-4)


@pytest.fixture
def adapter(tmp_path):
    byte_model().save(tmp_path / "base", format="hf")
    adapters, merged = random_adapters(tj.load(tmp_path / "base"))
    save_adapter(tmp_path / "adapter", adapters, str(tmp_path / "base"))
    return tmp_path / "adapter", merged


def test_a_base_may_be_ours_and_lie_beside_its_adapter(adapter):
    folder, merged = adapter
    byte_model().save(folder.parent / "ours")
    edit_json(folder / "adapter_config.json", base_model_name_or_path="../ours")
    close(tj.load(folder).params, merged.params, 1e-6)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"use_dora": True}, "use_dora=True"),
        ({"a_later_variant": {"r": 1}}, "a_later_variant"),
        ({"peft_type": "IA3"}, "peft_type='IA3'"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights='pissa'"),
        ({"lora_alpha": "16", "alpha_pattern": {}}, "must be a number"),
        ({"alpha_pattern": {"(": 1}}, "not a regular expression"),
        ({"task_type": "QUESTION_ANS"}, "not supported for gpt2"),
        ({"task_type": "SEQ_CLS"}, "lacks tensor score.weight"),
        ({"base_model_name_or_path": None}, "which model it adapts"),
        ({"base_model_name_or_path": "/gone/base"}, "adapts /gone/base, which cannot be read"),
        ({"base_model_name_or_path": "../adapter"}, "its own base"),
        ({"base_model_name_or_path": "../wider"}, "do not fit its base"),
        ({"base_model_name_or_path": "../shallower"}, "which its base model lacks"),
    ],
)
def test_what_we_do_not_compute_is_refused_by_name(adapter, change, message):
    folder, _ = adapter
    for name, shape in (("wider", {"d_model": 32}), ("shallower", {"num_layers": 1})):
        if name in json.dumps(change):
            byte_model(**shape).save(folder.parent / name, format="hf")
    edit_json(folder / "adapter_config.json", **change)
    with pytest.raises(tj.UserError, match=message):
        tj.load(folder)


def test_damaged_or_pickled_weights_are_refused(adapter):
    folder, _ = adapter
    file = folder / "adapter_model.safetensors"
    tensors = safetensors.numpy.load_file(file)
    assert read_json(folder / "adapter_config.json")["rank_pattern"] == {"c_attn": 6}
    for kept, message in ((sorted(tensors)[1:], "only one of the two"), ([], "no LoRA weights")):
        safetensors.numpy.save_file({name: tensors[name] for name in kept}, file)
        with pytest.raises(tj.UserError, match=message):
            tj.load(folder)
    file.rename(folder / "adapter_model.bin")
    with pytest.raises(tj.UserError, match="never read"):
        tj.load(folder)
