"""RoutedExperts and LatentAttention. test_parity_deepseek.py checks them against transformers."""

import jax
import numpy as np
import optax
import pytest
import reference
from helpers import MODERN, close, normal, random_params, random_tokens, same_bits

import transformer as tj
from transformer.convert.hf.families import read_config, write_config
from transformer.trees import flatten
from transformer.weights import lora
from transformer.weights.init import init_from_spec
from transformer.weights.typed import Int8, as_arrays

LATENT = tj.LatentAttention(kv_rank=6, query_rank=10, rope_dim=4, value_dim=3)
ROUTED = tj.RoutedExperts(shared=8, scoring="sigmoid", groups=4, top_groups=2, scale=2.5)
PLAIN = MODERN.replace(num_layers=1, num_kv_heads=None, qk_norm=False, head_dim=6, d_ff=8, vocab_size=20)
SPARSE = PLAIN.replace(num_experts=8)
CONFIG = PLAIN.replace(
    num_layers=3, num_experts=(0, 8, 8), attention_part=LATENT, feed_forward_part=(None, ROUTED, ROUTED)
)
TOKENS = random_tokens((4, 8))
slow = pytest.mark.slow


@slow
def test_both_follow_the_protocol():
    tj.check_part(LATENT, PLAIN.replace(window=4))
    tj.check_part(ROUTED, SPARSE, field="feed_forward_part")


def test_the_cache_holds_only_the_latent_and_the_rotary_key():
    cache = jax.eval_shape(lambda: tj.init_cache(CONFIG, 2, 16))
    assert [x.shape for x in jax.tree.leaves(cache.layers)] == [(2, 1, 16, 6 + 4)] * 3


def test_cached_latents_are_not_edited_as_if_they_were_keys():
    config, edits = PLAIN.replace(attention_part=LATENT), [tj.Edit.zero("k", heads=1)]
    with pytest.raises(tj.UserError, match="cannot be edited"):
        tj.forward(random_params(config), TOKENS, config, cache=tj.init_cache(config, 4, 8), edits=edits)


@slow
def test_softmax_routing_is_the_usual_one_plus_a_gated_shared_expert():
    config = SPARSE.replace(feed_forward_part=tj.RoutedExperts(shared=5, shared_gate=True))
    params, x = tj.layer_params(random_params(config), 0)["mlp"], normal(2, 7, 16)
    found, losses = tj.feed_forward(params, x, config, return_losses=True)
    usual = {name: params[name] for name in ("router", "experts")}
    routed, expected_losses = tj.feed_forward(usual, x, SPARSE, return_losses=True)
    gate, up, down = (np.asarray(params["shared"][name]["kernel"]) for name in ("gate", "up", "down"))
    shared = (x @ gate / (1 + np.exp(-x @ gate)) * (x @ up)) @ down
    close(found, routed + shared / (1 + np.exp(-x @ np.asarray(params["shared_gate"]["kernel"]))))
    close(losses, expected_losses)


@slow
def test_the_balance_loss_is_a_mean_over_the_layers_with_experts():
    config = SPARSE.replace(num_layers=3, num_experts=(0, 8, 8))
    out = tj.forward(random_params(config), TOKENS, config, capture={"router": [1, 2]})
    by_layer = []
    for logits in np.asarray(out.activations["router"], np.float64):
        chances = reference.softmax(logits.reshape(-1, 8))
        chosen = np.argsort(-chances)[:, :2]
        by_layer.append(8 * np.bincount(chosen.ravel(), minlength=8) / len(chosen) @ chances.mean(0))
    close(100 * out.losses["balance"], np.mean(by_layer))


@slow
def test_the_balance_loss_evens_out_sigmoid_routing_and_leaves_the_bias():
    config = SPARSE.replace(feed_forward_part=tj.RoutedExperts(scoring="sigmoid"))
    params, x = tj.layer_params(random_params(config), 0)["mlp"], 1 + normal(1, 512, 16)
    params["router_bias"] *= 0.3
    assert not tj.weight_decay_mask(config)["blocks"]["mlp"]["router_bias"]

    def busiest(params):
        preferences = jax.nn.sigmoid(x[0] @ params["router"]) + params["router_bias"][None]
        return np.bincount(np.argsort(-np.asarray(preferences))[:, :2].ravel()).max() / (2 * 512 / 8)

    @jax.jit
    def step(params, state):
        gradient = jax.grad(lambda p: tj.feed_forward(p, x, config, return_losses=True)[1]["balance"])(params)
        updates, state = optax.adam(3e-3).update(gradient, state)
        return optax.apply_updates(params, updates), state

    trained, state = params, optax.adam(3e-3).init(params)
    for _ in range(150):
        trained, state = step(trained, state)
    assert busiest(params) > 2.5 and busiest(trained) < 1.3
    assert same_bits(trained["router_bias"], params["router_bias"])


@slow
def test_a_scan_with_remat_on_a_mesh_gives_the_same_gradients():
    gradient = jax.jit(jax.value_and_grad(tj.language_model_loss), static_argnums=2)
    params, batch = random_params(CONFIG), {"tokens": TOKENS, "targets": np.roll(TOKENS, -1, 1), "mask": TOKENS > 1}
    mesh = tj.make_mesh(expert=2, fsdp=2, tensor=2)
    placed = jax.device_put((params, batch), (tj.param_shardings(CONFIG, mesh), tj.batch_sharding(mesh)))
    close(gradient(*placed, CONFIG.replace(scan=True, remat="full")), gradient(params, batch, CONFIG))


@slow
def test_bfloat16_int8_and_lora_with_and_without_a_cache(tmp_path):
    every = tj.RoutedExperts(shared=8, shared_gate=True, scoring="sigmoid")  # so that rounding changes no choice
    config = PLAIN.replace(num_experts=2, attention_part=LATENT, feed_forward_part=every)
    params = random_params(config)
    tj.Model(params, config).save(tmp_path / "model")

    def assert_both_forms(params, config, expected, tolerance):
        for cache in (None, tj.init_cache(config, 4, 8)):
            close(tj.forward(params, TOKENS, config, cache=cache).logits, expected, tolerance)

    tj.load(tmp_path / "model", dtype="bfloat16").save(tmp_path / "narrow")
    narrow = tj.load(tmp_path / "narrow", dtype="bfloat16")
    assert same_bits(narrow.params["blocks"]["mlp"]["router_bias"], params["blocks"]["mlp"]["router_bias"])
    assert_both_forms(narrow.params, narrow.config, tj.forward(params, TOKENS, config).logits, 0.05)

    rounded = tj.load(tmp_path / "model", quantize="int8").params
    assert isinstance(rounded["blocks"]["attn"]["kv_up"]["kernel"], Int8)
    adapters = jax.tree.map(lambda x: x + 0.1, init_from_spec(jax.random.key(0), lora.lora_spec(config, 2), config))
    assert {"blocks/attn/kv_up/lora/a", "blocks/mlp/shared/up/lora/a"} <= flatten(adapters).keys()
    attached = lora.attach(rounded, adapters, 0.5)
    assert_both_forms(attached, config, tj.forward(as_arrays(attached), TOKENS, config).logits, 5e-3)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(feed_forward_part=ROUTED, num_experts=0), "needs num_experts"),
        (dict(feed_forward_part=ROUTED, num_experts=6), "groups=4 must divide"),
        (dict(feed_forward_part=ROUTED, experts_per_token=5), "more than the 4 experts"),
        (dict(feed_forward_part=ROUTED, mlp_bias=True), "no biases"),
        (dict(feed_forward_part=tj.RoutedExperts(top_groups=2)), "more than groups=1"),
        (dict(feed_forward_part=tj.RoutedExperts(shared_gate=True)), "needs a shared expert"),
        (dict(attention_part=LATENT, num_kv_heads=2), "num_kv_heads"),
        (dict(attention_part=LATENT, head_dim=4), "rope_dim must be"),
    ],
)
def test_mistakes(changes, message):
    with pytest.raises(tj.UserError, match=message):
        tj.count_params(SPARSE.replace(**changes))


def test_the_default_deepseek_has_671_billion_weights():
    assert round(tj.count_params(read_config({"model_type": "deepseek_v3"})[1]) / 1e9) == 671


@pytest.mark.parametrize(
    "settings",
    [
        dict(quantization_config=dict(quant_method="fp8", fmt="e4m3")),
        dict(scoring_func="softmax"),
        dict(topk_method="greedy"),
        dict(moe_layer_freq=2),
        dict(n_shared_experts=0),
        dict(n_group=None),
        dict(rope_scaling=dict(type="yarn", factor=4, mscale=0.7)),
        dict(rope_scaling=dict(type="linear", factor=4, mscale=1, mscale_all_dim=1)),
    ],
)
def test_a_setting_that_is_not_computed_is_named(settings):
    with pytest.raises(tj.UserError, match=next(iter(settings))):
        read_config({"model_type": "deepseek_v3"} | settings)


def test_only_what_deepseek_computes_is_exported_as_it():
    assert write_config(CONFIG.replace(attention_part=tj.LatentAttention()), None)["model_type"] == "deepseek_v3"
    gated = tj.RoutedExperts(shared=8, shared_gate=True, scoring="sigmoid")
    for changes in (dict(num_layers=4), dict(feed_forward_part=(None, gated, gated))):  # a dense layer comes last
        with pytest.raises(tj.UserError, match="fits no Hugging Face family"):
            write_config(CONFIG.replace(**changes), None)
