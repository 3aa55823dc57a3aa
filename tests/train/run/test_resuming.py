"""What makes a stored run the same run, and what it needs in order to go on."""

import json
import os
import shutil
import signal
from pathlib import Path

import pytest
from helpers import byte_model, losses, random_params, recipe, same_bits

import transformer as tj
from train import Recipe, fit


def edit_record(run, change):
    record = json.loads((run / "run.json").read_text())
    change(record)
    (run / "run.json").write_text(json.dumps(record))


@pytest.mark.slow
def test_a_setting_that_is_newer_than_a_run_had_its_default_there(cli, corpus, tmp_path):
    old, new = (fit(recipe(corpus, out=tmp_path / str(seed), seed=seed, steps=2)).out for seed in (0, 1))

    def forget(record):
        del record["identity"]["model.norm_eps"], record["identity"]["optimizer.clip"]
        del record["execution"]["model.remat"]

    edit_record(old, forget)
    (group,) = json.loads(cli("compare", old, new, "--json").out)
    assert group["seeds"] == [0, 1]
    assert "optimizer.clip: was 1.0, now 2.0" in cli("train", old, "--optimizer.clip", 2, status=2).err
    assert fit(recipe(corpus, out=old, steps=2)).step == 2


@pytest.mark.slow
def test_dropping_an_idle_setting_leaves_the_run_the_same(corpus, tmp_path):
    with pytest.warns(UserWarning, match="lora_alpha has no effect"):
        fit(recipe(corpus, out=tmp_path, steps=2, lora_alpha=32))
    assert fit(recipe(corpus, out=tmp_path, steps=2)).step == 2


def save_base(path, seed=0, format="orbax", **changes):
    model = byte_model(**{"num_layers": 1} | changes)
    tj.Model(random_params(model.config, seed), model.config, model.tokenizer).save(path, format=format)
    return path


def fine_tune(corpus, base, **changes):
    return Recipe(data=corpus, init=base, steps=4, batch_size=2, log_every=1, model={"max_len": 16}, **changes)


def stop_early(row):
    if row["step"] == 1:
        os.kill(os.getpid(), signal.SIGINT)


@pytest.mark.slow
@pytest.mark.parametrize(("rank", "format"), [(0, "hf"), (2, "orbax")])
def test_a_fine_tune_resumes_whatever_became_of_its_init(corpus, tmp_path, rank, format):
    base = save_base(tmp_path / "base", format=format)
    settings = fine_tune(corpus, base, lora_rank=rank)
    unbroken = fit(settings)
    assert fit(settings.replace(out=tmp_path / "stopped"), on_metrics=stop_early).step == 2

    def resumes(name, init):
        run = fit(settings.replace(out=shutil.copytree(tmp_path / "stopped", tmp_path / name), init=init))
        return same_bits(run.model.params, unbroken.model.params) and losses(run.metrics) == losses(unbroken.metrics)

    moved = base.rename(tmp_path / "moved")
    assert resumes("gone", base) and resumes("found", moved)
    with pytest.raises(tj.UserError, match="init: was"):
        resumes("another", save_base(tmp_path / "other", seed=1, format=format))
    save_base(base, num_layers=2, format=format)
    with pytest.warns(UserWarning, match="has changed since this run began"):
        assert resumes("changed", base)

    for file in (tmp_path / "stopped/checkpoints").glob("*/*/*.ocdbt"):
        file.write_bytes(b"damaged")
    with pytest.raises(tj.UserError, match="no longer the model"):
        resumes("lost", base)
    assert resumes("again", moved)


@pytest.mark.slow
def test_a_version_1_fine_tune_resumes_without_its_init_and_without_a_notice(cli, tmp_path, monkeypatch):
    shutil.unpack_archive(Path(__file__).parents[2] / "frozen/version-1.tar.gz", tmp_path)
    monkeypatch.chdir(tmp_path)
    shutil.copy("lora-run/recipe.toml", "copy.toml")
    assert "note:" not in cli("plan", "copy.toml", "--steps", 4).err + cli("plan", "lora-run", "--init", "run").err
    Path("model").rename("moved")
    printed = cli("train", "lora-run", "--steps", 4).err
    assert "Resuming from step 3" in printed and "note:" not in printed
    assert "does not read the weights of moved" in cli("train", "lora-run", "--init", "moved").err
    assert "remove the setting" in cli("train", "lora-run", "--init", "moved", "--model.num-layers", 4, status=2).err
