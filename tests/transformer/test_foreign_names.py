"""Whoever uses a name from transformers, TRL or nanoGPT is told ours, and docs/names.md says the same."""

import inspect
import re
from pathlib import Path

import numpy as np
import pytest
from helpers import SMALL, byte_model

import transformer as tj
from train import Recipe, fit
from train.cli import _parse, make_parser
from train.recipe.schema import FIELDS
from transformer import foreign_names as names
from transformer.settings import choices

SECTIONS = {
    "Training": names.TRAINING,
    "The model": names.MODEL,
    "Generating text": names.GENERATE,
    "Generating from arrays": names.GENERATE_ARRAYS,
    "The forward pass": names.FORWARD,
    "Loading a model": names.LOAD,
    "Classes": names.PACKAGE,
    "Methods and attributes": names.ATTRIBUTES,
}


def table_lines(table):
    return [
        f"| {', '.join(f'`{name}`' for name in row.theirs.split())} | {f'`{row.ours}`' if row.ours else ''} "
        f"| {row.remark} |".replace("  ", " ")
        for row in table
    ]


def value_lines():
    return [f"| `{name}` {line}" for name, table in names.VALUES.items() for line in table_lines(table)]


def test_the_page_shows_exactly_the_tables():
    page = (Path(__file__).parents[2] / "docs/names.md").read_text()
    sections = [section.splitlines() for section in page.split("\n## ")[1:]]
    shown = {title: [line for line in lines if line.startswith("| `")] for title, *lines in sections}
    assert shown == {title: table_lines(table) for title, table in SECTIONS.items()} | {"Values": value_lines()}


def arguments(function):
    return set(inspect.signature(function).parameters)


def flags(command):
    return {flag[2:].replace("-", "_") for flag in make_parser()[1][command]._option_string_actions}


@pytest.mark.parametrize(
    ("table", "real"),
    [
        (names.RECIPE, lambda: flags("train") | {f"fit.{name}" for name in arguments(fit)}),
        (names.MODEL, lambda: set(vars(tj.Config()))),
        (names.GENERATE, lambda: arguments(tj.Model.generate) | flags("generate")),
        (names.GENERATE_ARRAYS, lambda: arguments(tj.generate)),
        (names.FORWARD, lambda: arguments(tj.forward)),
        (names.LOAD, lambda: arguments(tj.load)),
    ],
    ids=["recipe", "model", "generate", "generate arrays", "forward", "load"],
)
def test_our_names_are_real_and_theirs_are_no_aliases(table, real):
    real = real()
    ours = {row.ours for row in table if row.ours} | {n for row in table for n in re.findall("`(.+?)`", row.remark)}
    theirs = [name for row in table for name in row.theirs.split()]
    assert ours - real == set() and set(theirs) & real == set() and len(theirs) == len(set(theirs))


def test_our_values_are_real_and_theirs_are_no_aliases():
    for name, table in names.VALUES.items():
        real = choices(next(field for field in FIELDS.values() if field.name == name))
        assert {row.ours for row in table} <= {*real, None}
        assert not {word for row in table for word in row.theirs.split()} & set(real)


def refusal(function, *args, **keywords):
    with pytest.raises(tj.UserError) as caught:
        function(*args, **keywords)
    return str(caught.value)


@pytest.mark.parametrize(
    ("function", "table"),
    [
        (tj.Config, names.MODEL),
        (tj.Config().replace, names.MODEL),
        (tj.Model.generate, names.GENERATE),
        (tj.generate, names.GENERATE_ARRAYS),
        (tj.forward, names.FORWARD),
        (tj.load, names.LOAD),
        (Recipe, names.RECIPE),
        (Recipe().replace, names.RECIPE),
        (fit, names.RECIPE),
    ],
    ids=lambda each: getattr(each, "__qualname__", ""),
)
def test_each_of_their_names_is_answered_in_python(function, table):
    for row in table:
        for name in row.theirs.split():
            advice = refusal(function, **{name: 1}).partition(f"{name!r}. ")[2]
            assert (row.ours or row.remark[:12]).rpartition(".")[2] in advice, name


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        ("train --gradient-checkpointing", "Did you mean '--model.remat'? Set it to full"),
        ("train --model.n-layer 2", "'--model.num-layers'"),
        ("plan --gradient_accumulation_steps=4", "'--micro-batches'? It splits '--batch-size'"),
        ("train --output_dir runs/a --max_steps 5 --num_generations 4", "'--out'.*'--steps'.*'--generations'"),
        ("train --beta 0.1", "'--preference-beta'.*'--kl-penalty'"),
        ("train --compute-metrics f", "fit(validate=...)"),
        ("train --zzzzzz", "See `transformer train --help-all`"),
        ("generate m --num_beams 4", "'--beams'"),
        ("generate m --max_length 4", "'--max-new-tokens'"),
        ("chat m --do-sample", "'--temperature'"),
        ("eval m --data d --load-in-8bit", "'--quantize'"),
        ("generate m --prompt Once upon", "'upon'. A text with spaces needs quotes"),
    ],
)
def test_flags_are_answered_with_flags(words, advice):
    assert re.search(".*".join(map(re.escape, advice.split(".*"))), refusal(_parse, words.split()), re.DOTALL)


def test_each_place_spells_a_recipe_key_its_own_way(tmp_path):
    (file := tmp_path / "r.toml").write_text("max_grad_norm = 1")
    assert "Did you mean 'optimizer.clip'?" in refusal(Recipe.load, file)
    assert "Recipe(optimizer={'learning_rate': ...})" in refusal(Recipe, learning_rate=1e-3)
    assert "Recipe(model={'num_layers': ...})" in refusal(Recipe, model={"n_layer": 2})
    assert "Recipe(steps=...)" in refusal(fit, Recipe(), steps=3)
    assert "fit(reward=...)" in refusal(fit, Recipe(), reward_funcs=len)
    assert "fit(data=...)" in refusal(fit, Recipe(), train_dataset=[])


def test_an_unknown_keyword_is_still_a_type_error():
    with pytest.raises(TypeError, match="Model.stream has no argument 'num_beams'. Did you mean 'beams'"):
        byte_model().stream("a", num_beams=2)
    with pytest.raises(TypeError, match="Did you mean 'num_layers'"):
        tj.Config(num_layer=2)


def test_swiglu_is_explained_and_the_advice_builds_it():
    assert "set activation to silu and gated to true" in refusal(tj.Config, activation="SwiGLU")
    assert "gate" in tj.FEED_FORWARD.weights(tj.Config(activation="silu", gated=True))
    assert "Did you mean 'preference'" in refusal(Recipe, objective="dpo")


def test_the_attention_mask_of_transformers_is_pointed_to_mask():
    ones = np.ones((2, 3), np.int32)
    assert "is mask here" in refusal(tj.forward, {}, ones, SMALL, attention_mask=ones)


def test_a_class_is_answered_and_an_unknown_setting_gets_no_far_fetched_guess():
    with pytest.raises(AttributeError, match="Did you mean 'fit'"):
        tj.GRPOTrainer  # noqa: B018
    with pytest.raises(tj.UserError, match="help-all"):
        Recipe(neftune_alpha=5)


def test_their_methods_are_answered_and_are_no_aliases():
    model = byte_model()
    output = tj.Output(None, np.zeros((1, 1, 2), np.float32), None, {})
    for owner in (model, model.tokenizer, output):
        for row in names.ATTRIBUTES:
            for name in row.theirs.split():
                with pytest.raises(AttributeError, match=re.escape(row.remark)):
                    getattr(owner, name)
        with pytest.raises(AttributeError, match="has no attribute 'zzz'"):
            owner.zzz  # noqa: B018
    with pytest.raises(TypeError, match="transformer.forward"):
        model([[1, 2]])
    with pytest.raises(TypeError, match="tokenizer.batch"):
        model.tokenizer("a")
