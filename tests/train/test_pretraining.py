"""The commands of docs/pretraining.md, with a tiny model in place of the large one."""

import json
import re
import shlex
import subprocess
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from helpers import command, metrics, prose

import transformer as tj
from train.data.token_store import read_prepared

PAGE = (Path(__file__).parents[2] / "docs/pretraining.md").read_text()
TINY = "--model.num-layers 2 --model.d-model 64 --model.d-ff 96 --model.max-len 32 --model.vocab-size 320"
TINY += " --batch-size 16 --steps 30 --optimizer.warmup-steps 3 --optimizer.learning-rate 1e-2 --log-every 5"
SMALLER = {"prepare": "--model.vocab-size 320", "plan": TINY, "train": TINY, "export": ""}
TEXTS = [prose(1 + n % 9, n) for n in range(1500)]


@pytest.fixture(scope="module")
def walked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("walk")
    (folder / "shards").mkdir()
    for number in range(3):
        texts = TEXTS[500 * number : 500 * (number + 1)]
        table = pyarrow.table({"id": range(500), "text": texts, "url": ["somewhere"] * 500})
        pyarrow.parquet.write_table(table, folder / f"shards/{number}.parquet")
    lines = re.findall(r"^transformer (.*)", PAGE, re.MULTILINE)
    assert [line.split()[0] for line in lines] == list(SMALLER)
    for line, smaller in zip(lines, SMALLER.values(), strict=True):
        words = shlex.split(f"{line.replace('--target h100-8', '')} {smaller}")  # `make cuda` compiles for the GPUs
        done = subprocess.run(command(*words), cwd=folder, capture_output=True, text=True, timeout=900)
        assert done.returncode == 0 and "note:" not in done.stderr, done.stderr
    return folder


@pytest.mark.slow
def test_the_walk_ends_in_a_llama_of_the_promised_sizes(walked):
    tokens, tokenizer = read_prepared(walked / "tokens")
    assert tokenizer.decode(tokens.shards[0]) == "".join(text + "<|endoftext|>" for text in TEXTS)
    assert sum(path.stat().st_size for path in walked.glob("tokens/*.[ui]*")) == 2 * len(tokens) + 8 * len(TEXTS)
    assert metrics(walked / "runs/llama-1b")[-1]["val_loss"] < np.log(320) / 2

    config = json.loads((walked / "llama-1b-hf/config.json").read_text())
    assert config["architectures"] == ["LlamaForCausalLM"]
    parameters = tj.count_params(tj.load(walked / "llama-1b-hf").config)
    assert (walked / "llama-1b-hf/model.safetensors").stat().st_size == pytest.approx(2 * parameters, rel=0.05)
    stored = sum(path.stat().st_size for path in walked.glob("runs/llama-1b/checkpoints/30/**/*") if path.is_file())
    assert stored == pytest.approx(12 * parameters, rel=0.2)


@pytest.mark.parity
def test_transformers_computes_what_the_run_does(walked):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    theirs = AutoModelForCausalLM.from_pretrained(walked / "llama-1b-hf", dtype=torch.float32)
    tokenizer, ours = AutoTokenizer.from_pretrained(walked / "llama-1b-hf"), tj.load(walked / "runs/llama-1b")
    ids = tokenizer(TEXTS[2])["input_ids"]
    assert type(theirs).__name__ == "LlamaForCausalLM" and ids == ours.tokenizer.encode(TEXTS[2], add_special=True)
    assert theirs.generation_config.eos_token_id in (tokenizer.eos_token_id, [tokenizer.eos_token_id])
    assert tokenizer.eos_token == "<|endoftext|>"
    logits = theirs(torch.tensor([ids])).logits.detach().numpy()
    expected = tj.forward(ours.params, np.array([ids]), ours.config).logits
    np.testing.assert_allclose(logits, expected, atol=0.1)  # the export's weights are rounded to bfloat16
