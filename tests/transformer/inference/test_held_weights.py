"""A Model holds its weights once, and `params` is still the stacked tree that a program may read and change."""

import copy
import dataclasses
import gc

import jax
import numpy as np
import pytest
import reference
from helpers import byte_model, close, random_params, same_bits

import transformer as tj
from transformer.devices import Chip
from transformer.inference import held_weights, layout, memory
from transformer.weights import lora
from transformer.weights.init import init_from_spec

GREEDY = dict(max_new_tokens=3, temperature=0, stop_at_eos=False)
PAIRS = dict(encoder_layers=2, start_token=0)


def live_bytes():
    gc.collect()
    return sum(array.nbytes for array in jax.live_arrays())


def greedy(params, config):
    ids = [97]
    for _ in range(3):
        ids.append(int(reference.logits(params, ids, config)[-1].argmax()))
    return ids[1:]


def written(model):
    return model.generate("a", **GREEDY)[0].tokens


@pytest.fixture(params=["cpu", "accelerator"])
def layouts(request, monkeypatch):
    if request.param == "accelerator":
        monkeypatch.setattr(layout, "is_on_cpu", lambda mesh: False)


@pytest.mark.slow
def test_generating_and_reading_params_leave_one_copy(layouts):
    before, model = live_bytes(), byte_model()
    size, expected = live_bytes() - before, jax.tree.map(np.array, model.params)
    assert written(model) == greedy(expected, model.config)
    assert "layers=2" in repr(model) and live_bytes() - before <= 1.05 * size
    assert same_bits(model.params, expected) and jax.tree.structure(model.params) == jax.tree.structure(expected)
    assert live_bytes() - before <= 1.05 * size


def test_a_weight_leaves_an_accelerator_before_its_layers_arrive(monkeypatch):
    monkeypatch.setattr(layout, "is_on_cpu", lambda mesh: False)
    view, peaks, put = layout.layers_on_host, [], held_weights._put
    monkeypatch.setattr(layout, "layers_on_host", lambda x: jax.tree.map(np.array, view(x)))  # a GPU's host copies
    model = byte_model(num_layers=1)
    before = live_bytes()

    def watched(*arguments):
        placed = put(*arguments)
        peaks.append(sum(array.nbytes for array in jax.live_arrays()))
        return placed

    monkeypatch.setattr(held_weights, "_put", watched)
    model._weights.for_decoding(model.config)
    assert peaks and max(peaks) <= before


def test_an_accelerator_with_room_keeps_its_weights_off_the_host(monkeypatch):
    monkeypatch.setattr(layout, "is_on_cpu", lambda mesh: False)
    monkeypatch.setattr(layout, "layout_on_host", pytest.fail)
    monkeypatch.setattr(memory, "has_room_for", lambda weight: True)
    model = byte_model()
    assert written(model) == greedy(model.params, model.config)


@pytest.mark.parametrize("form", [{"dtype": "bfloat16"}, {"quantize": "int8"}], ids=str)
@pytest.mark.parametrize("changes", [PAIRS, {"num_experts": 4, "tie_embeddings": False}], ids=["pairs", "experts"])
@pytest.mark.slow
def test_every_form_comes_back_bit_for_bit(tmp_path, layouts, form, changes):
    byte_model(**changes).save(tmp_path / "model")
    model = tj.load(tmp_path / "model", **form)
    expected = jax.tree.map(np.array, model.params)
    model._weights.for_decoding(model.config)
    assert not any(isinstance(x, jax.Array) for x in jax.tree.leaves(model._weights.outline["blocks"]))
    assert same_bits(model.params, expected)
    assert jax.tree.map(lambda x: x.dtype, model.params) == jax.tree.map(lambda x: x.dtype, expected)


def test_weights_on_a_mesh_come_back_as_they_were_split():
    config, shardings = byte_model().config, tj.param_shardings(byte_model().config, tj.make_mesh(2, 2, 2))
    weights = held_weights.HeldWeights(jax.device_put(random_params(config), shardings))
    weights.for_decoding(config)
    assert not isinstance(weights.outline["blocks"]["mlp"]["up"]["kernel"], jax.Array) and weights.mesh.size == 8
    assert same_bits(weights.stacked(), random_params(config))
    assert jax.tree.map(lambda x: x.sharding, weights.stacked()) == shardings


@pytest.mark.slow
def test_a_change_counts_however_the_tree_was_reached(layouts):
    model = byte_model()
    config, other = model.config, random_params(model.config, seed=1)
    first, inner = written(model), model.params["blocks"]["mlp"]["down"]
    assert written(model) == first
    inner["kernel"] = other["blocks"]["mlp"]["down"]["kernel"] * 9  # through a reference from before that call
    assert first != written(model) == greedy(model.params, config)
    del inner
    written(model)
    model.params["embed"]["tokens"] = other["embed"]["tokens"]
    assert written(model) == greedy(model.params, config)
    model.params = other
    assert written(model) == greedy(other, config) and model.params is other


@pytest.mark.slow
def test_scoring_between_generations_sees_the_same_weights(layouts):
    model = byte_model()
    for seed in (0, 1):
        model.params["blocks"]["attn"] = random_params(model.config, seed)["blocks"]["attn"]
        expected = jax.tree.map(np.array, model.params)
        for _ in range(2):
            assert written(model) == greedy(expected, model.config)
            close(model.score("ab", "c")[0].logprob, reference.log_probs(expected, list(b"abc"), model.config)[-1])


def test_the_replicas_of_a_cpu_share_their_memory():
    model = byte_model()
    tables = [copy["embed"]["tokens"] for copy in model._weights.for_batches(model.config)]
    assert len({table.device for table in tables}) == 8
    assert len({table.unsafe_buffer_pointer() for table in tables}) == 1


@pytest.mark.slow
def test_copies_of_a_model_have_its_weights():
    model = byte_model()
    expected = written(model)
    assert written(copy.deepcopy(model)) == written(dataclasses.replace(model, details={})) == expected


@pytest.mark.slow
@pytest.mark.parametrize("move", ["for_decoding", "stacked"])
def test_an_interrupt_loses_no_weight(monkeypatch, move):
    model = byte_model()
    expected = jax.tree.map(np.array, model.params)
    if move == "stacked":
        written(model)

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(held_weights, "_put", interrupt)
        with pytest.raises(KeyboardInterrupt):
            model.params if move == "stacked" else written(model)
    assert written(model) == greedy(expected, model.config) and same_bits(model.params, expected)


@pytest.mark.parametrize(
    ("stored", "format", "chip", "loaded"),
    [
        ("bfloat16", "hf", Chip("gpu", "9.0"), "bfloat16"),
        ("float16", "hf", Chip("tpu"), "bfloat16"),
        ("float32", "hf", Chip("gpu", "9.0"), "float32"),
        ("bfloat16", "hf", Chip("gpu", "7.5"), "float32"),
        ("bfloat16", "hf", Chip("cpu"), "float32"),
        pytest.param("bfloat16", "orbax", Chip("gpu", "9.0"), "bfloat16", marks=pytest.mark.slow),
        pytest.param("float32", "orbax", Chip("gpu", "9.0"), "float32", marks=pytest.mark.slow),
    ],
)
def test_an_accelerator_keeps_the_checkpoints_dtype(tmp_path, monkeypatch, stored, format, chip, loaded):
    model = byte_model()
    model.params = jax.tree.map(lambda x: np.asarray(x).astype(stored), model.params)
    model.save(tmp_path / "model", format=format)
    monkeypatch.setattr("transformer.model.chip_of_device", lambda device: chip)
    again = tj.load(tmp_path / "model")
    assert {again.config.dtype} == {str(x.dtype) for x in jax.tree.leaves(again.params)} == {loaded}
    assert same_bits(again.params, jax.tree.map(lambda x: x.astype(loaded), model.params))
    assert tj.load(tmp_path / "model", dtype="float32").params["embed"]["tokens"].dtype == np.float32


def test_a_merge_in_place_uses_up_the_kernels():
    config = byte_model().config
    params, spec = jax.tree.map(jax.numpy.copy, random_params(config)), lora.lora_spec(config, 2)
    adapters = jax.tree.map(lambda x: x + 0.1, init_from_spec(jax.random.key(0), spec, config))
    kernel, factors = params["blocks"]["mlp"]["up"]["kernel"], adapters["blocks"]["mlp"]["up"]["lora"]
    expected = np.array(kernel + 0, np.float64) + 1.5 * np.array(factors["a"], np.float64) @ np.array(factors["b"])
    merged = lora.merge_in_place(params, adapters, 1.5)
    close(merged["blocks"]["mlp"]["up"]["kernel"], expected)
    assert kernel.is_deleted() and merged["embed"]["tokens"] is params["embed"]["tokens"]
