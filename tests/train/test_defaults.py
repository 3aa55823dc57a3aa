"""What a run does with data when no flag says otherwise: how long it is, how wide, and what it keeps out."""

import json
import re

import numpy as np
import optax
import pytest
from chats import chat, chat_model, write_records
from helpers import byte_model

from train import Recipe, fit
from train.data import equal_documents
from train.data.datasets import WindowDataset
from train.data.windows import Windows
from train.devices import cost
from train.devices.cpu_tuning import CpuSettings
from train.recipe.file import to_toml
from train.recipe.objectives import FINE_TUNING
from train.run import report
from train.run.writer import RunWriter
from train.tasks.custom import Custom
from train.trainer import Trainer
from transformer import UserError
from transformer.storage.run_folder import RunFolder

pytestmark = pytest.mark.slow

# Each record's number is between angle brackets, once in a text that the model reads.
RECORDS = {
    "text": lambda text: {"text": text},
    "chats": lambda text: {"messages": chat(text, "yes", "and?", "no")},
    "completions": lambda text: {"prompt": text, "completion": " yes"},
    "pairs": lambda text: {"source": text, "target": "yes"},
    "classify": lambda text: {"text": text, "label": sum(text.encode()) % 2},
    "tag": lambda text: {"tokens": [text, "is"], "tags": ["A", "B"]},
    "span": lambda text: {"question": "what", "context": f"{text} is", "answers": ["is"]},
    "contrastive": lambda text: {"anchor": text, "positive": text.strip("<>")[:9]},
    "preference": lambda text: {"prompt": text, "chosen": " yes", "rejected": " no"},
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    chat_model(max_len=2048).save(folder / "decoder")
    byte_model(num_layers=1, encoder_layers=1, max_len=2048).save(folder / "pairs")
    byte_model(num_layers=1, causal=False, max_len=2048).save(folder / "encoder")
    return folder


@pytest.fixture
def tuning(models, tmp_path):
    def make(kind, numbers, val=None, padding="", **changes):
        def write(name, numbers):
            return write_records(tmp_path / name, [RECORDS[kind](f"<{number}>{padding}") for number in numbers])

        if val is not None:
            changes["val_data"] = write("val.jsonl", val)
        if kind in FINE_TUNING:
            changes["objective"] = kind
        init = models / {"pairs": "pairs", "tag": "encoder", "span": "encoder"}.get(kind, "decoder")
        return Recipe.load("finetune", **{"init": init, "data": write("train.jsonl", numbers)} | changes)

    return make


def numbers_in(trainer, batches):
    rows = []
    for batch in batches:
        ids = np.asarray(batch.get("source", batch["tokens"]))
        rows += list(ids[..., 0, :] if trainer.recipe.objective == "preference" else ids)
    text = "".join(trainer.initial.tokenizer.decode(row.ravel().tolist()) for row in rows)
    return {int(number) for number in re.findall(r"<(\d+)>", text)}


def trained(trainer, steps=None):
    windows = trainer.data.train[0] if isinstance(trainer.data, WindowDataset) else None
    if isinstance(windows, Windows) and windows.spans is None:  # windows of plain text would cut numbers in two
        return numbers_in(trainer, [{"tokens": windows.tokens.read(np.arange(windows.stop))}])
    rows = np.arange(trainer.batch_size)
    steps = range(steps or trainer.recipe.steps)
    return numbers_in(trainer, (trainer.data.rows(0, len(rows), step, rows) for step in steps))


def validated(trainer):
    return numbers_in(trainer, trainer.data.validation(trainer.layout))


def store(trainer, path, **changes):
    """The run's record, as it is before the first step, and then changed."""
    with RunWriter(RunFolder(path), trainer).claim():
        pass
    (path / "run.json").write_text(json.dumps(json.loads((path / "run.json").read_text()) | changes))
    return RunFolder(path)


@pytest.mark.parametrize("kind", sorted(RECORDS.keys() - {"text"}))
def test_a_fine_tune_reads_every_record(tuning, kind):
    recipe = tuning(kind, range(900), padding="." * 70, batch_size=2, val_fraction=0)
    assert trained(Trainer(recipe)) == set(range(900))
    assert Trainer(recipe.replace(steps=7)).recipe.steps == 7


def test_a_fine_tune_reads_every_source_of_a_mixture(tuning, tmp_path):
    other = write_records(tmp_path / "other.jsonl", [RECORDS["chats"](f"<{n}>") for n in range(1000, 1100)])
    recipe = tuning("chats", range(20), batch_size=2, val_fraction=0)
    trainer = Trainer(recipe.replace(data=[*recipe.data, other], mix=[9, 1]))
    assert trained(trainer) == {*range(20), *range(1000, 1100)} and trainer.initial.details["chats"]


@pytest.mark.parametrize("kind", sorted(RECORDS.keys() - {"text", "tag", "span"}))
def test_the_length_fits_the_data(tuning, kind):
    """Any cut would give a notice, which is an error here."""
    trainer = Trainer(tuning(kind, range(20), padding="." * 1030))
    assert trainer.recipe.model.max_len == 1152
    assert trainer.initial.details.get("chats", False) == (kind == "chats")


def test_a_length_that_was_given_stays_and_the_context_is_the_limit(tuning):
    for padding, changes, length in ((100, {"model": {"max_len": 128}}, 128), (2000, {}, 2048)):
        with pytest.warns(UserWarning, match=f"over model.max_len={length} tokens, and are cut"):
            assert Trainer(tuning("chats", range(9), padding="." * padding, **changes)).length == length
    assert Trainer(tuning("text", range(20), padding="." * 1030)).length == 128


def test_long_rows_are_taken_in_micro_batches(tuning, monkeypatch, tmp_path):
    recipe = tuning("chats", range(20), padding="." * 1030)
    whole = Trainer(recipe)
    needed = cost.activation_bytes(whole.config, whole.length, whole.layout, whole.backend[0]) * whole.mesh.size
    with monkeypatch.context() as patch:
        patch.setattr(cost, "device_memory", lambda mesh: needed // 2 // mesh.size)
        parted = Trainer(recipe)
        assert Trainer(recipe.replace(micro_batches=2)).recipe.micro_batches == 2
    assert (whole.layout.rows.shape[0], parted.layout.rows.shape[0], parted.length) == (1, 4, whole.length)
    assert Trainer(recipe, folder=store(parted, tmp_path / "run")).recipe.micro_batches == 4


@pytest.mark.parametrize("kind", RECORDS)
def test_records_of_the_validation_data_do_not_train(tuning, kind):
    with pytest.warns(UserWarning, match="19 of the 80 records of .* are left out of training"):
        trainer = Trainer(tuning(kind, range(80), [*range(10, 48, 2), 99]))
    assert trained(trainer, 30) == set(range(80)) - set(range(10, 48, 2))
    assert validated(trainer) == {*range(10, 48, 2), 99}


@pytest.mark.parametrize("kind", RECORDS)
@pytest.mark.parametrize("more", [0, 1])
def test_if_every_record_validates_only_a_stored_run_goes_on(tuning, kind, more, tmp_path):
    folder = store(Trainer(tuning(kind, range(60), [99])), tmp_path / "run", data_rules=3)
    recipe = tuning(kind, range(60), range(60 + more))
    with pytest.raises(UserError, match="only memorising.*--val-fraction 0"):
        Trainer(recipe)
    with pytest.warns(UserWarning, match="only memorising"):
        assert trained(Trainer(recipe, folder=folder), 30) == set(range(60))


def test_the_references_of_one_source_fall_on_one_side(tuning, tmp_path):
    records = [{"source": f"<{n}>", "target": target} for target in ("yes", "aye") for n in range(30)]
    recipe = tuning("pairs", [], data=write_records(tmp_path / "references.jsonl", records))
    trainer = Trainer(recipe)
    assert (trained(trainer, 30), validated(trainer)) == (set(range(27)), {27, 28, 29})
    earlier = Trainer(recipe, folder=store(trainer, tmp_path / "run", data_rules=2))
    assert (trained(earlier, 30), validated(earlier)) == (set(range(30)), set(range(24, 30)))


def with_labels(tuning, path, labels, **changes):
    records = [{"text": f"<{n}>", "label": labels[n % len(labels)]} for n in range(30)]
    return tuning("classify", [], data=write_records(path / "labels.jsonl", records), val_fraction=0, **changes)


@pytest.mark.parametrize("labels", [["good", "good.", "bad"], ["a", "b", "a,b"], [f"id{n}" for n in range(30)]])
def test_stray_labels_are_refused_unless_they_are_meant(tuning, tmp_path, labels):
    with pytest.raises(UserError, match="name their field with --label-field"):
        Trainer(with_labels(tuning, tmp_path, labels))
    with pytest.warns(UserWarning, match="class"):
        meant = Trainer(with_labels(tuning, tmp_path, labels, label_field="label"))
    with pytest.warns(UserWarning, match="class"):
        stored = Trainer(with_labels(tuning, tmp_path, labels), folder=store(meant, tmp_path / "run", data_rules=3))
    assert set(meant.config.labels) == set(stored.config.labels) == set(labels)


def test_whole_numbers_that_lie_far_apart_are_no_classes_unless_they_are_meant(tuning, tmp_path):
    def head(labels, folder=None, **changes):
        return Trainer(with_labels(tuning, tmp_path, labels, **changes), folder=folder).config.head

    with pytest.warns(UserWarning, match="predict a number.*--model.head classifier"):
        assert head([50_000, 400_000]) == "regression"
    with pytest.raises(UserError, match="amounts or codes.*--model.labels 200,404,500"):
        head([200, 404, 500])
    assert head([200, 404, 500], model={"head": "regression", "labels": "score"}) == "regression"
    assert head([200, 404, 500], model={"head": "classifier", "labels": "200,404,500"}) == "classifier"
    assert head([1, 2, 4, 5]) == head([200, 404, 500], model={"labels": "200,404,500"}) == "classifier"
    folder = store(Trainer(with_labels(tuning, tmp_path, [0, 1])), tmp_path / "run", data_rules=2)
    assert head([50_000, 400_000], folder) == "classifier"


def test_a_stored_regression_keeps_its_scale_and_refuses_another(tuning, tmp_path):
    recipe = with_labels(tuning, tmp_path, [0.5, 8.5])
    folder = store(Trainer(recipe), tmp_path / "run", data_rules=3)
    assert Trainer(recipe, folder=folder).config.target_std == pytest.approx(36.25**0.5, rel=1e-5)
    with pytest.raises(UserError, match="model.target_std"):
        fit(recipe.replace(out=folder.path, model={"target_std": 2.0}))


@pytest.mark.parametrize("kind", RECORDS)
def test_equal_records_fall_on_one_side(tuning, kind):
    trainer = Trainer(tuning(kind, [*range(100, 150), *range(100, 150), *[7] * 60]))
    train, val = trained(trainer, 30), validated(trainer)
    assert not train & val and train | val == {7, *range(100, 150)} and 5 <= len(val) <= 10


def test_what_one_source_holds_out_no_other_trains_on(tuning, tmp_path):
    other = write_records(tmp_path / "other.jsonl", [RECORDS["chats"](f"<{n}>") for n in range(120, 160)])
    recipe = tuning("chats", range(100, 140))
    with pytest.warns(UserWarning, match="4 of the 36 records of .*other.jsonl"):
        trainer = Trainer(recipe.replace(data=[*recipe.data, other], mix=[1, 1]))
    assert trained(trainer, 30) == set(range(100, 156)) - set(range(136, 140))


@pytest.mark.parametrize("kind", ["chats", "completions"])
def test_what_is_left_gives_the_batches_of_a_file_without_the_rest(tuning, kind):
    with pytest.warns(UserWarning, match="left out of training"):
        dirty = Trainer(tuning(kind, range(40), range(0, 40, 4))).data
    clean = Trainer(tuning(kind, [n for n in range(40) if n % 4], range(0, 40, 4))).data
    np.testing.assert_equal(*(data.rows(0, 32, 0, np.arange(32)) for data in (dirty, clean)))


def test_one_record_many_times_is_not_held_out(tuning):
    with pytest.warns(UserWarning, match="no validation"):
        assert not Trainer(tuning("chats", [1] * 30)).data.val


def test_a_large_corpus_is_not_searched(tuning, monkeypatch):
    monkeypatch.setattr(equal_documents, "MOST_TOKENS", 500)
    with pytest.warns(UserWarning, match="over 500 tokens"):
        assert trained(Trainer(tuning("chats", range(40), [3])), 30) == set(range(40))


@pytest.mark.filterwarnings("ignore:.*(cut|truncated)")
@pytest.mark.parametrize("kind", ["chats", "completions", "pairs", "contrastive", "preference"])
def test_a_stored_run_keeps_its_steps_its_length_and_its_records(tuning, kind, tmp_path):
    """The record is that of a run which began when these were the defaults."""
    recipe = tuning(kind, range(20), [3, 30], padding="." * 60 if kind == "preference" else "." * 200)
    length = {"preference": 68, "chats": 256, "completions": 256}.get(kind, 96)
    with pytest.warns(UserWarning, match="left out of training"):
        folder = store(Trainer(recipe.replace(steps=9, model={"max_len": length})), tmp_path / "run", data_rules=2)
    resumed = Trainer(recipe, folder=folder)
    assert (resumed.recipe.steps, resumed.recipe.model.max_len) == (9, length)
    assert 3 in trained(resumed, 30)
    store(resumed, tmp_path / "run")  # it would refuse another run
    assert 3 in trained(Trainer(recipe, folder=folder), 30)


@pytest.mark.filterwarnings("ignore:optimizer.warmup_steps")
@pytest.mark.parametrize("kind", ["chats", "pairs", "classify", "preference"])
def test_a_run_resumes_by_its_command_and_by_its_recipe(tuning, kind, tmp_path):
    recipe = tuning(kind, range(20), padding="." * 1030)
    first = Trainer(recipe)
    folder = store(first, tmp_path / "run")
    for again in (recipe, Recipe.load(folder.path, out=folder.path)):
        resumed = Trainer(again, folder=folder)
        assert to_toml(resumed.recipe) == to_toml(first.recipe)
        store(resumed, tmp_path / "run")


@pytest.mark.parametrize("duration", [{"steps": 4}, {"epochs": 1}], ids=["steps", "epochs"])
def test_only_a_warm_up_that_was_asked_for_is_said_to_be_cut(tuning, duration, tmp_path):
    with pytest.warns(UserWarning, match="warmup_steps=20 is cut"):
        Trainer(tuning("classify", range(20), optimizer={"warmup_steps": 20}, **duration))
    folder = store(Trainer(tuning("classify", range(20), **duration)), tmp_path / "run")
    Trainer(Recipe.load(folder.path, out=folder.path), folder=folder)  # a warning is an error


@pytest.mark.parametrize("own", [{}, {"optimizer": optax.sgd(0.1)}], ids=["built-in", "own optimizer"])
def test_autotuning_times_the_width_of_the_batches(tuning, own, monkeypatch):
    shapes = []
    monkeypatch.setattr("train.trainer.choose_cpu_settings", lambda *given: shapes.append(given[2]) or CpuSettings())
    trainer = Trainer(tuning("classify", range(64)), Custom(**own))
    assert shapes == [trainer.batch(0)["tokens"].shape[-2:]] and shapes[0][1] < trainer.length


def test_the_first_lines_give_the_steps_and_the_time(tuning, capsys, monkeypatch):
    monkeypatch.setattr(report, "FORECAST_SECONDS", 0)
    fit(tuning("classify", range(64), val_fraction=0))
    printed = capsys.readouterr().err
    assert re.search(
        r"padded to (\d+) tokens\nSteps: 60, each of 32 sequences of up to \1 tokens; 30.00 epochs", printed
    )
    assert len(re.findall(r"Time: about \d+:\d\d:\d\d for the other \d+ steps", printed)) == 1
