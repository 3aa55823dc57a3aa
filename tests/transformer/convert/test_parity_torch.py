import jax
import numpy as np
import pytest
from helpers import normal

import transformer as tj
from train.bench.harness import started
from train.bench.races import _training
from transformer.trees import flatten

pytestmark = pytest.mark.parity


def encoder(final_norm=False, **changes):
    import torch

    torch.manual_seed(0)
    settings = dict(
        d_model=128, nhead=4, dim_feedforward=512, dropout=0.0, activation="gelu", norm_first=True, batch_first=True
    )
    norm = torch.nn.LayerNorm(128) if final_norm else None
    module = torch.nn.TransformerEncoder(
        torch.nn.TransformerEncoderLayer(**settings | changes), 4, norm, enable_nested_tensor=False
    )
    with torch.no_grad():  # the layers start as copies, with biases of 0 and scales of 1
        for weight in module.parameters():
            weight += 0.02 * torch.randn_like(weight)
    return module


@pytest.mark.parametrize(
    ("changes", "causal", "padded"),
    [
        ({}, False, False),
        ({"norm_first": False}, False, False),
        ({"activation": "relu"}, False, False),
        ({}, True, False),
        ({}, False, True),
        ({"norm_first": False, "activation": "relu", "final_norm": True}, True, True),
        ({"bias": False}, False, False),
    ],
    ids=str,
)
def test_outputs_and_gradients_match_pytorch(changes, causal, padded):
    import torch

    module, x = encoder(**changes), normal(3, 20, 128)
    real = np.arange(20) < np.array([[20], [13], [1]] if padded else [[20]] * 3)
    probe = normal(3, 20, 128, seed=1) * real[..., None]
    params, config = tj.from_torch(module, causal=causal)

    def total(params, x):
        out = tj.apply_blocks(params, x, config, mask=real if padded else None)
        return (out * probe).sum(), out

    (by_params, by_x), ours = jax.grad(total, (0, 1), has_aux=True)(params, x)
    inputs = torch.tensor(x, requires_grad=True)
    theirs = module(
        inputs, torch.tensor(~np.tri(20, dtype=bool)) if causal else None, torch.tensor(~real) if padded else None
    )
    (theirs * torch.tensor(probe)).sum().backward()
    assert np.abs(ours - theirs.detach().numpy())[real].max() < 1e-5

    for weight in module.parameters():
        weight.data = weight.grad
    expected = flatten(tj.from_torch(module)[0]) | {"x": inputs.grad.numpy()}
    for path, grad in (flatten(by_params) | {"x": by_x}).items():
        scale = np.abs(expected[path.replace("k/bias", "q/bias")]).max()  # a key bias has no gradient but rounding
        assert np.abs(grad - expected[path]).max() < 1e-4 * scale, path


def test_dropout_has_pytorchs_effect():
    import torch

    module, x = encoder(dropout=0.3), np.tile(normal(1, 8, 128), (400, 1, 1))
    params, config = tj.from_torch(module)
    ours = np.asarray(tj.apply_blocks(params, x, config, dropout_key=jax.random.key(0)))
    assert ours.var(0).mean() == pytest.approx(module(torch.tensor(x)).var(0).mean().item(), rel=0.02)


def test_an_unknown_activation_is_refused():
    import torch

    with pytest.raises(tj.UserError, match="not supported"):
        tj.from_torch(encoder(activation=torch.tanh))


@pytest.mark.parametrize("shape", ["small", "small-dropout"])
def test_training_steps_match_the_benchmarks_peers(shape, tmp_path):
    contenders = {name: entry for name, entry in _training(shape, str(tmp_path), True).items() if "compile" not in name}
    with started(contenders, 2e-4) as workers:
        assert len(workers) > 1 and all(worker.answer[-1] < worker.answer[0] for worker in workers.values())
