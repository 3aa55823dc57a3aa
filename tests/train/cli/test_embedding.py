"""Sentence vectors of texts of any length."""

import random

import numpy as np
import pytest
import tokenizers
from folders import TOKENIZERS, add_pooling, edit_json, make_folder
from helpers import byte_model, close, python

import transformer as tj
from transformer.text import truncation

PIECES = [
    "the",
    "green",
    " grass",
    "play",
    "ing",
    ".",
    "12",
    "é",
    "한",
    " ",
    "  ",
    "\n",
    "e" * 150,
    " " * 90,
    "ee " * 40,
]


def tokenizer_of(kind):
    return tj.Tokenizer(TOKENIZERS[kind]().to_str())


@pytest.mark.filterwarnings("ignore:The tokenizer does not know")
@pytest.mark.parametrize("kind", TOKENIZERS)
def test_windows_give_the_tokens_of_the_whole_text(kind, monkeypatch):
    monkeypatch.setattr(truncation, "WINDOW", 1024)
    monkeypatch.setattr(truncation, "MARGIN", 128)
    tokenizer, rng = tokenizer_of(kind), random.Random(0)
    texts = ["".join(rng.choices(PIECES, k=150)) for _ in range(4)]
    for text in [*texts, "e" * 3001, " " * 3000 + "the grass", "the grass" + " " * 3000, "12" * 1501]:
        whole = tokenizers.Tokenizer.from_str(tokenizer.definition).encode(text, add_special_tokens=False).ids
        for count in (9, len(whole) + 1):
            assert truncation.first_ids(tokenizer, text, count) == whole[:count]
            assert truncation.last_ids(tokenizer, text, count) == whole[-count:]


@pytest.mark.parametrize("kind", TOKENIZERS)
@pytest.mark.parametrize("unit", ["the grass ", "e"])
def test_a_long_text_is_never_tokenised_at_once(kind, unit, monkeypatch):
    monkeypatch.setattr(truncation, "WINDOW", 2**11)
    monkeypatch.setattr(truncation, "WIDEST", 2**12)
    sizes, encode = [], truncation._encode

    def measured(tokenizer, text, start, end):
        sizes.append(end - start)
        return encode(tokenizer, text, start, end)

    monkeypatch.setattr(truncation, "_encode", measured)
    assert truncation.first_ids(tokenizer_of(kind), unit * 20_000, 64)
    assert max(sizes) <= 2**12


def mean_of(model, ids):
    return np.asarray(tj.forward(model.params, np.array([ids]), model.config).hidden)[0].mean(0)


def test_a_text_without_tokens_gets_a_row_of_zeros():
    model = byte_model(num_layers=1)
    with pytest.warns(UserWarning, match="row of zeros. The first is text 2"):
        vectors = model.embed(["ab", "", "ba"])
    close(vectors, np.stack([mean_of(model, [97, 98]), np.zeros(16), mean_of(model, [98, 97])]))
    with pytest.warns(UserWarning, match="row of zeros"):
        assert model.embed("").tolist() == [[0] * 16]
    assert model.embed([]).shape == (0, 16)


def test_a_text_is_cut_at_the_tokenizers_limit(tmp_path):
    model = tj.load(add_pooling(make_folder(tmp_path, "bert", "bert", model_max_length=4), pooling_mode="mean"))
    with pytest.warns(UserWarning, match="cut to fit 4 tokens"):
        vector = model.embed("the grass is green " * 2000)[0]
    close(vector, mean_of(model, model.tokenizer.encode("the grass", add_special=True)))


@pytest.mark.parametrize(
    ("steps", "file", "settings", "name"),
    [
        (["Dense"], "1_Pooling/config.json", {}, "Dense"),
        ([], "1_Pooling/config.json", dict(pooling_mode="weightedmean"), "weightedmean"),
        ([], "1_Pooling/config.json", dict(pooling_mode=["cls", "mean"]), r"cls\+mean"),
        ([], "sentence_bert_config.json", dict(transformer_task="fill-mask"), "transformer_task"),
        ([], "sentence_bert_config.json", dict(config_args={"num_hidden_layers": 1}), "config_args.num_hidden"),
        ([], "config_sentence_transformers.json", dict(model_type="SparseEncoder"), "SparseEncoder"),
    ],
)
def test_a_step_that_we_lack_is_refused_by_embed_and_export(steps, file, settings, name, tmp_path):
    folder = add_pooling(make_folder(tmp_path / "source", "bert", "bert"), *steps)
    edit_json(folder / file, **settings)
    model = tj.load(folder)
    with pytest.raises(tj.UserError, match=name):
        model.embed("the")
    with pytest.raises(tj.UserError, match=name):
        model.save(tmp_path / "out", format="hf")
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_a_20_mb_text_takes_no_more_memory_than_a_short_one(tmp_path):
    byte_model().save(tmp_path, format="hf")
    code = f"""
import re, transformer
def peak(): return 1024 * int(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1])
model, text = transformer.load({str(tmp_path)!r}), "the grass " * 2_000_000
short = model.embed(text[:100])
before = peak()
assert (model.embed(text) == short).all()
print(peak() - before)
"""
    assert int(python(code)) < 20_000_000
