"""Encoder-decoder models, and the settings that T5, BART, Gemma and ModernBERT need."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from helpers import MODERN, SMALL, close, normal, random_params, random_tokens
from jax import export

import transformer as tj
from transformer import linen
from transformer.trees import flatten
from transformer.weights import lora

RELATIVE = dict(positions="none", relative_buckets=8, relative_distance=7, attention_scale=1.0, logit_scale=0.25)
CONFIGS = {
    "like T5": MODERN.replace(encoder_layers=3, scan=True, remat="full", **RELATIVE),
    "like BART": SMALL.replace(
        encoder_layers=1, norm_position="post", final_norm=False, embed_norm=True, embed_scale=4.0, head="biased"
    ),
}
PLAIN = MODERN.replace(encoder_layers=1)
TOKENS, SOURCE = random_tokens((2, 6)), random_tokens((2, 10), seed=1)
REAL = np.arange(10) >= np.array([[0], [3]])
each_config = pytest.mark.parametrize("config", CONFIGS.values(), ids=CONFIGS)


def in_numpy(params, config):
    return np.stack([reference.logits(params, TOKENS[i], config, SOURCE[i][REAL[i]]) for i in range(2)])


@each_config
def test_logits_with_a_padded_source_and_through_the_cache(config):
    params, source = random_params(config), np.where(REAL, SOURCE, -5)
    expected = in_numpy(params, config)
    close(tj.forward(params, TOKENS, config, source=source, source_mask=REAL).logits, expected)
    first = tj.forward(
        params, TOKENS[:, :5], config, source=source, source_mask=REAL, cache=tj.init_cache(config, 2, 8)
    )
    cache = first.cache.truncate(5).select([1, 0])
    close(tj.forward(tj.unstack_params(params), TOKENS[::-1, 5:], config, cache=cache).logits, expected[::-1, 5:])


@pytest.mark.parametrize(
    "config",
    [
        MODERN.replace(
            num_layers=3, norm_position="both", window=(3, None), rope_theta=(10.0, 1e3), rope_scaling="linear"
        ).replace(rope_factor=(1.0, 4.0), attention_cap=2.0, logit_cap=3.0, attention_scale=0.3, scan=True),
        MODERN.replace(causal=False, first_norm=False, embed_norm=True, head="mlm", scan=True),
        SMALL.replace(causal=False, relative_buckets=8, relative_distance=7, attention="blockwise"),
    ],
    ids=["like Gemma", "like ModernBERT", "like MPNet"],
)
def test_one_stack_with_the_newer_settings(config):
    params = random_params(config)
    close(tj.forward(params, SOURCE, config).logits[1], reference.logits(params, SOURCE[1], config))


def test_encode_and_the_decoder_alone_make_the_whole():
    params = random_params(PLAIN)
    encoded = tj.encode(params, SOURCE, PLAIN, mask=REAL)
    close(encoded[1, 3:], reference.encode(params, SOURCE[1, 3:], PLAIN))
    hidden = tj.apply_blocks(params, tj.embed(params, TOKENS, PLAIN), PLAIN, context=encoded, context_mask=REAL)
    close(tj.unembed(params, hidden, PLAIN), in_numpy(params, PLAIN))


def test_a_cached_step_does_not_project_the_source_again():
    params = random_params(PLAIN)
    cache = jax.eval_shape(lambda: tj.forward(params, TOKENS, PLAIN, source=SOURCE, cache=tj.init_cache(PLAIN, 2, 8)))
    step = jax.jit(lambda params, cache: tj.forward(params, TOKENS[:, :1], PLAIN, cache=cache).logits)
    assert "2x10x16" not in step.lower(params, cache.cache).as_text()


@pytest.mark.slow
@each_config
def test_packed_pairs_give_each_pairs_loss_and_gradient_on_a_mesh(config):
    params, mesh = random_params(config), tj.make_mesh(2, 2, 2)
    apart = dict(tokens=TOKENS, targets=TOKENS[:, ::-1], source=SOURCE, source_mask=REAL)
    packed = {name: x.reshape(1, -1) for name, x in apart.items()}
    packed |= dict(segment_ids=np.repeat([[4, 2]], 6, 1), source_segment_ids=np.repeat([[4, 2]], 10, 1))
    both = jax.jit(jax.value_and_grad(lambda params, batch: tj.language_model_loss(params, batch, config)))
    close(both(jax.device_put(params, tj.param_shardings(config, mesh)), packed), both(params, apart))


def test_the_encoder_and_cross_attention_have_sites():
    config = CONFIGS["like T5"]
    params, edits = random_params(config), [tj.Edit.zero("encoder_resid", layers=-1, positions=8)]
    capture = {"cross_attn_weights": None, "encoder_resid": [2], "encoder_embed": None, "resid": None}
    seen = tj.forward(params, TOKENS, config, source=SOURCE, source_mask=REAL, capture=capture, edits=edits).activations
    weights = np.asarray(seen["cross_attn_weights"])
    assert weights.shape == (2, 2, 4, 6, 10) and not weights[:, 1, ..., :3].any()
    close(weights.sum(-1), np.ones((2, 2, 4, 6)))
    assert np.argwhere((seen["encoder_resid"] == 0).all(-1) & REAL).tolist() == [[0, 0, 8]]
    close(seen["encoder_embed"][0], params["embed"]["tokens"][SOURCE[0]])


@pytest.mark.slow
def test_linen_export_and_adapters_cover_both_stacks():
    module = linen.Transformer(PLAIN)
    params = module.init(jax.random.key(0), TOKENS, source=SOURCE)["params"]
    assert sum(x.size for x in jax.tree.leaves(params)) == tj.count_params(PLAIN)
    shapes = [jax.ShapeDtypeStruct((2, length), np.int32) for length in export.symbolic_shape("t, s")]
    apply = jax.jit(lambda tokens, source: module.apply({"params": params}, tokens, source=source).logits)
    close(export.export(apply)(*shapes).call(TOKENS, SOURCE)[0], reference.logits(params, TOKENS[0], PLAIN, SOURCE[0]))
    assert {"encoder/blocks/attn/q/lora/a", "blocks/cross/k/lora/b"} <= flatten(lora.lora_spec(PLAIN, 2)).keys()


@pytest.mark.parametrize(
    ("config", "inputs", "message"),
    [
        (PLAIN, {}, "Pass source="),
        (PLAIN, dict(cache=tj.init_cache(PLAIN, 2, 8)), "Pass source="),
        (MODERN, dict(source=SOURCE), "no encoder"),
        (PLAIN, dict(source=SOURCE[:1]), "batch size of 2, and source has 1"),
        (PLAIN, dict(source=SOURCE + 19), "In the source: Token id"),
        (PLAIN, dict(source=normal(2, 3, 5)), "In the source: .*d_model"),
        (PLAIN, dict(source=SOURCE, segment_ids=TOKENS), "source_segment_ids"),
        (CONFIGS["like BART"], dict(source=jnp.zeros((2, 33), int)), "In the source: 33 tokens do not fit"),
    ],
)
def test_mistakes_with_the_source(config, inputs, message):
    with pytest.raises(tj.UserError, match=message):
        tj.forward(random_params(config), TOKENS, config, **inputs)
