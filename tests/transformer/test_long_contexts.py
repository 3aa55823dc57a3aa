"""A length that is split over devices."""

import contextlib

import jax
import numpy as np
import pytest
from helpers import MODERN, close, random_params, random_tokens
from stand_ins import A100, H100, TPU, pretending

import transformer as tj
from train.tools.hlo import Compiled
from transformer.functional import head_loss
from transformer.kernels import blockwise

CONFIG = MODERN.replace(vocab_size=20, num_heads=8, d_model=64, window=(5, None), dropout=0.1, attention_dropout=0.0)
slow = pytest.mark.slow


def packed(rows, length):
    tokens = random_tokens((rows, length))
    return {"tokens": tokens, "targets": np.roll(tokens, -1, 1), "segment_ids": np.cumsum(tokens == 0, 1)}


def gradient(params, batch, config):
    return jax.value_and_grad(tj.language_model_loss)(params, batch, config, jax.random.key(1))


def compiled_on(mesh, params, batch, config):
    shardings = tj.param_shardings(config, mesh)
    placed = jax.device_put((params, batch), (shardings, tj.batch_sharding(mesh)))
    step = jax.jit(lambda *given: gradient(*given, config), out_shardings=(None, shardings))
    return step.lower(*placed).compile(), placed


@pytest.mark.slow
@pytest.mark.parametrize(
    ("chip", "sizes", "length", "changes"),
    [
        (None, dict(sequence=4), 16, dict(attention="blockwise", attention_dropout=0.2)),
        pytest.param(None, dict(sequence=8), 16, dict(positions="learned", causal=False), marks=slow),
        pytest.param(None, dict(sequence=2, tensor=2, fsdp=2), 16, dict(scan=True, remat="attention"), marks=slow),
        pytest.param(None, dict(sequence=4), 15, {}, marks=slow),
        pytest.param(H100, dict(sequence=2, tensor=2, fsdp=2), 32, dict(attention="cudnn"), marks=slow),
        pytest.param(A100, dict(sequence=8), 32, dict(attention="cudnn"), marks=slow),
        pytest.param(TPU, dict(sequence=4, fsdp=2), 128, dict(attention="splash", max_len=128), marks=slow),
    ],
    ids=["blockwise", "an encoder", "all axes", "an uneven length", "cuDNN", "cuDNN with a bias", "splash"],
)
def test_loss_and_gradients_are_one_devices(monkeypatch, chip, sizes, length, changes):
    config = CONFIG.replace(**changes)
    params, batch = random_params(config), packed(2, length)
    expected = jax.jit(gradient, static_argnums=2)(params, batch, config.replace(attention="plain"))
    for name, value in dict(CPU_LOGITS=40, ACCELERATOR_LOGITS=1, LEAST_TOKENS=2).items():
        monkeypatch.setattr(head_loss, name, value)  # so that the loss takes its loop
    monkeypatch.setattr(blockwise, "QUERY_BLOCK", 8)
    with contextlib.nullcontext() if chip is None else pretending(chip):
        step, placed = compiled_on(tj.make_mesh(**sizes), params, batch, config)
        close(step(*placed), expected)


@slow
def test_activations_are_traded_and_never_gathered():
    config = CONFIG.replace(num_kv_heads=8, max_len=2048, d_model=32)
    params, batch = random_params(config), packed(1, 2048)
    split, _ = compiled_on(tj.make_mesh(sequence=8), params, batch, config)
    whole, _ = compiled_on(tj.make_mesh(devices=jax.devices()[:1]), params, batch, config)
    collectives = Compiled(split.as_text()).collectives()
    gathered = sum(row["bytes"] for row in collectives if row["kind"] == "all-gather")
    assert any(row["kind"] == "all-to-all" for row in collectives)
    weights, stream = 4 * tj.count_params(config), 4 * 2048 * config.d_model
    assert gathered < 2 * weights + stream  # a CPU gathers the stream once, for the token table's gradient
    assert split.memory_analysis().temp_size_in_bytes < whole.memory_analysis().temp_size_in_bytes / 6


def test_a_mesh_has_only_the_axes_that_it_needs():
    assert tj.make_mesh(fsdp=2).shape == {"data": 4, "fsdp": 2, "tensor": 1}
    assert tj.make_mesh(sequence=2, expert=2).shape == {"data": 2, "fsdp": 1, "expert": 2, "sequence": 2, "tensor": 1}
    with pytest.raises(tj.UserError, match="sequence=3 x tensor=1 needs 6 devices"):
        tj.make_mesh(sequence=3)
