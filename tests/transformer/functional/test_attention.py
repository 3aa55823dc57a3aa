import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from helpers import MODERN, SMALL, close, normal, random_params, random_tokens

import transformer as tj
from transformer.devices import Chip
from transformer.kernels import blockwise, choice
from transformer.kernels.choice import Needs, choose_backend


def test_the_river_bank_flooded():
    keys = np.float32([0.3, 4.2, 1.0, 2.1]).reshape(1, 4, 1, 1)
    close(
        tj.attention_weights(np.ones((1, 1, 1, 1), np.float32), keys)[0, 0, 0],
        np.array([0.0171, 0.8450, 0.0344, 0.1035]),
        1e-4,
    )


def test_the_cat_sat():
    tables = {
        "tokens": np.float32([[1, 0], [0, 1], [1, 1]]),
        "positions": np.float32([[0.1] * 2, [0.2] * 2, [0.3] * 2]),
    }
    x = tj.embed({"embed": tables}, [[0, 1, 2]], tj.Config(vocab_size=3, max_len=3, d_model=2, num_heads=1))
    close(x[0], np.array([[1.1, 0.1], [0.2, 1.2], [1.3, 1.3]]))
    x = x[:, :, None]
    weights = tj.attention_weights(x, x, scale=1.0)[0, 0]
    close(weights, reference.softmax(np.array([[1.22, 0.34, 1.56], [0.34, 1.48, 1.82], [1.56, 1.82, 3.38]])))
    close(weights[0], np.array([0.3546, 0.1471, 0.4983]), 1e-4)
    close(tj.dot_product_attention(x, x, x, scale=1.0)[0, 0, 0], np.array([1.067, 0.860]), 1e-3)


def test_grouped_heads_bias_and_bottom_right_causality():
    q, k, v, bias = (normal(2, 3, 4, 8), normal(2, 5, 2, 8, seed=1), normal(2, 5, 2, 8, seed=2), normal(1, 4, 3, 5))
    scores = np.einsum("bthk,bshk->bhts", q, k.repeat(2, 2)) / 8**0.5 + bias
    weights = reference.softmax(np.where(np.tri(3, 5, 2), scores, -np.inf))
    close(
        tj.dot_product_attention(q, k, v, bias=bias, causal=True), np.einsum("bhts,bshk->bthk", weights, v.repeat(2, 2))
    )


def test_a_fully_masked_row_is_zero_with_finite_gradients():
    q, mask = normal(1, 3, 2, 4), np.ones((1, 1, 3, 3), bool)
    mask[0, 0, 1] = False
    out = tj.dot_product_attention(q, q, q, mask=mask)
    assert not out[0, 1].any() and not tj.attention_weights(q, q, mask=mask)[0, :, 1].any()
    close(out[0, ::2], tj.dot_product_attention(q, q, q)[0, ::2])
    assert np.isfinite(jax.grad(lambda x: tj.dot_product_attention(x, x, x, mask=mask).sum())(q)).all()


def test_a_masked_key_may_hold_anything():
    q, k = normal(1, 3, 2, 4), normal(1, 4, 2, 4, seed=1)
    dirty = k.copy()
    dirty[0, 3] = np.nan
    mask = np.array([True, True, True, False]).reshape(1, 1, 1, 4)
    close(tj.dot_product_attention(q, dirty, dirty, mask=mask), tj.dot_product_attention(q, k[:, :3], k[:, :3]))


@pytest.mark.parametrize(
    ("mask", "message"), [(np.ones((1, 1, 3, 3), np.float32), "boolean"), (np.ones((3, 3), bool), "rank 4")]
)
def test_an_ambiguous_mask_is_refused(mask, message):
    with pytest.raises(tj.UserError, match=message):
        tj.attention_weights(normal(1, 3, 1, 4), normal(1, 3, 1, 4), mask=mask)


def test_cross_attention_with_a_padded_context():
    params = tj.layer_params(random_params(MODERN), 1)["attn"]
    x, context = normal(1, 3, 16), normal(1, 7, 16, seed=1)
    context[0, 5:] = np.inf
    out = tj.multi_head_attention(params, x, MODERN, context=context, context_mask=np.arange(7)[None] < 5)
    close(out[0], reference.attention(reference.wide(params), x[0], MODERN, context[0, :5]))


def _cases(length):
    index = np.arange(length)
    gaps = np.stack([index < length - 30, (index > 9) & (index % 7 > 0)])
    segments = np.stack([index // 50, index // 33 % 2])
    return {
        "causal, grouped heads": ({"num_kv_heads": 2}, {}),
        "window": ({"window": 20}, {}),
        "padding": ({"causal": False}, {"mask": gaps}),
        "segments": ({}, {"segment_ids": segments}),
        "all at once": ({"causal": False, "window": 20, "num_kv_heads": 1}, {"mask": gaps, "segment_ids": segments}),
    }


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, marks=[pytest.mark.slow] * (case in ("window", "padding", "segments")))
        for case in _cases(128)
    ],
)
@pytest.mark.parametrize("backend", ["auto", "blockwise", "splash"])
def test_back_ends_match_plain_attention(backend, case, monkeypatch):
    monkeypatch.setattr(blockwise, "QUERY_BLOCK", 48)
    monkeypatch.setattr(choice, "STAIRCASE_FROM", 128)
    changes, inputs = _cases(128)[case]
    config = SMALL.replace(**changes)
    params, x = tj.layer_params(random_params(config), 0)["attn"], normal(2, 128, 16)

    def run(name):
        def total(params, x):
            out = tj.multi_head_attention(params, x, config.replace(attention=name), **inputs)
            return (out * normal(2, 128, 16, seed=3)).sum(), out

        return jax.jit(jax.grad(total, (0, 1), has_aux=True))(params, x)

    close(run(backend), run("plain"), 1e-4)


def test_blockwise_drops_the_same_weights_and_serves_score_mod(monkeypatch):
    monkeypatch.setattr(blockwise, "QUERY_BLOCK", 5)
    config = SMALL.replace(dropout=0.3, num_layers=1, score_mod=lambda s, h, q, k: s - 0.1 * h * (q - k))
    params, tokens = random_params(config), random_tokens((2, 17))
    plain, in_blocks = (
        tj.forward(params, tokens, config.replace(attention=name), dropout_key=jax.random.key(1))
        for name in ("plain", "blockwise")
    )
    close(in_blocks.logits, plain.logits)


@pytest.mark.slow
def test_blockwise_memory_is_linear_in_length():
    config = SMALL.replace(positions="rotary", num_layers=1)  # auto chooses blockwise at these lengths

    def temporaries(length):
        batch = dict.fromkeys(("tokens", "targets"), jax.ShapeDtypeStruct((1, length), jnp.int32))
        step = jax.jit(jax.grad(tj.language_model_loss), static_argnums=2).lower(random_params(config), batch, config)
        return step.compile().memory_analysis().temp_size_in_bytes

    assert temporaries(16_384) <= 2.5 * temporaries(8_192)


def test_splash_on_a_mesh():
    config, mesh = SMALL.replace(max_len=128, num_layers=1), tj.make_mesh(2, 2, 2)
    params, tokens, segments = random_params(config), random_tokens((4, 128)), np.arange(128)[None] // 40
    sharded = jax.device_put(params, tj.param_shardings(config, mesh))
    out = tj.forward(sharded, tokens, config.replace(attention="splash"), segment_ids=segments)
    close(out.logits, tj.forward(params, tokens, config, segment_ids=segments).logits, 1e-4)


def test_auto_falls_back_and_an_explicit_choice_says_why(monkeypatch):
    monkeypatch.setattr("transformer.kernels.cudnn_calls.version", lambda: (9, 19, 0))
    config = tj.Config(dtype="bfloat16")
    cpu, gpu, tpu = Chip("cpu"), Chip("gpu", "8.0"), Chip("tpu")
    assert [choose_backend(config, Needs(chip, 1024))[0] for chip in (cpu, gpu, tpu)] == ["plain", "cudnn", "splash"]
    own = config.replace(score_mod=lambda s, h, q, k: s)
    for chip, name in ((gpu, "cudnn"), (tpu, "splash")):
        assert choose_backend(own, Needs(chip, 4096))[0] == "blockwise"
        assert choose_backend(config.replace(dtype="float32"), Needs(chip, 128))[0] == "plain"
        assert choose_backend(config, Needs(chip, 128, dropout=True))[0] == "plain"
        with pytest.raises(tj.UserError, match="score_mod"):
            choose_backend(own.replace(attention=name), Needs(chip, 128))
