"""Labels, tags, negatives and tables in memory, as users have them."""

import json
import random

import jax
import numpy as np
import pyarrow
import pytest
from folders import make_folder
from helpers import byte_model, close, opened, recipe
from task_files import labelled, pairs, questions, write_records

import transformer as tj
from train import Recipe, fit
from train.data.conll import read_conll
from train.data.read import Reading, Source, Table
from train.data.tally import unnoted
from train.trainer import Trainer
from transformer.inference.entities import find_entities, group_tags


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return make_folder(tmp_path_factory.mktemp("tasks") / "base", "bert", "bert")


def classified(base, records, **changes):
    _, data, initial = opened(Recipe(init=base, objective="classify", data=records, val_fraction=0, **changes))
    return initial.config, [row["labels"].tolist() for row in data.examples.rows]


def with_labels(labels):
    return [record | {"label": label} for record, label in zip(labelled(len(labels)), labels, strict=True)]


def test_records_without_a_label_are_skipped_and_counted(base):
    with pytest.warns(UserWarning, match="3 records have no label.*row 2"):
        assert classified(base, with_labels(["a", "", None, "b", float("nan")]))[1] == [0, 1]


@pytest.mark.filterwarnings("ignore:.*read as positions")
def test_minus_one_is_skipped_outside_the_declared_classes_unless_it_may_be_one_of_them(base):
    names = {"labels": ("entailment", "neutral", "contradiction")}
    with pytest.warns(UserWarning, match="2 records have the label -1"):
        assert classified(base, with_labels([0, -1, 1, 2, -1]), model=names)[1] == [0, 1, 2]
    with pytest.raises(tj.UserError, match="the label '-1' is not one"):
        classified(base, with_labels([0, -1, 1]), model=names)


def test_a_very_rare_class_is_named(base):
    with pytest.warns(UserWarning, match="row 502: 'N/A' is read as a class of its own, though only 1 of 502"):
        classified(base, with_labels(["a", "b", "a"] * 167 + ["N/A"]))


def test_a_column_of_flags_for_each_label_is_multi_label(base):
    flags = [[1, 0, 0], [1, 1, 0], [0, 0, 0]]
    records = [
        {"id": n % 2, "text": each["text"], **dict(zip(("toxic", "spam", "rude"), own, strict=True))}
        for n, (each, own) in enumerate(zip(labelled(3), flags, strict=True))
    ]
    with pytest.warns(UserWarning, match="columns of 0 and 1"):
        config, targets = classified(base, records)
    assert (config.head, config.labels, targets) == ("multilabel", ("toxic", "spam", "rude"), flags)
    assert classified(base, records, label_field="spam,toxic")[1] == [[0, 1], [1, 1], [0, 0]]


def test_a_classifier_looks_first_for_the_field_that_it_learns_from(base):
    records = [{"review": "the grass", "label": "a"}, {"review": "is green", "label": "b"}]
    other = [{"text": "the the", "review": "green", "label": "a"}]
    trained, _, initial = opened(Recipe(init=base, objective="classify", data=records, val_data=other))
    assert trained.owners[-1].example.texts == ("green",)
    task = type(trained)(trained.recipe)
    task.bind(initial, None)
    (example,) = task.examples(Source(trained.recipe.val_data, Reading()), unnoted, labelled=False)
    assert example.texts == ("green",)


def test_pandas_columns_are_refused_with_the_remedy(tmp_path):
    (tmp_path / "a.json").write_text('{"text": {"0": "a", "1": "b"}, "label": {"0": 1, "1": 0}}')
    with pytest.raises(tj.UserError, match='orient="records"'):
        list(Table(tmp_path / "a.json", Reading()))


def test_parse_special_and_a_spans_label_field_act(base):
    records = [{"text": "the [MASK]", "label": "a"}, {"text": "is", "label": "b"}]
    _, data, initial = opened(Recipe(init=base, objective="classify", data=records, val_fraction=0, parse_special=True))
    assert initial.tokenizer.special_ids["[MASK]"] in data.examples.rows[0]["tokens"]
    records = [{"question": "is", "context": each["context"], "gold": "green grass"} for each in questions(3)]
    opened(Recipe(init=base, objective="span", data=records, label_field="gold", val_fraction=0))  # with no warning


@pytest.mark.parametrize(
    ("lines", "fields"),
    [
        ("1\tJohn\tB-PER\n2\tran\tO\n", {}),
        ("B-PER\tJohn\nO\tran\n", {}),
        ("-DOCSTART- -X- O\n\nJohn NNP B-PER\nran VBD O\n", {}),
        ("id\tner\tword\n1\tB-PER\tJohn\n2\tO\tran\n", {}),
        ("x John B-PER y\nx ran O y\n", dict(text_field="2", label_field="3")),
    ],
)
def test_a_conll_file_gives_its_words_and_tags(tmp_path, lines, fields):
    (tmp_path / "a.conll").write_text(lines)
    (record,) = read_conll(Table(tmp_path / "a.conll", Reading(**fields)), needs_tags=True)
    assert record.fields == {"tokens": ["John", "ran"], "tags": ["B-PER", "O"]}


def test_a_conll_file_whose_columns_may_be_swapped_gets_a_question(tmp_path):
    (tmp_path / "a.conll").write_text("NOUN dog\nVERB ran\nNOUN home\n")
    with pytest.raises(tj.UserError, match="--text-field 2 --label-field 1"):
        list(read_conll(Table(tmp_path / "a.conll", Reading()), needs_tags=True))


def test_bare_tags_join_into_entities_but_parts_of_speech_do_not():
    spans, logits = np.array([[0, 1], [2, 3], [4, 5], [6, 7]]), np.eye(2)[[0, 1, 1, 0]]
    assert [each.text for each in find_entities("a b c d", spans, logits, ("O", "PER"))] == ["b c"]
    assert [each.text for each in find_entities("a b c d", spans, logits, ("VERB", "NOUN"))] == list("abcd")


@pytest.mark.parity
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("tags", ["O PER LOC", "O B-X I-X B-Y I-Y", "O B-X I-X E-X S-X I-Y"])
def test_entities_are_seqevals(tags):
    from seqeval.metrics.sequence_labeling import get_entities

    rng = random.Random(tags)
    for _ in range(500):
        sentence = rng.choices(tags.split(), k=8)
        assert [(first, after - 1) for _, first, after in group_tags(sentence)] == [
            found[1:] for found in get_entities(sentence)
        ]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_validation_and_eval_keep_two_entities_in_a_row_apart(base, tmp_path, cli):
    """The model has no B- tags and says I-PER everywhere, so it finds one entity where there are two."""
    model = tj.load(base)
    config = model.config.replace(head="tagger", labels=("O", "I-PER"), num_layers=1)
    params = tj.init_params(jax.random.key(0), config)
    params["head"]["out"]["bias"] = np.float32([0, 50])
    tj.Model(params, config, model.tokenizer).save(tmp_path / "tagger")
    val = write_records(tmp_path / "b.jsonl", [{"tokens": ["green", "grass"], "tags": ["B-PER", "B-PER"]}])
    data = [{"tokens": ["the", "grass"], "tags": ["O", "B-PER"]}]
    trainer = Trainer(Recipe(init=tmp_path / "tagger", data=data, val_data=val, model={"labels": ("O", "I-PER")}))
    trainer.state, trainer.frozen = trainer.new_state()
    scores = json.loads(cli("eval", tmp_path / "tagger", "--data", val, "--json").out)
    assert (scores["accuracy"], scores["f1"]) == (1, 0)
    assert trainer.score() == pytest.approx({name: scores[name] for name in trainer.score()}, abs=1e-6)


def test_every_negative_is_in_the_row_and_a_missing_one_is_no_rival(base):
    numbered = [each | {"negative_1": "the", "negative_2": "is" if n else ""} for n, each in enumerate(pairs(3))]
    listed = [
        {"query": each["anchor"], "pos": [each["positive"]], "neg": ["the", each["negative_2"]]} for each in numbered
    ]
    first, second = (
        opened(Recipe(init=base, objective="contrastive", data=records, val_fraction=0))[1].examples.batch(
            np.arange(3), 16
        )
        for records in (numbered, listed)
    )
    np.testing.assert_equal(first, second)
    assert first["mask"].any(-1).tolist() == (first["text_ids"] >= 0).tolist() == [[1, 1, 1, 0], [1] * 4, [1] * 4]


def test_tables_in_memory_give_the_batches_of_a_file(tmp_path):
    records = [{"id": n, "text": f"The cat number {n}."} for n in range(30)]
    columns = {name: [record[name] for record in records] for name in records[0]}
    expected = Trainer(recipe(write_records(tmp_path / "a.jsonl", records))).data
    for table in (records, iter(records), columns, pyarrow.table(columns)):
        assert Trainer(recipe(table)).data.identity == expected.identity


@pytest.mark.parametrize(
    "data", [["A long review. " * 99] * 500, [{"stars": [1, 2] * 999, "likes": 3}] * 99, 7, {"a": "b" * 999}]
)
def test_an_error_never_prints_the_data(data):
    with pytest.raises(tj.UserError) as caught:
        fit(recipe(), data=data)
    assert len(str(caught.value)) < 300


@pytest.mark.parity
def test_a_dataframe_and_a_dataset_keep_their_labels_and_class_names(base, tmp_path):
    import datasets
    import pandas

    records = with_labels([1, 0, -1, 1])
    dataset = datasets.Dataset.from_list(records).cast_column("label", datasets.ClassLabel(names=["z", "a"]))
    dataset.save_to_disk(tmp_path / "saved")
    frame = pandas.DataFrame(records).replace(-1, None).astype({"label": "Int64"})
    for table, names in (
        (dataset, "za"),
        (dataset.with_format("numpy"), "za"),
        (tmp_path / "saved", "za"),
        (frame, "01"),
    ):
        with pytest.warns(UserWarning, match="1 record has no label"):
            config, targets = classified(base, table)
        assert (config.labels, targets) == (tuple(names), [1, 0, 1])


@pytest.mark.slow
def test_a_run_on_a_table_in_memory_resumes_only_with_it(tmp_path, cli):
    records, settings = [{"text": f"The cat number {n}."} for n in range(30)], recipe(out=tmp_path / "run", steps=2)
    fit(settings, data=records)
    assert "cat" not in (tmp_path / "run/recipe.toml").read_text()
    assert fit(settings.replace(steps=4), data=records).step == 4
    with pytest.raises(tj.UserError, match="data: was"):
        fit(settings, data=records[::-1])
    assert "Resume it from Python" in cli("train", tmp_path / "run", status=2).err


@pytest.mark.slow
@pytest.mark.parametrize("lora_rank", [0, 2])
def test_eval_of_a_preference_run_gives_what_validation_gave(tmp_path, cli, lora_rank):
    byte_model(num_layers=1).save(tmp_path / "base")
    records = [{"prompt": f"{n} is", "chosen": " good", "rejected": f" bad{'!' * (n % 3)}"} for n in range(20)]
    val = write_records(tmp_path / "b.jsonl", records[9:])
    settings = Recipe(
        init=tmp_path / "base", objective="preference", steps=3, lora_rank=lora_rank, out=tmp_path / "run"
    )
    run = fit(settings.replace(optimizer={"learning_rate": 1e-2}), data=records[:9], val_data=val)
    (tmp_path / "base").rename(tmp_path / "gone")
    scores = json.loads(cli("eval", run.out, "--data", val, "--json").out)
    expected = run.val_metrics | {"loss": run.val_loss}
    close({name: scores[name] for name in expected}, expected, 1e-4)
    (tmp_path / "a.txt").write_text("1 is good")
    assert "perplexity" in cli("eval", run.out, "--data", tmp_path / "a.txt").out
