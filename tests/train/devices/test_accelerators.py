"""An accelerator's way through the trainer, on simulated devices."""

import json
import os
import types
from pathlib import Path

import jax
import numpy as np
import pytest
from helpers import prose, recipe
from stand_ins import A100, H100, TPU, pretending
from test_sharding import curve, on_one_device

import transformer as tj
from train import fit
from train.devices import hosts
from train.devices.cost import peak_flops, training_backend
from train.devices.prefetch import Prefetch, SegmentBound
from train.initial_model import open_initial_model
from train.trainer import Trainer
from transformer import runtime
from transformer.devices import Chip, chip_of_device
from transformer.functional import head_loss
from transformer.functional.masks import Mask, Side
from transformer.kernels import choice, cudnn_calls

MODEL = dict(d_model=32, num_heads=4, num_kv_heads=2, num_layers=2, max_len=32, scan=True)


@pytest.fixture(scope="module")
def documents(tmp_path_factory):
    path = tmp_path_factory.mktemp("documents") / "many.jsonl"
    path.write_text("".join(json.dumps({"text": prose(1 + seed % 5, seed)}) + "\n" for seed in range(300)))
    return path


@pytest.mark.slow
@pytest.mark.parametrize(
    ("chip", "mesh", "model", "more"),
    [
        (H100, dict(data=8), dict(dropout=0.1, attention_dropout=0.0, scan=False), dict(micro_batches=2)),
        (H100, dict(data=2, fsdp=2, tensor=2), dict(remat="attention", tie_embeddings=False), dict(micro_batches=2)),
        (A100, dict(fsdp=2, tensor=4), dict(causal=False, head="mlm"), {}),
        (TPU, dict(data=2, fsdp=2, tensor=2), dict(max_len=128), dict(batch_size=4)),
        (H100, dict(data=4, fsdp=2), {}, dict(lora_rank=2)),
    ],
    ids=["gpt2's layout", "all axes", "an encoder on A100s", "splash", "LoRA"],
)
def test_it_trains_to_the_one_device_loss(documents, tmp_path, monkeypatch, chip, mesh, model, more):
    settings = recipe(documents, steps=8, batch_size=16, dtype="float32", model=MODEL | model)
    settings = settings.replace(optimizer=dict(name="adamw", learning_rate=3e-3))
    if "lora_rank" in more:
        settings = settings.replace(init=on_one_device(settings.replace(out=tmp_path / "base")).out, tokenizer=None)
    settings = settings.replace(**more)
    expected = curve(on_one_device(settings))
    monkeypatch.setattr(head_loss, "ACCELERATOR_LOGITS", 1)
    monkeypatch.setattr(head_loss, "LEAST_TOKENS", 12)  # so that the loss takes its loop
    with pretending(chip):
        trainer = Trainer(settings)
        assert trainer.backend[0] == choice.FUSED[chip.platform]
        assert ("max_segments" in trainer.batch(0)) == (chip == H100)
        np.testing.assert_allclose(curve(fit(settings.replace(mesh=mesh))), expected, rtol=0, atol=1e-4)


def test_each_batch_is_read_ahead_and_told_its_documents():
    per_row = [1, 3, 2, 7, 1, None, 1]  # None: out of order
    asked = []

    def read(step):
        asked.append(step)
        ids = np.arange(32) % 2 if per_row[step] is None else np.arange(32) * per_row[step] // 32
        return {"segment_ids": np.stack([0 * ids, ids])[None], "step": step}

    prefetch = Prefetch(read, len(per_row), threads=1)
    bounded = SegmentBound(prefetch, len(per_row), least=4)
    batches = [bounded(0)]
    prefetch.pool.submit(int).result()
    assert asked == [0, 1, 2, 3, 4, 5]
    batches += map(bounded, range(1, len(per_row)))
    assert [batch["step"] for batch in batches] == asked == list(range(7))
    assert [batch.get("max_segments") for batch in batches] == [4, 4, 4, 8, 4, None, 4]


def leaks(q, k, v, mask, plain):
    everyone = Side(jax.numpy.arange(q.shape[1])[None], mask.queries.position)
    return plain(q, k, v, Mask(everyone, everyone, mask.causal))


def forgets_a_gradient(q, k, v, mask, plain):
    return plain(q, jax.lax.stop_gradient(k), v, mask)


def cannot_compile(q, k, v, mask, plain):
    raise jax.errors.JaxRuntimeError("INTERNAL: No execution plans support the graph")


@pytest.mark.parametrize(
    ("kernel", "fault"),
    [
        (leaks, "its output is off by"),
        pytest.param(forgets_a_gradient, "gradient of the keys is off by", marks=pytest.mark.slow),
        (cannot_compile, "No execution plans"),
    ],
)
def test_a_wrong_kernel_is_found_before_the_first_step(documents, tmp_path, monkeypatch, kernel, fault):
    monkeypatch.setitem(choice.KERNELS, "cudnn", kernel)
    settings = recipe(documents, batch_size=8, model=MODEL)
    with pretending(H100):
        with pytest.warns(UserWarning, match=f"{fault}.*Training uses plain"):
            trainer = Trainer(settings)
        assert trainer.backend[0] == trainer.functions.config.attention == "plain"
        with pytest.raises(tj.UserError, match=f"{fault}.*Nothing was trained"):
            fit(settings.replace(model={"attention": "cudnn"}, out=tmp_path / "run"))
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
@pytest.mark.parametrize(("chip", "length"), [(H100, 96), (TPU, 128)])
def test_a_sound_kernel_passes_in_bfloat16(documents, chip, length):
    with pretending(chip):
        trainer = Trainer(recipe(documents, batch_size=8, model=MODEL | dict(max_len=length)))
    assert (trainer.config.dtype, trainer.backend[0]) == ("bfloat16", choice.FUSED[chip.platform])


@pytest.mark.parametrize(
    ("kind", "architecture", "dtype", "backend"),
    [
        ("Tesla T4", "7.5", "float32", "plain"),
        ("Tesla V100-SXM2-16GB", "7.0", "float32", "plain"),
        ("AMD Instinct MI300X", "gfx942", "bfloat16", "plain"),
        ("AMD Radeon VII", "gfx906", "float32", "plain"),
        ("NVIDIA L4", "8.9", "bfloat16", "cudnn"),
        ("NVIDIA H100 80GB HBM3", None, "bfloat16", "cudnn"),  # described, and absent
    ],
)
def test_auto_takes_what_the_card_has(kind, architecture, dtype, backend, monkeypatch):
    monkeypatch.setattr(cudnn_calls, "version", lambda: (9, 19, 0))
    chip = chip_of_device(types.SimpleNamespace(platform="gpu", device_kind=kind, compute_capability=architecture))
    config = open_initial_model(recipe(), chip).config
    assert (config.dtype, training_backend(config, 16, chip)[0]) == (dtype, backend)


def test_a_jax_that_calls_cudnn_in_a_new_way_is_not_trusted(monkeypatch):
    monkeypatch.setattr(cudnn_calls, "version", lambda: (9, 19, 0))
    monkeypatch.setattr(cudnn_calls, "_parameters", lambda: ["ctx", "query", "something_new"])
    assert training_backend(tj.Config(dtype="bfloat16"), 128, Chip("gpu", "9.0"))[0] == "plain"


def test_published_peaks():
    peaks = {"TPU v5e": 197, "TPU v5 lite": 197, "TPU v5": 459, "TPU v6e": 918, "TPU v6 lite": 918, "TPU7x": 1153.5}
    peaks |= {"NVIDIA H100 80GB HBM3": 989, "NVIDIA H100 PCIe": 756, "NVIDIA A100-SXM4-40GB": 312}
    assert {kind: peak_flops(kind) / 1e12 for kind in peaks} == peaks
    assert peak_flops("NVIDIA RTX A1000") is peak_flops("NVIDIA A100-SXM4-40GB MIG 1g.5gb") is None


@pytest.mark.parametrize(
    ("variables", "devices"),
    [
        (dict(SLURM_NTASKS="4", SLURM_STEP_NUM_NODES="4"), []),
        (dict(OMPI_COMM_WORLD_LOCAL_SIZE="1"), []),
        (dict(SLURM_NTASKS="32", SLURM_STEP_NUM_NODES="4"), None),
        (dict(SLURM_NTASKS="4", SLURM_STEP_NUM_NODES="4", JAX_LOCAL_DEVICE_IDS="2,3"), None),
    ],
)
def test_a_task_that_is_alone_on_its_node_takes_all_its_gpus(monkeypatch, variables, devices):
    asked = {}
    monkeypatch.setattr(os, "environ", variables)
    monkeypatch.setattr(jax.distributed, "initialize", lambda **settings: asked.update(settings))
    runtime.join_processes(None, None, None)
    assert asked.get("local_device_ids") == devices  # JAX narrows None to one GPU, and leaves [] as all


def test_a_pod_that_has_not_joined_stops_at_once(corpus, monkeypatch):
    monkeypatch.setattr(jax, "process_count", lambda: 4)
    with pytest.raises(tj.UserError, match="Add --distributed"):
        fit(recipe(corpus))


def test_a_mount_that_cannot_rename_folders_is_refused(tmp_path, monkeypatch):
    def refuse(self, target):
        raise OSError(95, "Operation not supported")

    monkeypatch.setattr(Path, "rename", refuse)
    with pytest.raises(tj.UserError, match="cannot rename folders"):
        hosts.require_shared(tmp_path)
    assert not list(tmp_path.iterdir())
