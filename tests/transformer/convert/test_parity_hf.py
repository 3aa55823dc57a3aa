"""Against transformers: tiny random models of each family, then real ones from the Hub."""

import functools
import json

import numpy as np
import pytest
from helpers import byte_model, close, prose, python, random_tokens, same_bits

import transformer as tj
from train import Recipe, fit

pytestmark = pytest.mark.parity

GPT2, BERT, MINILM = (
    "openai-community/gpt2",
    "google-bert/bert-base-uncased",
    "sentence-transformers/all-MiniLM-L6-v2",
)
SIZES = dict(
    vocab_size=50,
    hidden_size=32,
    num_hidden_layers=2,
    num_attention_heads=4,
    intermediate_size=48,
    max_position_embeddings=64,
)
GROUPED = SIZES | dict(num_key_value_heads=2)
MIXED = GROUPED | dict(num_hidden_layers=3, use_sliding_window=True, sliding_window=5)
LLAMA3 = dict(
    rope_type="llama3",
    rope_theta=500.0,
    factor=8.0,
    low_freq_factor=1.0,
    high_freq_factor=4.0,
    original_max_position_embeddings=32,
)
TINY = [
    ("gpt2", "ForCausalLM", dict(vocab_size=50, n_embd=32, n_layer=2, n_head=4, n_positions=64)),
    (
        "gpt2",
        "ForCausalLM",
        dict(
            vocab_size=50,
            n_embd=32,
            n_layer=2,
            n_head=4,
            n_inner=40,
            activation_function="gelu",
            tie_word_embeddings=False,
        ),
    ),
    ("llama", "ForCausalLM", GROUPED | dict(attention_bias=True, head_dim=16)),
    (
        "llama",
        "ForCausalLM",
        GROUPED | dict(mlp_bias=True, rope_parameters=dict(rope_type="linear", rope_theta=1e4, factor=4.0)),
    ),
    ("llama", "ForCausalLM", GROUPED | dict(tie_word_embeddings=True, rope_parameters=LLAMA3)),
    ("llama", "", GROUPED),
    ("mistral", "ForCausalLM", GROUPED | dict(sliding_window=5)),
    ("qwen2", "ForCausalLM", GROUPED),
    ("qwen2", "ForCausalLM", GROUPED | dict(use_sliding_window=True, sliding_window=5, max_window_layers=0)),
    ("qwen2", "ForCausalLM", MIXED | dict(max_window_layers=1)),
    ("qwen3", "ForCausalLM", GROUPED | dict(head_dim=16)),
    ("qwen3", "ForCausalLM", MIXED | dict(layer_types=["sliding_attention", "full_attention", "sliding_attention"])),
    ("bert", "ForMaskedLM", SIZES | dict(tie_word_embeddings=False)),
    *((family, head, SIZES) for family in ("bert", "roberta", "xlm-roberta") for head in ("ForMaskedLM", "")),
    *(
        ("distilbert", head, dict(vocab_size=50, dim=32, n_layers=2, n_heads=4, hidden_dim=48))
        for head in ("ForMaskedLM", "")
    ),
]


def theirs(source, head):
    import torch
    import transformers

    loader = getattr(transformers, f"AutoModel{head}")
    module, report = loader.from_pretrained(
        source, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not [name for name in report["missing_keys"] if "pooler" not in name]
    return module.eval().requires_grad_(False)


def run(module, tokens, **inputs):
    import torch

    tensors = {name: torch.tensor(x).long() if isinstance(x, np.ndarray) else x for name, x in inputs.items()}
    return module(torch.tensor(tokens).long(), **tensors)


def assert_same_outputs(model, module, tokens):
    mask = np.arange(tokens.shape[1]) < np.array([[tokens.shape[1]], [5]])
    types = {"token_type_ids": (tokens % 2)} if model.config.num_token_types == 2 else {}
    for real in (None, mask):
        out = tj.forward(model.params, tokens, model.config, mask=real, **types)
        ours, expected = (
            out.logits if model.config.has_head else out.hidden,
            run(module, tokens, attention_mask=real, **types)[0].numpy(),
        )
        chosen = np.ones_like(mask) if real is None else mask
        assert np.abs(ours - expected)[chosen].max() <= 1e-4 * np.abs(expected[chosen]).max()


@functools.lru_cache(1)
def ours(name):
    return tj.load(name)


@pytest.mark.parametrize(("family", "head", "settings"), TINY, ids=[f"{family}{head}" for family, head, _ in TINY])
def test_tiny_random_models_import_and_export(family, head, settings, tmp_path):
    import torch
    import transformers

    torch.manual_seed(0)
    module = (
        getattr(transformers, f"AutoModel{head}")
        .from_config(transformers.AutoConfig.for_model(family, **settings))
        .eval()
    )
    for weight in module.requires_grad_(False).parameters():
        weight += 0.2 * torch.randn_like(weight)
    module.save_pretrained(tmp_path / "theirs")
    model, tokens = tj.load(tmp_path / "theirs"), 2 + random_tokens((2, 40), 48)
    assert model.config.has_head == bool(head)
    assert_same_outputs(model, module, tokens)
    model.save(tmp_path / "ours", format="hf")
    assert_same_outputs(model, theirs(tmp_path / "ours", head), tokens)
    back = tj.load(tmp_path / "ours")
    assert same_bits(back.params, model.params) and back.details["family"] == family


@pytest.mark.parametrize("name", ["tiny", "shakespeare-baseline"])
def test_a_model_trained_here_exports_with_its_tokenizer(name, corpus, tmp_path):
    import transformers

    model = fit(Recipe.load(name, data=corpus, steps=3, batch_size=1, model={"num_layers": 1})).model
    model.save(tmp_path, format="hf")
    tokenizer, text = transformers.AutoTokenizer.from_pretrained(tmp_path), prose(2)
    ids = tokenizer(text).input_ids
    assert ids == model.tokenizer.encode(text) and tokenizer.decode(ids) == text
    assert_same_outputs(model, theirs(tmp_path, "ForCausalLM"), np.array([ids, ids]))


def test_a_qwen2_export_keeps_our_tokenizer(tmp_path):
    import transformers

    byte_model(norm="rms", positions="rotary", gated=True, bias=False, qkv_bias=True).save(tmp_path, format="hf")
    assert transformers.AutoTokenizer.from_pretrained(tmp_path)("né 12").input_ids == list("né 12".encode())


@pytest.mark.parametrize(
    ("name", "head"),
    [
        ("HuggingFaceTB/SmolLM2-135M", "ForCausalLM"),
        (BERT, "ForMaskedLM"),
        ("FacebookAI/roberta-base", "ForMaskedLM"),
        (MINILM, ""),
        (GPT2, "ForCausalLM"),
    ],
)
def test_real_models(name, head):
    import torch
    import transformers

    model, module, text = (ours(name), theirs(name, head), "The river bank flooded, and the café closed for 12 days.")
    ids = transformers.AutoTokenizer.from_pretrained(name)(text).input_ids
    assert model.tokenizer.encode(text, add_special=True) == ids
    assert_same_outputs(model, module, np.array([ids, ids[::-1]]))
    if model.config.causal:
        expected = module.generate(torch.tensor([ids]), max_new_tokens=64, do_sample=False)[0, len(ids) :].tolist()
        assert len(expected) == 64 and model.generate(text, max_new_tokens=64, temperature=0)[0].tokens == expected


def test_gpt2_head_patching_equals_pytorch_hooks():
    model, module = ours(GPT2), theirs(GPT2, "ForCausalLM")
    clean, corrupted = (
        np.array([model.tokenizer.encode(f"Mary met John. {name} waved to")]) for name in ("John", "Mary")
    )
    mary, john = model.tokenizer.encode(" Mary John")
    names = []
    with tj.profiling.on_compile(lambda name, _: names.append(name)):
        sweep = tj.patching_sweep(
            model.params, clean, corrupted, model.config, lambda logits: logits[0, mary] - logits[0, john]
        )
    expected = np.zeros((12, 12))
    for layer, block in enumerate(module.transformer.h):
        kept = []
        with block.attn.c_proj.register_forward_pre_hook(lambda _, inputs, kept=kept: kept.append(inputs[0])):
            run(module, clean)

        def patch(_, inputs, kept=kept):  # row h of the batch has head h replaced
            for head in range(12):
                inputs[0][head, :, 64 * head : 64 * head + 64] = kept[0][0, :, 64 * head : 64 * head + 64]

        with block.attn.c_proj.register_forward_pre_hook(patch):
            logits = run(module, corrupted.repeat(12, 0), logits_to_keep=1).logits[:, -1]
        expected[layer] = logits[:, mary] - logits[:, john]
    assert len(names) == 1 and np.ptp(expected) > 0.3
    close(sweep, expected, 5e-4)


@pytest.mark.parametrize(("name", "head"), [(GPT2, "ForCausalLM"), (BERT, "ForMaskedLM")])
def test_captures_match(name, head):
    model = ours(name)
    tokens = np.array([model.tokenizer.encode("the river bank flooded again", add_special=True)])
    out = tj.forward(model.params, tokens, model.config, capture=["embed", "resid", "attn_weights"])
    expected = run(theirs(name, head), tokens, output_attentions=True, output_hidden_states=True)
    close(out.activations["attn_weights"], np.stack(expected.attentions), 1e-4)
    close(
        [out.activations["embed"], *out.activations["resid"][:-1], out.hidden],
        [x.numpy() for x in expected.hidden_states],
        1e-4,
    )


def test_bank_has_one_row_and_many_meanings():
    for other, cosine in (("we sat on the bank of the stream", 0.618), ("she opened a bank account", 0.448)):
        similarity = ours(BERT).trace("the river bank flooded", compare=other).similarity["bank"]
        assert (similarity[0], similarity[-1]) == pytest.approx((1, cosine), abs=6e-4)


def test_sentence_vectors_follow_the_folder():
    import transformers

    texts = ["A cat sat.", "word " * 300, "The bank raised its rates again this year."]
    batch = transformers.AutoTokenizer.from_pretrained(MINILM)(
        texts, padding=True, truncation=True, max_length=256, return_tensors="pt"
    )
    summed = (theirs(MINILM, "")(**batch)[0] * batch.attention_mask[..., None]).sum(1).numpy()
    with pytest.warns(UserWarning, match="cut to fit 256"):
        close(ours(MINILM).embed(texts), summed / np.linalg.norm(summed, axis=1, keepdims=True))


def test_a_real_chat_template():
    import transformers

    from train.data.vocabulary import fetch_tokenizer

    name, messages = "HuggingFaceTB/SmolLM2-135M-Instruct", [{"role": "user", "content": "Hello there"}]
    expected = transformers.AutoTokenizer.from_pretrained(name).apply_chat_template(
        messages, add_generation_prompt=True
    )
    assert fetch_tokenizer(name).encode_chat(messages) == expected["input_ids"]


def test_loading_gpt2_is_lean():
    code = f"""
import json, re, sys, jax, transformer
def peak(): return 1024 * int(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1])
jax.numpy.zeros(1).block_until_ready()
before = peak()
model = transformer.load({GPT2!r})
print(json.dumps([(peak() - before) / (4 * transformer.count_params(model.config)), "torch" in sys.modules]))
"""
    ratio, torch = json.loads(python(code))
    assert 1 <= ratio < 2 and not torch


@pytest.mark.parametrize("rank", [0, 4])
def test_a_fine_tune_learns_and_transformers_agrees_on_the_export(rank, cli, tmp_path):
    import torch

    for name, seed, count in (("train.txt", 0, 200), ("val.txt", 1, 4)):
        (tmp_path / name).write_text(prose(count, seed))
    settings = dict(
        data=tmp_path / "train.txt", val_data=tmp_path / "val.txt", init="distilbert/distilgpt2", lora_rank=rank
    )
    result = fit(
        Recipe.load(
            "finetune", **settings, steps=4, batch_size=1, model={"max_len": 64}, optimizer={"learning_rate": 3e-4}
        )
    )
    result.model.save(tmp_path / "hf", format="hf")
    ids = torch.tensor([result.model.tokenizer.encode(prose(4, 1))])
    before, after = (
        theirs(source, "ForCausalLM")(ids, labels=ids).loss.item() for source in (settings["init"], tmp_path / "hf")
    )
    assert result.val_loss == pytest.approx(after, abs=1e-4) and after < before - 0.05
