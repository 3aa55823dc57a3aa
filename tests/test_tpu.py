"""The real TPU compiler, with no TPU."""

import json
import subprocess

import pytest
from helpers import command

pytestmark = pytest.mark.tpu
SMALL = [
    "tiny",
    "--model.vocab-size",
    256,
    "--model.max-len",
    256,
    "--model.num-layers",
    2,
    "--model.d-model",
    512,
    "--batch-size",
    8,
]


def plan(*words, env=None):
    done = subprocess.run(command("plan", *words, "--json"), capture_output=True, text=True, timeout=600, env=env)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize(("target", "mesh"), [("v5e-8", ["--mesh.fsdp", 2, "--mesh.tensor", 2]), ("v6e-1", [])])
def test_a_small_step_compiles_with_the_splash_kernel(target, mesh):
    result = plan(*SMALL, *mesh, "--optimizer.name", "adamw", "--target", target)
    assert (result["attention"], result["method"], result["dtype"], result["fits"]) == (
        "splash",
        "compiler",
        "bfloat16",
        True,
    )
    assert result["estimated_bytes"]["weights"] * 3 < result["bytes_per_device"] < result["device_bytes"]


def test_llama_7b_does_not_fit_one_chip():
    result = plan("llama-7b", "--target", "v5e-1")
    assert not result["fits"] and result["bytes_per_device"] > 12 * result["parameters"]
