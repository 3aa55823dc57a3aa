"""A LoRA run stores its frozen weights once, and never pairs its adapters with others."""

import errno
import os
import shutil

import jax
import numpy as np
import pytest
from folders import read_json
from helpers import byte_model, close, losses, random_params, recipe, same_bits

import transformer as tj
from train import Recipe, fit
from transformer.storage import checkpoint, frozen


def test_a_fingerprint_sees_one_bit_and_any_order_but_no_mesh():
    model = byte_model()
    mesh = tj.make_mesh(2, 2, 2)
    spread = jax.device_put(model.params["blocks"]["mlp"], tj.param_shardings(model.config, mesh)["blocks"]["mlp"])
    assert frozen.fingerprint({"w": spread["up"]["kernel"]}) == frozen.fingerprint(
        {"w": np.asarray(spread["up"]["kernel"])}
    )
    weight = np.asarray(spread["up"]["kernel"])
    nudged = weight.copy()
    nudged[1, 2, 3] = np.nextafter(nudged[1, 2, 3], 9)
    others = [weight, nudged, -weight, weight[::-1], weight[:, ::-1], weight[:, :, ::-1]]
    assert len({frozen.fingerprint({"w": other}) for other in others}) == len(others)


def tuning(corpus, folder, **changes):
    usual = recipe(corpus)
    settings = Recipe(data=corpus, init=folder / "base", out=folder / "run", lora_rank=2, optimizer=usual.optimizer)
    settings = settings.replace(steps=4, batch_size=2, log_every=1, checkpoint_every=1, model={"max_len": 16})
    return settings.replace(val_fraction=0, **changes)


def stop(row):
    if row["step"] == 2:
        raise KeyboardInterrupt


@pytest.fixture(scope="module")
def runs(corpus, tmp_path_factory):
    """A run that stopped half-way, and the same one unbroken."""
    folder = tmp_path_factory.mktemp("lora")
    byte_model(num_layers=1).save(folder / "base", format="hf")
    fit(tuning(corpus, folder), on_metrics=stop)
    return folder, fit(tuning(corpus, folder, out=None, checkpoint_every=500))


@pytest.fixture
def copy(runs, tmp_path):
    shutil.copytree(runs[0], tmp_path, dirs_exist_ok=True)
    return tmp_path


def largest(folder):
    return max((path for path in folder.rglob("*") if path.is_file()), key=os.path.getsize)


pytestmark = pytest.mark.filterwarnings("ignore:.*has no effect")


@pytest.mark.slow
def test_a_copied_run_loads_and_resumes_with_its_base_gone(runs, copy, corpus):
    shutil.rmtree(copy / "base")
    written = largest(copy / "run/frozen").stat().st_mtime_ns
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("train.base_model.open_model", None)
        run = fit(tuning(corpus, copy, init=runs[0] / "base"))
    assert same_bits(run.model.params, runs[1].model.params) and losses(run.metrics) == losses(runs[1].metrics)
    close(tj.load(copy / "run").params, run.model.params, 1e-6)
    assert not list(copy.glob("run/checkpoints/*/params"))
    assert largest(copy / "run/frozen").stat().st_mtime_ns == written


@pytest.mark.slow
def test_a_checkpoint_needs_its_own_frozen_weights(copy):
    (copy / "link").symlink_to(copy / "run/checkpoints/2")
    assert same_bits(tj.load(copy / "link").params, tj.load(copy / "run").params)
    shutil.copytree(copy / "run/checkpoints/2", copy / "alone")
    with pytest.raises(tj.UserError, match=r"only LoRA adapters.*transformer export"):
        tj.load(copy / "alone")
    with pytest.raises(tj.UserError, match="no model by itself"):
        tj.load(copy / "run/frozen")

    os.truncate(largest(copy / "run/frozen"), 10)
    with pytest.raises(tj.UserError, match="are damaged"):
        tj.load(copy / "run")
    shutil.rmtree(copy / "run/frozen")
    with pytest.raises(tj.UserError, match="are missing"):
        tj.load(copy / "run")
    other = random_params(byte_model(num_layers=1).config, seed=1)
    frozen.save(copy / "run/frozen", other, frozen.fingerprint(other))
    with pytest.raises(tj.UserError, match="are another run's"):
        tj.load(copy / "run")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*has changed since")
def test_lost_weights_are_written_again_only_from_the_same_model(runs, copy, corpus, capsys):
    settings = tuning(corpus, copy)
    fit(settings.replace(steps=2))  # which learns where the base now is
    os.truncate(largest(copy / "run/frozen"), 10)
    (copy / "base").rename(copy / "kept")
    with pytest.raises(tj.UserError, match=r"are damaged.*cannot be read"):
        fit(settings)
    other = byte_model(num_layers=1)
    tj.Model(random_params(other.config, seed=1), other.config, other.tokenizer).save(copy / "base", format="hf")
    with pytest.raises(tj.UserError, match="now has other weights"):
        fit(settings)
    run = fit(settings.replace(init=copy / "kept"))
    assert "Writing them again" in capsys.readouterr().err and same_bits(run.model.params, runs[1].model.params)
    tj.load(copy / "run", step=2)


@pytest.mark.slow
def test_no_checkpoint_appears_before_its_frozen_weights(runs, copy, corpus, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    settings = tuning(corpus, copy, out=copy / "new")
    with monkeypatch.context() as patch, pytest.raises(OSError, match="disk is full"):
        patch.setattr(checkpoint, "_seal", full)
        fit(settings)
    assert not [*copy.glob("new/*frozen*"), *copy.glob("new/checkpoints/*")]
    (copy / "new/.frozen.partial/params").mkdir(parents=True)  # as a kill leaves it
    fit(settings)
    close(tj.load(copy / "new").params, runs[1].model.params, 1e-6)
    assert [path.name for path in copy.glob("new/*frozen*")] == ["frozen"]


@pytest.mark.slow
def test_export_writes_the_adapter_and_names_its_base(runs, copy, cli):
    assert "GPT2LMHeadModel" in cli("export", copy / "run", "--adapter", "--step", 1, "--out", copy / "adapter").err
    record = read_json(copy / "adapter/adapter_config.json")
    assert (record["base_model_name_or_path"], record["r"], record["lora_alpha"]) == (str(runs[0] / "base"), 2, 16)
    close(tj.load(copy / "adapter").params, tj.load(copy / "run", step=1).params, 1e-6)
    assert "--lora-rank" in cli("export", copy / "base", "--adapter", "--out", copy / "none", status=2).err
