import csv
import gzip
import io
import json
import random
import tracemalloc
import warnings

import fsspec.compression
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from train import Recipe
from train.data import files
from train.data.corpus import Corpus
from train.data.read import Reading
from train.recipe.file import read_recipe, to_toml
from train.recipe.reading import built_in
from transformer import UserError


def compressed(kind, data):
    out = io.BytesIO()
    with fsspec.compression.compr[kind](out, mode="wb") as file:
        file.write(data)
    return out.getvalue()


TEXTS = ["Café, s'il vous plaît", 'She said "no";\nthen left', "日本語 <|endoftext|>"]
ROWS = [{"id": str(n), "Text": text} for n, text in enumerate(TEXTS)]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
SAVED = {
    "plain": lambda text: text.encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
    "zstd": lambda text: compressed("zstd", text.encode()),
}


def table(texts=TEXTS, separator=","):
    out = io.StringIO()
    csv.writer(out, delimiter=separator, lineterminator="\n").writerows([("id", "Text"), *enumerate(texts)])
    return out.getvalue()


def read_documents(path, **options):
    return Corpus([str(path)], Reading(**options)).documents()


def read(path, **options):
    return ["".join(document.blocks) for document in read_documents(path, **options)]


def read_quietly(path, **options):
    """The texts, with any prompts, and the warnings."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        documents = list(read_documents(path, **options))
    texts = ["".join(d.blocks) if d.prompt is None else (d.prompt, *d.blocks) for d in documents]
    return texts, " ".join(str(each.message) for each in caught)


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
    texts, notices = read_quietly(path)
    assert texts == TEXTS and bool(notices) == (name in ("titled.csv", "table.txt"))


POEM = "Mind, body, spirit\nEarth, wind, fire\nRed, white, blue\n"
EXCEL = "\ufeffid,text\r\n1,good\r\n"
PAIRS = '{"prompt": "p", "completion": "b"}\n'


def short(value):
    return value[:30] if isinstance(value, str) else ""


@pytest.mark.parametrize(
    ("name", "content", "texts", "notice"),
    [
        ("a.csv", "word\napple\nbody\ncat\ndog\n", ["apple", "body", "cat", "dog"], "column's name"),
        ("a.csv", "word\napple\ntext\ncat\n", ["apple", "text", "cat"], "column's name"),
        ("a.csv", "content,type\nhello,text\nsee,image\nbye,text\n", ["hello", "see", "bye"], ""),
        ("a.csv", "text,type\nhello,text\nsee,image\n", ["hello", "see"], ""),
        ("a.csv", "Document,Q3 export\nid,text\n1,good\n2,bad\n", ["good", "bad"], "is line 2"),
        ("a.csv", "Content;March\nBy;Ann\n\nname;text\nx;good\ny;bad\n", ["good", "bad"], "is line 4"),
        ("a.csv", "Reviews,,\n,,\nname,body,stars\nx,good,5\n", ["good"], "is line 3"),
        ("a.csv", "sep=;\nname;text\nx;good, or bad\n", ["good, or bad"], "is line 2"),
        ("a.csv", "# made by me, today\nname,text\nx,good\n", ["good"], "is line 2"),
        ("a.csv", "My export\n\ntext\ngood\nbad\n", ["good", "bad"], "is line 3"),
        ("a.csv", "name, text\nx, \"good, or bad\"\n", ["good, or bad"], ""),
        ("a.csv", ",text\n0,good\n1,bad\n", ["good", "bad"], ""),
        ("a.csv", "Prompt,Completion\np,a\n,b\n", [("p", "a"), ("", "b")], ""),
        ("a.csv", EXCEL + EXCEL, ["good", "good"], ""),
        ("a.csv", "id,text\n1,good\n" * 2, ["good", "good"], "repeats the header"),
        ("a.csv", EXCEL.rstrip() + EXCEL, ["good", "good"], ""),
        ("a.csv", "\ufefftext\r\ngood\r\n" * 2, ["good", "good"], ""),
        ("a.csv", '\ufeff"id","text"\r\n"1","good"\r\n' * 2, ["good", "good"], ""),
        ("a.tsv", 'id\ttext\n1\t"Stop\n2\tgo\n3\t6 feet 2"\n', ['"Stop', "go", '6 feet 2"'], "not quoted"),
        ("a.tsv", 'text\ttag\n"Stop\ta\ngo\tb\n6 feet 2"\tc\n', ['"Stop', "go", '6 feet 2"'], "not quoted"),
        ("a.tsv", 'id\ttext\n1\t"two\nlines"\n2\t"a ""b"""\n', ["two\nlines", 'a "b"'], ""),
        ("a.tsv", 'id\ttext\n1\t"yes, no"\n2\tgo\n', ["yes, no", "go"], "around a whole cell"),
        ("a.json", '{\n "texts": ["a", "b"],\n "authors": [{"name": "Ann"}]\n}', ["a", "b"], "Only the list"),
        ("a.json", '{"data":[{"text":"a"}]}', ["a"], ""),
        ("a.jsonl", '{"data":[{"text":"a"}]}\n', ["a"], ""),
        ("a.jsonl", '{"text": "a", "comments": [{"text": "b"}]}\n', ["a"], ""),
        ("a.jsonl", '{"prompt": "p", "text": "a"}\n', ["a"], "not 'prompt'"),
        ("a.jsonl", "\ufeff" + PAIRS + "\ufeff" + PAIRS, [("p", "b")] * 2, ""),
        ("a.txt", POEM, [POEM], "read as prose"),
        ("a.txt", "id, text\n1, good\n2, bad\n", ["good", "bad"], "read as a table"),
    ],
    ids=short,
)  # fmt: skip
def test_a_file_with_one_plain_reading(tmp_path, name, content, texts, notice):
    (tmp_path / name).write_bytes(content.encode())
    found, notices = read_quietly(tmp_path / name)
    assert found == texts
    assert notice in notices


@pytest.mark.parametrize(
    ("name", "content", "message", "field", "texts"),
    [
        ("a.csv", "message,type\nhi,text\nsee,image\nbye,text\n", "--text-field", "message", ["hi", "see", "bye"]),
        ("a.csv", "message,type\nhi,text\nsee,image\n", "line 1 or line 2", "message", ["hi", "see"]),
        ("a.csv", "Document,Q3\nname,text\nx,good\ny,bad\n", "line 1 or line 2", "text", ["good", "bad"]),
        ("a.csv", "Document,Q3\nid,review\n1,good\n2,bad\n", "line 1 or line 2", "review", ["good", "bad"]),
        ("a.csv", "Export\nbody\nIt is good.\n", "line 1 or line 2", "body", ["It is good."]),
        ("a.csv", "word\ntext\ncat\n", "line 1 or line 2", "word", ["text", "cat"]),
        ("a.csv", "Text,Q3\nid,text\n1,good\n2,bad\n", "line 1 or line 2", None, None),
        ("a.csv", "text\n" + POEM, "line 1 or line 2", None, None),
        ("a.csv", "text\ngood\ntext\nbad\n", "line 3: 'text' could be", None, None),
        ("a.csv", EXCEL + "\ufefftext,id\r\nbad,2\r\n", "line 3: a table with other columns", None, None),
        ("a.tsv", 'text\n"Stop\ngo\n6 feet 2"\n', "line 2: the quotation marks", None, None),
        ("a.tsv", 'id\ttext\n1\t"Stop"\n2\tgo\n', "line 2: the quotation marks", None, None),
        ("a.jsonl", '{"by":"a1"}\n{"by":"a2","text":"real"}\n', "line 1: the record has no 'text'", "by", ["a1", "a2"]),
        ("a.jsonl", '{"completion": "a"}\n' + PAIRS, "line 1: the record has no 'prompt'", "completion", ["a", "b"]),
        ("a.json", '{"lines": ["a"], "authors": [{"name": "Ann"}]}', "which key", "lines", ["a"]),
        ("a.json", '{"train": [{"text": "a"}], "test": [{"text": "b"}]}', "which key", "train", ["a"]),
    ],
    ids=short,
)
def test_a_file_with_two_readings_gets_a_question(tmp_path, name, content, message, field, texts):
    (tmp_path / name).write_bytes(content.encode())
    with pytest.raises(UserError, match=message):
        read_quietly(tmp_path / name)
    if field is not None:
        assert read_quietly(tmp_path / name, text_field=field)[0] == texts


WORDS = ["text", "Text", "body", "content", "document", "prompt", "id", "cat", "good", "7", "2024", "é😀"]
MARKS = [",", ", ", ";", "|", "\t", '"', "'", "\n", " ", "\\", "{", "[", "#"]
SHAPES = [["text"], ["id", "text"], ["text", "type"], ["tag", "Body", "n"], ["prompt", "completion"], ["note", "tag"]]
FORMS = ["csv", "semicolons", "quote-all", "excel-tsv", "raw-tsv", "jsonl", "json", "wrapped", "parquet"]


def random_cell(rng, marks):
    parts = [rng.choice(WORDS if rng.random() < 0.6 else marks) for _ in range(rng.choice([1, 1, 2, 3, 5]))]
    return "".join(parts)


def write_records(folder, form, names, rows, rng):
    records = [dict(zip(names, row, strict=True)) for row in rows]
    if form == "parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), folder / "a.parquet")
        return folder / "a.parquet"
    if form == "jsonl":
        name, content = "a.jsonl", "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)
    elif form in ("json", "wrapped"):
        name, content = (
            "a.json",
            json.dumps(records if form == "json" else {"data": records}, indent=rng.choice([None, 1])),
        )
    elif form == "raw-tsv":
        name, content = "a.tsv", "".join("\t".join(row) + "\n" for row in [names, *rows])
    else:
        out, separator = io.StringIO(), {"semicolons": ";", "excel-tsv": "\t"}.get(form, ",")
        quoting = csv.QUOTE_ALL if form == "quote-all" else csv.QUOTE_MINIMAL
        csv.writer(out, delimiter=separator, quoting=quoting, lineterminator="\n").writerows([names, *rows])
        name, content = "a.tsv" if separator == "\t" else "a.csv", out.getvalue()
    (folder / name).write_bytes(rng.choice(list(SAVED.values()))(content))
    return folder / name


@pytest.mark.parametrize("form", FORMS)
def test_random_records_come_back_exactly_or_are_refused(tmp_path, form, trials=100):
    rng, exact = random.Random(form), 0
    marks = [mark for mark in MARKS if form != "raw-tsv" or mark not in "\t\n"]
    for _ in range(trials):
        names = rng.choice(SHAPES)
        rows = [[random_cell(rng, marks) for _ in names] for _ in range(rng.randint(1, 6))]
        if [name.lower() for name in names] in ([cell.strip().lower() for cell in row] for row in rows):
            continue  # nothing tells this row from the header of a joined file
        column = 1 if names[0] in ("id", "tag", "prompt") else 0
        expected = [tuple(row) if "prompt" in names else row[column] for row in rows if row[column].strip()]
        path = write_records(tmp_path, form, names, rows, rng)
        try:
            texts, _ = read_quietly(path, text_field="note" if "note" in names else None)
        except UserError:
            continue
        assert texts == expected, (names, rows)
        exact += 1
    assert exact > 0.8 * trials


@pytest.mark.parametrize("form", ["csv", "raw-tsv", "jsonl"])
@pytest.mark.slow
def test_memory_does_not_grow_with_the_records(tmp_path, form):
    peaks = []
    for count in (150, 1500):
        rows = [[str(n), '"word" ' * 100] for n in range(count)]
        path = write_records(tmp_path, form, ["id", "text"], rows, random.Random(1))
        tracemalloc.start()
        assert sum(1 for _ in read_documents(path)) == count
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.5 * peaks[0]


def test_parquet_with_invalid_text_is_named(tmp_path):
    column = pyarrow.array([b"caf\xe9"], pyarrow.binary()).view(pyarrow.string())
    pyarrow.parquet.write_table(pyarrow.table({"text": column}), tmp_path / "a.parquet")
    with pytest.raises(UserError, match="a.parquet holds text that is not UTF-8"):
        read(tmp_path / "a.parquet")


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
        ("a.txt", b"x" * 70_000 + b"\xe9!", "a.txt is not UTF-8: byte 0xe9 near 'x+\ufffd!'.*--encoding"),
        ("a.txt", b"\xef\xbb\xbfab\xff", "not UTF-8: byte 0xff near"),
        ("a.txt", b"\0\1\2\3", "binary"),
        ("a.csv", b"id,text\n1,padded\0\n", "text with NUL characters"),
        ("a.txt", "no mark".encode("utf-16-le"), "--encoding utf-16-le"),
        ("a.txt", b" \n", "empty"),
        ("a.json", b'[{"text": "a"},]', "line 1: not valid JSON.* near .*},]"),
        ("a.jsonl", b'```json\n{"text": "a"}\n```', "line 1: not valid JSON.* near '```json'"),
        ("a.txt.gz", gzip.compress(b"hello" * 99)[:-9], "truncated"),
        ("a.txt.zst", compressed("zstd", b"hello" * 99)[:-3], "truncated"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": \n', "a.jsonl, line 3: not valid JSON"),
        ("a.jsonl", b'{"text": "a"}\n{"body": "b"}\n', "line 2: the record has no 'text'"),
        ("a.jsonl", b'{"messages": [{"role": "user"}]}\n', "message 1 has no 'content'"),
        ("a.jsonl", b'{"text": true}\n', "record 1: expected text"),
        ("a.jsonl", b'{"text": "\\ud83d"}\n', "surrogate"),
        ("a.jsonl", b'{"body": "a", "content": "b"}\n', "--text-field"),
        ("a.json", b"[" * 200_000, "nested too deeply"),
        ("a.csv", b"id,text\n1,a\n2,b,c\n", "line 3: the row has 3 cells"),
        ("a.csv", b'id,text\n1,"open\n2,b\n', "line 2: broken row"),
        ("a.csv", b"text,Text\na,b\n", "more than one"),
        ("a.parquet", b"PAR1 cut", "truncated or damaged Parquet"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        read(tmp_path / name)


def test_a_record_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_RECORD", 50)
    (tmp_path / "a.jsonl").write_text(f"{json.dumps({'text': 'x' * 60})}\n" * 2)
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


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.csv", "author,body,likes\nann,Nice,NA\nbob,Thanks,3\ncy,Agreed,4\n", ["Nice", "Thanks", "Agreed"]),
        ("a.csv", "content,type,bytes\nhello,text,lost\nsee,image,300\nbye,video,400\n", "line 1 or line 2"),
        ("a.csv", "message,type,score\nhello,text,n/a\nsee,image,3\nbye,image,4\n", "line 1 or line 2"),
        ("a.csv", 'text\na\n"text"\n"b"\n', "header of a joined file"),
        ("a.csv", "id,text,,\n1,Hello, world,\n2,b,,\n", "column with no name"),
        ("a.tsv", '"id"\t"text"\n1\t"say \\"hi\\" now"\n2\t"b"\n', "Check its quotes"),
        ("a.txt", "#,text,price ($)\n1,hello,3\n2,bye,4\n", ["hello", "bye"]),
        ("a.json", '{"posts": {"1": {"text": "a"}}, "languages": ["en", "fr"]}', "which key"),
        ("a.json", '{"document": "Q3 export", "rows": [{"text": "a"}]}', ["a"]),
        ("a.json", '{"text": "My reviews", "reviews": [{"text": "a"}]}', "which key"),
        ("a.json", '{"text": "a", "keywords": ["b"], "authors": [{"name": "c"}]}', ["a"]),
        ("a.csv", "Export\nid,review,label\n1,good,yes\n", ["good"]),
    ],
)
def test_a_file_with_a_misleading_cell_or_key_is_read_rightly_or_asked_about(tmp_path, name, content, expected):
    (tmp_path / name).write_text(content)
    if isinstance(expected, list):
        assert read_quietly(tmp_path / name)[0] == expected
    else:
        with pytest.raises(UserError, match=expected):
            read_quietly(tmp_path / name)
