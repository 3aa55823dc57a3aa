"""Gated DeltaNet and gated attention. The Qwen families hold both to transformers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import MODERN, close, normal, random_params, random_tokens, unoptimised

import transformer as tj
from transformer.sublayers.delta import FORGET, GatedDeltaNet
from transformer.sublayers.delta_rule import delta_rule
from transformer.sublayers.gated_attention import GatedAttention
from transformer.weights import lora
from transformer.weights.init import init_from_spec
from transformer.weights.typed import Int8, as_arrays

HYBRID = MODERN.replace(head_dim=16, attention_part=(GatedDeltaNet(key_heads=2, value_size=6), GatedAttention(0.5)))
TOKENS = random_tokens((2, 8))


def token_by_token(memory, q, k, v, beta, log_decay):
    memory, outputs = memory.astype(np.float64), np.zeros(v.shape)
    for b, t, h in np.ndindex(beta.shape):
        memory[b, h] *= np.exp(log_decay[b, t, h])
        memory[b, h] += np.outer(k[b, t, h], beta[b, t, h] * (v[b, t, h] - k[b, t, h] @ memory[b, h]))
        outputs[b, t, h] = q[b, t, h] @ memory[b, h]
    return memory, outputs


def hard_inputs(length):
    """Head 0 is ordinary. Head 1 writes one key in full and never fades. Head 2 mixes strong and weak decay."""
    q, k, v = (normal(2, length, 3, size, seed=seed) for seed, size in enumerate((5, 5, 7)))
    k[:, :, 1] = k[:, :1, 1]
    beta, log_decay = 1 / (1 + np.exp(normal(2, length, 3))), -0.05 * abs(normal(2, length, 3, seed=1))
    beta[..., 1], log_decay[..., 1], log_decay[:, 3::20, 2] = 1, 0, FORGET
    return normal(2, 3, 5, 7), q, k / np.linalg.norm(k, axis=-1, keepdims=True), v, beta, log_decay


@pytest.mark.parametrize("length", [1, 150])
@unoptimised()
def test_the_delta_rule_is_exact_with_repeated_keys_and_strong_decay(length):
    inputs = hard_inputs(length)
    close(jax.jit(delta_rule)(*inputs), token_by_token(*inputs), 5e-6)


@pytest.mark.slow
def test_chunks_have_the_recurrences_gradients():
    def by_token(memory, *tokens):
        singly = [x.swapaxes(0, 1)[:, :, None] for x in tokens]
        return jax.lax.scan(lambda memory, token: delta_rule(memory, *token), memory, singly)

    def gradients(rule):
        return jax.jit(jax.grad(lambda inputs: sum(jnp.sin(x).sum() for x in rule(*inputs))))(hard_inputs(70))

    close(gradients(delta_rule), gradients(by_token))


@pytest.mark.slow
def test_memory_is_linear_in_the_length_and_a_cache_does_not_grow():
    config = MODERN.replace(num_layers=1, attention_part=GatedDeltaNet())
    weights = jax.tree.map(lambda w: np.zeros(w.shape, np.float32), config.attention_part.weights(config))

    def saved(length):
        def backward(x):
            return jax.vjp(lambda x: tj.multi_head_attention(weights, x, config), x)[1]

        return sum(x.size for x in jax.tree.leaves(jax.eval_shape(backward, normal(1, length, 16))))

    assert saved(4096) <= 16 * saved(256)
    short, long = (tj.init_cache(config, 1, length) for length in (4, 32))
    assert long.layers == ((),) and jax.tree.map(np.shape, short.states) == jax.tree.map(np.shape, long.states)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("part", "length"),
    [(GatedDeltaNet(6, 2, 3, 5), 67), (GatedDeltaNet(conv_size=1), 4), (GatedAttention(0.5), 11)],
    ids=["chunks", "no convolution", "attention"],
)
@unoptimised()
def test_the_parts_are_causal_and_decode_as_they_train(part, length):
    tj.check_part(part, length=length, tolerance=2e-5)


def test_shapes_that_cannot_be_are_refused():
    with pytest.raises(tj.UserError, match="heads=4 must be a multiple of key_heads=3"):
        tj.count_params(MODERN.replace(attention_part=GatedDeltaNet(key_heads=3)))
    with pytest.raises(tj.UserError, match="needs causal=True"):
        tj.count_params(MODERN.replace(attention_part=GatedDeltaNet(), causal=False))


@pytest.mark.slow
@unoptimised()
def test_scan_remat_and_a_mesh_give_the_same_gradients():
    def loss(params, config):
        mask, segments = np.array([[1, 0, 1, 1, 1, 1, 1, 0]] * 2, bool), np.array([[1] * 4 + [2] * 4] * 2)
        logits = tj.forward(params, TOKENS, config, mask=mask, segment_ids=segments).logits
        return (logits[mask] ** 2).mean()

    config = HYBRID.replace(num_layers=4)
    params, gradient = random_params(config), jax.jit(jax.grad(loss), static_argnums=1)
    placed = jax.device_put(params, tj.param_shardings(config, tj.make_mesh(1, 2, 2, devices=jax.devices()[:4])))
    close(gradient(placed, config.replace(scan=True, remat="full")), gradient(params, config), 1e-4)


@pytest.mark.slow
@unoptimised()
def test_bfloat16_int8_and_lora(tmp_path):
    params, config = random_params(HYBRID), HYBRID.replace(dtype="bfloat16")
    out = tj.forward(params, TOKENS, config, cache=tj.init_cache(config, 2, 8))
    assert out.cache.states[0]["attn"]["memory"].dtype == jnp.float32
    close(out.logits, tj.forward(params, TOKENS, HYBRID).logits, 0.05)

    tj.Model(params, HYBRID).save(tmp_path / "model")
    rounded = tj.load(tmp_path / "model", quantize="int8").params
    assert all(isinstance(group["attn"]["gate"]["kernel"], Int8) for group in rounded["blocks"].values())
    adapters = jax.tree.map(lambda x: x + 0.1, init_from_spec(jax.random.key(0), lora.lora_spec(HYBRID, 2), HYBRID))
    attached = lora.attach(rounded, adapters, 0.5)
    close(tj.forward(attached, TOKENS, HYBRID).logits, tj.forward(as_arrays(attached), TOKENS, HYBRID).logits, 2e-2)


@pytest.mark.slow
@unoptimised()
def test_one_export_serves_any_length_and_a_gpu():
    def logits(tokens):
        return tj.forward(params, tokens, HYBRID, mask=tokens > 3).logits

    params, any_shape = random_params(HYBRID), jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, t"), np.int32)
    exported = jax.export.export(jax.jit(logits), platforms=["cpu", "cuda"])(any_shape)
    close(exported.call(TOKENS)[TOKENS > 3], logits(TOKENS)[TOKENS > 3])


def test_muon_leaves_the_convolution_to_adamw():
    axes = tj.muon_axes(tj.Config(vocab_size=9, attention_part=tj.GatedDeltaNet()))["blocks"]["attn"]
    assert set(axes["conv"].values()) == {None} and axes["q"]["kernel"] is not None
