"""--parts, a part's settings as a part of a run's identity, and windows that differ by layer."""

import json
import sys
from functools import partial

import numpy as np
import pytest
from helpers import FLAGS, SMALL, close, losses, metrics, recipe

import transformer as tj
from train import Recipe, fit
from train.devices.cost import flops_per_token
from train.recipe.file import read_recipe, to_toml
from train.recipe.parts import read_parts

PARTS = """
import dataclasses
from functools import partial

import transformer as tj


def alibi(scores, head, query, key, strength=1.0):
    return scores - strength * abs(query - key)


@dataclasses.dataclass(frozen=True)
class Scaled:
    factor: float

    def __call__(self, params, x, config, call):
        return self.factor * tj.FEED_FORWARD.apply(params, x, config, call)


weak, strong = partial(alibi, strength=0.5), partial(alibi, strength=2.0)
PARTS = [tj.Part("scaled", tj.FEED_FORWARD.weights, Scaled(3.0))]

if __name__ == "__main__":
    raise SystemExit("A script's own work is not run.")
"""


@pytest.fixture
def parts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "mine.py").write_text(PARTS)
    return ["--parts", "mine.py"]


@pytest.mark.slow
def test_a_run_with_parts_starts_and_resumes_from_the_command(cli, corpus, parts, tmp_path):
    found = read_parts(["mine.py"])
    model = {"score_mod": found["weak"], "feed_forward_part": found["PARTS[0]"]}
    expected = fit(recipe(corpus, model=model, steps=4))
    (tmp_path / "r.toml").write_text(to_toml(recipe(corpus, steps=4)))
    start = ["train", "r.toml", "--out", "run", "--model.score-mod", "weak", "--model.feed-forward-part", "scaled"]
    start += ["--checkpoint-every", 2]
    assert "--parts FILE.py" in cli(*start, status=2).err
    assert "--slide --parts mine.py" in cli(*start, *parts).err

    (tmp_path / "run/checkpoints/4").rename(tmp_path / "lost")
    assert "--parts FILE.py" in cli("train", "run", status=2).err
    refusal = cli("train", "run", *parts, "--model.score-mod", "strong", status=2).err
    assert "model.score_mod.strength: was 0.5, now 2.0" in refusal
    assert "Resuming from step 2" in cli("train", "run", *parts).err
    assert losses(metrics(tmp_path / "run")) == losses(expected.metrics)
    assert json.loads(cli("plan", "run", *parts, "--json").out)["parameters"] == tj.count_params(expected.model.config)
    assert "alibi(strength=0.5)" in (tmp_path / "run/recipe.toml").read_text()
    assert fit(Recipe.load("run", out="run", model=model)).step == 4


@pytest.mark.slow
def test_every_command_opens_a_model_with_parts(cli, corpus, parts, tmp_path):
    strong = read_parts(["mine.py"])["strong"]
    model = fit(recipe(corpus, model={"score_mod": strong}, steps=2, out="run")).model
    (tmp_path / "line.txt").write_text("The cat")
    commands = {
        "generate": ["--prompt", "The", "--temperature", 0, "--max-new-tokens", 5],
        "eval": ["--data", "line.txt", "--json"],
        "embed": ["--data", "line.txt", "--out", "vectors.npy"],
        "trace": ["The"],
        "export": ["--out", "saved", "--format", "orbax"],
    }
    printed = {}
    for name, words in commands.items():
        assert "--parts FILE.py" in cli(name, "run", *words, status=2).err
        printed[name] = cli(name, "run", *words, *parts).out
    assert printed["generate"] == "The" + model.generate("The", temperature=0, max_new_tokens=5)[0].text + "\n"
    close(json.loads(printed["eval"])["loss"], -model.score("T", "he cat")[0].logprob / 6)
    close(np.load("vectors.npy"), model.embed("The cat"))

    tune = ["train", "--init", "saved", "--data", corpus, "--steps", 1, "--batch-size", 2, "--out", "tuned"]
    assert "--parts FILE.py" in cli(*tune, status=2).err
    assert "was given alibi(strength=0.5)" in cli(*tune, *parts, "--model.score-mod", "weak", status=2).err
    cli(*tune, *parts)
    assert tj.load("tuned", parts=[strong]).config.score_mod is strong
    bench = ["bench", "compile", "saved", "--depths", "--lengths", "--json"]
    assert "--parts FILE.py" in cli(*bench, status=2).err
    assert json.loads(cli(*bench, *parts).out)["results"][0]["layers"] == 1


@pytest.mark.slow
def test_compare_shows_a_parts_settings_and_averages_only_seeds(cli, corpus, parts):
    alibi = read_parts(["mine.py"])["alibi"]
    for name, (strength, seed) in {"a": (2, 0), "b": (2.0, 1), "c": (0.5, 0)}.items():
        fit(recipe(corpus, model={"score_mod": partial(alibi, strength=strength)}, seed=seed, steps=1, out=name))
    groups = json.loads(cli("compare", "a", "b", "c", "--json").out)
    assert {group["settings"]["model.score_mod.strength"]: group["runs"] for group in groups} == {
        2: ["a", "b"],
        0.5: ["c"],
    }


def test_a_recipe_may_name_a_part_and_imports_nothing(cli, corpus, parts, tmp_path):
    (tmp_path / "r.toml").write_text('[model]\nscore_mod = "mine"\nvocab_size = 9')
    (tmp_path / "mine.py").write_text("open('ran', 'w').close()\ndef mine(scores, *_): return scores")
    assert "--parts FILE.py" in cli("plan", "r.toml", status=2).err
    with pytest.raises(tj.UserError, match="is code"):
        Recipe.load("r.toml")
    assert Recipe.load("r.toml", model={"score_mod": max}).model.score_mod is max
    assert not (tmp_path / "ran").exists()
    assert "note:" not in cli("plan", "r.toml", *parts).err and (tmp_path / "ran").exists()
    assert "--parts has no effect" in cli("plan", "r.toml", *parts, "--model.score-mod", "none").err


@pytest.mark.parametrize(
    ("text", "words", "message"),
    [
        (PARTS, ["--model.score-mod", "week"], "Did you mean 'weak'"),
        (PARTS, ["--model.attention-part", "weak"], "has no Part named 'weak'"),
        (PARTS, ["--parts", "missing.py"], "missing.py is not a file"),
        ("x = 1\ny = z", [], "mine.py failed at line 2: NameError"),
        ("def f(:", [], "SyntaxError"),
    ],
    ids=["a typo", "the wrong kind", "no file", "an error", "not Python"],
)
def test_mistakes_with_parts(cli, parts, tmp_path, text, words, message):
    (tmp_path / "mine.py").write_text(text)
    assert message in cli("plan", "gpt2-124m", *parts, *words, status=2).err


@pytest.mark.parametrize("typed", ["4,none", "[4, null]", "(4, None)", [4, "none"]])
def test_ways_to_type_windows(typed, tmp_path):
    typed_recipe = read_recipe("tiny", {"model.window": typed})
    (tmp_path / "r.toml").write_text(to_toml(typed_recipe))
    assert typed_recipe.model.window == Recipe.load(tmp_path / "r.toml").model.window == (4, None)


@pytest.mark.parametrize(
    ("typed", "status", "message"),
    [
        ("8,192", 2, "Write 8192 or [8,192]"),
        ("4,wide", 2, "whole number, got 'wide'"),
        ("4,0", 2, "between 1 and"),
        ("1024,none", 0, "model.window has no effect"),
        ("4,8,16", 0, "is cut to (4, 8)"),
    ],
)
def test_windows_that_cannot_apply(cli, typed, status, message):
    assert message in cli("plan", "gpt2-124m", "--model.num-layers", 2, "--model.window", typed, status=status).err


def test_each_layers_window_counts_in_the_flops(cli):
    config = SMALL.replace(num_layers=3)
    saved = flops_per_token(config, 32) - flops_per_token(config.replace(window=(4, None)), 32)
    assert saved == 12 * config.d_model * 2 * (32 - 4)
    assert "note:" not in cli("plan", "gpt2-124m", "--model.window", "256,none").err


@pytest.mark.slow
def test_a_run_with_windows_that_differ_resumes_and_compares(cli, corpus, tmp_path):
    def train(name, window, status=0):
        words = [*FLAGS, "--model.num-layers", 2, "--model.window", window, "--steps", 1]
        return cli("train", "--data", corpus, "--out", tmp_path / name, *words, status=status).err

    train("a", "4,none")
    assert tj.load(tmp_path / "a").config.window == (4, None)
    assert "model.window: was [4, None], now [None, 4]" in train("a", "none,4", status=2)
    assert "Resuming from step 1" in cli("train", tmp_path / "a", "--steps", 2).err
    fit(Recipe.load(tmp_path / "a", out=tmp_path / "b", model={"window": 4}))
    groups = json.loads(cli("compare", tmp_path / "a", tmp_path / "b", "--json").out)
    assert sorted(str(group["settings"]["model.window"]) for group in groups) == ["4", "[4, None]"]
