import functools
import re

import jax
import numpy as np
import pytest
import reference
from helpers import byte_model, close, normal, random_params, scripted
from hypothesis import given
from hypothesis import strategies as st

import transformer as tj
from transformer.inference import batching
from transformer.inference import programs as loop
from transformer.inference.decoding import Request
from transformer.inference.held_weights import HeldWeights
from transformer.inference.sampling import _keep_top, checked_sampling
from transformer.profiling import on_compile

MODEL = byte_model(tie_embeddings=False)
GREEDY = dict(temperature=0, stop_at_eos=False)


def greedy(model, ids, count):
    ids = list(ids)
    for _ in range(count):
        ids.append(int(reference.logits(model.params, ids, model.config)[-1, :257].argmax()))
    return ids[-count:]


def test_prompts_of_1_5_and_17_tokens_give_the_same_tokens_together_and_alone():
    prompts = ["a much longer one", "a", "hello"]
    together = [reply.tokens for reply in MODEL.generate(prompts, max_new_tokens=8, **GREEDY)]
    assert together == [MODEL.generate(prompt, max_new_tokens=8, **GREEDY)[0].tokens for prompt in prompts]
    assert together == [greedy(MODEL, prompt.encode(), 8) for prompt in prompts]


def test_seeds_repeat_and_new_settings_compile_nothing():
    first = MODEL.generate("ab", max_new_tokens=12, seed=1)
    with tj.no_recompile():
        assert (
            MODEL.generate("ab", max_new_tokens=12, seed=1) == first != MODEL.generate("ab", max_new_tokens=12, seed=2)
        )
        assert MODEL.generate("ab", max_new_tokens=12, seed=1, top_k=10_000) == first
        expected = MODEL.generate("abc", max_new_tokens=9, temperature=0)
        assert MODEL.generate("abc", max_new_tokens=9, temperature=3, top_k=1) == expected
        assert MODEL.generate("abc", max_new_tokens=9, top_p=1e-6) == expected


@pytest.mark.slow
def test_200_prompts_of_random_lengths_need_2_programs():
    model, names = byte_model(max_len=1024, num_layers=1, d_model=8, num_heads=1), []
    with on_compile(lambda name, _: names.append(name)):
        for length in np.random.default_rng(0).integers(1, 513, 200):
            model.generate("x" * length, max_new_tokens=4)
    assert len(names) == 2  # prefill and decoding


def test_a_short_reply_does_not_pay_for_the_whole_context(monkeypatch):
    sizes, real = [], loop.initial_past
    monkeypatch.setattr(loop, "initial_past", lambda *given: sizes.append(given[2]) or real(*given))
    model = byte_model(max_len=2**16, num_layers=1, d_model=64, num_heads=1, positions="rotary")
    model.generate("hi", max_new_tokens=20)
    assert sizes == [1024]  # under 1 MiB


@pytest.mark.parametrize("batch", [1, 3])
def test_decoding_never_copies_the_cache(batch):
    config, rows = byte_model(d_model=128, num_heads=2).config, np.ones(batch, np.int32)
    params, vocabulary = HeldWeights(random_params(config)).for_decoding(config), np.ones(257, bool)
    prompt, keys = np.ones((batch, 128), np.int32), np.zeros((batch, 2), np.uint32)
    request = Request(prompt, rows, rows, keys, rows, vocabulary, vocabulary, checked_sampling(1, 1, 1), ())
    state = loop.initial_past(config, batch, 128, None)
    program = loop.compiled_advance(config, None).lower(params, state, request, 1, 0).compile().as_text()
    made = re.findall(rf"= f32\[{batch},2,128,64\]\S* ([\w-]+)\(", program)
    assert made and "copy" not in made


def test_an_exact_fit_works_and_one_more_raises_unless_it_slides():
    (reply,) = MODEL.generate("x" * 60, max_new_tokens=4, **GREEDY)
    with pytest.raises(tj.UserError, match="make 65, but the model's context holds 64"):
        MODEL.generate("x" * 60, max_new_tokens=5)
    (longer,) = MODEL.generate("x" * 60, max_new_tokens=7, slide=True, **GREEDY)
    assert longer.tokens == reply.tokens + greedy(MODEL, [*b"x" * 28, *reply.tokens], 3)


def test_stop_reasons_and_streaming():
    model = scripted("né 😀 END more")
    replies = [
        model.generate(">", temperature=0, **more)[0] for more in ({}, {"stop": ["zz", "END"]}, {"max_new_tokens": 3})
    ]
    assert [(r.text, r.stop_reason) for r in replies] == [
        ("né 😀 END more", "eos"),
        ("né 😀 ", "stop"),
        ("né", "length"),
    ]
    assert replies[0].tokens[-1] == 256 and bytes(replies[1].tokens).endswith(b"END")
    assert list(model.stream(">", temperature=0, stop="END")) == ["n", "é", " ", "😀", " "]
    assert "".join(model.stream(">", temperature=0, stop="ENDS")) == "né 😀 END more"


def test_only_decodable_ids_are_sampled():
    (reply,) = byte_model(vocab_size=2000).generate("a", max_new_tokens=30, temperature=5, stop_at_eos=False)
    assert len(reply.tokens) == 30 and max(reply.tokens) <= 256


def test_changed_weights_are_used_and_nan_is_reported():
    model = byte_model(tie_embeddings=False)
    model.generate("a", max_new_tokens=2)
    model.params["blocks"]["mlp"]["up"]["kernel"] *= np.nan
    with pytest.raises(tj.UserError, match="NaN"):
        model.generate("a", max_new_tokens=2)


@pytest.mark.slow
def test_on_a_mesh():
    sharded = jax.device_put(MODEL.params, tj.param_shardings(MODEL.config, tj.make_mesh(2, 2, 2)))
    model = tj.Model(sharded, MODEL.config, MODEL.tokenizer)
    assert [r.tokens for r in model.generate(["a", "hello"], max_new_tokens=5, **GREEDY)] == [
        greedy(MODEL, p, 5) for p in (b"a", b"hello")
    ]
    close(model.score("ab", "cd")[0].logprob, reference.log_probs(MODEL.params, list(b"abcd"), MODEL.config)[1:].sum())


@pytest.mark.parametrize(
    ("settings", "kept"),
    [
        ({}, 5),
        ({"temperature": 0.5}, 5),
        ({"top_k": 3}, 3),
        ({"top_p": 0.65}, 2),
        ({"top_k": 2, "top_p": 0.55}, 1),
        ({"min_p": 0.3}, 3),
        ({"min_p": 0.3, "temperature": 0.5}, 2),
    ],
    ids=str,
)
def test_the_sampler_draws_from_the_right_distribution(settings, kept):
    chances = np.array([0.4, 0.3, 0.15, 0.1, 0.05])
    drawn = tj.sample(jax.random.key(0), np.tile(np.log(chances), (20_000, 1)), **settings)
    expected = chances ** (1 / settings.get("temperature", 1)) * (np.arange(5) < kept)
    close(np.bincount(drawn, minlength=5) / 20_000, expected / expected.sum(), 0.012)
    assert drawn.max() == kept - 1


def test_a_large_vocabulary_is_drawn_from_by_blocks_with_the_same_chances():
    ids, chances = [0, 1, 127, 128, 700, 1099], np.array([0.3, 0.05, 0.15, 0.1, 0.15, 0.25])
    logits = np.full(1100, -np.inf)
    logits[ids] = np.log(chances) + 90
    counts = np.bincount(tj.sample(jax.random.key(0), np.tile(logits, (5000, 1))), minlength=1100)
    assert counts[ids].sum() == 5000
    close(counts[ids] / 5000, chances, 0.02)


@given(st.integers(0, 999), st.integers(1, 40))
def test_top_k_equals_a_sort(seed, k):
    logits = normal(2, 30, seed=seed).round(1) * 10.0 ** (seed % 7 - 3)
    kept = np.isfinite(jax.jit(_keep_top)(logits, np.ones_like(logits), k))
    assert (kept == (logits >= np.sort(logits)[:, [-min(k, 30)]])).all()


def test_scores_match_float64():
    best = bytes(scripted("yes").generate(">", temperature=0)[0].tokens[:-1]).decode()
    assert [score.is_greedy for score in scripted("yes").score(">", [best, "yet"])] == [True, False]
    pairs = [("a rather long context ", "and its end"), ("b", "c"), ("", "start")]
    for (context, rest), score in zip(pairs, MODEL.score(*zip(*pairs, strict=True)), strict=True):
        ids = [*(context.encode() or [256]), *rest.encode()]
        close(score.logprob, reference.log_probs(MODEL.params, ids, MODEL.config)[-len(rest) :].sum())
    with pytest.raises(tj.UserError, match="needs 70 tokens"):
        MODEL.score("x" * 70, "y")


@pytest.mark.parametrize("mode", ["mean", "cls", "max", "last"])
def test_embeddings_keep_the_inputs_order(mode):
    model, texts = (byte_model(causal=False, vocab_size=258, num_layers=1), ["a longer text here", "b", "mid size"])
    model.details["pooling"] = {"mode": mode, "normalize": mode == "mean"}
    for text, vector in zip(texts, model.embed(texts), strict=True):
        hidden = np.asarray(tj.forward(model.params, [list(text.encode())], model.config).hidden[0])
        mean = hidden.mean(0) / np.linalg.norm(hidden.mean(0))
        close(vector, {"mean": mean, "cls": hidden[0], "max": hidden.max(0), "last": hidden[-1]}[mode])
    if mode == "mean":
        with pytest.warns(UserWarning, match="1 text was cut to fit 64"):
            model.embed("x" * 65)


def test_chat_templates_run_in_a_sandbox_and_typed_special_tokens_stay_text():
    tokenizer = byte_model().tokenizer
    tokenizer.settings["chat_template"] = (
        "{% for m in messages %}{{ m.role }}:{{ m.content }}{{ eos_token }}{% endfor %}>"
    )
    for content in ("hi", "a <|endoftext|> b"):
        assert tokenizer.encode_chat([{"role": "user", "content": content}]) == [
            *f"user:{content}".encode(),
            256,
            *b">",
        ]
    tokenizer.settings["chat_template"] = "{{ messages.__class__.__mro__ }}"
    with pytest.raises(tj.UserError, match="unsafe"):
        tokenizer.encode_chat([{"role": "user", "content": "hi"}])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"temperature": -1}, "temperature"),
        ({"top_p": 0}, "top_p"),
        ({"top_k": -2}, "top_k"),
        ({"stop": ""}, "stop"),
        ({"chat": True}, "no chat template"),
        ({"temperature": None}, "temperature must be a number"),
        ({"top_p": "0.9"}, "top_p must be one number"),
        ({"top_k": float("inf")}, "top_k"),
        ({"seed": "one"}, "seed must be a whole number"),
        ({"seed": 0.5}, "seed must be a whole number"),
        ({"seed": jax.random.key(0)}, "seed must be a whole number"),
        ({"max_new_tokens": "5"}, "max_new_tokens"),
        ({"max_new_tokens": float("nan")}, "max_new_tokens"),
        ({"stop": [10]}, r"stop\[0\]"),
        ({"stop": b"a"}, "stop must be a text"),
    ],
)
def test_bad_settings_are_named(options, message):
    with pytest.raises(tj.UserError, match=message):
        MODEL.generate("a", **options)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: tj.Model(MODEL.params | {"head": MODEL.params["embed"]}, MODEL.config.replace(tie_embeddings=True)),
            "head",
        ),
        (lambda: tj.logit_lens(MODEL.params, np.ones(16), MODEL.config.replace(final_norm=False)), "final_norm"),
        (lambda: MODEL.generate(None), "prompts must be"),
        (lambda: MODEL.generate({"role": "user", "content": "a"}), "got a dict"),
        (lambda: MODEL.generate([[1.5]]), "whole number, got 1.5"),
        (lambda: MODEL.generate([["a", "b"]]), "whole number, got 'a'"),
        (lambda: MODEL.generate(np.arange(3)), "Wrap one list"),
        (lambda: MODEL.stream("a", temprature=0), "Did you mean 'temperature'"),
        (lambda: MODEL.score("a", None), "continuations must be"),
        (lambda: MODEL.score([None], ["a"]), r"contexts\[0\]"),
        (lambda: MODEL.embed({"text": "a"}), "got a dict"),
        (lambda: MODEL.embed(["a", float("nan")]), r"texts\[1\]"),
        (lambda: MODEL.tokenizer.decode([[1, 2]]), "whole number"),
    ],
)
def test_bad_inputs_are_named(call, message):
    with pytest.raises(tj.UserError, match=message):
        call()


def test_no_seed_is_a_fresh_seed_and_arrays_are_lists():
    first, second = (MODEL.generate("ab", max_new_tokens=20, seed=None, stop_at_eos=False) for _ in range(2))
    assert first != second
    from_arrays = MODEL.generate(np.array([[97, 98]]), max_new_tokens=np.int64(9), seed=jax.numpy.array(3))
    assert from_arrays == MODEL.generate("ab", max_new_tokens=9, seed=3)


def test_padding_a_batch_changes_no_draw_and_shares_a_program():
    prompts = ["abc", "a", "hello", "be"]
    full = MODEL.generate(prompts, max_new_tokens=20, seed=5)
    with tj.no_recompile():
        assert MODEL.generate(prompts[:3], max_new_tokens=20, seed=5) == full[:3]


@pytest.mark.slow
def test_an_edits_rows_follow_the_prompts():
    prompts, factors = ["hello", "abc", "a"], np.array([1, 1, -1], np.float32).reshape(3, 1, 1)
    edited = MODEL.generate(prompts, max_new_tokens=8, edits=[tj.Edit.scale("resid", factors, layers=1)], **GREEDY)
    unchanged = [reply.tokens == greedy(MODEL, p.encode(), 8) for reply, p in zip(edited, prompts, strict=True)]
    assert unchanged == [True, True, False]


@pytest.mark.slow
@pytest.mark.parametrize("method", ["generate", "embed", "trace"])
def test_a_long_lived_process_drops_old_programs(method, monkeypatch):
    model, client = byte_model(max_len=256, num_layers=1, d_model=8, num_heads=1), jax.devices()[0].client
    monkeypatch.setattr(loop, "roomy_size", lambda config, rows: 32)
    for module, name in ((loop, "compiled_advance"), (loop, "compiled_prefill"), (batching, "_jitted")):
        cache = getattr(module, name)
        assert cache.cache_info().maxsize <= 128
        monkeypatch.setattr(module, name, functools.lru_cache(1)(cache.__wrapped__))  # a full one takes minutes to fill
    options = {"max_new_tokens": 1} if method == "generate" else {}
    counts, compiled = [], []
    with on_compile(lambda name, _: compiled.append(name)):
        for length in (9, 40, 99):
            getattr(model, method)("x" * length, **options)
            counts.append(len(client.live_executables()))
    assert len(compiled) >= 3 and counts[0] >= counts[1] >= counts[2]


def test_an_encoder_neither_generates_nor_scores():
    encoder = byte_model(causal=False)
    for call in (lambda: encoder.generate("a"), lambda: encoder.score("a", "b")):
        with pytest.raises(tj.UserError, match="bidirectional"):
            call()
