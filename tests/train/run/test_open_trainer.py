"""What a caller can add to a run: frozen weights, callbacks, an EMA, learning-rate multipliers and branches."""

import shutil

import jax
import numpy as np
import optax
import pytest
from helpers import FLAGS, byte_model, close, losses, metrics, recipe, same_bits

import transformer as tj
from train import Recipe, fit
from train.optimizer import multipliers_of
from train.recipe.file import to_toml
from transformer.trees import flatten
from transformer.weights.spec import model_spec


def stop_at(step):
    return lambda state: state.stop() if state.step == step else None


def test_multipliers_match_whole_parts_of_a_name_and_the_last_wins(tmp_path):
    spec = model_spec(byte_model().config)
    found = flatten(multipliers_of(spec, {"attn": 2, "q": 3, "blocks/*/bias": 0}))
    names = ("attn/k/kernel", "attn/q/kernel", "attn/q/bias", "attn_norm/scale")
    assert [found[f"blocks/{name}"] for name in names] == [2, 3, 0, 1]
    with pytest.raises(tj.UserError, match=r"'embd', which matches no weight.*embed"):
        multipliers_of(spec, {"embd": 2})
    with pytest.raises(tj.UserError, match="a factor of 0 or more"):
        Recipe(optimizer={"multipliers": "embed"})

    (tmp_path / "a.toml").write_text('[optimizer.multipliers]\nembed = 0.5\n"blocks/*/bias" = 0\n')
    (tmp_path / "b.toml").write_text(to_toml(typed := Recipe.load(tmp_path / "a.toml")))
    assert (
        typed
        == Recipe.load(tmp_path / "b.toml")
        == Recipe(optimizer={"multipliers": {"embed": 0.5, "blocks/*/bias": 0}})
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["adamw", "muon"])
def test_a_multiplier_scales_a_weights_step_with_its_decay(corpus, name):
    one = recipe(corpus, steps=1, optimizer={"name": name, "clip": 0, "warmup_steps": 0})
    changes = ({"learning_rate": 0}, {}, {"multipliers": {"embed": 0, "mlp": 0.25}})
    first, usual, scaled = (flatten(fit(one.replace(optimizer=each)).model.params) for each in changes)
    for path in first:
        factor = 0 if path.startswith("embed/") else 0.25 if "/mlp/" in path else 1
        close(scaled[path] - first[path], factor * (usual[path] - first[path]), 1e-6)


@pytest.mark.slow
def test_callbacks_see_each_step_and_the_ema_is_optaxs(corpus, tmp_path, cli):
    seen, out = [], tmp_path / "run"

    def watch(state):
        seen.append(state.params)
        return {"size": optax.tree.norm(state.params)} if state.step == 2 else None

    settings = recipe(corpus, ema_decay=0.7, log_every=3)
    run = fit(settings, callbacks=[watch])
    assert [row["step"] for row in run.metrics] == [2, 3, 6] and same_bits(seen[-1], run.model.params)
    close(run.metrics[0]["size"], optax.tree.norm(seen[1]))
    average = optax.ema(0.7)
    state = average.init(seen[0])
    for weights in seen:
        expected, state = average.update(weights, state)
    close(run.ema.params, expected, 1e-6)
    assert {int(count) for _, count in optax.tree.get_all_with_path(run.optimizer_state, "count")} == {6}

    stopped = fit(settings.replace(out=out), callbacks=[stop_at(4)])
    assert (stopped.step, stopped.interrupted) == (4, None)
    assert same_bits(fit(settings.replace(out=out)).ema.params, run.ema.params)
    assert same_bits(tj.load(out, ema=True).params, run.ema.params)
    cli("export", out, "--ema", "--format", "orbax", "--out", tmp_path / "exported")
    assert same_bits(tj.load(tmp_path / "exported").params, run.ema.params)
    with pytest.raises(tj.UserError, match="holds no EMA"):
        tj.load(tmp_path / "exported", ema=True)
    still = recipe(corpus, init=tmp_path / "exported", steps=1, optimizer={"learning_rate": 0, "warmup_steps": 0})
    close(run.val_metrics["ema_loss"], fit(still).val_loss)


@pytest.mark.slow
def test_the_ema_of_adapters_loads_merged(corpus, tmp_path):
    byte_model(**recipe().model.__dict__ | {"vocab_size": 257}).save(tmp_path / "base")
    run = fit(recipe(corpus, init=tmp_path / "base", lora_rank=2, ema_decay=0.5, out=tmp_path / "run"))
    close(tj.load(tmp_path / "run", ema=True).params, run.ema.params, 1e-6)
    close(tj.load(tmp_path / "run").params, run.model.params, 1e-6)
    assert not same_bits(run.ema.params, run.model.params)


@pytest.mark.slow
@pytest.mark.parametrize("step", [2, 6])
def test_a_failing_callback_loses_no_step(corpus, tmp_path, step):
    with pytest.raises(ZeroDivisionError):
        fit(recipe(corpus, out=tmp_path), callbacks=[lambda state: {"x": 1 / (state.step - step)}])
    assert (tmp_path / f"checkpoints/{step}").exists()
    resumed, unbroken = fit(recipe(corpus, out=tmp_path)), fit(recipe(corpus))
    assert same_bits(resumed.model.params, unbroken.model.params) and losses(resumed.metrics) == losses(
        unbroken.metrics
    )
    assert same_bits(tj.load(tmp_path, step="best").params, unbroken.model.params)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*no effect")
def test_frozen_weights_are_arguments_that_never_train(corpus, tmp_path):
    target = np.random.default_rng(0).normal(size=(64, 16)).astype(np.float32)

    def loss(params, batch, config, key):
        assert isinstance(params["goal"]["rows"], jax.core.Tracer)
        return ((params["embed"]["positions"] - params["goal"]["rows"][:16]) ** 2).mean()

    settings = recipe(corpus, out=tmp_path, mesh={"fsdp": 2}, batch_size=8)
    run = fit(settings, loss=loss, frozen={"goal": {"rows": target}}, callbacks=[stop_at(3)])
    close(run.metrics[0]["loss"], (target[:16] ** 2).mean(), 0.02)
    with pytest.raises(tj.UserError, match="frozen: these are other weights"):
        fit(settings, loss=loss, frozen={"goal": {"rows": target + 1}})
    run = fit(settings, loss=loss, frozen={"goal": {"rows": target}})
    assert run.metrics[-1]["loss"] < run.metrics[0]["loss"] and "goal" not in run.model.params
    with pytest.raises(tj.UserError, match="Pass frozen= again"):
        fit(settings, loss=loss)
    with pytest.raises(tj.UserError, match=r"own loss.*Pass it again"):
        fit(settings.replace(branch=tmp_path, out=None, steps=9))
    with pytest.raises(tj.UserError, match="another name"):
        fit(recipe(corpus), loss=loss, frozen=run.model.params)


@pytest.mark.slow
def test_a_branch_is_the_run_that_had_its_schedule_all_along(corpus, tmp_path, cli):
    parent, child = tmp_path / "parent", tmp_path / "child"
    common = [*FLAGS, "--data", corpus, "--log-every", 1, "--optimizer.schedule", "wsd", "--optimizer.warmup-steps", 2]
    cli("train", *common, "--steps", 12, "--checkpoint-every", 4, "--out", parent)
    cooled = ["--steps", 8, "--optimizer.decay-fraction", 0.5]
    cli("train", *common, *cooled, "--out", tmp_path / "whole")
    branch = ["train", "--branch", parent, "--branch-step", 4, *cooled]
    assert "Name a new folder" in cli(*branch, status=2).err
    assert "model.d_model" in cli(*branch, "--model.d-model", 32, "--out", child, status=2).err
    assert "Set --steps above" in cli("train", "--branch", parent, "--out", child, status=2).err
    assert "validation data too" in cli(*branch, "--val-data", corpus, "--out", child, status=2).err
    assert "not this branch" in cli(*branch, "--out", tmp_path / "whole", status=2).err
    cli(*branch, "--out", child, "--ema-decay", 0.5)
    assert "Already finished" in cli(*branch, "--out", child, "--ema-decay", 0.5).err
    assert losses(metrics(child)) == losses(metrics(tmp_path / "whole"))[4:]
    assert same_bits(tj.load(child).params, tj.load(tmp_path / "whole").params)

    (tmp_path / "new.txt").write_text("".join(f"The cat sat{' on' * (n % 7)}. " for n in range(300)))
    other = fit(Recipe.load(parent, branch=parent, steps=13), data=tmp_path / "new.txt")
    assert other.model.tokenizer.definition == tj.load(parent).tokenizer.definition
    shutil.rmtree(parent)
    cli("train", child, "--steps", 9)
    assert metrics(child)[-1]["step"] == 9
