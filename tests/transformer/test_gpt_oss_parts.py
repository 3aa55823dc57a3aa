"""SinkAttention and ClampedExperts as parts. convert/test_parity_gpt_oss.py checks what they compute."""

import jax
import numpy as np
import pytest
from helpers import MODERN, close, random_params, random_tokens

import transformer as tj
from train.devices.cost import training_backend
from transformer.devices import Chip
from transformer.functional import passes
from transformer.kernels import cudnn_calls
from transformer.kernels.choice import KERNELS
from transformer.sublayers.clamped_experts import ClampedExperts
from transformer.sublayers.sink_attention import SinkAttention
from transformer.trees import flatten
from transformer.weights import lora
from transformer.weights.init import init_from_spec
from transformer.weights.spec import model_spec
from transformer.weights.typed import Int8, as_arrays

YARN = dict(rope_scaling="yarn", rope_factor=2.0, rope_original_len=16)
BASE = MODERN.replace(qk_norm=False, bias=True, window=(4, None), num_experts=4, d_ff=12, **YARN)
CONFIG = BASE.replace(attention_part=SinkAttention(truncate_yarn=False), feed_forward_part=ClampedExperts(limit=1.5))
TOKENS = random_tokens((4, 8))


def logits(params, config, tokens=TOKENS):
    return tj.forward(params, tokens, config).logits


@pytest.mark.slow
@pytest.mark.parametrize("field", ["attention_part", "feed_forward_part"])
def test_each_is_causal_ignores_padding_and_decodes_as_it_trains(field):
    tj.check_part(getattr(CONFIG, field), BASE, field=field)


@pytest.mark.parametrize(("kernel", "chip"), [("cudnn", Chip("gpu", "9.0")), ("splash", Chip("tpu"))])
def test_no_kernel_that_would_drop_the_sinks_is_used(kernel, chip, monkeypatch):
    used = []
    monkeypatch.setattr(passes, "chip_of", lambda x: chip)
    monkeypatch.setattr(cudnn_calls, "version", lambda: cudnn_calls.HALF_TILES_FROM)
    monkeypatch.setitem(KERNELS, kernel, lambda q, *others: used.append(kernel) or q)

    def trace(config):
        jax.eval_shape(lambda params: logits(params, config, random_tokens((1, 128))), random_params(config))

    usual = MODERN.replace(num_layers=1, head_dim=8, max_len=128, dtype="bfloat16", vocab_size=23)
    sinks = usual.replace(attention_part=SinkAttention())
    trace(sinks)
    assert not used and training_backend(sinks, 128, chip)[0] == "plain"
    with pytest.raises(tj.UserError, match="no attention sinks"):
        trace(sinks.replace(attention=kernel))
    trace(usual)
    assert used
    jax.clear_caches()  # or a later test could find the stand-in's trace


@pytest.mark.parametrize("change", [dict(num_experts=0), dict(gated=False), dict(activation="gelu")])
def test_clamped_experts_refuse_what_they_would_ignore(change):
    with pytest.raises(tj.UserError, match=next(iter(change))):
        model_spec(CONFIG.replace(**change))


def test_the_experts_biases_get_neither_weight_decay_nor_muon():
    decayed, by_muon = (choose(CONFIG)["blocks"]["mlp"]["experts"] for choose in (tj.weight_decay_mask, tj.muon_axes))
    for name in decayed:
        assert decayed[name] == (by_muon[name] is not None) == (not name.endswith("_bias"))


@pytest.mark.slow
def test_scan_remat_blockwise_attention_and_a_mesh_give_the_same_gradients():
    def loss(params, config):
        out = tj.forward(params, TOKENS, config)
        return (out.logits**2).mean() + out.losses["balance"]

    params, gradient = random_params(CONFIG), jax.jit(jax.grad(loss), static_argnums=1)
    placed = jax.device_put(params, tj.param_shardings(CONFIG, tj.make_mesh(1, 2, 2, expert=2)))
    expected = gradient(params, CONFIG.replace(scan=False))
    close(gradient(placed, CONFIG.replace(scan=True, remat="full", attention="blockwise")), expected)
    assert all(np.abs(x).max() > 0 for x in jax.tree.leaves(expected))


@pytest.mark.slow
def test_bfloat16_int8_and_lora_work_and_our_own_model_is_exported(tmp_path):
    config = CONFIG.replace(experts_per_token=4)  # so that rounding cannot change a token's experts
    params = random_params(config)
    close(logits(params, config.replace(dtype="bfloat16")), logits(params, config), 0.05)

    tj.Model(params, config).save(tmp_path / "hf", format="hf")
    tj.load(tmp_path / "hf").save(tmp_path / "ours")
    rounded = tj.load(tmp_path / "ours", quantize="int8")
    assert rounded.details["family"] == "gpt_oss" and rounded.config.feed_forward_part == config.feed_forward_part
    assert isinstance(rounded.params["blocks"]["mlp"]["experts"]["up"], Int8)
    close(logits(rounded.params, config), logits(params, config), 0.05)

    adapters = jax.tree.map(lambda x: x + 0.1, init_from_spec(jax.random.key(0), lora.lora_spec(config, 2), config))
    assert "blocks/attn/q/lora/a" in flatten(adapters)
    attached = lora.attach(rounded.params, adapters, 0.5)
    close(logits(attached, config), logits(as_arrays(attached), config), 5e-3)
