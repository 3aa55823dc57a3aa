"""`generate` on files, and its flags."""

import json

import pytest
from helpers import byte_model, scripted

from train.data.documents import read_prompts
from train.data.read import Reading, Source


@pytest.mark.parametrize(
    ("name", "content", "field"),
    [
        ("a.txt", "one\r\n\r\ntwo\r\n", None),
        ("a.jsonl", '{"id": 1, "prompt": "one"}\n{"id": 2, "prompt": null}\n{"id": 3, "prompt": "two"}', None),
        ("a.json", '["one", "", "two"]', None),
        ("a.csv", "prompt,completion\none,\n,x\ntwo,\n", None),
        ("a.tsv", "target\tsource\nx\tone\nx\t\nx\ttwo\n", None),
        ("a.csv", "source,text\nweb,one\nweb,\nweb,two\n", None),
        ("a.csv", "de,en\nx,one\nx,\nx,two\n", "en"),
    ],
)
@pytest.mark.filterwarnings("error")
def test_each_line_or_record_is_one_prompt(name, content, field, tmp_path):
    (path := tmp_path / name).write_bytes(content.encode())
    tables = Source([str(path)], Reading(source_field=field)).tables()
    assert [prompt for _, prompt in read_prompts(tables, has_template=False)] == ["one", "", "two"]


def test_prompts_come_from_one_place(cli):
    assert "Give either" in cli("generate", "model", status=2).err
    assert "Give either" in cli("generate", "model", "--prompt", "a", "--data", "b", status=2).err


@pytest.mark.slow
def test_a_result_with_line_breaks_stays_one_result(cli, tmp_path):
    scripted("a\nb\u2028").save(model := tmp_path / "model")
    (data := tmp_path / "in.txt").write_text("x\n\ny\n")
    words = ["generate", model, "--data", data, "--temperature", 0]
    printed = cli(*words)
    assert printed.out.splitlines() == [r"a\nb\u2028", "", r"a\nb\u2028"]
    assert "2 results have line breaks" in printed.err and "in.txt, line 2" in printed.err
    cli(*words, "--out", out := tmp_path / "out.jsonl")
    assert [json.loads(line)["text"] for line in out.read_text().splitlines()] == ["a\nb\u2028", "", "a\nb\u2028"]
    assert "already exists" in cli(*words, "--out", out, status=2).err


@pytest.mark.slow
def test_flags_reach_an_encoder_decoders_search(cli, tmp_path):
    model = byte_model(num_layers=1, encoder_layers=1, start_token=256)
    model.save(folder := tmp_path / "model")
    (data := tmp_path / "in.txt").write_text("a longer one\nb\n")
    flags = "--beams 2 --early-stopping never --no-repeat-ngram-size 1 --first-tokens 97 98 --max-new-tokens 5".split()  # noqa: SIM905
    settings = dict(beams=2, early_stopping="never", no_repeat_ngram_size=1, first_tokens=[97, 98], max_new_tokens=5)
    expected = model.generate(["a longer one", "b"], **settings)
    lines = cli("generate", folder, "--data", data, "--json", *flags).out.splitlines()
    assert [json.loads(line)["tokens"] for line in lines] == [reply.tokens for reply in expected]
    assert cli("generate", folder, "--prompt", "b", *flags).out == expected[1].text + "\n"
    assert "cannot honour top_p" in cli("generate", folder, "--prompt", "b", *flags, "--top-p", 0.5, status=2).err
