"""Continuous batching writes what each prompt would get alone, and does no work twice."""

import collections
import functools
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
import reference
from helpers import byte_model, random_params
from hypothesis import given, settings
from hypothesis import strategies as st
from servers import free_port

import transformer as tj
from transformer.inference import completions, programs, scheduler
from transformer.inference.replies import plan_replies
from transformer.sublayers.delta import GatedDeltaNet
from transformer.sublayers.latent_attention import LatentAttention

MODEL = byte_model(num_layers=1, tie_embeddings=False)
GREEDY = dict(temperature=0, stop_at_eos=False)
slow = pytest.mark.slow


def made_up(count, seed=0, longest=20):
    """Prompts with a common start, some of them equal, and a budget for each."""
    random = np.random.default_rng(seed)
    different = [[7, 8, 9, *random.integers(256, size=random.integers(longest)).tolist()] for _ in range(count // 2)]
    return [different[i] for i in random.integers(len(different), size=count)], random.integers(1, 30, count).tolist()


def write(model, prompts, budgets, numbers=None, slide=False, **options):
    decoder = model.decoder(max_new_tokens=max(budgets), **options)
    replies = plan_replies(prompts, decoder.options, model.config, slide, numbers)
    for reply, budget in zip(replies, budgets, strict=True):
        reply.budget = budget
    return decoder.complete(replies)


def alone(model, prompts, budgets, **options):
    pairs = enumerate(zip(prompts, budgets, strict=True))
    return [write(model, [prompt], [budget], [number], **options)[0] for number, (prompt, budget) in pairs]


@pytest.fixture
def steps(monkeypatch):
    """How many decoding steps ran with each number of rows and of slots."""
    seen, compiled = collections.Counter(), programs.compiled_advance

    def watched(*key):
        def advance(*arguments):
            past, written = compiled(*key)(*arguments)
            seen[written.tokens.shape] += int(written.step)
            return past, written

        return advance

    monkeypatch.setattr(programs, "compiled_advance", watched)
    return seen


@pytest.fixture
def resizing(monkeypatch):
    """A tiny model is treated as a real one is, in a batch of 12 rows that are prefilled 2 at a time."""
    monkeypatch.setattr(completions, "BATCH", 12)
    monkeypatch.setattr(scheduler, "SMALL_MODEL", 0)
    monkeypatch.setattr(scheduler, "LARGE_BATCH", 12)
    monkeypatch.setattr(programs, "roomy_size", lambda config, rows: 32)
    monkeypatch.setattr(programs, "prefill_rows", lambda rows: 2)


def test_greedy_replies_match_float64_and_a_free_row_is_filled_at_once(steps):
    prompts, budgets = made_up(100)
    params = jax.device_get(MODEL.params)
    for prompt, budget, reply in zip(prompts, budgets, write(MODEL, prompts, budgets, **GREEDY), strict=True):
        logits = reference.logits(params, prompt + reply.tokens[:-1], MODEL.config)
        assert len(reply.tokens) == budget and reply.tokens == logits[-budget:, :257].argmax(-1).tolist()
    assert sum(steps.values()) <= sum(budgets) / 31 + max(budgets)  # four whole batches would take 4 * max(budgets)


@settings(max_examples=4)
@given(st.integers(0, 999))
def test_a_sample_depends_on_its_seed_and_number_alone(seed):
    prompts, budgets = made_up(36, seed)
    assert write(MODEL, prompts, budgets, seed=seed) == alone(MODEL, prompts, budgets, seed=seed)


def test_samples_share_a_prefill_and_prompts_their_start(monkeypatch):
    read, compiled = [], programs.compiled_prefill

    def watched(*key):
        def prefill(params, past, prompt, lengths, shared, edits):
            read.extend((lengths - shared)[lengths > 0].tolist())
            return compiled(*key)(params, past, prompt, lengths, shared, edits)

        return prefill

    monkeypatch.setattr(programs, "compiled_prefill", watched)
    replies = MODEL.generate([f"Be brief. {text}" for text in ("ab", "cd", "ef", "gh")] * 8, max_new_tokens=6)
    assert read == [12, 12, 2, 2] and len({tuple(reply.tokens) for reply in replies}) == 32


def test_new_weights_and_new_lengths_compile_nothing():
    MODEL.generate(["a", "b"] * 16, max_new_tokens=3)
    params = random_params(MODEL.config, seed=1)
    with tj.no_recompile():
        for length in (2, 19, 50):
            model = tj.Model(params, MODEL.config, MODEL.tokenizer)
            assert len(model.generate(["x" * length, "y"] * 20, max_new_tokens=length // 4 + 1, seed=length)) == 40


@slow
def test_a_batch_shrinks_and_its_cache_grows(resizing, steps):
    prompts, budgets = made_up(20)
    budgets[0] = 40
    replies = write(MODEL, prompts, budgets)
    assert {rows for rows, _ in steps} == {12, 8} and {slots for _, slots in steps} == {32, 64}
    assert replies == alone(MODEL, prompts, budgets)


@slow
@pytest.mark.parametrize(
    ("changes", "options"),
    [
        (dict(positions="rotary", num_layers=2, window=(5, 40)), {}),
        (dict(positions="rotary", num_layers=2, attention_part=(GatedDeltaNet(), tj.ATTENTION)), {}),
        (dict(positions="rotary", attention_part=LatentAttention()), {}),
        (dict(encoder_layers=1, start_token=0), {}),
        (dict(max_len=32), dict(slide=True)),
        ({}, dict(stop=list("abcdefgh"))),
        ({}, dict(repetition_penalty=3, no_repeat_ngram_size=1, first_tokens=[4], last_token=5, top_k=9)),
    ],
    ids=["rings", "states", "latents", "sources", "slide", "stop", "rules"],
)
def test_every_kind_of_row_can_move(resizing, changes, options):
    model = byte_model(**{"num_layers": 1, "tie_embeddings": False} | changes)
    prompts, budgets = made_up(24, longest=31)
    assert write(model, prompts, budgets, **options) == alone(model, prompts, budgets, **options)


@slow
@pytest.mark.parametrize("changes", [{}, dict(encoder_layers=1, start_token=0)], ids=["decoder", "sources"])
@pytest.mark.parametrize(
    "mesh", [tj.make_mesh, functools.partial(jax.make_mesh, axis_names=("data", "fsdp", "tensor"))]
)
def test_on_a_mesh(resizing, mesh, changes):
    model, (prompts, budgets) = byte_model(num_layers=1, **changes), made_up(16)
    mesh = mesh(2, 2, 2) if mesh is tj.make_mesh else mesh((2, 2, 2))
    sharded = tj.Model(
        jax.device_put(model.params, tj.param_shardings(model.config, mesh)), model.config, model.tokenizer
    )
    assert write(sharded, prompts, budgets) == write(model, prompts, budgets)


@slow
def test_a_target_may_fill_the_whole_context():
    model = byte_model(num_layers=1, encoder_layers=1, start_token=0, max_len=32, tie_embeddings=False)
    (reply,) = model.generate("abc", max_new_tokens=32, **GREEDY)
    logits = reference.logits(model.params, [0, *reply.tokens[:-1]], model.config, list(b"abc"))
    assert reply.tokens == logits.argmax(-1).tolist()


def test_a_long_prompt_does_not_make_many_short_ones_pay(monkeypatch):
    model = byte_model(num_layers=1, max_len=2048, positions="rotary")
    decoder = model.decoder(max_new_tokens=4)
    replies = plan_replies([[1] * 1500, *[[2]] * 70], decoder.options, model.config, slide=False)
    assert [(len(queue), rows) for queue, rows in decoder._queues(replies)] == [(70, 32), (1, 1)]


ONE_OF_TWO = """
import json, sys, jax
jax.config.update("jax_num_cpu_devices", 1)
address, number, folder, prompts = sys.argv[1:]
jax.distributed.initialize(
    address, 2, int(number), coordinator_bind_address=address, cluster_detection_method="deactivate"
)
import transformer as tj
replies = tj.load(folder, mesh=tj.make_mesh(fsdp=2)).generate(json.loads(prompts), max_new_tokens=5)
print(json.dumps([reply.tokens for reply in replies]))
"""


@slow
def test_two_processes_write_what_one_does(tmp_path):
    MODEL.save(tmp_path / "model")
    prompts, address = made_up(40)[0], f"127.0.0.1:{free_port()}"
    expected = [reply.tokens for reply in MODEL.generate(prompts, max_new_tokens=5)]

    def run(number):
        command = [sys.executable, "-c", ONE_OF_TWO, address, str(number), tmp_path / "model", json.dumps(prompts)]
        return subprocess.run(command, capture_output=True, text=True, timeout=300)

    with ThreadPoolExecutor(2) as pool:
        for done in pool.map(run, range(2)):
            assert done.returncode == 0, done.stderr
            assert json.loads(done.stdout.splitlines()[-1]) == expected
