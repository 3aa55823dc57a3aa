"""Sentence vectors of texts of any length."""

import random

import pytest
import tokenizers
from folders import TOKENIZERS

import transformer as tj
from transformer import truncation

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
