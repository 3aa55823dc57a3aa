"""Every command sees the same records in a file, and none holds them all."""

import csv
import functools
import gc
import io
import json
import random
import tracemalloc

import numpy as np
import openpyxl
import pyarrow
import pyarrow.ipc
import pyarrow.parquet
import pytest
from helpers import byte_model, close, opened

from train import Recipe
from train.data.token_store import read_prepared

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
PIECES = ["good", "bad film", "text", "label", "1984", "é", ",", ";", '"', "\n", " ", "a b"]
FORMS = ["csv", "semicolons", "titled", "jsonl", "json", "wrapped", "parquet", "saved", "xlsx"]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    byte_model(num_layers=1).save(root / "decoder")
    byte_model(num_layers=1, head="classifier", labels=("no", "yes")).save(root / "classifier")
    return root


def save(folder, form, records):
    names, rows = list(records[0]), [list(record.values()) for record in records]
    if form in ("csv", "semicolons", "titled"):
        out = io.StringIO()
        csv.writer(out, delimiter=";" if form == "semicolons" else ",").writerows([names, *rows])
        (folder / "a.csv").write_bytes(("Export of March\r\n\r\n" * (form == "titled") + out.getvalue()).encode())
        return folder / "a.csv"
    if form == "xlsx":
        book = openpyxl.Workbook()
        for row in [["Export of March"], [], names, *rows]:
            book.active.append(row)
        book.save(folder / "a.xlsx")
        return folder / "a.xlsx"
    if form == "parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), folder / "a.parquet")
        return folder / "a.parquet"
    if form == "saved":  # as the datasets library's `save_to_disk` leaves it, after a `map`
        (folder := folder / "saved").mkdir()
        for name, table in {"data-0.arrow": records, "cache-1.arrow": records[:1]}.items():
            with pyarrow.ipc.new_stream(folder / name, pyarrow.Table.from_pylist(table).schema) as writer:
                writer.write(pyarrow.Table.from_pylist(table))
        (folder / "state.json").write_text(json.dumps({"_data_files": [{"filename": "data-0.arrow"}]}))
        (folder / "dataset_info.json").write_text('{"description": "Some reviews"}')
        return folder
    whole = json.dumps(records if form == "json" else {"text": "My reviews", "data": records}, indent=1)
    path = folder / ("a.jsonl" if form == "jsonl" else "a.json")
    path.write_text("\n".join(map(json.dumps, records)) if form == "jsonl" else whole)
    return path


def seen_by_each_command(cli, models, path, out):
    """What `predict`, `embed` and `generate` give for every record, and the texts that the others take."""
    decoder, classifier, data = models / "decoder", models / "classifier", ("--data", path)
    predicted = [json.loads(line) for line in cli("predict", classifier, *data).out.splitlines()]
    generated = cli("generate", decoder, *data, "--json", "--max-new-tokens", 0).out.splitlines()
    cli("embed", decoder, *data, "--out", out / "v.npy")
    cli("prepare", *data, "--tokenizer", "byte", "--out", out / "tokens")
    tokens, tokenizer = read_prepared(out / "tokens")
    prepared = tokenizer.decode(tokens.shards[0]).removesuffix("<|endoftext|>").split("<|endoftext|>")
    return predicted, list(map(json.loads, generated)), np.load(out / "v.npy"), prepared


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
def test_all_commands_see_the_same_records(cli, models, tmp_path, form):
    rng, model = random.Random(form), byte_model(num_layers=1)
    field = rng.choice(["text", "Body", "review"])
    texts = ["a good one", *("x" + "".join(rng.choices(PIECES, k=2))[:9] + "." for _ in range(5)), "a bad one"]
    texts[rng.randrange(1, 6)] = ""
    records = [{"id": f"r{n}", field: text, "label": ["no", "yes"][n % 2]} for n, text in enumerate(texts)]
    path, filled = save(tmp_path, form, records), list(filter(None, texts))
    predicted, generated, vectors, prepared = seen_by_each_command(cli, models, path, tmp_path)

    assert [(row["id"], row[field], row["prediction"] is None) for row in predicted] == [
        (record["id"], record[field], not record[field]) for record in records
    ]
    assert [row["input_text" if field == "text" else field] for row in generated] == texts
    close(vectors, model.embed(texts))
    assert prepared == filled
    assert json.loads(cli("eval", models / "classifier", "--data", path, "--json").out)["texts"] == len(filled)
    _, data, _ = opened(Recipe(init=models / "decoder", objective="classify", data=path, val_fraction=0))
    assert [bytes(row["tokens"].tolist()).decode() for row in data.examples.rows] == filled


@pytest.mark.parametrize(
    ("name", "content", "texts"),
    [
        ("a.txt", "one\ntwo\rmore\nthree", ["one", "two\rmore", "three"]),
        ("a.csv", "id,text\n1,one\n,\n3,two\n,\n", ["one", "", "two"]),
        ("a.csv", "It was a great product.\nbad film\n", ["It was a great product.", "bad film"]),
        ("a.jsonl", '{"text": 1984}\n{"text": "Emma"}', ["1984", "Emma"]),
        ("a.conll", "John\tB-PER\nran\tO\n\nHi\tO\n", ["John ran", "Hi"]),
        ("a.json", '{"texts": ["one", "two"]}', ["one", "two"]),
    ],
)
def test_an_odd_file_gives_every_command_the_same_rows(cli, models, tmp_path, name, content, texts):
    (tmp_path / name).write_bytes(content.encode())
    predicted, generated, vectors, _ = seen_by_each_command(cli, models, tmp_path / name, tmp_path)
    assert len(predicted) == len(generated) == len(texts)
    close(vectors, byte_model(num_layers=1).embed(texts))


def test_a_first_line_that_may_be_a_header_gets_one_question_from_all(cli, models, tmp_path):
    (path := tmp_path / "a.csv").write_text("Great product\nbad film\nfine one\n")
    for command, model in {"predict": "classifier", "embed": "decoder", "generate": "decoder"}.items():
        words = [command, models / model, "--data", path, "--out", tmp_path / f"{command}.csv"]
        assert "line 1 could be the header or the first record" in cli(*words, status=2).err
        assert ": 3 " in cli(*words, "--text-field", 1).out


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "model", "form"),
    [("predict", "classifier", "csv"), ("eval", "classifier", "json"), ("embed", "decoder", "json")],
)
def test_memory_does_not_grow_with_the_records(cli, models, tmp_path, monkeypatch, request, command, model, form):
    request.addfinalizer(functools.partial(gc.set_threshold, *gc.get_threshold()))
    gc.set_threshold(700, 1, 1)  # the tests' type checks leave cycles that hold each record
    for module in ("train.tasks.examples", "train.tools.predict"):
        monkeypatch.setattr(f"{module}.CHUNK", 64)
    peaks = []
    for number, count in enumerate((256, 256, 2048)):  # the first compiles
        records = [{"text": f"review {n:05}", "label": "yes", "note": f"{n:05}" * 200} for n in range(count)]
        path = save(tmp_path, form, records)
        out = [] if command == "eval" else ["--out", tmp_path / f"{number}.jsonl"]
        tracemalloc.start()
        cli(command, models / model, "--data", path, *out)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < 1_000_000  # the records hold 2 MB
