"""A trace names its tokens with the spaces that the text had."""

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from tiny_tokenizers import BYTE_LEVEL, CORPUS, LLAMA, OLD_LLAMA, WORDPIECE
from tokenizers import decoders, models, pre_tokenizers, trainers

from transformer import Tokenizer
from transformer.inspecting.pieces import piece_reader, reply_pieces, text_pieces


def _like_t5():
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()])
    backend.decoder = decoders.Metaspace()
    backend.train_from_iterator(CORPUS, trainers.BpeTrainer(vocab_size=45, show_progress=False))
    return Tokenizer(backend.to_str())


T5 = _like_t5()
WORDS = st.lists(st.sampled_from(["green", "ing", "is", ".", ":", "12", " the", " grass", " .", " 21", " play"]))


@pytest.mark.parametrize("tokenizer", [BYTE_LEVEL, WORDPIECE, LLAMA, OLD_LLAMA, T5])
@given(words=WORDS)
def test_the_tokens_spell_the_text(tokenizer, words):
    text = "the" + "".join(words[:8])
    encoding = tokenizer.backend.encode(text, add_special_tokens=False)
    assert "".join(text_pieces(text, encoding, piece_reader(tokenizer))) == text
    written = tokenizer.decode(encoding.ids)
    assert "".join(reply_pieces(written, encoding.ids, (), piece_reader(tokenizer))) == written


@pytest.mark.parametrize("tokenizer", [LLAMA, T5])
def test_a_prediction_keeps_its_space(tokenizer):
    piece, number = piece_reader(tokenizer), tokenizer.backend.token_to_id
    assert [piece(number(name)) for name in ("▁", "▁green", "e")] == [" ", " green", "e"]


def test_special_tokens_get_no_space():
    text = "the playing: green"
    pieces = text_pieces(text, WORDPIECE.backend.encode(text), piece_reader(WORDPIECE))
    assert pieces == ["[CLS]", "the", " playing", ":", " green", "[SEP]"]
