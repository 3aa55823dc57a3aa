import dataclasses
import json
import os
import shutil
import signal

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import reference
from helpers import (
    FLAGS,
    SMALL,
    byte_model,
    close,
    losses,
    metrics,
    prose,
    random_params,
    random_tokens,
    recipe,
    same_bits,
)

import transformer as tj
from train import fit
from train.devices.layout import make_layout
from train.optimizer import make_optimizer, make_schedule
from train.recipe.sections import MeshSizes, Optimizer
from train.step import StepFunctions
from train.tasks.language import NextToken
from transformer.profiling import on_compile
from transformer.trees import flatten
from transformer.weights.spec import model_spec

ONE_DEVICE = tj.make_mesh(devices=jax.devices()[:1])


def stop_at(step):
    return lambda row: row["step"] == step and os.kill(os.getpid(), signal.SIGINT)


@pytest.mark.slow
def test_the_command_trains_saves_and_generates(cli, corpus, tmp_path):
    out = tmp_path / "run"
    printed = cli(
        "train",
        "--data",
        corpus,
        "--out",
        out,
        *FLAGS,
        "--steps",
        60,
        "--eval-every",
        20,
        "--checkpoint-every",
        10,
        "--keep-checkpoints",
        2,
        "--profile",
    )
    rows, model = metrics(out), tj.load(out)
    assert [row["step"] for row in rows] == [20, 40, 60] and rows[-1]["val_loss"] < 2 < np.log(model.config.vocab_size)
    assert "Sample:" in printed.out and f"generate {out}" in printed.err and "Attention: plain" in printed.err
    assert {"50", "60"} <= {p.name for p in (out / "checkpoints").iterdir()} <= {"20", "40", "50", "60"}
    assert list(out.glob("profile/**/*.xplane.pb"))

    ids = model.tokenizer.encode(corpus.read_text())
    held_out = ids[int(len(ids) * 0.9) :]
    scores = [
        reference.log_probs(model.params, held_out[i : i + 17], model.config) for i in range(0, len(held_out) - 1, 16)
    ]
    close(rows[-1]["val_loss"], -np.concatenate(scores).mean())

    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(out / "tensorboard")).Reload().Scalars("loss")
    assert [(event.step, event.value) for event in events] == [(row["step"], row["loss"]) for row in rows]

    moved = out.rename(tmp_path / "moved")
    expected = "The" + model.generate("The", max_new_tokens=9, temperature=0)[0].text + "\n"
    assert cli("generate", moved, "--prompt", "The", "--max-new-tokens", 9, "--temperature", 0).out == expected
    assert "Already finished" in cli("train", moved).err and metrics(moved) == rows


@pytest.mark.usefixtures("splits_tiny_steps")
def test_an_interrupted_run_resumes_bit_for_bit_and_compiles_its_step_once(tmp_path):
    (data := tmp_path / "short.txt").write_text(prose(25))  # an epoch is under 20 steps
    settings = recipe(data, steps=20, model={"dropout": 0.2}, eval_every=5, micro_batches=2, batch_size=4)
    handler, names = signal.getsignal(signal.SIGINT), []
    with on_compile(lambda name, _: names.append(name)):
        unbroken = fit(settings)
        part = fit(settings.replace(out=tmp_path / "run"), on_metrics=stop_at(6))
        resumed = fit(settings.replace(out=tmp_path / "run"))
    assert (part.step, part.interrupted, resumed.interrupted) == (7, signal.SIGINT, None)
    assert same_bits(resumed.model.params, unbroken.model.params) and same_bits(
        tj.load(tmp_path / "run").params, unbroken.model.params
    )
    assert losses(metrics(tmp_path / "run")) == losses(resumed.metrics) == losses(unbroken.metrics)
    assert sum("train_step" in name for name in names) == 3 and signal.getsignal(signal.SIGINT) is handler
    assert all(len(repr(x)) < 200 for x in (part, part.model, tj.forward(part.model.params, [[0]], part.model.config)))


@pytest.mark.slow
def test_an_interrupt_raised_in_a_callback_returns_the_run_so_far(corpus):
    def interrupt(row):
        raise KeyboardInterrupt

    run = fit(recipe(corpus), on_metrics=interrupt)
    assert (run.step, len(run.metrics), run.out) == (1, 1, None)


@pytest.mark.slow
def test_the_best_checkpoint_is_kept(tmp_path):
    for name, text in (("train", "ab" * 200), ("val", "aabb" * 20)):  # learning one unlearns the other
        (tmp_path / name).write_text(text)
    run = fit(
        recipe(
            tmp_path / "train",
            val_data=tmp_path / "val",
            out=tmp_path / "run",
            steps=30,
            eval_every=3,
            eval_batches=9,
            checkpoint_every=3,
            keep_checkpoints=1,
        )
    )
    best = min((row for row in run.metrics if "val_loss" in row), key=lambda row: row["val_loss"])["step"]
    assert best < 30 and sorted(int(p.name) for p in (run.out / "checkpoints").iterdir()) == [best, 30]
    assert same_bits(tj.load(run.out, step="best").params, tj.load(run.out, step=best).params)


@pytest.mark.slow
def test_an_encoder_beats_the_unigram_loss(corpus):
    model = dict(causal=False, positions="rotary", d_model=32, qk_norm=True)
    run = fit(recipe(corpus, model=model, steps=250, batch_size=16, log_every=250, optimizer={"name": "muon"}))
    shares = np.unique(list(corpus.read_text()), return_counts=True)[1] / len(corpus.read_text())
    assert run.val_loss < -0.7 * (shares * np.log(shares)).sum()


def test_micro_batches_with_0_3_and_61_targets_give_the_whole_gradient():
    config = SMALL.replace(num_layers=1)
    params, tokens, targets = random_params(config), random_tokens((6, 32)), random_tokens((3, 64), seed=1)
    targets = np.where(np.arange(64) < np.array([[0], [3], [61]]), targets, -1)
    batch = {"tokens": tokens, "targets": targets.reshape(6, 32)}
    micro = jax.tree.map(lambda x: x.reshape(3, 2, 32), batch)
    functions = StepFunctions(recipe(), config, ONE_DEVICE, NextToken(recipe()))
    accumulated = jax.jit(functions.gradient)(params, None, micro, jax.random.key(0))
    close(accumulated, jax.jit(jax.value_and_grad(tj.language_model_loss), static_argnums=2)(params, batch, config))


@pytest.mark.parametrize("name", ["adamw", "muon"])
def test_only_matrices_decay(name):
    params, settings = (random_params(SMALL), Optimizer(name=name, learning_rate=1.0, warmup_steps=0, weight_decay=0.5))
    optimizer = make_optimizer(settings, 10, model_spec(SMALL), ONE_DEVICE)
    updates, _ = jax.jit(lambda p: optimizer.update(jax.tree.map(jnp.zeros_like, p), optimizer.init(p), p))(params)
    for path, update in flatten(updates).items():
        decays = not path.endswith(("bias", "scale"))
        close(update, -0.5 * decays * np.asarray(flatten(params)[path]))
        assert flatten(tj.weight_decay_mask(SMALL))[path] == decays


def test_muon_treats_each_layer_alone_and_leaves_the_rest_to_adam():
    grads, settings = (
        random_params(SMALL),
        Optimizer(name="muon", learning_rate=1.0, warmup_steps=0, weight_decay=0, clip=0, beta1=0.95),
    )

    def first_update(optimizer, tree):
        return jax.jit(lambda g: optimizer.update(g, optimizer.init(g), g)[0])(tree)

    ours = first_update(make_optimizer(settings, 10, model_spec(SMALL), tj.make_mesh(devices=jax.devices()[:2])), grads)
    exported = first_update(
        optax.contrib.muon(1.0, consistent_rms=0.2, muon_weight_dimension_numbers=tj.muon_axes(SMALL)), grads
    )
    alone = first_update(optax.contrib.muon(1.0, consistent_rms=0.2), grads["blocks"]["mlp"]["up"]["kernel"][1])
    close([tree["blocks"]["mlp"]["up"]["kernel"][1] for tree in (ours, exported)], [alone, alone], 1e-4)
    for path, grad in flatten(grads).items():
        assert (flatten(tj.muon_axes(SMALL))[path] is not None) == path.endswith("kernel")
        if not path.endswith("kernel"):
            close(flatten(ours)[path], -np.sign(grad), 1e-3)


def test_schedules():
    cosine = make_schedule(Optimizer(learning_rate=1.0, warmup_steps=10), 110)
    assert [float(cosine(n)) for n in (0, 10, 60, 110)] == pytest.approx([1 / 11, 1, 0.55, 0.1], abs=1e-6)
    wsd = make_schedule(Optimizer(learning_rate=1.0, warmup_steps=10, schedule="wsd", final_fraction=0), 100)
    assert [float(wsd(n)) for n in (10, 80, 90, 100)] == pytest.approx([1, 1, 0.5, 0], abs=1e-6)
    assert float(make_schedule(Optimizer(learning_rate=1.0), 1)(0)) == 1


@pytest.mark.parametrize(("cores", "batch", "used"), [(2, 7, 2), (8, 12, 6), (3, 16, 3), (8, 1, 1), (5, 13, 5)])
def test_any_batch_size_spreads_over_any_number_of_cores(cores, batch, used, monkeypatch):
    assert (
        make_layout(MeshSizes(), batch, 1, SMALL, jax.devices()[:cores]).mesh.size == 1
    )  # so small a step stays whole
    monkeypatch.setattr("train.devices.layout.BRIEF_STEP", 0)
    layout = make_layout(MeshSizes(), batch, 1, SMALL, jax.devices()[:cores])
    assert layout.mesh.size == used and layout.rows[layout.rows >= 0].tolist() == list(range(batch))


@pytest.mark.slow
def test_own_loss_optimizer_and_batches_without_a_corpus():
    def batches(step):
        x = np.random.default_rng(step).normal(size=(3, 5, 16)).astype(np.float32)
        return x, x[:, :, 0] > 0

    def loss(params, batch, config, key):
        hidden = tj.forward(params, None, config, embeddings=batch[0], dropout_key=key).hidden
        return optax.sigmoid_binary_cross_entropy(3 * hidden[..., 1], batch[1]).mean()

    seen = []
    run = fit(recipe(steps=80), loss=loss, optimizer=optax.adam(1e-2), batches=batches, on_metrics=seen.append)
    assert seen == run.metrics and np.mean([row["loss"] for row in seen[-10:]]) < 0.5 * seen[0]["loss"]


def _poisoned(bad_steps, **changes):
    def loss(params, batch, config, key):
        return tj.language_model_loss(params, batch, config, key) * batch["factor"].mean()

    def batches(step):
        return {
            "tokens": random_tokens((1, 8)),
            "targets": random_tokens((1, 8)),
            "factor": np.float32([np.nan if step in bad_steps else 1]),
        }

    return fit(recipe(model={"vocab_size": 19}, **changes), loss=loss, batches=batches, optimizer=optax.adam(1e-2))


def test_a_step_that_is_not_finite_is_skipped_and_counted():
    run = _poisoned({2, 3}, steps=6)
    assert [row["loss"] is None for row in run.metrics] == [False, False, True, True, False, False]
    assert run.metrics[-1]["skipped_steps"] == 2 and same_bits(run.model.params, _poisoned((), steps=4).model.params)


@pytest.mark.slow
def test_a_run_that_diverges_stops_and_saves_no_broken_state(corpus, tmp_path):
    with pytest.raises(tj.UserError, match="10 steps in a row.*step 14.*learning-rate"):
        _poisoned(range(4, 99), steps=50)
    with pytest.raises(tj.UserError, match="steps in a row"):  # the first update is finite, and ruinous
        fit(recipe(corpus, out=tmp_path, steps=50, checkpoint_every=1, eval_every=2), optimizer=optax.sgd(1e30))
    assert not list((tmp_path / "checkpoints").iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("rank", [pytest.param(0, marks=pytest.mark.slow), 2])
def test_fine_tuning_on_completions(rank, tmp_path):
    base, data = byte_model(num_layers=1), tmp_path / "pairs.jsonl"
    base.save(tmp_path / "base")
    pairs = [{"prompt": f"q{n}:", "completion": "yes" * (1 + n % 2)} for n in range(40)]
    data.write_text("\n".join(map(json.dumps, pairs)))
    held_out = [pair | {"prompt": pair["prompt"].replace("q", "r")} for pair in pairs]
    (val := tmp_path / "val.jsonl").write_text("\n".join(map(json.dumps, held_out)))
    settings = recipe(data, val_data=val, init=tmp_path / "base", lora_rank=rank, out=tmp_path / "run", steps=12)
    settings = dataclasses.replace(settings, model=tj.Config(max_len=32))
    fit(settings, on_metrics=stop_at(3))
    run = fit(settings)
    assert same_bits(run.model.params, fit(settings.replace(out=None)).model.params)
    tuned = tj.load(run.out)

    def loss(model):
        rows = [([*(p["prompt"] + p["completion"]).encode(), 256], len(p["completion"]) + 1) for p in held_out]
        return -np.concatenate([reference.log_probs(model.params, ids, model.config)[-n:] for ids, n in rows]).mean()

    close(run.val_loss, loss(tuned))
    assert run.val_loss < loss(base) and tuned.config.max_len == 64
    assert same_bits(tuned.params["embed"], base.params["embed"]) == bool(rank)


@pytest.mark.slow
def test_a_different_run_is_refused_with_the_difference_and_a_longer_one_is_not(cli, corpus, tmp_path):
    out = tmp_path / "run"
    fit(recipe(corpus, out=out))
    before = {path: path.read_bytes() for path in out.rglob("*") if path.is_file()}
    (other := tmp_path / "other.txt").write_text(corpus.read_text() + "us!")
    for words, message in [
        (["--model.num-layers", 2], "model.num_layers: was 1, now 2"),
        (["--data", other], "data: was"),
        (["--seed", 1], "seed: was 0, now 1"),
        (["--steps", 3], "already at step 6"),
    ]:
        assert message in cli("train", out, *words, status=2).err
    assert before == {path: path.read_bytes() for path in out.rglob("*") if path.is_file()}
    assert "8-step schedule" in cli("train", out, "--steps", 8, "--model.scan", "--model.remat", "full").err
    assert [row["step"] for row in metrics(out)] == [*range(1, 9)]


@pytest.mark.slow
def test_compare_groups_seeds(cli, corpus, tmp_path):
    runs = [
        fit(recipe(corpus, out=tmp_path / f"run{n}", seed=seed, steps=steps))
        for n, (seed, steps) in enumerate([(0, 6), (1, 6), (0, 2)])
    ]
    folders, finals = [run.out for run in runs], [run.val_loss for run in runs]
    first, second = json.loads(cli("compare", *folders, "--json", "--plot", tmp_path / "curves.png").out)
    assert "already exists" in cli("compare", *folders, "--plot", tmp_path / "curves.png", status=2).err
    assert (first["seeds"], first["settings"], second["settings"]) == ([0, 1], {"steps": 6}, {"steps": 2})
    assert (first["val_loss"], first["val_loss_std"]) == pytest.approx(
        (np.mean(finals[:2]), np.std(finals[:2], ddof=1))
    )
    assert (
        f"{first['val_loss']:.4f} ±" in cli("compare", *folders).out
        and (tmp_path / "curves.png").read_bytes()[1:4] == b"PNG"
    )
    record = json.loads((folders[2] / "run.json").read_text())
    record["identity"] |= {"tokenizer": "hash 0123456789abcdef", "model.d_model": 512, "optimizer.learning_rate": 0.5}
    (folders[2] / "run.json").write_text(json.dumps(record))
    printed = cli("compare", *folders)
    assert "differ in tokenizer, so their losses are not comparable" in printed.err
    assert printed.out.splitlines()[1].split()[:4] == ["d_model", "learning_rate", "steps", "tokenizer"]
    assert "char (2)" in printed.out and "hash" not in printed.out
    shutil.copytree(folders[0], tmp_path / "copy")
    printed = cli("compare", *folders, tmp_path / "copy", "--json")
    assert "repeats the seed 0" in printed.err and json.loads(printed.out)[0]["val_loss"] == first["val_loss"]
