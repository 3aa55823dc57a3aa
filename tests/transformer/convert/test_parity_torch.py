import jax
import numpy as np
import pytest
from helpers import normal, unoptimised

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


def with_decoder(whole, final_norm=True, final_bias=None, **changes):
    """A Transformer, or only its decoder."""
    import torch

    torch.manual_seed(0)
    settings = dict(d_model=32, nhead=4, dim_feedforward=48, dropout=0.0, batch_first=True) | changes
    module = torch.nn.Transformer(num_encoder_layers=3, num_decoder_layers=2, **settings)
    for stack in (module.encoder, module.decoder):
        if not final_norm:
            stack.norm = None
        elif final_bias is not None:
            stack.norm = torch.nn.LayerNorm(32, bias=final_bias)
    with torch.no_grad():
        for weight in module.parameters():
            weight += 0.05 * torch.randn_like(weight)
    return module if whole else module.decoder


@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
@pytest.mark.parametrize(
    ("whole", "changes", "causal"),
    [
        (True, {}, True),
        (True, dict(norm_first=True, activation="gelu", layer_norm_eps=1e-2), False),
        (True, dict(bias=False, final_norm=False), True),
        (False, dict(final_norm=False), True),
        (False, dict(norm_first=True, final_bias=False), True),
        (False, dict(bias=False, final_bias=True), False),
    ],
    ids=str,
)
@unoptimised()
def test_decoders_and_whole_transformers_match_pytorch(whole, changes, causal):
    import torch

    module, x, source = with_decoder(whole, **changes), normal(2, 7, 32), normal(2, 11, 32, seed=2)
    real, real_source = np.arange(7) < np.array([[7], [4]]), np.arange(11) < np.array([[3], [11]])
    probe = normal(2, 7, 32, seed=1) * real[..., None]
    params, config = tj.from_torch(module, causal=causal)
    config = config.replace(scan=True)  # it compiles sooner

    def total(params, x, source):
        out = tj.forward(params, None, config, embeddings=x, mask=real, source=source, source_mask=real_source).hidden
        return (out * probe).sum(), out

    (by_params, by_x, by_source), ours = jax.grad(total, (0, 1, 2), has_aux=True)(params, x, source)
    target, memory = torch.tensor(x, requires_grad=True), torch.tensor(source, requires_grad=True)
    masks = dict(tgt_key_padding_mask=torch.tensor(~real), memory_key_padding_mask=torch.tensor(~real_source))
    if causal:
        masks["tgt_mask"] = torch.tensor(~np.tri(7, dtype=bool))
    if whole:
        theirs = module(memory, target, src_key_padding_mask=torch.tensor(~real_source), **masks)
    else:
        theirs = module(target, memory, **masks)
    (theirs * torch.tensor(probe)).sum().backward()
    assert np.abs(ours - theirs.detach().numpy())[real].max() < 1e-5

    for weight in module.parameters():
        weight.data = weight.grad
    expected = flatten(tj.from_torch(module)[0]) | {"x": target.grad.numpy(), "source": memory.grad.numpy()}
    for path, grad in (flatten(by_params) | {"x": by_x, "source": by_source}).items():
        scale = np.abs(expected[path.replace("k/bias", "q/bias")]).max()
        stands_in = "final_bias" in changes and path.endswith("bias") and scale == 0  # PyTorch has no such weight
        assert stands_in or np.abs(grad - expected[path]).max() < 1e-4 * scale, path


def test_a_transformer_that_no_config_describes_is_refused():
    import torch

    module = with_decoder(whole=True)
    module.encoder.norm = None
    with pytest.raises(tj.UserError, match="differ in final_norm"):
        tj.from_torch(module)
    module.encoder = torch.nn.Identity()
    with pytest.raises(tj.UserError, match="own TransformerEncoder here, got a Identity"):
        tj.from_torch(module)
    module.decoder.layers[1].norm3.eps = 0.1
    with pytest.raises(tj.UserError, match="own TransformerDecoderLayer"):
        tj.from_torch(module.decoder)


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
