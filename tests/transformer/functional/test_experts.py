"""Experts against float64 NumPy, and on meshes."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from helpers import MODERN, SMALL, close, normal, random_params, random_tokens
from hypothesis import given
from hypothesis import strategies as st
from stand_ins import H100, TPU, pretending

import transformer as tj
from transformer.kernels import dispatch
from transformer.kernels.grouped import grouped_matmul
from transformer.kernels.tiles import Tiling, choose_tiling

CONFIG = MODERN.replace(num_experts=4, d_ff=8, vocab_size=20)
slow = pytest.mark.slow


@jax.jit
def with_gradients(x, weights, sizes, grad):
    y, back = jax.vjp(lambda x, weights: grouped_matmul(x, weights, sizes, 3), x, weights)
    return y, *back(grad)


@given(st.lists(st.integers(0, 4), min_size=13, max_size=13))
def test_each_row_meets_its_own_groups_matrix(groups):
    """Group 4 stands for the rows that are left over. They hold NaN, which must reach nothing."""
    groups = np.sort(groups)
    x, weights, grad = normal(13, 5), normal(4, 5, 6), normal(13, 6)
    member = np.eye(5)[groups][:, :4]
    formulas = [("me,mi,eio->mo", x, weights), ("me,mo,eio->mi", grad, weights), ("me,mi,mo->eio", x, grad)]
    expected = [np.einsum(formula, member, a, b) for formula, a, b in formulas]
    x[groups == 4] = grad[groups == 4] = np.nan
    close(with_gradients(x, weights, member.sum(0).astype(np.int32), grad), expected)


def two_layers(weights, x, product):
    return product(jnp.tanh(product(x, weights["up"])), weights["down"])


@pytest.mark.parametrize("tiling", [Tiling(7, 4, one_each=True), Tiling(1, 14), Tiling(4, (14 + 4 * 3) // 4)])
def test_a_gpus_tiles_hold_any_routing(tiling, monkeypatch):
    monkeypatch.setattr(dispatch, "choose_tiling", lambda *sizes: tiling)
    monkeypatch.setattr(dispatch, "chip_of", lambda x: H100)
    given = {"up": normal(4, 5, 6), "down": normal(4, 6, 5, seed=1)}, normal(1, 7, 5), normal(1, 7, 2)

    def tiled(weights, x, gates, chosen):
        return (dispatch.dispatch(two_layers, weights, x, chosen, gates) ** 2).sum()

    def every_expert(weights, x, gates, chosen):
        y = jnp.einsum("btef,efd->bted", jnp.tanh(jnp.einsum("btd,edf->btef", x, weights["up"])), weights["down"])
        return (jnp.einsum("btk,btke,bted->btd", gates, jax.nn.one_hot(chosen, 4), y) ** 2).sum()

    found, expected = (jax.jit(jax.value_and_grad(f, (0, 1, 2))) for f in (tiled, every_expert))
    random = np.random.default_rng(0)
    routings = [[[0, 3]] * 7, [[-1, -1]] * 7, *([random.permutation(5)[:2] - 1 for _ in range(7)] for _ in range(30))]
    for chosen in np.array(routings)[:, None]:
        close(found(*given, chosen), expected(*given, chosen), 1e-3)


@given(st.integers(1, 40_000), st.integers(1, 8), st.integers(1, 128), st.integers(0, 99))
def test_the_chosen_tiling_has_room(tokens, per_token, experts, seed):
    tiling = choose_tiling(tokens, per_token, experts)
    shares = np.random.default_rng(seed).dirichlet(np.ones(experts))
    sizes = np.minimum(tokens, (shares * tokens * min(per_token, experts)).astype(int))
    assert np.ceil(sizes / tiling.size).sum() <= tiling.count


@pytest.mark.parametrize(
    "config",
    [
        CONFIG,
        pytest.param(CONFIG.replace(experts_per_token=4, scan=True, remat="full"), marks=slow),
        pytest.param(SMALL.replace(num_experts=7, experts_per_token=1, normalize_gates=False), marks=slow),
    ],
)
def test_logits_are_the_references_with_padding_and_with_a_cache(config):
    params, tokens = random_params(config), random_tokens((2, 9))
    mask = np.arange(9)[None] >= np.array([[0], [3]])
    first = tj.forward(params, tokens[:, :8], config, mask=mask[:, :8], cache=tj.init_cache(config, 2, 16))
    last = tj.forward(params, tokens[:, 8:], config, cache=first.cache)
    for logits, row, real in zip(np.concatenate([first.logits, last.logits], 1), tokens, mask, strict=True):
        close(logits[real], reference.logits(params, row[real], config))


@slow
def test_no_token_is_dropped_when_all_choose_alike():
    params, tokens = random_params(CONFIG), random_tokens((1, 30))
    params["blocks"]["mlp"]["router"] *= 0
    close(tj.forward(params, tokens, CONFIG).logits[0], reference.logits(params, tokens[0], CONFIG))


@slow
def test_the_balancing_loss_counts_only_real_tokens():
    params, tokens = random_params(CONFIG), random_tokens((2, 9))
    out = tj.forward(params, tokens, CONFIG, mask=tokens > 4, capture="router")
    by_layer = []
    for logits in np.asarray(out.activations["router"], np.float64):
        chances = reference.softmax(logits[tokens > 4])
        chosen = np.argsort(-chances)[:, :2]
        by_layer.append(4 * np.bincount(chosen.ravel(), minlength=4) / len(chosen) @ chances.mean(0))
    close(100 * out.losses["balance"], np.mean(by_layer))


def gradient(params, batch, config):
    return jax.value_and_grad(tj.language_model_loss)(params, batch, config, jax.random.key(1))


@slow
@pytest.mark.parametrize(
    ("chip", "sizes", "rows"),
    [
        (None, dict(expert=4), 8),
        (None, dict(expert=2, fsdp=2, tensor=2), 4),
        (H100, dict(expert=2, sequence=2, fsdp=2), 4),
        (H100, dict(expert=4, tensor=2), 132),
        (H100, dict(expert=4, fsdp=2), 136),
        (TPU, dict(expert=4, tensor=2), 4),
        (None, dict(expert=4, tensor=2), 3),
        (None, dict(expert=8), 8),
    ],
    ids=[
        "with data",
        "with tensor",
        "with sequence",
        "by units",
        "by units, with fsdp",
        "a TPU's products",
        "rows that do not divide",
        "too few experts",
    ],
)
def test_a_mesh_gives_one_devices_loss_and_gradients(chip, sizes, rows):
    config = CONFIG.replace(dropout=0.1, attention="plain", scan=True)
    params, tokens = random_params(config), random_tokens((rows, 8))
    batch = {"tokens": tokens, "targets": np.roll(tokens, -1, 1), "mask": tokens > 1}
    step = jax.jit(gradient, static_argnums=2)
    expected = step(params, batch, config)
    mesh = tj.make_mesh(**sizes)
    with contextlib.nullcontext() if chip is None else pretending(chip):
        placed = jax.device_put((params, batch), (tj.param_shardings(config, mesh), tj.batch_sharding(mesh)))
        close(step(*placed, config), expected)
    held = placed[0]["blocks"]["mlp"]["experts"]["up"].addressable_shards[0].data
    assert held.shape[1] == (4 // sizes["expert"] or 4)


@slow
def test_bfloat16_and_vmap():
    params, tokens = random_params(CONFIG), random_tokens((2, 1, 9))
    expected = np.stack([reference.logits(params, row[0], CONFIG) for row in tokens])
    close(jax.vmap(lambda row: tj.forward(params, row, CONFIG).logits[0])(tokens), expected)
    every = CONFIG.replace(experts_per_token=4)  # so that rounding changes no choice
    batch = {"tokens": tokens[:, 0], "targets": tokens[:, 0]}
    close(gradient(params, batch, every.replace(dtype=jnp.bfloat16)), gradient(params, batch, every), 0.1)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(experts_per_token=5), "more than num_experts=4"),
        (dict(mlp_bias=True), "no biases"),
    ],
)
def test_mistakes(changes, message):
    with pytest.raises(tj.UserError, match=message):
        CONFIG.replace(**changes)
