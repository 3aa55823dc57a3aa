"""Tokenizer.batch, against transformers and against ids worked out from single texts."""

import copy
import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from folders import make_folder
from helpers import byte_model, close, same_bits
from tiny_tokenizers import BYTE_LEVEL, LLAMA, SORTS, WORDPIECE, in_transformers

import transformer as tj

TEXTS = ["the green grass is playing. grass: 12", "", "the grass", "green is the grass"]
PAIRS = ["is", "the green", "playing the green grass is 12 é. the grass", "grass is the green"]


def test_a_pair_is_wrapped_typed_cut_and_padded():
    the, green, grass, is_ = WORDPIECE.encode("the green grass is")
    batch = WORDPIECE.batch(["the green grass is", "the"], ["grass is", "is"], max_length=7, truncation=True)
    assert batch.tokens.tolist() == [[1, the, green, 2, grass, is_, 2], [1, the, 2, is_, 2, 0, 0]]
    assert batch.mask.sum(1).tolist() == [7, 5]
    assert batch.token_type_ids.tolist() == [[0, 0, 0, 0, 1, 1, 1], [0, 0, 0, 1, 1, 0, 0]]


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_tokenizer_without_a_pad_token_gives_what_forward_needs(side):
    model = byte_model(num_layers=1)
    tokens, mask, _ = model.tokenizer.batch(["abc", "d"], max_length=4, padding="max_length", padding_side=side)
    assert tokens[1].tolist() == ([256, 256, 256, 100] if side == "left" else [100, 256, 256, 256])
    padded = tj.forward(model.params, tokens, model.config, mask=mask).logits
    close(np.asarray(padded)[0, mask[0]], tj.forward(model.params, [list(b"abc")], model.config).logits[0])


def test_typed_special_tokens_stay_text_unless_parsed():
    for parse in (False, True):
        expected = LLAMA.encode("the</s>", add_special=True, parse_special=parse)
        assert LLAMA.batch("the</s>", parse_special=parse).tokens.tolist() == [expected]
        assert (2 in expected) == parse


def test_a_copy_for_a_worker_keeps_typed_special_tokens_as_text():
    expected = LLAMA.batch("the</s>")
    copied = copy.deepcopy(LLAMA)
    assert same_bits(copied.batch("the</s>"), expected) and 2 not in copied.encode("the</s>")


def test_threads_with_different_limits_do_not_disturb_each_other_or_encode():
    text = "the green grass is playing. " * 40
    whole = BYTE_LEVEL.encode(text)

    def is_right(limit):
        rows = BYTE_LEVEL.batch([text] * 3, max_length=limit, truncation=True).tokens
        return rows.tolist() == [whole[:limit]] * 3 and BYTE_LEVEL.encode(text) == whole

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(is_right, range(1, 200)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(max_length=6), "Row 0 has 12 tokens"),
        (dict(truncation=True), "Give max_length"),
        (dict(padding="max_length"), "Give max_length"),
        (dict(pairs=PAIRS, max_length=3, truncation=True), "no room"),
        (dict(pairs=PAIRS, max_length=8, truncation="only_second"), "cannot cut"),
        (dict(pairs=PAIRS[:2]), "Got 2 for 4"),
        (dict(pairs=[*PAIRS[:3], None]), r"pairs\[3\]"),
        (dict(max_length=2.5), "max_length must be a whole number"),
        (dict(truncation="longest"), "truncation must be one of"),
        (dict(padding=False), "padding must be one of"),
        (dict(padding_side="top"), "padding_side must be one of"),
    ],
)
def test_bad_batches_are_named(options, message):
    with pytest.raises(tj.UserError, match=message):
        WORDPIECE.batch(TEXTS, **options)


def assert_same(ours, theirs, pairs, add_special=True, **options):
    theirs.pad_token = theirs.pad_token or theirs.eos_token or theirs.unk_token
    wanted = dict(padding="longest", add_special_tokens=add_special, return_token_type_ids=True, return_tensors="np")
    expected = theirs(TEXTS, pairs, **wanted | options)
    batch = ours.batch(TEXTS, pairs, add_special=add_special, **options)
    assert same_bits(batch, [expected[name] for name in ("input_ids", "attention_mask", "token_type_ids")]), options


@pytest.mark.parity
@pytest.mark.parametrize("sort", SORTS, ids=["byte-level", "wordpiece", "llama", "old-llama"])
@pytest.mark.parametrize("cut_side", ["left", "right"])
def test_batches_equal_transformers(sort, cut_side):
    ours = tj.Tokenizer(sort.definition, sort.settings | {"truncation_side": cut_side, "model_max_length": 9})
    theirs = in_transformers(ours)
    for pairs, side, special in itertools.product((None, PAIRS), ("left", "right"), (True, False)):
        assert_same(ours, theirs, pairs, special, padding_side=side)
        for length, padding in itertools.product((None, 4, 5, 8, 11, 60), ("longest", "max_length")):
            options = dict(max_length=length, padding=padding, padding_side=side, truncation=True)
            assert_same(ours, theirs, pairs, special, **options)


@pytest.mark.parity
@pytest.mark.parametrize("strategy", ["only_first", "only_second"])
@pytest.mark.parametrize("sort", SORTS[:3], ids=["byte-level", "wordpiece", "llama"])
def test_one_text_of_a_pair_is_cut_as_transformers_cuts_it(sort, strategy):
    pairs = [TEXTS[0], *PAIRS[:2], ""]
    longest = sort.batch(TEXTS, pairs).tokens.shape[1]
    assert_same(sort, in_transformers(sort), pairs, max_length=longest - 3, truncation=strategy)


@pytest.mark.parity
@pytest.mark.parametrize(
    ("family", "kind", "settings"),
    [
        ("llama", "llama", dict(tokenizer_class="LlamaTokenizer")),
        ("llama", "llama", dict(tokenizer_class="LlamaTokenizer", padding_side="right")),
        ("mistral", "llama", dict(tokenizer_class="LlamaTokenizer", eos_token="</s>")),
        ("gpt2", "gpt2", dict(padding_side="left")),
        ("bert", "bert", {}),
        ("roberta", "roberta", {}),
    ],
)
def test_a_folders_defaults_are_those_of_transformers(family, kind, settings, tmp_path):
    import transformers

    folder = make_folder(tmp_path, family, kind, **settings)
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    assert_same(tj.load(folder).tokenizer, theirs, PAIRS, max_length=12, truncation=True)
