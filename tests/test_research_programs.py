"""Whole programs that a researcher would write against the public names."""

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest
from flax.training.train_state import TrainState

import train
import transformer as tj

pytestmark = pytest.mark.slow
base = tj.Config(vocab_size=8, max_len=16, d_model=16, num_layers=2, num_heads=2)


def counting(step):
    rows = (np.random.default_rng(step).integers(8, size=(2, 1)) + np.arange(17)) % 8
    return {"tokens": rows[:, :-1], "targets": rows[:, 1:]}


def test_a_linen_classifier_learns_from_padded_vectors():
    encoder = tj.Config(causal=False, max_len=6, d_model=32, num_layers=1, init_std=0.2)

    class Classifier(nn.Module):
        @nn.compact
        def __call__(self, x, mask):
            hidden = tj.linen.Transformer(encoder)(embeddings=nn.Dense(32)(x), mask=mask).hidden
            return nn.Dense(1)(hidden[:, 0])[:, 0]

    def sequences(seed, count=64):
        rng = np.random.default_rng(seed)
        x, length = rng.normal(size=(count, 6, 2)).astype("float32"), rng.integers(2, 7, count)
        x[:, :, 1] = np.arange(6) == length[:, None] - 1  # marks the last one
        return x, np.arange(6) < length[:, None], x[:, 0, 0] * x[np.arange(count), length - 1, 0] > 0

    @jax.jit
    def update(state, x, mask, same):
        def loss(params):
            return optax.sigmoid_binary_cross_entropy(state.apply_fn(params, x, mask), same).mean()

        return state.apply_gradients(grads=jax.grad(loss)(state.params))

    variables = jax.jit(Classifier().init)(jax.random.key(0), *sequences(0)[:2])
    state = TrainState.create(apply_fn=Classifier().apply, params=variables, tx=optax.adam(3e-3))
    for step in range(400):
        state = update(state, *sequences(step))
    x, mask, same = sequences(999, 500)
    assert np.mean((jax.jit(state.apply_fn)(state.params, x, mask) > 0) == same) > 0.9


def test_per_example_gradients_and_hessian_products_match_finite_differences():
    config = base.replace(attention="plain", num_layers=1, init_std=0.3)
    params, direction = (tj.init_params(jax.random.key(n), config) for n in range(2))
    batch = counting(0)

    def example_loss(params, example):
        return tj.language_model_loss(params, jax.tree.map(lambda x: x[None], example), config)

    @jax.jit
    def along(h):
        """Each example's loss, and its slope in `direction`, at a distance h in that direction."""
        moved = jax.tree.map(lambda p, d: p + h * d, params, direction)
        losses, grads = jax.vmap(jax.value_and_grad(example_loss), (None, 0))(moved, batch)
        return losses, jax.vmap(optax.tree.vdot, (0, None))(grads, direction)

    gradient = jax.grad(lambda p: tj.language_model_loss(p, batch, config))
    hessian_vector = jax.jit(lambda p: jax.jvp(gradient, (p,), (direction,))[1])(params)

    slopes, curvatures = (np.array(along(3e-3)) - np.array(along(-3e-3))) / 6e-3
    assert np.allclose(along(0.0)[1], slopes, rtol=1e-2, atol=1e-3)
    assert np.isclose(optax.tree.vdot(hessian_vector, direction), curvatures.mean(), rtol=1e-2, atol=1e-3)


def speculate(model, draft, first, count, ahead=3):
    """Greedy decoding from each row's first token. `draft(token)` guesses the one that follows."""
    rows, accepted = [[token] for token in first], []
    cache = tj.init_cache(model.config, len(rows), count + ahead)
    while (active := np.array([len(row) <= count for row in rows])).any():
        guesses = np.array([[row[-1]] for row in rows])
        for _ in range(ahead):
            guesses = np.column_stack([guesses, draft(guesses[:, -1])])
        mask = np.broadcast_to(active[:, None], guesses.shape)
        out = tj.forward(model.params, guesses, model.config, mask=mask, cache=cache)
        wanted = np.asarray(out.logits).argmax(-1)
        kept = active * (1 + np.cumprod(wanted[:, :-1] == guesses[:, 1:], 1).sum(1))
        rows = [[*row, *new[:n]] for row, new, n in zip(rows, wanted, kept, strict=True)]
        cache = out.cache.truncate(cache.length + kept)
        accepted.append(kept)
    return np.array([row[: count + 1] for row in rows]), accepted


def test_speculative_decoding_gives_the_greedy_tokens():
    model = train.fit(train.Recipe(model=base, steps=60), batches=counting, optimizer=optax.adam(1e-2)).model
    rows, accepted = speculate(model, lambda token: np.where(token == 2, 0, (token + 1) % 8), [1, 3], count=12)
    greedy = np.zeros((2, 16), int)
    greedy[:, 0] = [1, 3]
    for t in range(12):
        greedy[:, t + 1] = np.asarray(tj.forward(model.params, greedy, model.config).logits)[:, t].argmax(-1)
    assert (rows == greedy[:, :13]).all() and accepted[0][0] != accepted[0][1]
