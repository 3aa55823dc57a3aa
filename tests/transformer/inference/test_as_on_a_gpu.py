"""The loop and the batches that a GPU gets, run on a CPU, write what a CPU's own do."""

import jax
import numpy as np
import pytest
from helpers import byte_model, close, scripted

import transformer as tj
from transformer.inference import completions, control, memory, programs
from transformer.inference.conversation import Conversation
from transformer.inference.replies import plan_replies

MODEL = byte_model(num_layers=1)
PROMPTS = ["a much longer one", "a", "hello"]
slow = pytest.mark.slow


@pytest.fixture
def twice(monkeypatch):
    """What a call gives with a CPU's programs, and then with a GPU's."""

    def forget():
        programs.compiled_advance.cache_clear()
        programs.compiled_search.cache_clear()
        jax.clear_caches()

    def run(call):
        expected = call()
        forget()
        monkeypatch.setattr(control, "host_decides", lambda platform: True)
        return expected, call()

    yield run
    forget()


@slow
@pytest.mark.parametrize(
    ("changes", "options"),
    [
        ({}, dict(max_new_tokens=7, top_k=20, top_p=0.9, no_repeat_ngram_size=2)),
        ({}, dict(max_new_tokens=1, temperature=0)),
        ({}, dict(max_new_tokens=90, slide=True, stop="q")),
        ({}, dict(max_new_tokens=5, beams=3)),  # 3 more steps overflow its cache of 32
        (dict(encoder_layers=1, start_token=0), dict(max_new_tokens=6, last_token=5)),
        (dict(num_experts=4), dict(max_new_tokens=6)),
    ],
    ids=str,
)
def test_the_tokens_are_the_same(twice, changes, options):
    model = byte_model(num_layers=1, **changes)
    expected, found = twice(lambda: model.generate(PROMPTS, **options))
    assert found == expected


@slow
def test_rows_are_filled_again_in_the_same_way(twice):
    prompts = [str(number // 2) * (1 + number // 6) for number in range(40)]
    expected, found = twice(lambda: MODEL.generate(prompts, max_new_tokens=9, stop=list("abcdefghijklmnopqrstuvwxyz")))
    assert found == expected and len({len(reply.tokens) for reply in found}) > 5


@slow
def test_a_stream_and_a_chat_are_the_same(twice):
    model = byte_model(num_layers=1)
    model.tokenizer.settings["chat_template"] = "{% for m in messages %}{{ m.content }}|{% endfor %}"

    def talk():
        chat = Conversation(model.decoder(max_new_tokens=5, temperature=0), None, pytest.fail)
        replies = ["".join(chat.reply(text)) for text in ("Hi", "Why")]
        return replies, "".join(scripted("né 😀 END more").stream(">", temperature=0, stop="END"))

    expected, found = twice(talk)
    assert found == expected and found[1] == "né 😀 "


@slow
def test_the_pure_function_is_the_same_with_a_full_context(twice):
    tokens, key = np.ones((2, 57), np.int32), jax.random.key(0)
    expected, found = twice(lambda: tj.generate(MODEL.params, tokens, MODEL.config, key, max_new_tokens=7, top_k=9))
    close(found, expected)


def batches(monkeypatch, room, prompts, **options):
    monkeypatch.setattr(memory, "free_bytes", lambda params, mesh: room)
    decoder = MODEL.decoder(max_new_tokens=4, **options)
    replies = plan_replies(list(map(MODEL.encode_prompt, prompts)), decoder.options, MODEL.config, slide=False)
    found = list(decoder._queues(replies))
    assert sorted(reply.number for queue, _ in found for reply in queue) == list(range(len(prompts)))
    return [rows for _, rows in found]


def test_a_batch_has_the_rows_that_fit(monkeypatch):
    room = memory.batch_bytes(MODEL.config, 64, 64, None, 1, 16)
    assert batches(monkeypatch, None, ["a"] * 70) == [32]
    assert batches(monkeypatch, None, ["a"] * 70, beams=4) == [32, 32, 8]
    assert batches(monkeypatch, 10**12, ["a"] * 300) == [256]
    assert batches(monkeypatch, room, ["a"] * 70) == [64]
    assert batches(monkeypatch, room, ["a" * 50] * 70, beams=4)[0] < 64
    assert batches(monkeypatch, room // 7, ["a"] * 20) == [8]
    assert batches(monkeypatch, 0, ["a"] * 2) == [1]


@slow
def test_a_large_batch_draws_what_small_ones_do(monkeypatch):
    prompts = [str(number) for number in range(40)]
    expected = MODEL.generate(prompts, max_new_tokens=4)
    monkeypatch.setattr(memory, "free_bytes", lambda params, mesh: 10**12)
    assert completions.BATCH < 40 and MODEL.generate(prompts, max_new_tokens=4) == expected


def test_the_device_makes_the_state_that_the_host_would():
    for mesh in (None, tj.make_mesh(2, 2, 2)):
        made, expected = (
            programs.compiled_start(MODEL.config, 4, 32, mesh)(),
            programs.initial_past(MODEL.config, 4, 32, mesh),
        )
        close(made, expected, 0)
        assert jax.tree.map(lambda x: (x.dtype, x.sharding), made) == jax.tree.map(
            lambda x: (x.dtype, x.sharding), expected
        )
