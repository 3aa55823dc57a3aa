"""Meshes that users make themselves: Explicit axes, and names of their own."""

import contextlib

import jax
import numpy as np
import pytest
from helpers import MODERN, SMALL, close, normal, random_params, random_tokens
from jax.sharding import AxisType, PartitionSpec

import transformer as tj

RULES = {"heads": "mp", "mlp": "mp", "vocab": "mp", "batch": "dp"}
CONFIG = MODERN.replace(vocab_size=20, window=(3, None))
PARAMS, TOKENS = random_params(CONFIG), random_tokens((4, 8))


def mesh_of(names=("dp", "mp"), **options):
    return jax.make_mesh((2, 2), names, devices=jax.devices()[:4], **options)


def placed(mesh, rules=RULES):
    return jax.device_put((PARAMS, TOKENS), (tj.param_shardings(CONFIG, mesh, rules), tj.batch_sharding(mesh, rules)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mesh", "rules", "is_set", "way"),
    [
        (mesh_of(), RULES, True, dict(scan=True, remat="dots")),
        (mesh_of(), RULES, False, {}),
        (mesh_of(("fsdp", "tensor")), None, True, {}),
        (mesh_of(("data", "mp"), axis_types=(AxisType.Auto,) * 2), {"heads": "mp", "mlp": "mp"}, True, {}),
    ],
    ids=["explicit", "explicit and not set", "explicit with our names", "auto with one of our names"],
)
def test_logits_and_gradients_are_one_devices(mesh, rules, is_set, way):
    def run(params, tokens, config):
        batch = {"tokens": tokens, "targets": tokens, "segment_ids": tokens % 2}
        return tj.forward(params, tokens, config).logits, jax.grad(tj.language_model_loss)(params, batch, config)

    run = jax.jit(run, static_argnums=2)
    with jax.set_mesh(mesh) if is_set else contextlib.nullcontext():
        logits, gradient = run(*placed(mesh, rules), CONFIG.replace(**way))
    assert logits.addressable_shards[0].data.shape[0] == 2
    assert gradient["blocks"]["mlp"]["up"]["kernel"].addressable_shards[0].data.shape[2] == 32
    close((logits, gradient), run(PARAMS, TOKENS, CONFIG))


def test_a_cache_is_carried_through_a_scan_on_explicit_axes():
    def decode(params, tokens):
        def step(cache, column):
            out = tj.forward(params, column[:, None], CONFIG, cache=cache, logits="last")
            return out.cache, out.logits

        return jax.lax.scan(step, tj.init_cache(CONFIG, 4, 8, rings=False), tokens.T)

    with jax.set_mesh(mesh_of()):
        cache, logits = jax.jit(decode)(*placed(mesh_of()))
        assert cache.select([3, 3]).truncate(5).length.tolist() == [5, 5]
    close(np.swapaxes(np.asarray(logits), 0, 1), tj.forward(PARAMS, TOKENS, CONFIG).logits)


@pytest.mark.slow
def test_the_smaller_functions_on_explicit_axes():
    def run(params, tokens):
        layer, config = tj.layer_params(params, 0), CONFIG.replace(window=3)
        x = tj.block(layer, tj.embed(params, tokens, config), config, mask=tokens > 2)
        x = tj.multi_head_attention(layer["attn"], x, config, context=tj.feed_forward(layer["mlp"], x, config))
        heads = x.reshape(4, 8, 4, 4)
        x = tj.apply_blocks(params, tj.dot_product_attention(heads, heads, heads).reshape(x.shape), CONFIG)
        return tj.cross_entropy(tj.unembed(params, x, config), tokens), tj.logit_lens(params, x, config)

    with jax.set_mesh(mesh_of()):
        found = run(*placed(mesh_of()))
    close(found, run(PARAMS, TOKENS))


def test_rules_say_what_is_split():
    shardings = tj.param_shardings(SMALL, mesh_of(), rules={"mlp": "mp", "embed": "dp", "heads": None})["blocks"]
    assert shardings["mlp"]["down"]["kernel"].spec == PartitionSpec(None, "mp", "dp")
    assert shardings["attn"]["q"]["kernel"].spec == PartitionSpec(None, "dp")
    rows = jax.device_put(normal(4, 3), tj.batch_sharding(mesh_of(), rules={"batch": ("dp", "mp")}))
    assert rows.addressable_shards[0].data.shape == (1, 3)


@pytest.mark.parametrize(
    ("rules", "message"),
    [(None, "No sharding rule matches"), ({"heads": "tp"}, "names 'tp'"), ({"head": "mp"}, "'head'.*heads")],
)
def test_rules_that_match_nothing_are_refused(rules, message):
    with pytest.raises(tj.UserError, match=message):
        tj.param_shardings(SMALL, mesh_of(), rules)


def test_a_batch_that_nothing_splits_is_not_passed_over():
    with pytest.raises(tj.UserError, match="No sharding rule matches"):
        tj.batch_sharding(mesh_of())
    with pytest.warns(UserWarning, match="'batch': 'dp'"):
        tj.batch_sharding(mesh_of(), rules={"heads": "mp"})
