"""predict and eval for task heads: each record keeps its place and its fields, and gets what the library gives."""

import csv
import io
import json

import numpy as np
import pytest
from folders import make_folder
from helpers import close, random_params
from task_files import RECORDS, labelled, questions, tagged, write_records

import transformer as tj
from train.tools.record_files import write_records as write_table

HEADS = {"classifier": ("green", "grass"), "tagger": ("O", "B-PLANT", "I-PLANT"), "span": ()}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("predict")
    base = tj.load(make_folder(root / "base", "bert", "bert"))
    for head, labels in HEADS.items():
        config = base.config.replace(head=head, labels=labels, num_layers=1)
        tj.Model(random_params(config), config, base.tokenizer).save(root / head)
    return root


def printed(result):
    return [json.loads(line) for line in result.out.splitlines()]


def test_labels_and_their_scores_are_the_librarys(models, cli, tmp_path):
    records = labelled(8)
    path = write_records(tmp_path / "a.jsonl", records)
    labels = tj.load(models / "classifier").classify([record["text"] for record in records])
    rows = printed(cli("predict", models / "classifier", "--data", path))
    assert [(row["text"], row["label"]) for row in rows] == [(each["text"], each["label"]) for each in records]
    assert [row["prediction"] for row in rows] == [label.label for label in labels]
    close([row["probability"] for row in rows], [label.probability for label in labels])

    scores = json.loads(cli("eval", models / "classifier", "--data", path, "--json").out)
    pairs = list(zip(labels, records, strict=True))
    assert scores["correct"] == sum(label.label == record["label"] for label, record in pairs)
    close(scores["loss"], -np.mean([np.log(label.probabilities[record["label"]]) for label, record in pairs]))


def test_a_table_keeps_blank_rows_and_its_own_columns_and_holds_no_formula(models, cli, tmp_path):
    (tmp_path / "in.csv").write_text("id,text,prediction\n-1,=the(),old\n2,,old\n3,@green,old\n")
    said = cli("predict", models / "classifier", "--data", tmp_path / "in.csv", "--out", tmp_path / "out.csv").err
    rows = list(csv.DictReader((tmp_path / "out.csv").read_text().splitlines()))
    assert [(row["id"], row["text"]) for row in rows] == [("-1", "'=the()"), ("2", ""), ("3", "'@green")]
    assert [row["prediction_2"] in HEADS["classifier"] for row in rows] == [True, False, True]
    assert {row["prediction"] for row in rows} == {"old"} and "line 3" in said
    again = cli(
        "predict", models / "classifier", "--data", tmp_path / "in.csv", "--out", tmp_path / "out.csv", status=2
    )
    assert "exists" in again.err


@pytest.mark.parametrize("cell", ["=1+1", " +a", "-a", "@a", "\ta", "\uff1d1"])
@pytest.mark.parametrize(("name", "separator"), [("a.csv", ","), ("a.tsv", "\t")])
def test_no_cell_or_heading_begins_a_formula(cell, name, separator, tmp_path):
    write_table(file := io.BytesIO(), tmp_path / name, [cell], [{cell: cell}], None)
    text = file.getvalue().decode()
    assert list(csv.reader(text.splitlines(), delimiter=separator)) == [[f"'{cell}"]] * 2


def test_words_get_tags_and_running_text_gets_entities(models, cli, tmp_path):
    records = tagged(4)
    path = write_records(tmp_path / "words.jsonl", records)
    rows = printed(cli("predict", models / "tagger", "--data", path))
    right = np.concatenate([np.equal(row["prediction"], row["tags"]) for row in rows])
    close(json.loads(cli("eval", models / "tagger", "--data", path, "--json").out)["accuracy"], right.mean())

    texts = [" ".join(record["tokens"]) for record in records]
    (tmp_path / "lines.txt").write_text("\n".join(texts))
    rows = printed(cli("predict", models / "tagger", "--data", tmp_path / "lines.txt"))
    expected = [[(each.label, each.start, each.end) for each in own] for own in tj.load(models / "tagger").tag(texts)]
    assert any(expected)
    assert [[(each["label"], each["start"], each["end"]) for each in row["prediction"]] for row in rows] == expected


def test_answers_are_the_librarys_and_score_in_full_against_themselves(models, cli, tmp_path):
    records = questions(4)
    rows = printed(cli("predict", models / "span", "--data", write_records(tmp_path / "a.jsonl", records)))
    answers = tj.load(models / "span").answer(["is"] * 4, [record["context"] for record in records])
    assert [(row["prediction"], row["start"]) for row in rows] == [(each.text, each.start) for each in answers]
    for record, answer in zip(records, answers, strict=True):
        record["answers"] = {"text": [answer.text], "answer_start": [answer.start]}
    path = write_records(tmp_path / "b.jsonl", records)
    assert json.loads(cli("eval", models / "span", "--data", path, "--json").out)["exact_match"] == 1


@pytest.mark.parametrize(
    ("command", "model", "flags", "message"),
    [
        ("eval", "classifier", [], "line 2: the label 'blue' is not"),
        ("eval", "classifier", ["--label-field", "kind"], "there is no field 'kind'"),
        ("predict", "classifier", ["--out", "a.xlsx"], "must end in one of"),
        ("predict", "classifier", ["--window", 10**6], "--window must be from 1"),
        ("predict", "span", [], "no fields 'question' and 'context'"),
        ("predict", "base", [], "has no head for a task"),
    ],
)
def test_mistakes_are_named(models, cli, tmp_path, command, model, flags, message):
    path = write_records(tmp_path / "a.jsonl", [{"text": "the", "label": "green"}, {"text": "is", "label": "blue"}])
    assert message in cli(command, models / model, "--data", path, *flags, status=2).err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("objective", "metric", "then"), [("classify", "f1", "predict"), ("contrastive", "mrr", "embed")]
)
def test_training_ends_with_its_metric_and_the_next_command(cli, tmp_path, objective, metric, then):
    base = make_folder(tmp_path / "base", "gpt2", "gpt2")
    path = write_records(tmp_path / "a.jsonl", RECORDS[objective](40))
    result = cli(
        "train", "--init", base, "--objective", objective, "--data", path, "--steps", 2, "--out", tmp_path / "r"
    )
    assert metric in result.out and "Sample" not in result.out and f"transformer {then} " in result.err
