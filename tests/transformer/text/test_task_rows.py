"""The rows that task models read, against the tokenizers library's own."""

import numpy as np
import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from tiny_tokenizers import BYTE_LEVEL, SORTS, WORDPIECE, WORDS, library

import transformer as tj
from transformer.inference.spans import best_answer
from transformer.text.tasks import TaskEncoder

CONFIG = tj.Config(causal=False, num_token_types=2, head="classifier", labels=("a", "b"))
TEXTS = st.lists(st.sampled_from(WORDS), min_size=1, max_size=25).map("".join).filter(str.strip)
SENTENCES = st.lists(st.sampled_from(["the", "playing", "grass.is", "12", "한😀", "é", ":"]), max_size=25)
TOKENIZERS = st.sampled_from(SORTS)


@given(TOKENIZERS, TEXTS | st.tuples(TEXTS, TEXTS), st.integers(6, 40))
def test_texts_and_pairs_are_cut_as_the_library_cuts_them(tokenizer, item, limit):
    backend = library(tokenizer)
    (whole,) = backend.encode_batch([item])
    (row,), cut = TaskEncoder(tokenizer, CONFIG, {}, limit).texts([item])
    backend.enable_truncation(limit)
    (expected,) = backend.encode_batch([item])
    assert (row.tokens.tolist(), row.types.tolist()) == (expected.ids, expected.type_ids)
    assert cut == ([0] if len(whole) > limit else [])


@given(TOKENIZERS, SENTENCES, st.integers(3, 30))
def test_each_word_is_marked_once_at_its_first_token(tokenizer, words, limit):
    (windows,) = TaskEncoder(tokenizer, CONFIG, {}, limit).words([words])
    assert max(len(window.row.tokens) for window in windows) <= limit
    marks = [(w.words[t], w.row.tokens[t]) for w in windows for t in np.nonzero(w.words >= 0)[0]]
    spaced = [f" {word}" if index and tokenizer is BYTE_LEVEL else word for index, word in enumerate(words)]
    assert marks == [(index, tokenizer.encode(word)[0]) for index, word in enumerate(spaced)]


@pytest.mark.parametrize("tokenizer", SORTS)
def test_running_text_has_the_words_that_training_marks(tokenizer):
    encoder, text = TaskEncoder(tokenizer, CONFIG, {}), "the grass.is 한 playing:"
    (((running,), spans),) = encoder.running_texts([text])
    assert [text[start:end].strip() for start, end in spans] == ["the", "grass", ".", "is", "한", "playing", ":"]
    ((split,),) = encoder.words([text.split()])
    assert np.array_equal(running.words >= 0, (split.words >= 0) | (split.inner >= 0))


def test_a_line_break_is_not_the_first_token_of_a_word():
    ((_, spans),) = TaskEncoder(BYTE_LEVEL, CONFIG, {}).running_texts(["the\ngrass"])
    assert spans[:, 0].tolist() == [0, 4]


def test_windows_overlap_and_locate_only_whole_answers():
    context = "the grass is green . the grass is playing"
    (windows,), cut = TaskEncoder(WORDPIECE, CONFIG, {}, 10).questions(["is"], [context])
    texts = [WORDPIECE.decode(window.row.tokens) for window in windows]
    assert texts == ["[CLS] is [SEP] the grass is green. the [SEP]", "[CLS] is [SEP] green. the grass is playing [SEP]"]
    assert not cut and windows[0].row.types.tolist() == [0] * 3 + [1] * 7
    assert [window.locate(10, 18) for window in windows] == [(5, 6), None]  # "is green"
    assert [window.locate(13, 18) for window in windows] == [(6, 6), (3, 3)]
    assert [window.locate(21, 30) for window in windows] == [None, (5, 6)]


def test_a_space_that_the_tokenizer_adds_takes_no_letter_from_an_answer():
    """RobBERT's pre-tokenizer drops the text's spaces, and adds one before every word."""
    split = tokenizers.pre_tokenizers
    vocabulary = {token: number for number, token in enumerate(["<s>", "</s>", "ĠP", *split.ByteLevel.alphabet()])}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("Ġ", "P")]))
    backend.pre_tokenizer = split.Sequence([split.Whitespace(), split.ByteLevel(), split.Punctuation()])
    backend.post_processor = tokenizers.processors.RobertaProcessing(("</s>", 1), ("<s>", 0), add_prefix_space=False)
    encoder = TaskEncoder(tj.Tokenizer(backend.to_str()), tj.Config(vocab_size=300, causal=False, head="span"), {})
    for context in ("Paris", "in Paris"):
        ((window,),), _ = encoder.questions(["a b"], [context])
        logits = np.zeros((len(window.row.tokens), 2))
        logits[window.row.tokens.tolist().index(2), 0] = logits[-2, 1] = 1
        assert best_answer(context, [window], [logits]).text == "Paris"
