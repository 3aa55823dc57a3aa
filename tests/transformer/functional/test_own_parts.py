"""Layers that differ, and parts of a user's own, under scan and loop, remat, the cache and a mesh."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from helpers import MODERN, SMALL, close, normal, random_params, random_tokens

import transformer as tj
from transformer.plan import plan_of
from transformer.weights import lora
from transformer.weights.init import init_from_spec

TOKENS = random_tokens((2, 9))
WAYS = {"loop": dict(scan=False), "scan": dict(scan=True, remat="full")}
each_way = pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)


def in_numpy(params, config):
    return np.stack([reference.logits(params, row, config) for row in TOKENS])


def through_the_cache(params, config):
    first = tj.forward(params, TOKENS[:, :8], config, cache=tj.init_cache(config, 2, 12))
    second = tj.forward(params, TOKENS[:, 8:], config, cache=first.cache)
    return jnp.concatenate([first.logits, second.logits], 1)


def on_a_mesh(params, config):
    mesh = tj.make_mesh(2, 2, 2)
    return tj.forward(jax.device_put(params, tj.param_shardings(config, mesh)), TOKENS, config)


@pytest.mark.slow
@each_way
def test_windows_that_repeat_over_five_layers(way):
    config = MODERN.replace(num_layers=5, window=(3, None), **way)
    params = random_params(config)
    expected = in_numpy(params, config)
    assert abs(expected - in_numpy(params, config.replace(window=(None, 3)))).max() > 0.01
    close(on_a_mesh(params, config).logits, expected)
    close(through_the_cache(params, config), expected)


@pytest.mark.slow
def test_a_scan_over_periods_gives_the_loops_gradients_captures_and_dropout():
    config = MODERN.replace(num_layers=5, window=(3, None), dropout=0.2)
    edit = tj.Edit.scale("mlp_out", 2.0, layers=[1, 4])

    def run(params, scan):
        capture = {"resid": None, "attn_weights": [4, 1]}
        out = tj.forward(
            params, TOKENS, config.replace(scan=scan), capture=capture, edits=[edit], dropout_key=jax.random.key(0)
        )
        return (out.logits**2).mean(), out.activations

    params, gradient = random_params(config), jax.jit(jax.grad(run, has_aux=True), static_argnums=1)
    close(gradient(params, True), gradient(params, False))


def test_the_program_is_as_long_for_61_layers_as_for_13():
    def lines(depth):
        config = MODERN.replace(num_layers=depth, window=(4, 4, None))
        params = jax.eval_shape(lambda: tj.init_params(jax.random.key(0), config))
        return jax.jit(lambda p: tj.forward(p, TOKENS, config).logits).lower(params).as_text().count("\n")

    assert lines(61) == lines(13)


def test_a_plan_has_the_shortest_period():
    assert [layer.window for layer in plan_of(MODERN.replace(num_layers=5, window=[4, None] * 3)).period] == [4, None]
    assert MODERN.replace(window=(4, 4)) == MODERN.replace(window=4)
    for window, message in [((), "empty"), ((4, 0), "between 1"), ((4, "none"), "whole number")]:
        with pytest.raises(tj.UserError, match=message):
            MODERN.replace(window=window)
    with pytest.raises(tj.UserError, match="layers of this Config differ"):
        tj.block(tj.layer_params(random_params(MODERN), 0), normal(1, 4, 16), MODERN.replace(window=(4, None)))


CHANGES = [dict(window=3), dict(rope_theta=50.0), dict(positions="none"), dict(score_mod=lambda s, *_: s * 2)]


@pytest.mark.slow
@pytest.mark.parametrize("change", CHANGES, ids=lambda change: next(iter(change)))
def test_a_part_changes_the_settings_of_the_built_in_attention(change):
    def changed(params, x, config, call):
        return tj.ATTENTION.apply(params, x, config.replace(**change), call)

    config = MODERN.replace(attention_part=tj.Part("changed", tj.ATTENTION.weights, changed), scan=True)
    params = random_params(config)
    close(through_the_cache(params, config), in_numpy(params, MODERN.replace(**change)))


def test_a_part_changes_the_settings_of_another_users_attention():
    def by_hand(params, x, config, call):
        q, k, v = ((x @ params[name]["kernel"]).reshape(*x.shape[:2], -1, config.head_size) for name in "qkv")
        return call.attend(q, k, v).reshape(*x.shape[:2], -1) @ params["out"]["kernel"]

    def narrowed(params, x, config, call):
        return inner.apply(params, x, config.replace(window=2), call)

    inner = tj.Part("by_hand", tj.ATTENTION.weights, by_hand)
    assert inner == tj.Part("by_hand", tj.ATTENTION.weights, inner.apply)
    plain = MODERN.replace(qk_norm=False)
    config = plain.replace(attention_part=tj.Part("narrowed", inner.weights, narrowed))
    params = random_params(config)
    close(through_the_cache(params, config), in_numpy(params, plain.replace(window=2)))


def near_minus_far(params, x, config, call):
    near = tj.ATTENTION.apply(params["near"], x, config.replace(window=2), call)
    return near - 0.5 * tj.ATTENTION.apply(params["far"], x, config.replace(num_kv_heads=1), call)


def two_attentions(config):
    return {"near": tj.ATTENTION.weights(config), "far": tj.ATTENTION.weights(config.replace(num_kv_heads=1))}


@pytest.mark.slow
@each_way
def test_a_part_attends_twice(way, monkeypatch):
    config = MODERN.replace(attention_part=tj.Part("twice", two_attentions, near_minus_far), **way)
    params, once = random_params(config), reference.attention

    def twice(p, x, c):
        return once(p["near"], x, c.replace(window=2)) - 0.5 * once(p["far"], x, c.replace(num_kv_heads=1))

    monkeypatch.setattr(reference, "attention", twice)
    close(on_a_mesh(params, config).logits, in_numpy(params, config))
    close(through_the_cache(params, config), in_numpy(params, config))
    with pytest.raises(tj.UserError, match="init_cache"):
        tj.forward(params, TOKENS, config, cache=tj.init_cache(MODERN, 2, 12))


def routed(params, x, config, call):
    shares = call.tap("router", jax.nn.softmax(x @ params["router"]))
    call.add_loss("balance", (shares.mean((0, 1)) ** 2).sum())
    return shares[..., :1] * tj.FEED_FORWARD.apply(params["expert"], x, config, call)


def router_weights(config):
    return {"router": tj.Weight((config.d_model, 3)), "expert": tj.FEED_FORWARD.weights(config)}


ROUTED = MODERN.replace(num_layers=3, window=(3, None), feed_forward_part=tj.Part("routed", router_weights, routed))


@pytest.mark.slow
@each_way
def test_a_part_adds_a_loss_and_taps_a_site(way):
    config = ROUTED.replace(**way)
    params, batch = random_params(config), {"tokens": TOKENS, "targets": TOKENS[:, ::-1]}

    def by_hand(params):
        out = tj.forward(params, TOKENS, config, capture="router")
        balance = (out.activations["router"].mean((1, 2)) ** 2).sum()
        return tj.cross_entropy(out.logits, batch["targets"]) + balance, balance

    (loss, balance), gradient = jax.jit(jax.value_and_grad(by_hand, has_aux=True))(params)
    close(on_a_mesh(params, config).losses, {"balance": balance})
    close(jax.jit(jax.value_and_grad(lambda p: tj.language_model_loss(p, batch, config)))(params), (loss, gradient))


def test_a_parts_own_site_can_be_edited():
    params, edit = random_params(ROUTED), tj.Edit.zero("router", layers=1, positions=2)
    out = tj.forward(params, TOKENS, ROUTED, edits=[edit], capture="router", cache=tj.init_cache(ROUTED, 2, 9))
    assert np.argwhere((out.activations["router"] == 0).all((1, 3))).tolist() == [[1, 2]]
    with pytest.raises(tj.UserError, match="no site 'rooter'.* router"):
        tj.forward(params, TOKENS, ROUTED, capture="rooter")
    with pytest.raises(tj.UserError, match="Unknown site 'router'"):
        tj.forward(random_params(MODERN), TOKENS, MODERN, edits=[edit])


def test_a_loss_that_is_not_one_number_is_refused():
    part = tj.Part("sloppy", lambda config: {}, lambda params, x, config, call: call.add_loss("size", x))
    config = MODERN.replace(feed_forward_part=part)
    with pytest.raises(tj.UserError, match="one number"):
        tj.forward(random_params(config), TOKENS, config)


def test_adapters_reach_a_part_that_does_its_own_products():
    part = tj.Part("own", tj.FEED_FORWARD.weights, lambda p, x, *_: x @ p["up"]["kernel"] @ p["down"]["kernel"])
    config = MODERN.replace(feed_forward_part=part)
    params = random_params(config)
    adapters = jax.tree.map(lambda x: x + 0.1, init_from_spec(jax.random.key(0), lora.lora_spec(config, 2), config))
    attached, merged = (form(params, adapters, 2.0) for form in (lora.attach, lora.merge))
    close(tj.forward(attached, TOKENS, config).logits, tj.forward(merged, TOKENS, config).logits)


def running_sum(params, x, config, call):
    return tj.ATTENTION.apply(params, x, config, call) + jnp.cumsum(x, 1)


def token_shift(params, x, config, call):
    return tj.FEED_FORWARD.apply(params, jnp.pad(x, ((0, 0), (1, 0), (0, 0)))[:, :-1], config, call)


def own_positions(params, x, config, call):
    return tj.FEED_FORWARD.apply(params, x + jnp.arange(x.shape[1])[None, :, None], config, call)


@pytest.mark.parametrize("apply", [running_sum, token_shift, own_positions])
def test_a_part_that_a_cache_would_get_wrong_is_refused_by_name(apply):
    field, base = ("attention_part", tj.ATTENTION) if apply is running_sum else ("feed_forward_part", tj.FEED_FORWARD)
    config = SMALL.replace(**{field: tj.Part(apply.__name__, base.weights, apply)})
    with pytest.raises(tj.UserError, match=f"'{apply.__name__}' gives another result with a KV cache"):
        tj.generate(random_params(config), [[1, 2]], config, jax.random.key(0), max_new_tokens=2)


def test_the_built_in_networks_refuse_each_others_config():
    with pytest.raises(tj.UserError, match="tj.EXPERTS"):
        tj.FEED_FORWARD.weights(tj.Config(num_experts=8))
    with pytest.raises(tj.UserError, match="tj.FEED_FORWARD"):
        tj.EXPERTS.weights(tj.Config())
    assert tj.EXPERTS.weights(tj.Config(num_experts=8))["experts"]["up"].shape == (8, 128, 512)
