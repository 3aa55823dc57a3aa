"""Built-in recipes fit the GPUs that they are for, by the real compiler. `make cuda` runs these."""

import json
import subprocess

import pytest
from helpers import command


@pytest.mark.cuda
def test_llama_1b_fits_8_h100s():
    words = command("plan", "llama-1b", "--target", "h100-8", "--json")
    done = subprocess.run(words, capture_output=True, text=True, timeout=1800)
    assert done.returncode == 0, done.stderr
    plan = json.loads(done.stdout)
    assert (plan["fits"], plan["method"], plan["attention"], plan["dtype"]) == (True, "compiler", "cudnn", "bfloat16")
    assert (plan["parameters"], plan["tokens_per_step"]) == (1_126_262_784, 2**20)
    assert plan["bytes_per_device"] < 0.75 * plan["device_bytes"]  # room for validation, NCCL and the next batches
