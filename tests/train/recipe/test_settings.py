"""A setting that was given takes effect, gets a notice, or is refused. One that was not is never mentioned."""

import copy
import dataclasses
import pickle
import warnings

import jax
import numpy as np
import pytest
from helpers import SHAPE, byte_model
from hypothesis import given as drawing
from hypothesis import strategies as st

import transformer as tj
from train import Recipe
from train.initial_model import open_initial_model
from train.recipe import unused_settings
from train.recipe.file import read_recipe, to_toml
from train.recipe.reading import built_in
from train.recipe.schema import FIELDS, given_keys
from transformer.devices import Chip
from transformer.settings import given
from transformer.trees import unflatten

CPU, TPU = Chip("cpu"), Chip("tpu")


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    byte_model(num_layers=1, bias=False, tie_embeddings=False).save(path := tmp_path_factory.mktemp("base"))
    return str(path)


def spellings(values, folder):
    """The same settings in each way that a user can give them."""
    nested = unflatten(values, ".")
    (folder / "r.toml").write_text("# mine\n" + "\n".join(f'{key} = "{value}"' for key, value in values.items()))
    model = nested.get("model", {})
    rest = {key: value for key, value in nested.items() if key != "model"}
    yield read_recipe("finetune", {key: str(value) for key, value in values.items()})
    yield Recipe.load(folder / "r.toml")
    yield Recipe.load("finetune", **nested)
    yield Recipe(**nested)
    yield Recipe(**rest, model=tj.Config(**model))
    yield Recipe(**rest).replace(model=tj.Config().replace(**model)).replace(log_every=3, model={"dropout": 0.1})
    yield pickle.loads(pickle.dumps(copy.deepcopy(Recipe(**nested))))


def notices(call, *args, **more):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        call(*args, **more)
    return [str(each.message) for each in caught if each.category is UserWarning]


@pytest.mark.parametrize(
    ("key", "cause", "cure"),
    [
        ("lora_alpha", {}, {"lora_rank": 2, "init": True}),
        ("mask_rate", {}, {"model.causal": False}),
        ("val_fraction", {"val_data": "val.txt"}, {}),
        ("eval_every", {"val_fraction": 0}, {"val_fraction": 0, "val_data": "val.txt"}),
        ("eval_batches", {"eval_every": 0}, {}),
        ("model.rope_theta", {}, {"model.positions": "rotary"}),
        ("model.rope_original_len", {"model.positions": "rotary"}, None),
        ("model.init_std", {"init": True}, {}),
        ("model.residual_init", {"init": True}, {}),
        ("model.tie_embeddings", {"model.head": "none"}, {}),
        ("optimizer.decay_fraction", {}, {"optimizer.schedule": "wsd"}),
        ("optimizer.final_fraction", {"optimizer.schedule": "wsd", "optimizer.decay_fraction": 0}, {}),
        ("optimizer.schedule", {"optimizer.final_fraction": 1}, {}),
        ("optimizer.beta2", {"optimizer.name": "muon", "lora_rank": 2, "init": True}, {"optimizer.name": "muon"}),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_an_idle_setting_gets_one_notice_even_at_its_default(base, tmp_path, key, cause, cure):
    def said(values):
        values = values | {"init": base} if "init" in values else values
        return [notices(open_initial_model, recipe, CPU) for recipe in spellings(values, tmp_path)]

    setting = {key: FIELDS[key].default}
    assert all(len(each) == 1 and each[0].startswith(f"{key} has no effect") for each in said(cause | setting))
    assert not any(said(cause))
    assert cure is None or not any(said(cure | setting))


@pytest.mark.parametrize(
    ("values", "notice"),
    [
        ({"model.window": 128}, "model.window has no effect"),
        ({"model.positions": "rotary", "model.rope_scaling": "linear"}, "nothing is scaled"),
        ({"steps": 50, "optimizer.warmup_steps": 100}, "warmup_steps=100 is cut to 25"),
        ({"cpu_devices": 2}, "the run is on a TPU"),
    ],
)
def test_other_notices(tmp_path, values, notice):
    for recipe in spellings(values, tmp_path):
        (said,) = notices(open_initial_model, recipe, TPU)
        assert notice in said


@pytest.mark.parametrize(
    ("values", "own", "notice"),
    [
        ({"optimizer": {"clip": 1.0, "name": "muon"}}, ["optimizer"], "optimizer.name, optimizer.clip have no"),
        ({"batch_size": 16}, ["batches"], "batch_size has no effect: your own batches have 2 rows"),
        ({"tokenizer": "char", "eval_every": 5}, ["batches"], "tokenizer, eval_every have no effect"),
        ({"model": {"tie_embeddings": False}}, ["batches"], "a head needs model.vocab_size"),
        ({"init": "base", "seed": 1}, ["batches"], "seed has no effect"),
        ({"val_data": "v.txt"}, ["val_batches"], "val_data has no effect"),
        ({"keep_checkpoints": 3}, [], "without out"),
    ],
)
def test_what_the_callers_own_code_replaces_gets_a_notice(values, own, notice):
    recipe = Recipe(**values)
    (said,) = notices(unused_settings.report_unused, recipe, recipe.model, own, 2)
    assert notice in said
    unused_settings.report_unused(recipe.replace(out="run"), recipe.model, [], 2)


@pytest.mark.parametrize("name", built_in())
def test_what_a_built_in_recipe_or_a_run_folder_sets_is_not_given(name, tmp_path):
    changes = {"val_data": "val.txt", "steps": 2, "optimizer": {"schedule": "cosine"}}
    recipe = Recipe.load(name, **changes)
    assert {key for key in given_keys(recipe) if "model." not in key} == {"val_data", "steps", "optimizer.schedule"}
    (tmp_path / "recipe.toml").write_text(to_toml(recipe))
    (tmp_path / "run.json").write_text("{}")
    for each in (recipe, Recipe.load(tmp_path)):
        assert open_initial_model(each, TPU).config.dtype == "bfloat16"
        unused_settings.report_unused(each, each.model, ["loss"], each.batch_size)


def test_a_copy_of_every_setting_gives_only_what_differs_from_the_defaults(base, tmp_path):
    recipe = Recipe(steps=7, model={"dropout": 0.1})
    (tmp_path / "copy.toml").write_text(to_toml(recipe))
    by_fields = dataclasses.replace(recipe, model=tj.Config(**vars(recipe.model)))
    for each in (Recipe.load(tmp_path / "copy.toml"), by_fields, Recipe(**dataclasses.asdict(recipe))):
        assert each == recipe and given_keys(each) == {"steps", "model.dropout"}
        assert open_initial_model(each.replace(init=base), CPU).config.num_layers == 1


@drawing(st.lists(st.sets(st.sampled_from(["num_layers", "bias", "norm", "window", "dtype"])), min_size=1))
def test_replace_adds_to_what_was_given_and_equality_ignores_it(steps):
    first, *later = ({name: getattr(tj.Config(), name) for name in names} for names in steps)
    config = tj.Config(**first)
    for changes in later:
        config = config.replace(**changes)
    assert given(config) == set().union(*steps) and len({config, tj.Config()}) == 1


@pytest.mark.parametrize("values", [{"num_layers": 4}, {"num_layers": 3}, {"bias": True}, {"tie_embeddings": True}])
def test_a_shape_that_contradicts_init_is_refused_even_if_it_is_the_default(base, tmp_path, values):
    ((name, value),) = values.items()
    for recipe in spellings({"init": base, f"model.{name}": value}, tmp_path):
        with pytest.raises(tj.UserError, match=f"sets model.{name} to {value}"):
            open_initial_model(recipe, CPU)


def test_a_built_in_recipes_shape_must_agree_with_init_too(base):
    flags = {"init": base, "model.d_model": 16, "model.d_ff": 64}
    with pytest.raises(tj.UserError, match="sets model.num_layers to 4"):
        open_initial_model(read_recipe("tiny", flags), CPU)


def test_new_weights_come_with_a_notice_for_rotary_settings_without_rotary_positions():
    config = tj.Config(**SHAPE, rope_theta=500)
    (said,) = notices(tj.init_params.eval_shape, jax.random.key(0), config)
    assert said.startswith("rope_theta has no effect: positions is learned")
    tj.init_params.eval_shape(jax.random.key(0), config.replace(positions="rotary"))


def test_a_shape_that_agrees_with_init_is_taken_and_no_other_is_recorded(base):
    recipe = Recipe(init=base, model={"num_layers": 1, "d_ff": 64, "num_kv_heads": 4, "head_dim": 4, "qkv_bias": False})
    assert open_initial_model(recipe, CPU).config == tj.load(base).config
    assert "num_layers = 1" in to_toml(recipe) and "d_model" not in to_toml(recipe)


def test_a_window_past_the_models_context_gets_a_notice_in_train_and_plan(base, cli, tmp_path):
    assert open_initial_model(read_recipe("finetune", {"init": base}), CPU).length == 64
    notice = "note: model.max_len=128 is cut to 64"
    assert notice in cli("plan", "--init", base, "--model.max-len", 128).err
    assert notice in cli("train", "--init", base, "--model.max-len", 128, "--data", tmp_path / "no", status=2).err


@pytest.mark.parametrize("key", ["dtype", "model.dtype"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_either_spelling_of_dtype_holds_on_any_chip_and_in_the_runs_record(tmp_path, key, dtype):
    (run := tmp_path / "run").mkdir()
    (run / "run.json").write_text("{}")
    for recipe in spellings({key: dtype}, tmp_path):
        (run / "recipe.toml").write_text(to_toml(recipe))
        assert {
            open_initial_model(each, chip).config.dtype for each in (recipe, Recipe.load(run)) for chip in (CPU, TPU)
        } == {dtype}


def test_the_later_dtype_wins_and_two_at_once_get_a_notice(tmp_path):
    def dtype(recipe):
        return open_initial_model(recipe, TPU).config.dtype

    assert (
        dtype(Recipe(model=SHAPE)) == "bfloat16"
        and open_initial_model(Recipe(), Chip("gpu", "7.5")).config.dtype == "float32"
    )
    assert dtype(Recipe(model=tj.Config(dtype=np.float32)).replace(dtype="auto")) == "bfloat16"
    assert dtype(Recipe(model={"dtype": "bfloat16"}).replace(dtype="float32")) == "float32"
    assert dtype(Recipe(dtype="bfloat16").replace(model=tj.Config(dtype="float32"))) == "float32"
    for in_file, flag in [("dtype", "model.dtype"), ("model.dtype", "dtype")]:
        (tmp_path / "r.toml").write_text(f'{in_file} = "bfloat16"')
        assert dtype(read_recipe(tmp_path / "r.toml", {flag: "float32"})) == "float32"
    with pytest.warns(UserWarning, match="model.dtype has no effect: dtype is bfloat16"):
        assert dtype(Recipe(dtype="bfloat16", model={"dtype": "float32"})) == "bfloat16"
