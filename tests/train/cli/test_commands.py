import json
import math
import os
import subprocess

import jax
import numpy as np
import pytest
import reference
from helpers import FLAGS, byte_model, close, command, prose, python

import transformer as tj
from train.bench.harness import agree, started, summary


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    byte_model().save(path := tmp_path_factory.mktemp("saved"))
    return path


def test_help_and_imports_stay_light():
    heavy = "print(sorted({'jax', 'flax', 'optax', 'orbax', 'torch', 'train'} & set(sys.modules)))"
    shown = python(
        f"import sys, contextlib, train.cli\nwith contextlib.suppress(SystemExit): train.cli.main(['--help'])\n{heavy}"
    )
    assert "generate" in shown and shown.endswith("['train']")
    everything = "import sys, jax; before = dict(jax.config.values); from transformer import *"
    untouched = "assert all(jax.config.values[k] == v for k, v in before.items())"
    untouched += "; assert not jax._src.xla_bridge.backends_are_initialized()"
    assert python(f"{everything}; {untouched}; {heavy}") == "['jax']"


@pytest.mark.slow
def test_use_all_cores_warns_when_it_is_too_late():
    code = """
import os, warnings
del os.environ["JAX_NUM_CPU_DEVICES"]
import jax, transformer.runtime as runtime
runtime.usable_cores = lambda: 3
if LATE: jax.devices()
with warnings.catch_warnings(record=True) as caught: runtime.use_all_cores()
print(len(jax.devices()), len(caught))
"""
    assert [python(f"LATE = {late}" + code) for late in (False, True)] == ["3 0", "1 1"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--data missing.txt", "missing.txt does not exist"),
        ("--data empty.txt", "empty.txt is empty"),
        ("--data short.txt", "one window needs 17"),
        ("--model.num-heads 3", "not divisible"),
        ("--stpes 3", "Did you mean '--steps'"),
        ("--learning-rate 3", "Did you mean '--optimizer.learning-rate'"),
        ("--lr 3", "Did you mean '--optimizer.learning-rate'"),
        ("text.txt", "use --data text.txt"),
        ("--steps many", "whole number"),
        ("tinny", "Did you mean 'tiny'"),
        ("typo.toml", "Unknown recipe key 'model.layers'"),
        ("--data text.txt --out .", "not a run directory"),
        ("--model.causal false --objective next-token", "bidirectional"),
        ("--data text.txt --tokenizer ./bep", "--tokenizer takes"),
        ("--lora-rank 4", "--init"),
    ],
)
def test_a_mistake_gives_one_message_and_writes_nothing(cli, tmp_path, monkeypatch, words, message):
    monkeypatch.chdir(tmp_path)
    contents = {"empty.txt": "", "short.txt": "too short", "text.txt": prose(9), "typo.toml": "[model]\nlayers = 2"}
    for name, text in contents.items():
        (tmp_path / name).write_text(text)
    printed = cli("train", *FLAGS, *words.split(), status=2)
    assert message in printed.err and not printed.out and {path.name for path in tmp_path.iterdir()} == contents.keys()


@pytest.mark.parametrize(("window", "stride"), [(16, 5), (64, 64)])
def test_eval_scores_each_token_once(cli, saved, tmp_path, window, stride):
    (data := tmp_path / "a.txt").write_text(text := prose(2) + "é")
    ids, model, scores = list(text.encode()), byte_model(), {}
    for start in range(0, len(ids) - 1, stride):
        scores = (
            dict(enumerate(reference.log_probs(model.params, ids[start : start + window + 1], model.config), start))
            | scores
        )
    loss = -np.mean(list(scores.values()))
    result = json.loads(
        cli(
            "eval",
            saved,
            "--data",
            data,
            "--window",
            window,
            "--stride",
            stride,
            "--json",
            *["--mesh.fsdp", 2] * (stride == 5),
        ).out
    )
    assert result["tokens"] == len(ids) - 1
    assert [result[key] for key in ("loss", "perplexity", "bits_per_byte")] == pytest.approx(
        [loss, math.exp(loss), loss / math.log(2)], rel=1e-4
    )


@pytest.mark.slow
def test_last_word_embed_export_generate_and_trace(cli, saved, tmp_path):
    model, texts = byte_model(), ["the cat sat", "on a mat"]
    (data := tmp_path / "a.csv").write_text("text\n" + "\n".join(texts))
    loss = -np.mean([reference.log_probs(model.params, list(text.encode()), model.config)[-4:].sum() for text in texts])
    close(json.loads(cli("eval", saved, "--data", data, "--last-word", "--json").out)["loss"], loss)
    assert "opens it as GPT2LMHeadModel" in cli("export", saved, "--out", tmp_path / "hf").err
    cli("embed", tmp_path / "hf", "--data", data, "--out", tmp_path / "v.npy")
    close(np.load(tmp_path / "v.npy"), model.embed(texts))
    assert "already exists" in cli("embed", saved, "--data", data, "--out", tmp_path / "v.npy", status=2).err
    lines = cli("generate", saved, "--prompt", "a", "--prompt", "b", "--max-new-tokens", 3, "--json").out.splitlines()
    assert [json.loads(line)["tokens"] for line in lines] == [
        reply.tokens for reply in model.generate(["a", "b"], max_new_tokens=3)
    ]
    assert (
        "Layer 1, head 2" in cli("trace", saved, "a cat", "--layer", -1, "--head", 2, "--html", tmp_path / "t.html").out
    )
    assert "already exists" in cli("trace", saved, "a", "--html", data, status=2).err and data.read_text()[:4] == "text"
    assert "already exists" in cli("trace", saved, "a", "--html", tmp_path / "t.html", status=2).err
    assert "no head 9" in cli("trace", saved, "a cat", "--head", 9, status=2).err


@pytest.mark.slow
def test_chat_wraps_the_prompt_and_prints_only_the_reply(cli, tmp_path):
    model = byte_model(tie_embeddings=False)
    model.tokenizer.settings["chat_template"] = "{% for m in messages %}{{ m.role }}: {{ m.content }}{% endfor %}>"
    model.save(tmp_path)
    (reply,) = model.generate("user: hi>", max_new_tokens=9, temperature=0)
    words = ["--chat", "--prompt", "hi", "--max-new-tokens", 9, "--temperature", 0]
    assert reply.text and cli("generate", tmp_path, *words).out == reply.text + "\n"


@pytest.mark.slow
def test_an_encoder_is_fine_tuned_and_scored(cli, corpus, tmp_path):
    byte_model(causal=False, head="mlm", vocab_size=258, num_layers=1).save(base := tmp_path / "base")
    settings = ["--steps", 30, "--optimizer.learning-rate", 1e-2, "--optimizer.warmup-steps", 2, "--cpu-devices", 8]
    cli("train", "--init", base, "--data", corpus, "--out", tmp_path / "run", *settings)
    before, after = (json.loads(cli("eval", x, "--data", corpus, "--json").out) for x in (base, tmp_path / "run"))
    assert after["loss"] < 0.7 * before["loss"] and not tj.load(tmp_path / "run").config.causal


@pytest.mark.slow
def test_a_run_on_a_fused_kernel_ends_with_a_sample(cli, tmp_path):
    (data := tmp_path / "text.txt").write_text("The cat sat. " * 400)
    fused = ["--model.max-len", 128, "--model.attention", "splash", "--steps", 1, "--val-fraction", 0]
    assert "Sample:" in cli("train", "--data", data, "--out", tmp_path / "run", *FLAGS, *fused).out


@pytest.mark.slow
def test_a_run_on_pairs_ends_with_one_answer_to_a_real_prompt(cli, tmp_path):
    (data := tmp_path / "pairs.jsonl").write_text('{"prompt": "2+2=", "completion": "4"}\n' * 60)
    printed = cli(
        "train", "--data", data, "--out", tmp_path / "run", *FLAGS, "--steps", 40, "--optimizer.name", "adamw"
    )
    assert "Sample:\n2+2=4\n" in printed.out and "--prompt 2+2= " in printed.err


@pytest.mark.slow
def test_a_narrow_locale_still_gets_the_result(saved):
    words = command("generate", saved, "--prompt", "é", "--max-new-tokens", 1)
    done = subprocess.run(words, capture_output=True, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert done.returncode == 0 and done.stdout.startswith(rb"\xe9"), done.stderr


def test_benchmark_reports_each_stage_and_restores_the_cache():
    before = jax.config.jax_compilation_cache_dir
    timings = tj.benchmark(lambda x: (x @ x).sum(), np.ones((64, 64), np.float32), repeats=2)
    assert timings.peak_bytes >= 64 * 64 * 4 and jax.config.jax_compilation_cache_dir == before
    known = tj.Timings(trace=1, lower=1, compile=8, cached_compile=1, step=1, eager=3, peak_bytes=0)
    assert (known.speedup, known.break_even) == (3, 5)
    assert summary([1, 2, 3, 4, 5]) == {"median_ms": 3000, "spread": 2 / 3}


def test_no_recompile_names_the_function():
    @jax.jit
    def my_function(x):
        return x + 1

    my_function(np.ones(2))
    with pytest.raises(tj.RecompileError, match="my_function"), tj.no_recompile():
        my_function(np.zeros(2))
        my_function(np.ones(3))
    assert my_function(np.ones(4)).sum() == 8


@pytest.mark.slow
def test_bench_runs_the_real_code_paths(cli, saved, tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "2")
    byte_model(max_len=128).save(tmp_path / "model")
    for words, field in [
        (["compile", saved, "--depths", 3, "--lengths", 16], "compile_seconds"),
        (["compile", "shakespeare-fast", "--depths", "--lengths"], "warm_start_seconds"),
        (["train", "--rounds", 2], "share_of_limit"),
        (["decode", tmp_path / "model", "--batch-size", 2, "--rounds", 2], "share_of_limit"),
    ]:
        (tmp_path / "plot.svg").unlink(missing_ok=True)
        report = json.loads(cli("bench", *words, "--json", "--plot", tmp_path / "plot.svg").out)
        assert report["versions"]["jax"] == jax.__version__ and all(field in row for row in report["results"])


@pytest.mark.slow
def test_a_peer_that_computes_something_else_is_refused(tmp_path):
    for n, activation in enumerate(["gelu", "relu"]):
        byte_model(max_len=128, activation=activation, tie_embeddings=False).save(tmp_path / str(n))
    shared = {"batch": 1, "folder": str(tmp_path), "parts": []}
    contenders = {str(n): ("ours:decode", shared | {"name": str(tmp_path / str(n))}) for n in range(2)}
    with pytest.raises(tj.UserError, match="does not compute"), started(contenders, 0):
        pass


@pytest.mark.filterwarnings("error")
def test_an_infinite_tolerance_still_asks_for_the_shape_and_for_numbers():
    assert agree([[1, 2]], [[9, 50_000]], math.inf)
    assert not agree([[1, 2]], [[1, 2, 3]], math.inf)
    assert not agree([1.0], [math.nan], math.inf)
    assert agree([1.0], [1.05], 0.1) and not agree([1.0], [0.8], 0.1)
