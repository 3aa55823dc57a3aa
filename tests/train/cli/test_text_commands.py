"""How `eval` reads a run's data, and the notices of `eval`, `generate` and `trace`."""

import json

import numpy as np
import pytest
import reference
from helpers import SMALL, close, random_params, recipe
from tiny_tokenizers import LLAMA

import transformer as tj
from train import fit
from train.data.records import Reading
from train.recipe.file import to_toml
from train.tools.eval_reading import reading_for

REVIEWS = "text,review\nx,a café<|endoftext|>it is\n"


def test_other_files_take_only_those_of_a_runs_choices_that_suit_them(tmp_path):
    (own := tmp_path / "own.dat").write_text(REVIEWS, "latin-1")
    (tmp_path / "held.csv").write_text(REVIEWS)
    (tmp_path / "other.jsonl").write_text('{"text": "a"}')
    (tmp_path / "prose.txt").write_text("Some prose.")
    np.save(tmp_path / "ids.npy", np.arange(9))
    settings = dict(text_field="review", encoding="latin-1", data_format="csv", parse_special=True)
    (run := tmp_path / "run").mkdir()
    (run / "run.json").write_text("{}")
    (run / "recipe.toml").write_text(to_toml(recipe([str(own), str(tmp_path / "gone.csv")], **settings)))

    def taken(name, **typed):
        with pytest.warns(UserWarning, match="as the run read its own"):
            reading = reading_for(str(run), [str(tmp_path / name)], Reading(**typed), typed)
        assert reading == Reading(
            **{key: settings[key] for key in reading.inherited}, **typed, inherited=reading.inherited
        )
        return reading.inherited

    assert taken("own.dat") == settings.keys()
    assert taken("own.dat", text_field="text", parse_special=False) == {"encoding", "data_format"}
    assert taken("held.csv") == {"text_field", "parse_special"}
    with pytest.warns(UserWarning, match="read the field 'review'. This data has none"):
        assert taken("other.jsonl") == taken("prose.txt") == {"parse_special"}
    assert reading_for(str(run), [str(tmp_path / "ids.npy")], Reading(), ()) == Reading()


@pytest.mark.slow
def test_eval_scores_the_field_that_the_run_trained_on(cli, tmp_path):
    (data := tmp_path / "a.csv").write_text("text,review\n" + "x,it was good\n" * 20)
    fit(recipe([str(data)], text_field="review", tokenizer="byte", steps=1, out=str(run := tmp_path / "run")))
    model = tj.load(run)
    log_probs = reference.log_probs(model.params, [*b"it was good", 256], model.config)
    (held := tmp_path / "b.csv").write_text("text,review\n" + "x,it was good\n")
    close(json.loads(cli("eval", run, "--data", held, "--json").out)["loss"], -log_probs[:-1].mean())
    assert json.loads(cli("eval", run, "--data", data, "--json").out)["tokens"] == 20 * len(log_probs)
    printed = cli("eval", run, "--data", data, "--last-word", "--json")
    close(json.loads(printed.out)["loss"], -log_probs[-6:-1].sum())
    assert "--text-field review" in printed.err


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    config, folder = SMALL.replace(vocab_size=400, num_layers=1), tmp_path_factory.mktemp("saved")
    tj.Model(random_params(config), config, LLAMA).save(folder / "model")
    (folder / "a.txt").write_text("the grass is green")
    return folder


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "notice"),
    [
        (["eval", "--last-word", "--window", 8], "--window has no effect"),
        (["eval", "--last-word", "--stride", 8], "--stride has no effect"),
        (["eval", "--last-word", "--parse-special"], "--parse-special has no effect"),
        (["eval", "--window", 8, "--stride", 8], None),
        (["generate", "--prompt", "the", "--temperature", 0, "--top-k", 3], "--top-k has no effect"),
        (["generate", "--prompt", "the", "--temperature", 0, "--seed", 0], "--seed has no effect"),
        (["generate", "--prompt", "the", "--top-p", 0.5, "--seed", 1], None),
        (["generate", "--prompt", "Answer: "], "ends in a space"),
        (["generate", "--prompt", "the</s>"], "</s> is read as plain text"),
        (["trace", "the <s>"], "<s> is read as plain text"),
    ],
)
def test_notices(cli, saved, words, notice):
    command, *flags = words
    data = ["--data", saved / "a.txt"] if command == "eval" else []
    printed = cli(command, saved / "model", *flags, *data)
    assert printed.err.count("note: ") == (notice is not None)
    assert (notice or "") in printed.err
