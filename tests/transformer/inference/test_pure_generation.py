"""`generate` on arrays, against the float64 reference, which has no cache and no padding."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from helpers import MODERN, SMALL, byte_model, close, random_params, random_tokens, same_bits
from jax.sharding import PartitionSpec
from scipy.special import log_softmax

import transformer as tj
from transformer.inference import generation

CONFIG = SMALL.replace(tie_embeddings=False)
PARAMS, KEY = random_params(CONFIG), jax.random.key(0)
RULES = {"batch": "dp", "heads": "mp", "mlp": "mp"}
# Padding on neither side, on the left, on the right and in the middle. It holds ids that are out of range.
MASK = np.array([[1, 1, 1, 1, 1], [0, 0, 0, 1, 1], [1, 0, 0, 0, 0], [0, 1, 0, 1, 1]], bool)
TOKENS = np.where(MASK, random_tokens(MASK.shape), -7)
WINDOWS_IN_A_SCAN = {"window": (4, None), "num_layers": 3, "scan": True}


def run(params=PARAMS, tokens=TOKENS, config=CONFIG, key=KEY, **options):
    return tj.generate(params, tokens, config, key, **{"max_new_tokens": 6, "mask": MASK} | options)


def expected_logits(new_tokens, params=PARAMS, config=CONFIG):
    """[B,N,V]: the logits that each new token was drawn from."""
    texts = [[*prompt[real], *new[:-1]] for prompt, real, new in zip(TOKENS, MASK, np.asarray(new_tokens), strict=True)]
    return np.stack([reference.logits(params, text, config)[-new_tokens.shape[1] :] for text in texts])


def chosen(logits, tokens):
    return np.take_along_axis(log_softmax(logits, -1), np.asarray(tokens)[..., None], -1)[..., 0]


def check(out, params=PARAMS, config=CONFIG):
    assert out.mask.all()
    close(out.logprobs, chosen(expected_logits(out.tokens, params, config), out.tokens))


@pytest.mark.parametrize(
    "settings", [{}, {"temperature": 0.6}, {"top_k": 3}, {"temperature": 2, "top_p": 0.7}], ids=str
)
def test_logprobs_are_the_models_and_sampling_logprobs_the_samplers(settings):
    out = run(**settings)
    check(out)
    scaled = expected_logits(out.tokens) / settings.get("temperature", 1)
    chances = np.exp(log_softmax(scaled, -1))
    is_better = scaled[..., None, :] > scaled[..., None]
    kept = is_better.sum(-1) < settings.get("top_k", 99)
    kept &= (is_better * chances[..., None, :]).sum(-1) < settings.get("top_p", 2)
    close(out.sampling_logprobs, chosen(np.where(kept, scaled, -np.inf), out.tokens))


def test_greedy_takes_the_best_token_for_certain():
    out = run(temperature=0)
    check(out)
    assert (out.tokens == expected_logits(out.tokens).argmax(-1)).all() and (out.sampling_logprobs == 0).all()


def test_rows_and_steps_draw_independently_from_the_model():
    out = run(tokens=np.full((8000, 1), 3), mask=None, max_new_tokens=2)
    first = np.exp(log_softmax(reference.logits(PARAMS, [3], CONFIG)[-1]))
    second = np.exp([log_softmax(reference.logits(PARAMS, [3, token], CONFIG)[-1]) for token in range(19)])
    pairs = np.bincount(out.tokens[:, 0] * 19 + out.tokens[:, 1], minlength=19 * 19).reshape(19, 19)
    close(pairs / 8000, first[:, None] * second, 0.01)


def test_a_row_keeps_its_end_token_and_is_padded_after_it():
    free = jax.device_get(run())
    ends = [free.tokens[0, 0], free.tokens[1, 3]]
    is_end = np.isin(free.tokens, ends)
    real = is_end.cumsum(1) - is_end == 0
    out = run(end_ids=ends, pad_id=-1)
    assert (out.mask == real).all() and len(set(real.sum(1))) > 1
    assert (out.tokens == np.where(real, free.tokens, -1)).all()
    close([out.logprobs, out.sampling_logprobs], [free.logprobs * real] * 2)


def test_new_weights_keys_settings_and_prompts_compile_nothing():
    first, other, key, temperature = run(), random_params(CONFIG, 1), jax.random.key(1), jnp.array(0.5)
    with tj.no_recompile():
        again, reseeded, changed = run(), run(key=key), run(other, temperature=temperature, top_k=4, top_p=0.9)
        run(tokens=abs(TOKENS), mask=None, temperature=0)
    assert same_bits(first, again) and not np.array_equal(first.tokens, reseeded.tokens)
    check(changed, other)


def test_under_jit_what_cannot_raise_is_nan_or_empty():
    jitted = jax.jit(lambda tokens, mask, temperature: run(tokens=tokens, mask=mask, temperature=temperature))
    assert same_bits(jitted(TOKENS, MASK, 1.0), run())
    assert np.isnan(jitted(TOKENS, MASK, -1.0).logprobs).all()
    tokens, mask = TOKENS.copy(), MASK.copy()
    tokens[0, 0], mask[2] = 19, False
    out = jitted(tokens, mask, 1.0)
    assert np.isnan(out.logprobs).all(1).tolist() == [True, False, False, False]
    assert out.mask.sum(1).tolist() == [6, 6, 0, 6]


@pytest.mark.slow
def test_under_vmap_scan_and_shard_map():
    keys, temperatures = jax.random.split(KEY, 2), jnp.array([0.0, 1.5])

    def one(key, temperature):
        return run(key=key, temperature=temperature, end_ids=5)

    expected = jax.tree.map(lambda *x: np.stack(x), *map(one, keys, temperatures))
    close(jax.vmap(one)(keys, temperatures), expected)
    close(jax.lax.map(lambda pair: one(*pair), (keys, temperatures)), expected)
    rows, mesh = PartitionSpec("data"), tj.make_mesh(2, devices=jax.devices()[:2])
    by_rows = jax.shard_map(lambda t, m: run(tokens=t, mask=m), mesh=mesh, in_specs=rows, out_specs=rows)
    check(jax.jit(by_rows)(TOKENS, MASK))


@pytest.mark.slow
def test_a_policy_gradient_step_that_generates_inside_grad_raises_the_reward():
    prompts = np.full((64, 1), 3)

    def loss(params, key):
        out = run(params, prompts, key=key, mask=None, max_new_tokens=3)
        logits = tj.forward(params, jnp.hstack([prompts, out.tokens[:, :-1]]), CONFIG).logits
        logprobs = jnp.take_along_axis(jax.nn.log_softmax(logits), out.tokens[..., None], -1)[..., 0]
        ratio = jnp.exp(logprobs - jax.lax.stop_gradient(out.logprobs))
        reward = out.tokens == 7
        return -(ratio * (reward - reward.mean())).mean(), (reward.mean(), ratio, out)

    def step(params, key):
        gradient, seen = jax.grad(loss, has_aux=True)(params, key)
        return jax.tree.map(lambda w, g: w - 0.5 * g, params, gradient), seen

    _, (rewards, ratios, _) = jax.lax.scan(step, PARAMS, jax.random.split(KEY, 40))
    assert rewards[0] < 0.3 and rewards[-1] > 0.9
    close(ratios, np.ones(ratios.shape))


def test_a_gradient_of_the_logprobs_is_refused_rather_than_zero():
    with pytest.raises(tj.UserError, match="no gradient"):
        jax.eval_shape(jax.grad(lambda params: run(params).logprobs.sum()), PARAMS)


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes", [{"scan": True, "remat": "full"}, {"remat": "dots"}, {"window": (4, None)}, WINDOWS_IN_A_SCAN], ids=str
)
def test_however_the_model_is_run(changes):
    config = MODERN.replace(**changes)
    params = random_params(config)
    check(run(params, config=config), params, config)


@pytest.mark.slow
def test_one_export_generates_for_any_batch_and_length():
    shape = jax.export.symbolic_shape("b, t")
    inputs = jax.ShapeDtypeStruct(shape, np.int32), jax.ShapeDtypeStruct(shape, bool)
    exported = jax.export.export(jax.jit(lambda tokens, mask: run(tokens=tokens, mask=mask)))(*inputs)
    check(jax.export.deserialize(exported.serialize()).call(TOKENS, MASK))


@pytest.mark.slow
def test_a_prompt_of_several_chunks(monkeypatch):
    monkeypatch.setattr(generation, "LONGEST_CHUNK", 2)
    check(run(max_new_tokens=5))  # a length that no other test has compiled


@pytest.mark.slow
def test_a_mesh_changes_no_draw():
    mesh = tj.make_mesh(2, 2, 2)
    params = jax.device_put(PARAMS, tj.param_shardings(CONFIG, mesh))
    close(run(params, jax.device_put(TOKENS, tj.batch_sharding(mesh))), run())


@pytest.mark.slow
@pytest.mark.parametrize("scan", [False, True])
def test_with_a_part_that_attends_twice(scan):
    def apply(params, x, config, call):
        near = tj.ATTENTION.apply(params, x, config.replace(window=2), call)
        return near - tj.ATTENTION.apply(params, 2 * x, config, call)

    config = CONFIG.replace(attention_part=tj.Part("twice", tj.ATTENTION.weights, apply), scan=scan)
    out = run(config=config)
    whole = tj.forward(PARAMS, np.hstack([TOKENS, out.tokens]), config, mask=np.hstack([MASK, out.mask]))
    close(out.logprobs[:, 1:], chosen(np.asarray(whole.logits[:, 5:-1]), out.tokens[:, 1:]))


@pytest.mark.slow
@pytest.mark.parametrize("is_set", [False, True])
def test_on_explicit_axes_of_the_users_own(is_set):
    mesh, expected = jax.make_mesh((2, 2), ("dp", "mp"), devices=jax.devices()[:4]), run(end_ids=5)
    params = jax.device_put(PARAMS, tj.param_shardings(CONFIG, mesh, RULES))
    tokens = jax.device_put(TOKENS, tj.batch_sharding(mesh, RULES))

    def loss(params):
        out = run(params, tokens, end_ids=5)
        return tj.forward(params, out.tokens, CONFIG).logits.mean(), out

    with jax.set_mesh(mesh) if is_set else contextlib.nullcontext():
        out = run(params, tokens, end_ids=5)
        _, inside = jax.jit(jax.grad(loss, has_aux=True))(params)
    close([out, inside], [expected] * 2)
    assert out.tokens.sharding.spec[0] == out.logprobs.sharding.spec[0] == "dp"


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "is_set"), [("Explicit", False), ("Explicit", True), ("Auto", False)])
def test_a_loaded_models_methods_on_axes_of_the_users_own(kind, is_set, tmp_path):
    def results(model):
        replies = model.generate(["a", "hello", "abc"], max_new_tokens=5)
        numbers = model.score("ab", "cd")[0].logprob, model.embed(["a", "bc"]), model.trace("abc").activations["resid"]
        return (replies, "".join(model.stream("a", max_new_tokens=4))), numbers

    plain = byte_model(window=(2, None))
    plain.save(tmp_path / "model")
    mesh = jax.make_mesh((2, 2), ("dp", "mp"), (jax.sharding.AxisType[kind],) * 2, devices=jax.devices()[:4])
    with jax.set_mesh(mesh) if is_set else contextlib.nullcontext():
        model = tj.load(tmp_path / "model", mesh=mesh, rules=RULES)
        texts, numbers = results(model)
    assert model.params["blocks"]["mlp"]["up"]["kernel"].sharding.spec[-1] == "mp"
    expected_texts, expected_numbers = results(plain)
    assert texts == expected_texts
    close(numbers, expected_numbers)


@pytest.mark.slow
def test_model_generate_writes_the_same_with_edits():
    model, edits = byte_model(tie_embeddings=False), [tj.Edit.scale("attn_out", -3.0, layers=0)]
    options = dict(max_new_tokens=8, temperature=0)
    (reply,) = model.generate("abc", edits=edits, stop_at_eos=False, **options)
    pure = functools.partial(tj.generate, model.params, [list(b"abc")], model.config, KEY, **options)
    assert pure(edits=edits).tokens[0].tolist() == reply.tokens != pure().tokens[0].tolist()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_new_tokens": 28}, "5 tokens and 28 new ones make 33"),
        ({"max_new_tokens": 0}, "max_new_tokens"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": np.ones(4)}, "one number"),
        ({"top_p": 0}, "top_p"),
        ({"key": 0}, "one random key"),
        ({"key": jax.random.split(KEY)}, "one random key"),
        ({"end_ids": [19]}, "end id 19"),
        ({"end_ids": "</s>"}, "whole numbers"),
        ({"pad_id": None}, "whole numbers"),
        ({"mask": None}, "Token id -7"),
        ({"mask": MASK * 1.0}, "boolean"),
        ({"mask": MASK & (np.arange(4) != 2)[:, None]}, "Row 2"),
        ({"tokens": TOKENS[0]}, "batch, length"),
        ({"config": CONFIG.replace(causal=False)}, "bidirectional"),
        ({"config": CONFIG.replace(head="none")}, "no head"),
    ],
)
def test_bad_requests_are_named(options, message):
    with pytest.raises(tj.UserError, match=message):
        run(**options)


def test_bad_requests_are_named_under_jit():
    with pytest.raises(tj.UserError, match="static"):
        jax.jit(lambda count: run(max_new_tokens=count))(3)
    with pytest.raises(tj.UserError, match="padding counts"):
        jax.jit(lambda mask: run(mask=mask, max_new_tokens=28))(MASK)
