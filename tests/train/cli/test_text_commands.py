"""How `eval` reads a run's data, and the notices of `eval`, `generate` and `trace`."""

import json

import pytest
import reference
from helpers import SMALL, close, random_params, recipe
from tiny_tokenizers import LLAMA

import transformer as tj
from train import Recipe, fit
from train.data.documents import read_texts
from train.data.read import Source
from train.recipe.file import to_toml
from train.tools.run_settings import reading_for

REVIEWS = "text,review\nx,a café<|endoftext|>it is\n"


def test_other_files_take_only_those_of_a_runs_choices_that_suit_them(tmp_path):
    (own := tmp_path / "own.dat").write_text(REVIEWS, "latin-1")
    (tmp_path / "held.csv").write_text(REVIEWS)
    (tmp_path / "other.jsonl").write_text('{"text": "a"}')
    (tmp_path / "prose.txt").write_text("Some prose.")
    settings = dict(text_field="review", encoding="latin-1", data_format="csv", parse_special=True)
    (run := tmp_path / "run").mkdir()
    (run / "run.json").write_text("{}")
    (run / "recipe.toml").write_text(to_toml(recipe([str(own), str(tmp_path / "gone.csv")], **settings)))

    def read(name, **typed):
        with pytest.warns(UserWarning) as notices:
            chosen = Recipe(data=tmp_path / name, **typed)
            source = Source(chosen.data, reading_for(str(run), chosen, typed))
            texts = [text for _, text in read_texts(source.tables())]
        assert "with the run's own settings" in str(notices[0].message)
        return texts, source.reading.parse_special, " ".join(str(each.message) for each in notices)

    assert read("own.dat")[:2] == read("held.csv")[:2] == (["a café<|endoftext|>it is"], True)
    assert read("own.dat", text_field="text", parse_special=False)[:2] == (["x"], False)
    assert read("other.jsonl")[0] == ["a"] and "The run read 'review'" in read("other.jsonl")[2]
    assert read("prose.txt")[0] == ["Some prose."]


@pytest.mark.slow
def test_eval_scores_the_field_that_the_run_trained_on(cli, tmp_path):
    (data := tmp_path / "a.csv").write_text("text,review\n" + "x,it was good\n" * 20)
    with pytest.warns(UserWarning, match="no validation"):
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
