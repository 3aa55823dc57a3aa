import jax
import numpy as np
import pytest
import reference
from helpers import MODERN, SMALL, close, random_params, random_tokens
from jax import export

import transformer as tj

CONFIGS = {"learned": SMALL, "scanned": MODERN.replace(num_layers=3, window=(3, None), scan=True, remat="full")}


def reloaded(function, *shapes):
    return export.deserialize(export.export(jax.jit(function))(*shapes).serialize()).call


@pytest.mark.slow
@pytest.mark.parametrize("config", CONFIGS.values(), ids=CONFIGS)
def test_one_export_serves_any_batch_and_length(config):
    params, shape = random_params(config), export.symbolic_shape("b, t")
    inputs = jax.ShapeDtypeStruct(shape, np.int32), jax.ShapeDtypeStruct(shape, bool)
    call = reloaded(lambda p, tokens, mask: tj.forward(p, tokens, config, mask=mask), params, *inputs)
    for batch, length in [(1, 3), (3, 7)]:
        tokens = random_tokens((batch, length))
        mask = np.tile(np.arange(length) > 0, (batch, 1))
        close(call(params, tokens, mask).logits[-1, 1:], reference.logits(params, tokens[-1, 1:], config))


@pytest.mark.slow
@pytest.mark.parametrize("config", CONFIGS.values(), ids=CONFIGS)
def test_a_cached_step_is_exported(config):
    params, tokens = random_params(config), random_tokens((2, 5))
    batch, length = export.symbolic_shape("b, t")
    any_rows = jax.tree.map(lambda x: jax.ShapeDtypeStruct((batch, *x.shape[1:]), x.dtype), tj.init_cache(config, 1, 8))

    def step(params, tokens, cache):
        return tj.forward(params, tokens, config, cache=cache, logits="last")

    call = reloaded(step, params, jax.ShapeDtypeStruct((batch, length), np.int32), any_rows)
    cache = call(params, tokens[:, :4], tj.init_cache(config, 2, 8)).cache
    close(call(params, tokens[:, 4:], cache).logits[1], reference.logits(params, tokens[1], config)[-1])


def test_packing_dropout_and_the_loss_take_symbolic_shapes():
    config = MODERN.replace(dropout=0.1)
    params, tokens = random_params(config), random_tokens((2, 6))

    def loss(tokens):
        batch = {"tokens": tokens, "targets": tokens, "segment_ids": tokens % 2}
        return tj.language_model_loss(params, batch, config, jax.random.key(0))

    close(reloaded(loss, jax.ShapeDtypeStruct(export.symbolic_shape("b, t"), np.int32))(tokens), loss(tokens))
