import jax
import numpy as np
import pytest
from helpers import SMALL, close, normal, random_params, random_tokens, same_bits

import transformer as tj
from transformer import linen

PARAMS = random_params(SMALL)
LAYER = jax.tree.map(lambda x: np.asarray(x)[0], PARAMS["blocks"])
X, MASK = normal(2, 5, 16), np.arange(5) < np.array([[5], [3]])


@pytest.mark.parametrize(
    ("module", "function", "params", "x", "inputs"),
    [
        (linen.MultiHeadAttention, tj.multi_head_attention, LAYER["attn"], X, {"context": normal(2, 7, 16)}),
        (linen.FeedForward, tj.feed_forward, LAYER["mlp"], X, {}),
        (linen.Block, tj.block, LAYER, X, {"mask": MASK}),
        (linen.Stack, tj.apply_blocks, {name: PARAMS[name] for name in ("blocks", "final_norm")}, X, {"mask": MASK}),
        (
            linen.Transformer,
            tj.forward,
            PARAMS,
            random_tokens((2, 5)),
            {"capture": ["q"], "edits": [tj.Edit.zero("v", heads=0)]},
        ),
    ],
    ids=lambda x: getattr(x, "__name__", ""),
)
def test_a_module_is_its_function(module, function, params, x, inputs):
    made = jax.eval_shape(lambda: module(SMALL).init(jax.random.key(0), x, **inputs))["params"]
    assert jax.tree.map(np.shape, made) == jax.tree.map(np.shape, params)
    close(module(SMALL).apply({"params": params}, x, **inputs), function(params, x, SMALL, **inputs))


def test_dropout_follows_the_flag_and_the_rng():
    module = linen.FeedForward(SMALL.replace(dropout=0.5))

    def run(deterministic, seed):
        return module.apply(
            {"params": LAYER["mlp"]}, X, deterministic=deterministic, rngs={"dropout": jax.random.key(seed)}
        )

    assert same_bits(run(True, 0), run(True, 1)) and same_bits(run(False, 0), run(False, 0))
    assert not same_bits(run(False, 0), run(False, 1))


def test_an_encoder_runs_alone():
    config, source = SMALL.replace(encoder_layers=1), random_tokens((2, 5))
    params = random_params(config)
    encoded = linen.Transformer(config).apply({"params": params}, source, mask=source > 3, method="encode")
    close(encoded, tj.encode(params, source, config, mask=source > 3))


@pytest.mark.parametrize("module", [linen.FeedForward, linen.Block, linen.Stack, linen.Transformer])
def test_a_module_sows_the_balancing_loss(module):
    config = SMALL.replace(num_layers=1, num_experts=4, balance_weight=0.5)
    x = random_tokens((2, 5)) if module is linen.Transformer else X
    shapes = jax.eval_shape(module(config).init, jax.random.key(0), x)
    assert list(shapes) == ["params"]
    zeros = jax.tree.map(lambda weight: np.zeros(weight.shape, weight.dtype), shapes)
    _, sown = module(config).apply(zeros, x, mutable="losses")
    close(sown["losses"]["balance"], [0.5 * 2])  # with even chances, the imbalance is the experts for each token
