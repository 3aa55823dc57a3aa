"""Weights that a Config would ignore are refused, by every function and module that takes weights."""

import jax
import numpy as np
import pytest
from helpers import SMALL, close, normal, random_params

import transformer as tj
from transformer import linen
from transformer.weights.spec import model_spec

X, TOKENS, KEY = normal(1, 3, 16), np.array([[1, 2, 3]]), jax.random.key(0)
BARE = SMALL.replace(vocab_size=None, positions="rotary")


def zeros(config):
    return jax.tree.map(lambda weight: np.zeros(weight.shape, np.float32), model_spec(config))


def module(kind, x):
    return lambda params, config: kind(config).apply({"params": params}, x)


def of_layer(name, call):
    def on_layer(params, config):
        layer = jax.tree.map(lambda x: x[0], params["blocks"])
        return call(layer[name] if name else layer, config)

    return on_layer


WHOLE = [
    lambda params, config: tj.forward(params, TOKENS, config).logits,
    lambda params, config: tj.language_model_loss(params, {"tokens": TOKENS, "targets": TOKENS}, config),
    module(linen.Transformer, TOKENS),
]
EMBED = [lambda params, config: tj.embed(params, TOKENS, config)]
HEAD = [lambda params, config: tj.unembed(params, X, config), lambda params, config: tj.logit_lens(params, X, config)]
STACK = [lambda params, config: tj.apply_blocks(params, X, config), module(linen.Stack, X)]
BLOCK = [of_layer(None, lambda p, config: tj.block(p, X, config)), of_layer(None, module(linen.Block, X))]
MLP = [of_layer("mlp", lambda p, c: tj.feed_forward(p, X, c)), of_layer("mlp", module(linen.FeedForward, X))]
ATTENTION = [
    of_layer("attn", lambda p, config: tj.multi_head_attention(p, X, config)),
    of_layer("attn", module(linen.MultiHeadAttention, X)),
]


@pytest.mark.parametrize(
    ("made_with", "stray", "readers"),
    [
        ({"tie_embeddings": False}, "head/tokens", HEAD),
        ({"head": "mlm"}, "head/bias", HEAD),
        ({"num_token_types": 2}, "embed/types", EMBED),
        ({"embed_norm": True}, "embed/norm", EMBED),
        ({"positions": "learned"}, "embed/positions", EMBED),
        ({"final_norm": True}, "final_norm", STACK),
        ({"gated": True}, "gate/", STACK + BLOCK + MLP),
        ({"mlp_bias": True}, "down/bias", STACK + BLOCK + MLP),
        ({"qk_norm": True}, "k_norm", STACK + BLOCK + ATTENTION),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_weight_that_the_config_would_ignore_is_refused(made_with, stray, readers):
    config = SMALL.replace(positions="rotary", final_norm=False, mlp_bias=False)
    params = zeros(config.replace(**made_with))
    for read in WHOLE + readers:
        with pytest.raises(tj.UserError, match=f"{stray}.* should be absent"):
            read(params, config)


def test_a_missing_weight_and_a_stray_in_a_later_layer_are_named():
    with pytest.raises(tj.UserError, match="head/tokens is missing"):
        tj.unembed(zeros(SMALL), X, SMALL.replace(tie_embeddings=False))
    with pytest.raises(tj.UserError, match="embed/positions is .* absent"):
        tj.forward(zeros(BARE.replace(positions="learned")), None, BARE, embeddings=X)
    layers = [jax.tree.map(lambda x: x[0], zeros(SMALL.replace(gated=gated))["blocks"]) for gated in (False, True)]
    with pytest.raises(tj.UserError, match="gate/.* absent"):
        tj.forward(zeros(SMALL) | {"blocks": layers}, TOKENS, SMALL)


@pytest.mark.parametrize("name", ["classifier", "head"])
def test_the_callers_own_entries_ride_along(name):
    own = {name: {"kernel": normal(16, 2), "bias": normal(2)}}
    for read in WHOLE + EMBED + HEAD + STACK:
        jax.eval_shape(lambda params, read=read: read(params, SMALL), zeros(SMALL) | own)


def test_a_head_that_cannot_change_the_result_gets_a_notice():
    config = SMALL.replace(num_layers=1, head="none")
    params = random_params(config.replace(head="mlm"))
    with pytest.warns(UserWarning, match="'head'.* is not used"):
        hidden = tj.forward(params, TOKENS, config).hidden
    close(hidden, tj.forward(params, TOKENS, config.replace(head="mlm")).hidden)
