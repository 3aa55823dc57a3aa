import jax
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import SMALL, close, normal, random_params, random_tokens, same_bits

import transformer as tj

PARAMS = random_params(SMALL)
LAYER = jax.tree.map(lambda x: np.asarray(x)[0], PARAMS["blocks"])
X, MASK, TOKENS = normal(2, 5, 16), np.arange(5) < np.array([[5], [3]]), random_tokens((2, 5))


@pytest.mark.parametrize(
    ("name", "function", "params", "x", "inputs"),
    [
        ("MultiHeadAttention", tj.multi_head_attention, LAYER["attn"], X, {"context": normal(2, 7, 16)}),
        ("FeedForward", tj.feed_forward, LAYER["mlp"], X, {}),
        ("Block", tj.block, LAYER, X, {"mask": MASK}),
        ("Stack", tj.apply_blocks, {name: PARAMS[name] for name in ("blocks", "final_norm")}, X, {"mask": MASK}),
        ("Transformer", tj.forward, PARAMS, TOKENS, {}),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_module_is_its_function_and_has_its_tree(name, function, params, x, inputs):
    kind = getattr(tj.nnx, name)
    made = nnx.to_pure_dict(nnx.state(nnx.eval_shape(lambda: kind(SMALL, rngs=nnx.Rngs(0)))))
    assert jax.tree.map(np.shape, made) == jax.tree.map(np.shape, params)
    module = nnx.merge(*nnx.split(kind(SMALL, params=params)))
    close(module(x, **inputs), function(params, x, SMALL, **inputs))


def test_dropout_follows_the_mode_and_the_stream():
    config = SMALL.replace(dropout=0.5)
    module, twin = (tj.nnx.FeedForward(config, params=LAYER["mlp"], rngs=nnx.Rngs(dropout=1)) for _ in range(2))
    run, plain = nnx.jit(lambda module: module(X)), tj.feed_forward(LAYER["mlp"], X, config)
    first = run(module)
    assert same_bits(first, run(twin)) and not same_bits(first, run(module))
    close(nnx.view(module, deterministic=True)(X), plain)
    module.eval()
    close(module(X), plain)

    loaded = tj.nnx.FeedForward(config, params=LAYER["mlp"])
    close(loaded(X), plain)
    loaded.train()
    assert not np.allclose(loaded(X, rngs=nnx.Rngs(0)), plain)
    with pytest.raises(tj.UserError, match="Dropout needs random numbers"):
        loaded(X)


def test_a_module_needs_weights_that_fit():
    with pytest.raises(tj.UserError, match="Pass rngs="):
        tj.nnx.Block(SMALL)
    with pytest.raises(tj.UserError):
        tj.nnx.Transformer(SMALL.replace(d_ff=7), params=PARAMS)


@pytest.mark.slow
def test_a_sharded_optimizer_step_is_the_pure_one_and_a_cache_is_carried():
    config, mesh = SMALL.replace(attention_part=(tj.ValueEmbeddings(), None)), tj.make_mesh(fsdp=2)
    module = tj.nnx.Transformer(config, rngs=nnx.Rngs(0), mesh=mesh)
    before, shardings = jax.device_get(module.params), tj.param_shardings(config, mesh)
    assert jax.tree.map(lambda x: x.sharding, module.params) == shardings
    optimizer, tokens = nnx.Optimizer(module, optax.sgd(0.1, momentum=0.9), wrt=nnx.Param), random_tokens((4, 5))

    @nnx.jit
    def step(module, optimizer):
        optimizer.update(module, nnx.grad(lambda module: tj.cross_entropy(module(tokens).logits, tokens))(module))

    step(module, optimizer)
    grads = jax.grad(lambda params: tj.cross_entropy(tj.forward(params, tokens, config).logits, tokens))(before)
    close(module.params, jax.tree.map(lambda weight, grad: weight - 0.1 * grad, before, grads))
    assert not module.embed["tokens"][...].sharding.is_fully_replicated

    cache = module(tokens[:, :4], cache=tj.init_cache(config, 4, 5)).cache
    close(module(tokens[:, 4:], cache=cache).logits[:, 0], module(tokens).logits[:, 4])
