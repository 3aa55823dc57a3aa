"""The trainer on meshes that split the length or the experts, and a fine-tune that lengthens its context."""

import json

import jax
import numpy as np
import pytest
from helpers import byte_model, close, prose, recipe
from stand_ins import H100, TPU, pretending
from test_sharding import curve, on_one_device

import transformer as tj
from train import Recipe, fit
from train.devices.cost import flops_per_token
from train.initial_model import open_initial_model
from train.trainer import Trainer

MODEL = dict(d_model=32, num_heads=4, num_kv_heads=2, num_layers=2, d_ff=16, max_len=32, scan=True, positions="rotary")
MODEL |= dict(dropout=0.1, attention_dropout=0.0, window=9)
EXPERTS = MODEL | dict(num_experts=4)
YARN = dict(rope_scaling="yarn")


@pytest.fixture(scope="module")
def documents(tmp_path_factory):
    path = tmp_path_factory.mktemp("documents") / "many.jsonl"
    path.write_text("".join(json.dumps({"text": prose(1 + seed % 5, seed)}) + "\n" for seed in range(300)))
    return path


def settings_for(documents, model, **changes):
    optimizer = dict(name="adamw", learning_rate=3e-3)
    return recipe(documents, batch_size=8, dtype="float32", model=model, optimizer=optimizer).replace(**changes)


@pytest.mark.slow
def test_a_run_with_experts_moves_between_meshes(documents, tmp_path):
    def interrupt(row):
        if row["step"] in (2, 4):
            raise KeyboardInterrupt

    settings = settings_for(documents, EXPERTS, batch_size=16, micro_batches=2, optimizer={"name": "muon"})
    expected = on_one_device(settings)
    for mesh in (dict(expert=4), dict(sequence=2, expert=2, tensor=2), dict(fsdp=2, sequence=4)):
        run = fit(settings.replace(mesh=mesh, out=tmp_path / "run"), on_metrics=interrupt)
    close(curve(run), curve(expected))
    for row in run.metrics:
        assert row["balance"] > 0.019 and row["loss"] == pytest.approx(row["cross_entropy"] + row["balance"], abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("chip", "mesh", "model"),
    [
        (H100, dict(sequence=2, expert=2), EXPERTS),
        (TPU, dict(sequence=2, expert=4), EXPERTS | dict(max_len=128)),
    ],
    ids=["cuDNN", "splash"],
)
def test_an_accelerators_path_gives_the_one_device_loss(documents, chip, mesh, model):
    settings = settings_for(documents, model, batch_size=4, steps=4)
    expected = curve(on_one_device(settings))
    with pretending(chip):
        assert Trainer(settings.replace(mesh=mesh)).backend[0] in ("cudnn", "splash")
        np.testing.assert_allclose(curve(fit(settings.replace(mesh=mesh))), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("mesh", "model", "message"),
    [
        (dict(expert=2), MODEL, "this model has none"),
        (dict(expert=8), EXPERTS, "must divide model.num_experts=4"),
        (dict(sequence=4, tensor=2), MODEL, "8 must divide model.num_heads=4"),
        (dict(sequence=4), MODEL | dict(max_len=30), "must divide the window of 30"),
        (dict(expert=4), EXPERTS, r"8 ways \(data x fsdp x expert\)"),
    ],
)
def test_a_mesh_that_would_repeat_work_is_refused(documents, mesh, model, message):
    with pytest.raises(tj.UserError, match=message):
        Trainer(settings_for(documents, model, mesh=mesh, batch_size=4))


def test_flops_count_the_active_experts():
    config = Recipe.load("mixtral-8x7b").model
    dense = config.replace(num_experts=0, d_ff=2 * config.d_ff)
    assert tj.count_params(config) == 46_702_792_704  # as transformers counts Mixtral 8x7B
    assert flops_per_token(config, 4096) == flops_per_token(dense, 4096) + 6 * 32 * 4096 * 8


def longer(folder, source=None, **model):
    if source is not None:
        byte_model(**{"positions": "rotary", "num_layers": 1} | source).save(folder)
    return open_initial_model(Recipe(init=folder, model=model), "cpu")


@pytest.mark.parametrize(
    ("source", "asked", "follows"),
    [
        ({}, dict(rope_scaling="yarn"), dict(rope_factor=4, rope_original_len=64)),
        ({}, dict(rope_scaling="linear"), dict(rope_factor=4)),
        ({}, dict(rope_scaling="llama3", rope_factor=8), dict(rope_original_len=64)),
        ({}, dict(rope_theta=1e6), {}),
        (
            dict(rope_scaling="yarn", rope_factor=2, rope_original_len=32),
            dict(rope_scaling="yarn"),
            dict(rope_factor=8),
        ),
    ],
)
def test_a_longer_context_needs_only_its_length_and_a_method(tmp_path, source, asked, follows):
    initial = longer(tmp_path / "model", source, max_len=256, **asked)
    expected = tj.load(tmp_path / "model").config.replace(max_len=256, **asked, **follows)
    assert (initial.config, initial.length) == (expected, 256)


def test_mistakes_in_lengthening(tmp_path):
    with pytest.warns(UserWarning, match="cut to 64.*--model.rope-scaling yarn"):
        assert longer(tmp_path / "plain", {}, max_len=256).length == 64
    with pytest.raises(tj.UserError, match="also set --model.max-len above 64"):
        longer(tmp_path / "plain", max_len=64, rope_scaling="yarn")
    with pytest.raises(tj.UserError, match="linear rotary scaling, which yarn would undo"):
        longer(tmp_path / "linear", dict(rope_scaling="linear", rope_factor=2), max_len=256, rope_scaling="yarn")
    with pytest.raises(tj.UserError, match="positions are learned"):
        longer(tmp_path / "learned", dict(positions="learned"), max_len=256, rope_scaling="yarn")


@pytest.mark.slow
def test_a_lengthened_run_resumes_and_loads_with_its_context(documents, tmp_path):
    byte_model(positions="rotary", num_layers=1).save(tmp_path / "base")
    model = dict(max_len=128, rope_scaling="yarn")
    settings = Recipe(init=tmp_path / "base", data=documents, model=model, steps=2, batch_size=2, out=tmp_path / "run")
    fit(settings)
    assert fit(settings.replace(steps=3)).step == 3
    assert fit(Recipe.load(tmp_path / "run", steps=4, out=tmp_path / "run")).step == 4
    config = tj.load(tmp_path / "run").config
    assert (config.max_len, config.rope_factor, config.rope_original_len) == (128, 2, 64)


@pytest.mark.slow
def test_a_model_that_trained_on_a_mesh_generates_off_it(documents):
    model = fit(recipe(documents, steps=2, batch_size=8, model={"num_experts": 4}, mesh={"expert": 4})).model
    on_host = tj.Model(jax.device_get(model.params), model.config, model.tokenizer)
    assert model.generate("The", max_new_tokens=3) == on_host.generate("The", max_new_tokens=3)
