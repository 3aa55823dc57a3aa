"""`--help` opens with an example, and gives the common flags in groups with their true defaults."""

import re
import shlex

import pytest

from train import Recipe
from train.cli import COMMANDS, _parse, main, make_parser
from train.cli.setting_flags import COMMON
from train.recipe.file import to_flat
from train.recipe.schema import FIELDS
from train.tools.setting_names import readable


@pytest.fixture
def shown(capsys, monkeypatch):
    def show(*words):
        monkeypatch.setenv("COLUMNS", "120")
        with pytest.raises(SystemExit, match="0"):
            main(words)
        return capsys.readouterr().out

    return show


@pytest.mark.parametrize("name", COMMANDS)
def test_each_command_opens_with_examples_that_parse(shown, name):
    opening = re.split(r"\n(?:positional arguments|options):", shown(name, "--help"))[0]
    examples = [line for line in re.findall(r"^  transformer (.*)", opening, re.MULTILINE) if "--help" not in line]
    assert examples and len(opening.splitlines()) < 20
    assert {_parse(shlex.split(line, comments=True)).command for line in examples} == {name}


def test_the_usage_puts_the_model_before_a_flag_that_would_swallow_it(shown):
    assert shown("eval", "--help").startswith("usage: transformer eval MODEL --data PATH [PATH ...] [options]\n")


def test_every_flag_says_what_it_does():
    for name, command in make_parser()[1].items():
        assert [(name, each.option_strings) for each in command._actions if each.option_strings and not each.help] == []


def test_the_short_help_is_short_and_the_full_one_has_every_key(shown):
    short, full = shown("train", "--help"), shown("train", "--help-all")
    assert len(short.splitlines()) < 80 and "--help-all" in short and "--model.rope-theta" not in short
    assert [key for key in FIELDS if f"  --{key.replace('_', '-')} " not in full] == []
    assert "--coordinator" in full and "gradient checkpointing" in short and "gradient accumulation" in short


def test_the_defaults_are_those_that_the_command_uses(shown):
    usual, with_init = to_flat(Recipe.load("tiny")), to_flat(Recipe.load("finetune"))
    entries = {entry.split()[0]: " ".join(entry.split()) for entry in shown("train", "--help").split("\n  --")}
    for key in COMMON:
        if usual[key] not in (None, ()):
            assert f"(default: {usual[key]}" in entries[key.replace("_", "-")]
    assert f"with --init: {with_init['optimizer.learning_rate']})" in entries["optimizer.learning-rate"]
    assert f"in a recipe file: {Recipe().steps})" in " ".join(shown("train", "--help-all").split())


def test_a_comparison_names_built_in_parts_as_flags_do():
    recorded = ["tj.multi_head_attention", ["tj.delta", "tj.multi_head_attention"], "mine", None]
    expected = ["attention", ["delta", "attention"], "mine", None]
    assert readable("model.attention_part", recorded, [{}] * 4) == expected
