import json
import re

import jax
import numpy as np
import pytest
from helpers import FLAGS, MODERN, SMALL, close, random_params, random_tokens, recipe, same_bits

import transformer as tj
from train import Recipe, fit
from train.devices.cost import flops_per_token
from train.step import StepFunctions
from train.tasks.language import NextToken
from train.trainer import Trainer
from transformer.profiling import bytes_per_device
from transformer.runtime import batch_options

MESHES = {"data": dict(data=8), "fsdp": dict(fsdp=8), "tensor": dict(tensor=8), "2x2x2": dict(data=2, fsdp=2, tensor=2)}


def on_one_device(settings, **options):
    first = jax.devices()[:1]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax, "devices", lambda: first)
        return fit(settings, **options)


def curve(run):
    return np.array([row["loss"] for row in run.metrics] + [run.val_loss])


@pytest.mark.slow
@pytest.mark.parametrize("dropout", [0.0, 0.1])
@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_every_mesh_gives_the_one_device_loss(corpus, optimizer, dropout):
    model = dict(d_model=32, num_heads=8, num_layers=2, dropout=dropout, vocab_size=32, scan=True)
    settings = recipe(corpus, steps=20, batch_size=8, model=model, optimizer={"name": optimizer, "learning_rate": 3e-3})
    expected = curve(on_one_device(settings))
    for sizes in MESHES.values():
        np.testing.assert_allclose(curve(fit(settings.replace(mesh=sizes))), expected, rtol=0, atol=1e-4)


@pytest.mark.slow
@pytest.mark.usefixtures("splits_tiny_steps")
def test_filler_rows_count_for_nothing(corpus):
    settings = recipe(corpus, batch_size=11, model={"dropout": 0.1})
    assert (Trainer(settings).layout.rows < 0).any()
    close(curve(fit(settings)), curve(on_one_device(settings)))


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_under_fsdp_8_a_device_holds_at_most_a_seventh(optimizer):
    settings = recipe(optimizer={"name": optimizer})
    state = StepFunctions(settings, tj.Config(vocab_size=65), tj.make_mesh(fsdp=8), NextToken(settings)).init({})
    assert bytes_per_device(state) <= sum(x.nbytes for x in jax.tree.leaves(state)) / 7


@pytest.mark.slow
def test_a_run_moves_between_8_devices_and_1(corpus, tmp_path):
    def interrupt(row):
        if row["step"] in (2, 4):
            raise KeyboardInterrupt

    settings = recipe(corpus, batch_size=8, out=tmp_path / "run")
    fit(settings.replace(mesh={"fsdp": 8}), on_metrics=interrupt)
    assert on_one_device(settings, on_metrics=interrupt).step == 4
    run = fit(settings.replace(mesh={"fsdp": 8}))
    close(curve(run), curve(on_one_device(settings.replace(out=None))))
    for mesh in (None, tj.make_mesh(fsdp=2, devices=jax.devices()[:2])):
        params = tj.load(run.out, mesh=mesh).params
        assert same_bits(params, run.model.params)
        assert params["embed"]["tokens"].addressable_shards[0].data.shape[1] == (8 if mesh else 16)


def test_forward_in_a_users_own_sharded_program():
    mesh, params, tokens = tj.make_mesh(2, 2, 2), random_params(MODERN), random_tokens((4, 8))
    with jax.set_mesh(mesh):
        placed = jax.device_put((params, tokens), (tj.param_shardings(MODERN, mesh), tj.batch_sharding(mesh)))
        out = jax.jit(lambda p, t: tj.forward(p, t, MODERN))(*placed)
    assert out.hidden.addressable_shards[0].data.shape == (1, 8, 16)
    close(out.logits, tj.forward(params, tokens, MODERN).logits)


def test_weights_gathered_from_a_mesh_work_without_jit():
    params = jax.device_put(random_params(SMALL), tj.param_shardings(SMALL, tj.make_mesh(fsdp=8)))
    with jax.disable_jit():
        x = tj.embed(jax.device_put(params, jax.devices()[0]), [[1, 2]], SMALL)
    close(x, tj.embed(random_params(SMALL), [[1, 2]], SMALL))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--mesh.fsdp", 3], "but there are 8"),
        (["--mesh.fsdp", 8], "multiple of 8"),
        (["--model.attention", "cudnn"], "needs an NVIDIA GPU"),
        (["--model.attention", "splash"], "multiple of 128"),
        (["--out", "ftp://bucket/run"], "URL"),
        (["--batch-size", 10**6, "--model.max-len", 8000], "Out of memory.*--micro-batches"),
        (["--coordinator", "127.0.0.1:1"], "go together"),
        (["--model.d-model", 65536, "--model.num-layers", 999], "Out of memory.*--mesh.fsdp"),
    ],
)
def test_what_cannot_run_is_refused_before_compiling(cli, corpus, tmp_path, words, message):
    batch_options("cpu")
    with tj.no_recompile():
        assert re.search(
            message, cli("train", "--data", corpus, "--out", tmp_path / "run", *FLAGS, *words, status=2).err
        )
    assert not (tmp_path / "run").exists()


def test_running_out_of_device_memory_gives_advice(corpus):
    def exhaust(row):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate")

    with pytest.raises(tj.UserError, match="--micro-batches"):
        fit(recipe(corpus), on_metrics=exhaust)


def test_plan_allocates_nothing(cli):
    before = sum(x.nbytes for x in jax.live_arrays())
    plan = json.loads(cli("plan", "llama-7b", "--mesh.fsdp", 8, "--json").out)
    assert plan["parameters"] == sum(plan["parameters_by_part"].values()) == 6_738_415_616
    assert plan["estimated_bytes"]["weights"] == 4 * 6_738_415_616 // 8 and plan["attention"] == "blockwise"
    assert plan["weights"]["blocks/mlp/up/kernel"] == {"shape": [32, 4096, 11008], "sharding": [None, "fsdp"]}
    assert sum(x.nbytes for x in jax.live_arrays()) - before < 1000
    assert "124,439,808" in cli("plan", "gpt2-124m").out


def test_flops_follow_the_stated_formula():
    matrices = 12 * 12 * 768**2 + 50257 * 768
    assert flops_per_token(Recipe.load("gpt2-124m").model, 1024) == 6 * matrices + 12 * 12 * 768 * 1024
