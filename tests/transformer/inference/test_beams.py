"""Beam search, the rules on the next token, and a folder's settings. test_parity_generation.py has transformers."""

import contextlib
import warnings

import jax
import numpy as np
import pytest
import reference
from helpers import byte_model, normal, scripted
from jax.sharding import AxisType

import transformer as tj
from transformer.convert.hf.generation import with_folder_settings
from transformer.inference.options import Options
from transformer.kernels.ranking import argmax, highest

MODEL = byte_model(num_layers=1, tie_embeddings=False, positions="rotary", window=3)
PAIRS = byte_model(num_layers=1, encoder_layers=1, start_token=256, positions="none", relative_buckets=8)


def searched(model, prompt, beams, count, source=None):
    """With no end token, the beams are simply the best texts of each length."""
    best = [(0.0, list(prompt))]
    for _ in range(count):
        longer = []
        for logprob, ids in best:
            chances = reference.softmax(reference.logits(model.params, ids, model.config, source)[-1])
            longer += [(logprob + np.log(chance), [*ids, token]) for token, chance in enumerate(chances)]
        best = sorted(longer, reverse=True)[:beams]
    return best[0][1][-count:]


def test_beams_keep_their_own_pasts_and_windows():
    prompts = ["a", "hello there", "be"]
    replies = MODEL.generate(prompts, beams=3, max_new_tokens=6, stop_at_eos=False)
    expected = [searched(MODEL, prompt.encode(), 3, 6) for prompt in prompts]
    assert [reply.tokens for reply in replies] == expected != [searched(MODEL, p.encode(), 1, 6) for p in prompts]
    with tj.no_recompile():
        MODEL.generate(prompts, beams=3, max_new_tokens=5, stop_at_eos=False, length_penalty=2, early_stopping=True)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_beams_share_a_source_on_a_mesh(kind):
    mesh = jax.make_mesh((2, 2, 2), ("data", "fsdp", "tensor"), axis_types=(kind,) * 3)
    sharded = jax.device_put(PAIRS.params, tj.param_shardings(PAIRS.config, mesh))
    model, sources = tj.Model(sharded, PAIRS.config, PAIRS.tokenizer), ["a", "hello there"]
    replies = model.generate(sources, beams=3, max_new_tokens=5, stop_at_eos=False)
    assert [reply.tokens for reply in replies] == [searched(PAIRS, [256], 3, 5, [*s.encode()]) for s in sources]


@pytest.mark.slow
@pytest.mark.parametrize("beams", [1, 2])
def test_each_rule_changes_a_scripted_reply(beams):
    model = scripted("abab")

    def reply(**options):
        return model.generate(">", **{"temperature": 0, "beams": beams, "max_new_tokens": 8} | options)[0]

    assert reply(first_tokens=[*b"xy"]).text == "xyab"
    assert reply(no_repeat_ngram_size=2).tokens[:4] not in ([*b"abab"], [*b"ab"])
    assert reply(no_repeat_ngram_size=3).text == "abab"
    assert 256 not in reply(min_new_tokens=5).tokens[:5] and reply(min_new_tokens=4).text == "abab"
    assert reply(max_new_tokens=3, last_token=256) == tj.Completion("ab", [*b"ab", 256], "length")
    assert "".join(model.stream(">", temperature=0, beams=beams, first_tokens=[120])) == "xbab"


@pytest.mark.slow
def test_rules_count_from_the_start_of_a_reply_that_slides():
    first = list(range(10))
    (reply,) = MODEL.generate("x" * 60, max_new_tokens=12, slide=True, first_tokens=first, last_token=7)
    assert reply.tokens[:10] == first and reply.tokens[11] == 7


@pytest.mark.slow
@pytest.mark.parametrize("beams", [1, 2])
def test_having_no_token_left_is_an_error(beams):
    model = byte_model(num_layers=1, max_len=300, d_model=8, num_heads=1)
    with pytest.raises(tj.UserError, match="leave no token"):
        model.generate([list(range(250))], beams=beams, no_repeat_ngram_size=1, min_new_tokens=8, max_new_tokens=8)


def test_the_highest_scores_equal_a_sort():
    scores = normal(3, 2000)
    scores[0, 1990:] += 9  # all in the last block, which is padded
    top, places = jax.jit(highest, static_argnums=1)(scores, 5)
    assert (places == np.argsort(-scores)[:, :5]).all() and (top == -np.sort(-scores)[:, :5]).all()
    tied = np.minimum(scores, [[99], [2], [-np.inf]]).astype(np.float32)
    assert (jax.jit(argmax)(tied) == tied.argmax(-1)).all()


BART = dict(num_beams=4, length_penalty=2.0, max_length=142, min_length=56, forced_bos_token_id=0, top_k=5)
OURS = dict(max_length=142, min_length=56, first_tokens=[0])


@pytest.mark.parametrize(
    ("declared", "given", "expected"),
    [
        ({}, {}, dict(temperature=0)),
        (BART, {}, dict(OURS, beams=4, length_penalty=2.0, temperature=0)),
        (BART, dict(beams=1, top_p=0.5), OURS),
        (BART, dict(top_p=0.5), OURS),
        (dict(max_length=9, min_length=5), dict(max_new_tokens=3, min_new_tokens=0), dict(temperature=0)),
        (dict(do_sample=True, temperature=0.7), {}, dict(temperature=0.7, top_k=50)),
        (dict(do_sample=True, temperature=0.7), dict(temperature=1.0), dict(top_k=50)),
        (dict(do_sample=True, temperature=0.7), dict(beams=2), dict(temperature=0)),
    ],
)
def test_a_callers_settings_replace_a_folders(declared, given, expected):
    assert with_folder_settings(Options(**given), {"generation": declared}, PAIRS.config).given() == expected | given


@pytest.mark.parametrize(
    ("base", "details", "temperature"),
    [(MODEL, {"family": "gpt2"}, 0), (MODEL, {"family": "gpt2", "trained": True}, 1), (MODEL, {}, 1), (PAIRS, {}, 0)],
    ids=["imported", "fine-tuned here", "ours", "an encoder-decoder"],
)
def test_only_our_own_language_models_sample_unasked(base, details, temperature):
    model = tj.Model(base.params, base.config, base.tokenizer, details=details)
    assert model.decoder().options.temperature == temperature
    assert model.decoder(folder_settings=False).options.temperature == 1
    with contextlib.nullcontext() if temperature else pytest.warns(UserWarning, match="seed has no effect"):
        model.decoder(seed=3)


def test_notices_name_only_what_is_left_out():
    model = tj.Model(PAIRS.params, PAIRS.config, PAIRS.tokenizer, details={"generation": dict(num_beams=4)})
    with pytest.warns(UserWarning, match="num_beams=4, which is not applied here. Pass folder_settings=True"):
        model.stream("a", folder_settings=False)
    with warnings.catch_warnings(action="error"):
        model.stream("a", beams=2)
        model.stream("a")
    model.details["generation"]["bad_words_ids"] = [[1]]
    with pytest.warns(UserWarning, match="sets bad_words_ids"):
        model.stream("a", folder_settings=True)
    with pytest.warns(UserWarning, match="length_penalty has no effect"):
        MODEL.stream("a", length_penalty=2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(beams=0), "beams must be a whole number from 1"),
        (dict(beams=1000), "at most 256"),
        (dict(beams=2, temperature=0.7), "cannot honour temperature=0.7"),
        (dict(beams=2, top_k=5, top_p=0.9, min_p=0.1), "cannot honour top_k=5, top_p=0.9, min_p=0.1"),
        (dict(beams=2, stop="a"), "cannot honour stop"),
        (dict(beams=2, slide=True), "cannot slide"),
        (dict(beams=2, length_penalty=float("nan")), "length_penalty must be"),
        (dict(beams=2, early_stopping="yes"), "early_stopping must be"),
        (dict(min_p=2), "min_p must be"),
        (dict(repetition_penalty=0), "repetition_penalty must be"),
        (dict(no_repeat_ngram_size=-1), "no_repeat_ngram_size must be"),
        (dict(min_new_tokens=5, max_new_tokens=4), "asks for 5 tokens"),
        (dict(min_new_tokens=64), "context holds 64"),
        (dict(first_tokens="a"), "In first_tokens"),
        (dict(last_token=257), "In last_token"),
        (dict(folder_settings=True), "no settings to use"),
    ],
)
def test_bad_settings_are_named(options, message):
    with pytest.raises(tj.UserError, match=message):
        MODEL.generate("a", **options)
