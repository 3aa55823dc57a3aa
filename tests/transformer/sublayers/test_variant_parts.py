"""The parts of Phi-3, OLMo 3 and Gemma 4. test_parity_variants.py holds their numbers to transformers'."""

import jax
import numpy as np
import pytest
from helpers import MODERN, close, random_params, random_tokens, same_bits

import transformer as tj
from transformer.sublayers.gemma_attention import GemmaAttention
from transformer.sublayers.gemma_feed_forward import GemmaFeedForward
from transformer.sublayers.olmo_attention import OlmoAttention
from transformer.sublayers.partial_rope import PartialRope
from transformer.weights import lora
from transformer.weights.init import init_from_spec
from transformer.weights.typed import as_arrays

pytestmark = pytest.mark.slow

PLAIN = MODERN.replace(qk_norm=False)
LONG_ROPE = PartialRope(0.5, (1.5,), (4.0,), original_len=32, factor=4.0)
SHARING = GemmaAttention(0.5, keys_as_values=True, sharing="lends"), GemmaAttention(0.5, sharing="borrows")
EMBEDDING = GemmaFeedForward(8, embedding_width=4, embeds=True), GemmaFeedForward(8, embedding_width=4)
MODELS = {
    "phi and olmo": PLAIN.replace(num_layers=4, attention_part=(LONG_ROPE, OlmoAttention())),
    "gemma": MODERN.replace(
        num_layers=3,
        num_experts=2,
        norm_position="both",
        attention_part=(*SHARING, SHARING[1]),
        feed_forward_part=(*EMBEDDING, EMBEDDING[1]),
    ),
}
TOKENS = random_tokens((4, 6))


def test_each_is_causal_and_decodes_as_it_trains():
    tj.check_part((LONG_ROPE, OlmoAttention()), PLAIN)
    tj.check_part(SHARING, MODERN.replace(window=3))
    tj.check_part(EMBEDDING, MODERN.replace(num_experts=3), field="feed_forward_part")


def test_long_rope_gives_no_numbers_beyond_its_original_context():
    config = PLAIN.replace(num_layers=1, attention_part=LONG_ROPE)
    logits = tj.forward(random_params(config), random_tokens((1, 33)), config).logits
    assert np.isnan(logits[0, 32]).all()


@pytest.mark.parametrize("config", MODELS.values(), ids=MODELS)
def test_scan_remat_and_a_mesh_give_the_same_gradients(config):
    def loss(params, config):
        return (tj.forward(params, TOKENS, config).logits ** 2).mean()

    params, gradient = random_params(config), jax.jit(jax.grad(loss), static_argnums=1)
    placed = jax.device_put(params, tj.param_shardings(config, tj.make_mesh(2, 2, 2)))
    close(gradient(placed, config.replace(scan=True, remat="full")), gradient(params, config), 1e-4)


@pytest.mark.parametrize("config", MODELS.values(), ids=MODELS)
def test_bfloat16_int8_and_lora_work(config, tmp_path):
    config = config.replace(scan=True)
    params = random_params(config)
    exact = tj.forward(params, TOKENS, config).logits
    close(tj.forward(params, TOKENS, config.replace(dtype="bfloat16")).logits, exact, 0.1)

    tj.Model(params, config).save(tmp_path / "model")
    assert same_bits(tj.load(tmp_path / "model").params, params)
    rounded = tj.load(tmp_path / "model", quantize="int8").params
    adapters = jax.tree.map(lambda x: x + 0.1, init_from_spec(jax.random.key(0), lora.lora_spec(config, 2), config))
    attached = lora.attach(rounded, adapters, 0.5)
    close(tj.forward(attached, TOKENS, config).logits, tj.forward(as_arrays(attached), TOKENS, config).logits, 2e-2)
