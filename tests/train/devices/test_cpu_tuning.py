"""Choosing a CPU run's library and devices by measuring."""

import json
import shutil

import jax
import pytest
from helpers import losses, recipe, same_bits

from train import fit
from train.devices import cpu_tuning
from train.devices.cpu_tuning import CpuSettings
from train.trainer import Trainer
from transformer.runtime import CPU_LIBRARIES


@pytest.fixture
def processor(monkeypatch, tmp_path):
    """Every run counts as long, and each choice takes the time, and gives the answer, that a test says."""
    seconds, wrong, tried = {}, set(), []

    def trial(mesh, library):
        tried.append(choice := (mesh.size == 1, library))
        return lambda: [2.0 if choice in wrong else 1.0, seconds.get(choice, 1.0) * 1e-9]

    monkeypatch.setenv("TRANSFORMER_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(cpu_tuning, "LONG_RUN", 0)
    monkeypatch.setattr(cpu_tuning, "_trials", lambda _, __, mesh: {name: trial(mesh, name) for name in CPU_LIBRARIES})
    monkeypatch.setattr(cpu_tuning, "median_seconds", lambda trial, calls: trial()[1] * 1e9)
    return seconds, wrong, tried


@pytest.mark.parametrize(
    ("seconds", "wrong", "expected"),
    [
        ({(False, "oneDNN"): 0.98}, [], CpuSettings(True, "YNNPACK")),
        ({(False, "oneDNN"): 0.5, (True, "Eigen"): 0.7}, [], CpuSettings(False, "oneDNN")),
        ({(False, "oneDNN"): 0.5, (True, "Eigen"): 0.7}, [(False, "oneDNN")], CpuSettings(True, "Eigen")),
    ],
    ids=["within noise", "clearly faster", "faster but wrong"],
)
def test_the_fastest_right_choice_is_taken_and_cached(corpus, processor, seconds, wrong, expected):
    processor[0].update(seconds)
    processor[1].update(wrong)
    trainer = Trainer(recipe(corpus))
    assert trainer.cpu == expected and (trainer.mesh.size == 1) == expected.one_device
    assert Trainer(recipe(corpus)).cpu == expected and len(processor[2]) == 6


@pytest.mark.slow
def test_a_run_keeps_its_choice_where_another_would_now_win(corpus, processor, tmp_path):
    def interrupt(row):
        if row["step"] == 3:
            raise KeyboardInterrupt

    processor[0][False, "Eigen"] = 0.5
    unbroken = fit(recipe(corpus))
    fit(recipe(corpus, out=tmp_path / "run"), on_metrics=interrupt)
    shutil.rmtree(tmp_path / "cache/cpu")
    processor[0][True, "YNNPACK"] = 0.1
    resumed = fit(recipe(corpus, out=tmp_path / "run"))
    assert same_bits(resumed.model.params, unbroken.model.params) and losses(resumed.metrics) == losses(
        unbroken.metrics
    )
    execution = json.loads((tmp_path / "run/run.json").read_text())["execution"]
    assert (execution["mesh"], execution["cpu_library"]) == ("2x1x1", "Eigen")


@pytest.mark.slow
def test_the_real_trials_compute_the_same_gradients(corpus):
    layer = Trainer(recipe(corpus)).config
    meshes = [cpu_tuning.cpu_mesh(layer, 2, jax.devices(), one_device) for one_device in (True, False)]
    first, *others = (trial() for mesh in meshes for trial in cpu_tuning._trials(layer, (2, 16), mesh).values())
    assert all(cpu_tuning._agree(found, first, "float32") for found in others)
    assert not cpu_tuning._agree(jax.tree.map(lambda x: 1.01 * x, first), first, "float32")
