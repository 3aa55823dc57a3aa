import csv
import gzip
import io
import json

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from train import Recipe
from train.data import records, tables
from train.data.files import find_files, zstd
from train.data.records import Reading, read_documents
from train.recipe_file import built_in, read_recipe, to_toml
from transformer import UserError

TEXTS = ["Café, s'il vous plaît", 'She said "no";\nthen left', "日本語 <|endoftext|>"]
ROWS = [{"id": str(n), "Text": text} for n, text in enumerate(TEXTS)]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
SAVED = {
    "plain": lambda text: text.encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
    "zstd": lambda text: zstd.compress(text.encode()),
}


def table(texts=TEXTS, separator=","):
    out = io.StringIO()
    csv.writer(out, delimiter=separator, lineterminator="\n").writerows([("id", "Text"), *enumerate(texts)])
    return out.getvalue()


def read(path, **options):
    documents = read_documents(find_files([str(path)], options.get("encoding")), Reading(**options))
    return ["".join(document.blocks) for document in documents]


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.JSONL", JSONL + "\n\n"),
        ("a.json", json.dumps(ROWS, indent=1)),
        ("lines.json", JSONL),
        ("wrapped.json", json.dumps({"version": 1, "data": ROWS}, indent=1)),
        ("mon résumé [1].CSV", table()),
        ("titled.csv", "Export, March\n\n" + table(separator=";") + ";\n"),
        ("a.tsv", table(separator="\t")),
        ("table.txt", table()),
        ("records.txt", JSONL),
    ],
    ids=lambda value: value if len(value) < 25 else "",
)
def test_every_form_gives_the_same_texts(tmp_path, name, content, saved):
    path = tmp_path / (name + {"gzip": ".gz", "zstd": ".ZST"}.get(saved, ""))
    path.write_bytes(SAVED[saved](content))
    assert read(path) == TEXTS


@pytest.mark.parametrize(
    "text",
    ["Hello, world\n" * 30, "First Citizen:\nSpeak, speak.\n", "[Enter Hamlet]\n", "{\nint x;\n}\n", "a,b\n" * 9],
)
def test_prose_is_not_taken_for_a_table(tmp_path, text):
    (tmp_path / "a.txt").write_text(text)
    assert read(tmp_path / "a.txt") == [text]


def test_parquet_fields_encodings_and_raw_tsv(tmp_path):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet") == TEXTS and read(tmp_path / "a.parquet", text_field="ID") == ["0", "1", "2"]
    (tmp_path / "a.txt").write_bytes("café €".encode("cp1252"))
    assert read(tmp_path / "a.txt", encoding="cp1252") == ["café €"]
    (tmp_path / "a.tsv").write_text('id\ttext\n1\t"Go," he said\n')
    assert read(tmp_path / "a.tsv") == ['"Go," he said']


def test_folders_and_globs_skip_binary_files_with_a_notice(tmp_path):
    (tmp_path / "sub").mkdir()
    for name, content in {
        "b.txt": b"two",
        "a.txt": b"one",
        "sub/c.md": b"three",
        ".hidden": b"no",
        "logo.png": b"\x89PNG\0",
        "empty.txt": b"",
    }.items():
        (tmp_path / name).write_bytes(content)
    with pytest.warns(UserWarning, match="logo.png"):
        assert read(tmp_path) == ["one", "two", "three"]
    assert read(tmp_path / "*.txt") == ["one", "two"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"x" * 70_000 + b"\xe9!", "a.txt is not UTF-8: byte 0xe9 at offset 70000.*--encoding"),
        ("a.txt", b"\xef\xbb\xbfab\xff", "offset 5"),
        ("a.txt", b"\0\1\2\3", "binary"),
        ("a.csv", b"id,text\n1,padded\0\n", "NUL characters, from line 2. If it is text, remove"),
        ("a.txt", "no mark".encode("utf-16-le"), "--encoding utf-16-le"),
        ("a.txt", b" \n", "empty"),
        ("a.json", b'[{"text": "a"},]', "line 1: not valid JSON.* near .*},]"),
        ("a.jsonl", b'```json\n{"text": "a"}\n```', "line 1: not valid JSON.* near '```json'"),
        ("a.txt", b"name,age\nAnn,3\nBob,4\n", "is a table.*--text-field from: name, age"),
        ("a.txt.gz", gzip.compress(b"hello" * 99)[:-9], "truncated"),
        ("a.txt.zst", zstd.compress(b"hello" * 99)[:-3], "truncated"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": \n', "a.jsonl, line 3: not valid JSON"),
        ("a.jsonl", b'{"text": "a"}\n{"body": "b"}\n', "line 2: the record has no 'text'"),
        ("a.jsonl", b'{"messages": [{"role": "user"}]}\n', "a prompt and a completion"),
        ("a.jsonl", b'{"text": 3}\n', "line 1: expected text"),
        ("a.jsonl", b'{"text": "\\ud83d"}\n', "surrogate"),
        ("a.jsonl", b'{"body": "a", "content": "b"}\n', "--text-field"),
        ("a.json", b"[" * 200_000, "nested too deeply"),
        ("a.csv", b"id,text\n1,a\n2,b,c\n", "line 3: the row has 3 cells"),
        ("a.csv", b'id,text\n1,"open\n2,b\n', "line 2: broken row"),
        ("a.csv", b"text,Text\na,b\n", "more than one"),
        ("a.parquet", b"PAR1 cut", "not a whole Parquet"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        read(tmp_path / name)


def test_a_record_past_the_limit_is_refused(tmp_path, monkeypatch):
    for module in (records, tables):
        monkeypatch.setattr(module, "MAX_RECORD", 50)
    (tmp_path / "a.jsonl").write_text(json.dumps({"text": "x" * 60}))
    with pytest.raises(UserError, match="line 1: a record is limited to 50"):
        read(tmp_path / "a.jsonl")


_TEXT = st.text(st.sampled_from('ab ,;\t|"\n\\é😀\u2028'), min_size=1, max_size=12).filter(str.strip)


@given(st.lists(_TEXT, min_size=1, max_size=5), st.sampled_from(",;\t|"), st.sampled_from(list(SAVED)))
def test_any_texts_survive_csv_and_jsonl(tmp_path_factory, texts, separator, saved):
    folder = tmp_path_factory.mktemp("texts")
    (folder / "a.csv").write_bytes(SAVED[saved](table(texts, separator)))
    (folder / "a.jsonl").write_bytes(
        SAVED[saved]("\n".join(json.dumps({"text": text}, ensure_ascii=False) for text in texts))
    )
    assert read(folder / "a.csv") == read(folder / "a.jsonl") == texts


@pytest.mark.parametrize("saved", ["plain", "bom", "utf-16", "crlf"])
def test_a_recipe_as_people_type_it(tmp_path, saved):
    text = 'Steps = 10_000\nbatch-size = "8"\neval_every = 1e3\n'
    text += '[Model]\nnorm = "RMS"\nbias = "No"\n[optimizer]\nlearning-rate = 3e-4\n'
    (tmp_path / "r.toml").write_bytes(SAVED[saved](text))
    expected = Recipe(
        steps=10_000,
        batch_size=8,
        eval_every=1000,
        model={"norm": "rms", "bias": False},
        optimizer={"learning_rate": 3e-4},
    )
    assert Recipe.load(tmp_path / "r.toml") == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("stpes = 3", "Did you mean 'steps'"),
        ("learning_rate = 0.1", "Did you mean 'optimizer.learning_rate'"),
        ("steps = -1", "steps must be between"),
        ("steps = 1e30", "steps must be between"),
        ("steps = true", "whole number"),
        ("optimizer.learning_rate = nan", "learning_rate must be between"),
        ("optimizer.name = 'adam'", "Did you mean 'adamw'"),
        ("batch_size = 1\nbatch-size = 2", "twice"),
        ("model = 3", "is a section"),
        ("data = 3", "list of paths"),
        ("steps = ", "not valid TOML"),
        ("seed = 1\nsteps =\xa03\n", r"line 2.* in 'steps =\\xa03'"),
        ("\n", "is empty"),
        ("a = " + "[" * 5000, "not valid TOML"),
        ("#" * 2**21, "too long"),
    ],
    ids=lambda text: text[:24],
)
def test_a_bad_recipe_is_named(tmp_path, text, message):
    (tmp_path / "r.toml").write_text(text)
    with pytest.raises(UserError, match=message):
        Recipe.load(tmp_path / "r.toml")


@given(
    st.sampled_from(list(built_in())), st.integers(1, 10**9), st.floats(0, 100), st.sampled_from(["relu2", "GELU-tanh"])
)
def test_a_resolved_recipe_reads_back_the_same(tmp_path_factory, name, steps, rate, activation):
    recipe = read_recipe(
        name, {"steps": f"{steps:_}", "optimizer.learning-rate": repr(rate), "model.activation": activation}
    )
    (path := tmp_path_factory.mktemp("recipe") / "r.toml").write_text(to_toml(recipe))
    assert Recipe.load(path) == recipe and (recipe.steps, recipe.optimizer.learning_rate) == (steps, rate)


@given(
    st.sampled_from(["steps", "data", "model.scan", "model.norm", "optimizer.clip", "out"]),
    st.sampled_from(["[1]", "{a=1}", "inf", "-0.5", "''", "1979-05-27", "true", "'x'"]),
)
def test_a_value_of_any_type_is_taken_or_named(tmp_path_factory, key, value):
    (path := tmp_path_factory.mktemp("recipe") / "r.toml").write_text(f"{key} = {value}")
    try:
        assert isinstance(to_toml(Recipe.load(path)), str)
    except UserError as error:
        assert key.split(".")[-1] in str(error)
