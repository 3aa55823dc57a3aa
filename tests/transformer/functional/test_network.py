import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import reference
from helpers import MODERN, SMALL, close, normal, random_params, random_tokens, same_bits
from hypothesis import given
from hypothesis import strategies as st

import transformer as tj
from transformer.devices import Chip
from transformer.functional import head_loss
from transformer.functional.dropout import Seed, dropout, fold
from transformer.functional.positions import count_tokens
from transformer.kernels import elementwise, tables
from transformer.weights.spec import model_spec

CONFIGS = {
    "default": SMALL,
    "modern": MODERN.replace(window=4, rope_scaling="linear", rope_factor=2.0, tie_embeddings=False),
    "bert": SMALL.replace(
        causal=False, norm_position="post", final_norm=False, embed_norm=True, head="mlm", num_token_types=2
    ),
    "sinusoidal": SMALL.replace(
        positions="sinusoidal", activation="relu", norm_position="post", head_dim=6, d_ff=24, scan=True
    ),
    "windowed encoder": SMALL.replace(causal=False, window=3, activation="gelu_tanh", gated=True, mlp_bias=False),
    "alibi": SMALL.replace(
        positions="none", activation="relu2", num_kv_heads=1, score_mod=lambda s, h, q, k: s - (q - k) / 2.0**h
    ),
}
each_config = pytest.mark.parametrize("config", CONFIGS.values(), ids=CONFIGS)


@each_config
def test_forward_matches_float64(config):
    params, tokens = random_params(config), random_tokens((2, 9))
    close(
        tj.forward(params, tokens, config).logits, np.stack([reference.logits(params, row, config) for row in tokens])
    )


@each_config
def test_padding_and_packing_change_nothing(config):
    params, tokens = random_params(config), random_tokens((2, 14))
    mask = np.array([[0, 0, 1, 1, 1, 0, 1, 1, 1, 1, 1, 1, 1, 0], [1] * 14])
    segments = np.array([[0] * 7 + [1] * 7, [5, 5, 5, 2, 2, 2, 2, 5, 5, 5, 9, 9, 9, 9]])
    logits = np.asarray(
        tj.forward(params, np.where(mask, tokens, -100), config, mask=mask, segment_ids=segments).logits
    )
    for row in range(2):
        for segment in set(segments[row]):
            own = (segments[row] == segment) & (mask[row] == 1)
            close(logits[row, own], reference.logits(params, tokens[row, own], config))


@pytest.mark.parametrize("name", ["default", "modern", "sinusoidal", "alibi"])
def test_prefill_7_then_decode_5_equals_one_pass(name):
    config = CONFIGS[name]
    params, tokens = random_params(config), random_tokens((2, 12))
    mask = np.arange(7) >= np.array([[0], [3]])
    out = tj.forward(params, tokens[:, :7], config, mask=mask, cache=tj.init_cache(config, 2, 12))
    pieces = [out.logits]
    for t in range(7, 12):
        out = tj.forward(params, tokens[:, t : t + 1], config, cache=out.cache)
        pieces.append(out.logits)
    logits = np.concatenate(pieces, 1)
    close([logits[0], logits[1, 3:]], [reference.logits(params, row, config) for row in (tokens[0], tokens[1, 3:])])
    with pytest.raises(tj.UserError, match="room for 12 tokens, and this call needs 13"):
        tj.forward(params, tokens[:, :1], config, cache=out.cache)


def test_cache_select_truncate_and_overflow():
    params, tokens = random_params(MODERN), random_tokens((2, 6))
    step = jax.jit(lambda t, cache: tj.forward(tj.unstack_params(params), t, MODERN, cache=cache, logits="last"))
    full = step(tokens, tj.init_cache(MODERN, 2, 6)).cache
    out = step(np.full((3, 1), 7), full.select([1, 0, 1]).truncate([2, 5, 6]))
    close(
        out.logits[:2],
        np.stack([reference.logits(params, [*row, 7], MODERN)[-1] for row in (tokens[1, :2], tokens[0, :5])]),
    )
    assert np.isnan(out.logits[2]).all()
    for misuse, message in ((lambda: full.truncate(7), "only get shorter"), (lambda: full.select([2]), "row 2")):
        with pytest.raises(tj.UserError, match=message):
            misuse()
    with pytest.raises(tj.UserError, match="bidirectional"):
        tj.init_cache(SMALL.replace(causal=False), 1, 4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes", [dict(scan=True), dict(remat="full"), dict(remat="dots", scan=True), dict(remat="attention")], ids=str
)
def test_execution_settings_change_neither_loss_nor_gradient(changes):
    config = SMALL.replace(dropout=0.2)
    params, batch = (random_params(config), {"tokens": random_tokens((2, 8)), "targets": random_tokens((2, 8), seed=1)})
    run = jax.jit(jax.value_and_grad(tj.language_model_loss), static_argnums=2)
    close(
        run(params, batch, config.replace(**changes), jax.random.key(0)), run(params, batch, config, jax.random.key(0))
    )


def test_the_pieces_make_up_forward():
    params, tokens = random_params(SMALL), random_tokens((2, 9))
    x = tj.embed(params, tokens, SMALL)
    close(tj.unembed(params, tj.apply_blocks(params, x, SMALL), SMALL), tj.forward(params, tokens, SMALL).logits)
    layer = tj.layer_params(params, 0)
    close(tj.block(layer, x, SMALL), tj.forward(params, tokens, SMALL, capture="resid").activations["resid"][0])
    close(
        tj.feed_forward(layer["mlp"], x, SMALL),
        reference.feed_forward(reference.wide(layer["mlp"]), np.asarray(x), SMALL),
    )


def test_last_logits_and_an_arbitrary_pattern():
    params, tokens = random_params(SMALL), random_tokens((2, 5))
    whole = tj.forward(params, tokens, SMALL).logits
    last = tj.forward(params, tokens, SMALL, mask=[[1, 1, 1, 0, 0], [1] * 5], logits="last").logits
    close(last, np.stack([whole[0, 2], whole[1, 4]]))
    close(
        tj.forward(params, tokens, SMALL.replace(causal=False), attention_mask=np.tri(5, dtype=bool)[None]).logits,
        whole,
    )


def test_no_gradient_comes_from_the_future_or_from_padding():
    config = SMALL.replace(vocab_size=None)
    params, x, mask = random_params(config), normal(1, 8, 16), np.arange(8)[None] != 1
    x[0, 1] = np.nan
    by_params, by_x = jax.jit(
        jax.grad(lambda p, x: tj.forward(p, None, config, embeddings=x, mask=mask).hidden[0, 4, 0], (0, 1))
    )(params, x)
    assert (np.abs(by_x[0]).sum(1) > 0).tolist() == [True, False, True, True, True, False, False, False]
    assert all(np.isfinite(g).all() for g in jax.tree.leaves(by_params))


def test_forward_and_reverse_derivatives_agree_with_float64_differences():
    params, tokens, direction = random_params(SMALL), random_tokens((1, 6)), random_params(SMALL, 1)

    def loss(p):
        return tj.language_model_loss(p, {"tokens": tokens[:, :-1], "targets": tokens[:, 1:]}, SMALL)

    def moved(h):
        return -reference.log_probs(
            jax.tree.map(lambda p, d: p + h * d, *reference.wide((params, direction))), tokens[0], SMALL
        ).mean()

    slope = (moved(1e-6) - moved(-1e-6)) / 2e-6
    close(jax.jit(lambda p: jax.jvp(loss, (p,), (direction,))[1])(params), slope, 1e-4)
    close(sum(jax.tree.leaves(jax.tree.map(np.vdot, jax.jit(jax.grad(loss))(params), direction))), slope, 1e-4)


def test_bfloat16_stays_close_and_float32_asks_for_true_products():
    params, tokens = random_params(MODERN), random_tokens((2, 9))
    out = tj.forward(params, tokens, MODERN.replace(dtype=jnp.bfloat16))
    assert (out.hidden.dtype, out.logits.dtype) == (jnp.bfloat16, jnp.float32)
    close(out.logits, tj.forward(params, tokens, MODERN).logits, 0.05)
    program = jax.jit(lambda p: tj.forward(p, tokens, MODERN).logits).lower(params).as_text()
    products = [line for line in program.splitlines() if "dot_general" in line]
    assert products and all("HIGHEST" in line for line in products)


@pytest.mark.parametrize(("platform", "is_highest"), [("cpu", False), ("tpu", True), ("cuda", True)])
def test_one_rows_products_leave_the_highest_precision_only_on_a_cpu(platform, is_highest):
    traced = jax.jit(lambda params: tj.forward(params, [[1]], SMALL).logits).trace(random_params(SMALL))
    lines = traced.lower(lowering_platforms=(platform,)).as_text().splitlines()
    assert {"HIGHEST" in line for line in lines if "dot_general" in line} == {is_highest}


@pytest.mark.slow
def test_a_bfloat16_gradient_stays_close_and_has_no_float32_product():
    params, batch = random_params(SMALL), {"tokens": random_tokens((2, 9)), "targets": random_tokens((2, 9), seed=1)}
    narrow, wide = (
        jax.jit(jax.grad(lambda p, config=config: tj.language_model_loss(p, batch, config)))
        for config in (SMALL.replace(dtype="bfloat16"), SMALL)
    )
    close(narrow(params), wide(params), 0.02)
    operands = re.findall(r"dot_general.* : (\(.*\)) ->", narrow.lower(params).as_text())
    assert operands and all(pair.count("xbf16>") == 2 for pair in operands)


def test_a_frozen_bfloat16_head_has_derivatives_in_both_modes():
    params, hidden, weights = random_params(SMALL), normal(3, 16), normal(3, 19, seed=1)
    table = np.asarray(params["embed"]["tokens"], np.float64)

    def logits(x):
        return tj.unembed(params, x, SMALL.replace(dtype="bfloat16"))

    close(jax.jit(jax.grad(lambda x: (logits(x) * weights).sum()))(hidden), weights @ table, 0.02)
    close(jax.jvp(logits, (hidden,), (hidden,))[1], hidden @ table.T, 0.02)


def test_the_rows_that_align_a_gpus_head_change_nothing(monkeypatch):
    monkeypatch.setattr(tables, "chip_of", lambda x: Chip("gpu"))
    params, hidden = random_params(SMALL), normal(tables.GPU_ROWS + 1, 16)
    assert "128x16xf32" in tj.unembed.lower(params, hidden, SMALL).as_text()
    close(tj.unembed(params, hidden, SMALL), hidden.astype(np.float64) @ np.asarray(params["embed"]["tokens"]).T)


@pytest.mark.parametrize("rates", [dict(dropout=0.5), dict(attention_dropout=0.5), dict(mlp_dropout=0.5)], ids=str)
def test_dropout_needs_a_key(rates):
    config, params, tokens = SMALL.replace(**rates), random_params(SMALL), random_tokens((2, 9))
    one, again, other = (tj.forward(params, tokens, config, dropout_key=jax.random.key(n)).logits for n in (0, 0, 1))
    assert same_bits(one, again) and not np.allclose(one, other, atol=1e-3)
    assert same_bits(tj.forward(params, tokens, config).logits, tj.forward(params, tokens, SMALL).logits)


def test_dropout_is_unbiased_and_uncorrelated():
    places = [("a", 0), ("a", 1), ("b", 0)]
    x = np.stack([dropout(jnp.ones((16, 128, 256)), 0.25, fold(Seed(jnp.uint32([1, 2])), *place)) for place in places])
    close(np.unique(x), np.array([0, 4 / 3]))
    noise = (x - 1) * 3**0.5  # unit variance
    assert abs(noise.mean()) < 4 / noise.size**0.5
    for axis in range(4):
        assert abs((noise * np.roll(noise, 1, axis)).mean()) < 4 / noise.size**0.5
        assert noise.mean(axis).var() * noise.shape[axis] == pytest.approx(1, abs=0.08)


@pytest.mark.parametrize("bad", [19, -1])
def test_a_bad_id_raises_or_gives_nan(bad):
    params, tokens = random_params(SMALL), np.array([[1, bad, 2], [1, 2, 3]])
    with pytest.raises(tj.UserError, match=f"Token id {bad} "):
        tj.forward(params, tokens, SMALL)
    logits = jax.jit(lambda t: tj.forward(params, t, SMALL).logits)(tokens)
    assert np.isnan(logits[0, 1:]).all() and np.isfinite(logits[1]).all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (dict(embeddings=normal(1, 3, 16)), "either tokens or embeddings"),
        (dict(mask=np.ones((1, 3), np.float32)), "boolean"),
        (dict(mask=[[1, 2, 2]]), "segment_ids"),
        (dict(mask=np.ones((1, 3, 3), bool)), "attention_mask"),
        (dict(tokens=[1, 2, 3]), r"\[batch, length\]"),
        (dict(tokens=[[1, 2], [3]]), "rectangular"),
        (dict(tokens=[[0.5]]), "integers"),
        (dict(tokens=[[0] * 33]), "33 tokens .* max_len=32"),
        (dict(token_type_ids=[[0, 0, 0]]), "no token types"),
        (dict(config=SMALL.replace(num_layers=3)), "do not fit the Config"),
        (dict(config=SMALL.replace(bias=False)), "should be absent"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises(tj.UserError, match=message):
        tj.forward(**dict(params=random_params(SMALL), tokens=[[1, 2, 3]], config=SMALL) | arguments)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(d_model=18), "not divisible"),
        (dict(num_kv_heads=3), "multiple"),
        (dict(activation="gleu"), "Did you mean 'gelu'"),
        (dict(dropout=float("nan")), "between"),
        (dict(num_layers=0), "between"),
        (dict(num_layers=2.5), "whole"),
        (dict(positions="rotary", head_dim=3), "even"),
    ],
)
def test_a_bad_config_is_named(changes, message):
    with pytest.raises(tj.UserError, match=message):
        SMALL.replace(**changes)


def test_sizes():
    assert tj.Config(d_model=4096, num_heads=32).head_size == 128
    spec = model_spec(tj.Config(vocab_size=50_000, d_model=768, num_layers=1))
    shapes = (spec["embed"]["tokens"].shape, *(spec["blocks"]["mlp"][name]["kernel"].shape for name in ("up", "down")))
    assert shapes == ((50_000, 768), (1, 768, 3072), (1, 3072, 768))
    assert (
        tj.count_params(tj.Config(vocab_size=50257, max_len=1024, d_model=768, num_layers=12, num_heads=12))
        == 124_439_808
    )


def test_layers_start_differently_and_a_new_option_moves_no_other_weight():
    config = tj.Config(vocab_size=50, num_layers=2)
    params, gated = (tj.init_params(jax.random.key(0), c) for c in (config, config.replace(gated=True, scan=True)))
    up, down = (np.asarray(params["blocks"]["mlp"][name]["kernel"]) for name in ("up", "down"))
    assert abs(np.corrcoef(up[0].ravel(), up[1].ravel())[0, 1]) < 0.02
    assert (up.std(), down.std(), (up**4).mean() / up.var() ** 2) == pytest.approx((0.02, 0.01, 3), rel=0.03)
    del gated["blocks"]["mlp"]["gate"]
    assert same_bits(params, gated)


def test_the_program_does_not_grow_with_depth():
    def lines(depth):
        config = SMALL.replace(num_layers=depth)
        return (
            jax.jit(lambda p: tj.forward(p, [[1, 2]], config).logits).lower(random_params(config)).as_text().count("\n")
        )

    assert lines(12) == lines(48)


def test_the_chunked_loss_equals_the_whole_one(monkeypatch):
    monkeypatch.setattr(head_loss, "CPU_LOGITS", 60)
    config = CONFIGS["bert"]
    params, tokens, targets = random_params(config), random_tokens((2, 11)), random_tokens((2, 11), seed=1)
    targets[0, :4] = -100
    chunked = jax.value_and_grad(lambda p: tj.language_model_loss(p, {"tokens": tokens, "targets": targets}, config))
    whole = jax.value_and_grad(lambda p: tj.cross_entropy(tj.forward(p, tokens, config).logits, targets))
    assert "f32[22,19]" in str(jax.make_jaxpr(whole)(params)) and "f32[22,19]" not in str(
        jax.make_jaxpr(chunked)(params)
    )
    close(jax.jit(chunked)(params), jax.jit(whole)(params))


def test_the_losss_gradient_holds_one_chunk_of_logits_at_a_time():
    config = tj.Config(vocab_size=50257, d_model=64, num_layers=1, max_len=1024)
    params = jax.eval_shape(lambda: tj.init_params(jax.random.key(0), config))
    batch = dict.fromkeys(("tokens", "targets"), jax.ShapeDtypeStruct((4, 1024), np.int32))
    gradient = jax.jit(jax.grad(tj.language_model_loss), static_argnums=2).lower(params, batch, config).compile()
    assert gradient.memory_analysis().temp_size_in_bytes <= 300 * 2**20


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_token_losses_and_their_first_and_second_derivatives(platform, monkeypatch):
    monkeypatch.setattr(elementwise, "chip_of", lambda x: Chip(platform))
    logits, targets, direction = 5 * normal(3, 9) - 100, np.array([2, 8, 4]), normal(3, 9, seed=1)
    logits[1, :4] = -np.inf

    def derivatives(losses):
        def total(logits):
            return losses(logits, targets).sum()

        return jax.jvp(jax.value_and_grad(total), [logits], [direction]), jax.grad(lambda x: jax.grad(total)(x)[0, 0])(
            logits
        )

    expected = jax.jit(lambda: derivatives(optax.softmax_cross_entropy_with_integer_labels))()
    close(jax.jit(lambda: derivatives(head_loss.token_losses))(), expected)


def test_cross_entropy_ignores_what_is_not_counted():
    logits = normal(1, 4, 5)
    logits[0, 1] = np.nan
    expected = -np.log(reference.softmax(logits[0, [0, 3]])[[0, 1], [2, 4]]).mean()
    close(tj.cross_entropy(logits, [[2, -1, 3, 4]], mask=[[1, 1, 0, 1]]), expected)
    with pytest.raises(tj.UserError, match="Target 5"):
        tj.cross_entropy(logits, [[5, 0, 0, 0]])


@given(st.lists(st.tuples(st.booleans(), st.integers(-2, 2)), min_size=10, max_size=10))
def test_positions_count_the_real_tokens_of_a_segment(tokens):
    real, segments = (np.array([column]) for column in zip(*tokens, strict=True))
    expected = [tokens[:t].count(token) if token[0] else 0 for t, token in enumerate(tokens)]
    assert jax.jit(count_tokens, static_argnums=0)(10, real, segments)[0].tolist() == expected


@pytest.mark.parametrize(
    ("field", "apply", "message"),
    [
        ("feed_forward_part", lambda p, x, c, call: x[..., :3], r"'mine' returned shape \(1, 1, 3\)"),
        ("attention_part", lambda p, x, c, call: x, "never calls call.attend"),
    ],
)
def test_a_part_that_breaks_the_protocol_is_named(field, apply, message):
    config = SMALL.replace(**{field: tj.Part("mine", lambda config: {}, apply)})
    with pytest.raises(tj.UserError, match=message):
        tj.forward(random_params(config), [[1, 2]], config, cache=tj.init_cache(config, 1, 4))
