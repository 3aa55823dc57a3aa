"""int8 weights: how they are rounded, and that every path computes with just those weights."""

import json

import jax
import numpy as np
import pytest
from helpers import (
    MODERN,
    SHAPE,
    SMALL,
    byte_model,
    close,
    losses,
    normal,
    random_params,
    random_tokens,
    recipe,
    same_bits,
)
from hypothesis import given
from hypothesis import strategies as st

import transformer as tj
from train import fit
from transformer.kernels import unsigned
from transformer.kernels.few_rows import few_rows_product
from transformer.kernels.products import matmul
from transformer.storage.placing import int8_targets, place
from transformer.trees import flatten, unflatten
from transformer.weights import int8
from transformer.weights.spec import model_spec
from transformer.weights.typed import Int8, as_arrays


def rounded(params, config):
    wanted = flatten(int8_targets(model_spec(config), config, "float32", None))
    return unflatten({path: place(weight, wanted[path]) for path, weight in flatten(params).items()})


def rounded_matrix(matrix, passes):
    target = Int8(np.empty(matrix.T.shape, np.int8), *np.empty((2, matrix.shape[1]), np.float32), passes)
    return int8.round_like(target, matrix)


@given(st.integers(0, 99), st.integers(-20, 20))
def test_rounding_is_within_half_a_step_at_any_scale(seed, power):
    matrix = normal(7, 5, seed=seed) * np.float32(2.0**power)
    matrix[:, 0] = 0
    weight = rounded_matrix(matrix, 2)
    assert (np.abs(weight.as_array() - matrix) <= 0.501 * np.abs(matrix).max(0) / 127).all()
    assert np.abs(weight.values).max(1).tolist() == [0, 127, 127, 127, 127]


def test_a_nearly_constant_column_of_a_table_keeps_its_differences():
    table = normal(5000, 8)
    table[:, 0], table[:, 1] = 3 + 1e-3 * table[:, 0], 2
    errors = np.abs(int8.round_table(table).as_array() - table).max(0)
    assert errors[0] < 3e-5 and errors[1] == 0 and errors.max() < 0.03


@pytest.mark.parametrize(("passes", "tolerance"), [(0, 1e-6), (1, 2e-2), (2, 1e-4)])
@pytest.mark.parametrize("rows", [1, 2, 9])
def test_the_product_and_its_derivative(passes, tolerance, rows):
    weight, x = jax.device_put(rounded_matrix(normal(32, 6), passes)), normal(rows, 32, seed=1)
    exact = np.asarray(weight.as_array(), np.float64)
    close(matmul(x, weight), x @ exact, tolerance)
    close(jax.grad(lambda x: matmul(x, weight).sum())(x), np.tile(exact.sum(1), (rows, 1)))
    assert not matmul(0 * x, weight).any()
    x[0, 0] = np.nan
    assert np.isnan(matmul(x, weight)).all(1).tolist() == [True] + [False] * (rows - 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    "config",
    [SMALL.replace(scan=True), MODERN.replace(num_experts=3, tie_embeddings=False), SMALL.replace(encoder_layers=1)],
    ids=["scan", "experts", "pair"],
)
def test_a_model_computes_what_its_widened_weights_do(config):
    params, tokens = rounded(random_params(config), config), random_tokens((2, 6))
    source = {"source": tokens[:, :4]} if config.encoder_layers else {}
    logits = tj.forward(params, tokens, config, **source).logits
    close(logits, tj.forward(as_arrays(params), tokens, config, **source).logits, 5e-4)
    close(logits, tj.forward(random_params(config), tokens, config, **source).logits, 0.2)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root, model = tmp_path_factory.mktemp("int8"), byte_model(**SHAPE)
    for format in ("hf", "orbax"):
        model.save(root / format, format=format)
    return root


def test_both_formats_round_alike_and_an_int8_model_saves_and_loads(saved, tmp_path):
    model = tj.load(saved / "hf", quantize="int8")
    assert same_bits(model.params, tj.load(saved / "orbax", quantize="int8").params) and "int8" in repr(model)
    model.save(tmp_path / "int8")
    assert same_bits(tj.load(tmp_path / "int8").params, model.params)
    assert json.loads((tmp_path / "int8/transformer.json").read_text())["format_version"] == 4
    with pytest.warns(UserWarning, match="dequantised"):
        model.save(tmp_path / "wide", format="hf")
    assert same_bits(tj.load(tmp_path / "wide").params, as_arrays(model.params))
    with pytest.raises(tj.UserError, match="quantize must be"):
        tj.load(saved / "hf", quantize="int4")


@pytest.mark.slow
@pytest.mark.parametrize("mesh", [None, pytest.param(dict(fsdp=2, tensor=2), marks=pytest.mark.slow)])
def test_generating_scoring_embedding_and_tracing(saved, mesh):
    model = tj.load(saved / "hf", quantize="int8", mesh=mesh and tj.make_mesh(**mesh))
    wide = tj.Model(jax.device_get(as_arrays(model.params)), model.config, model.tokenizer)
    ours, theirs = ([each.generate("ab", max_new_tokens=5, temperature=0)[0].tokens] for each in (model, wide))
    assert ours == theirs
    close(model.score("ab", "cd")[0].logprob, wide.score("ab", "cd")[0].logprob, 2e-4)
    close(model.embed("abc"), wide.embed("abc"), 5e-4)
    if mesh:
        close(model.trace("ab").token_rows, wide.trace("ab").token_rows)


@pytest.mark.slow
def test_lora_trains_over_int8_resumes_and_stays_apart(saved, corpus, tmp_path, cli):
    def stop(row):
        if row["step"] == 3:
            raise KeyboardInterrupt

    chosen = recipe(corpus, init=saved / "hf", lora_rank=2, quantize="int8", mesh={"fsdp": 2}, batch_size=8)
    whole = fit(chosen)
    base = tj.load(saved / "hf", quantize="int8")
    tj.Model(as_arrays(base.params), base.config, base.tokenizer).save(tmp_path / "wide")
    close(whole.val_loss, fit(chosen.replace(init=tmp_path / "wide", quantize="none")).val_loss, 1e-4)

    fit(chosen.replace(out=tmp_path / "run"), on_metrics=stop)
    assert "quantize: was int8" in cli("train", tmp_path / "run", "--quantize", "none", status=2).err
    assert losses(fit(chosen.replace(out=tmp_path / "run")).metrics) == losses(whole.metrics)
    tuned = tj.load(tmp_path / "run")
    assert same_bits(tuned.params, whole.model.params) and int8.has_int8(tuned.params)
    tuned.save(tmp_path / "alone")
    assert same_bits(tj.load(tmp_path / "alone").params, tuned.params)
    assert cli("generate", tmp_path / "run", "--prompt", "The", "--max-new-tokens", 3).out
    assert fit(chosen.replace(init=tmp_path / "alone", quantize="none", steps=4)).step == 4
    with pytest.raises(tj.UserError, match="adapters over int8 weights already"):
        fit(chosen.replace(init=tmp_path / "alone"))
    with pytest.raises(tj.UserError, match="int8 weights cannot train"):
        chosen.replace(lora_rank=0)


@pytest.mark.slow
def test_a_float_lora_run_is_merged_before_it_is_rounded(saved, corpus, tmp_path):
    run = fit(recipe(corpus, init=saved / "hf", lora_rank=2, out=tmp_path))
    close(as_arrays(tj.load(tmp_path, quantize="int8").params), as_arrays(rounded(run.model.params, run.model.config)))


@pytest.mark.parity
def test_gpt2_stays_close_to_float32():
    text = "The river rose all night, and by morning the lower town was under water. People rowed to the baker's."
    models = [tj.load("openai-community/gpt2", quantize=quantize) for quantize in (None, "int8")]
    tokens = [models[0].tokenizer.encode(text)]
    exact, ours = (jax.nn.log_softmax(tj.forward(each.params, tokens, each.config).logits) for each in models)
    assert (np.exp(exact) * (exact - ours)).sum(-1).mean() < 0.01
    wide, narrow = (sum(leaf.nbytes for leaf in jax.tree.leaves(each.params)) for each in models)
    assert narrow < 0.26 * wide


def test_both_kinds_of_integer_product_agree_and_a_large_batch_keeps_its_nan(monkeypatch):
    weight, x = jax.device_put(rounded_matrix(normal(96, 40), 2)), normal(2, 300, 96, seed=1)
    x[0, 0, 5] = np.nan
    results = []
    for has_vnni in (False, True):
        monkeypatch.setattr(unsigned, "HAS_VNNI", has_vnni)
        results.append(jax.jit(jax.vmap(lambda x: matmul(x, weight)))(x))
    np.testing.assert_array_equal(*results)
    assert np.isnan(results[0]).sum() == 40


@pytest.mark.parametrize(("rows", "outputs"), [(1, 1), (1, 7), (3, 4)])
def test_the_largest_sums_of_few_rows_do_not_overflow(rows, outputs):
    values = np.full((outputs, 16384), 127, np.int8) * (-1) ** np.arange(outputs, dtype=np.int8)[:, None]
    values[:, : outputs + 1] = np.tri(outputs, outputs + 1)  # so that each output differs
    x = 1 + np.abs(normal(rows, 16384))
    x[1:] *= 1e-20
    np.testing.assert_allclose(jax.jit(few_rows_product)(x, values), x.astype(np.float64) @ values.T, 2e-5)


def test_a_decoding_loop_keeps_no_wide_copy_of_a_weight():
    weight = jax.device_put(rounded_matrix(normal(512, 512), 2))

    def loop(x, weight, steps):
        return jax.lax.fori_loop(0, steps, lambda _, x: matmul(x, weight), x)

    for rows in (1, 2):
        memory = jax.jit(loop).lower(normal(rows, 512), weight, 3).compile().memory_analysis()
        assert memory.temp_size_in_bytes < weight.values.size
