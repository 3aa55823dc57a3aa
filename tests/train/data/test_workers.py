"""`prepare` in several processes writes what one process writes, and fails as cleanly."""

import contextlib
import json
import os
import re
import signal
import subprocess
import time

import psutil
import pyarrow
import pyarrow.parquet
import pytest
from helpers import command, prose

from train.data import token_writer, vocabulary, workers
from train.data.corpus import Corpus
from train.data.read import Reading
from train.data.tally import recorded_warnings
from train.data.tokenizer_choice import choose_tokenizer
from transformer import Tokenizer

END = "<|endoftext|>"
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}" + END + "{% endfor %}"
TEMPLATE += "{% if add_generation_prompt %}assistant: {% endif %}"
CHAT = {"messages": [{"role": role, "content": prose(1, n)} for n, role in enumerate(["user", "assistant"] * 2)]}


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


CORPORA = {
    "one document among blank files": {"a.txt": " \n", "b.txt": prose(5), "c.jsonl": lines({"text": ""})},
    "one file of several tales": {"a.txt": f"One.{END}Two.", "b.txt": "\n"},
    "a document in each file": {"a.txt": prose(5), "b.txt": f"Café{END}", "c.txt": "日本"},
    "records, pairs and chats": {
        "a.jsonl": lines({"text": prose(3)}, {"text": " "}, {"text": f"One.{END}Two."}),
        "b.jsonl": lines(CHAT, CHAT),
        "c.csv": "id,text\n1,The cat\n2,A dog\n",
        "d.jsonl": lines(CHAT),
        "e.jsonl": lines({"prompt": "The c", "completion": "at sat"}, {"prompt": "A", "completion": " dog"}),
    },
}


@pytest.fixture(autouse=True)
def _a_group_for_each_file(monkeypatch):
    monkeypatch.setattr(workers, "LEAST_BYTES", 1)
    monkeypatch.setattr(workers, "GROUP_BYTES", 1)
    monkeypatch.setattr(token_writer, "SHARD_TOKENS", 17)
    monkeypatch.setattr(token_writer, "COPY_BYTES", 24)
    monkeypatch.setattr(vocabulary, "BPE_SAMPLE", 3000)
    monkeypatch.setattr(vocabulary, "BPE_SIZE", 280)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def prepared(data, out, kind, reading, in_processes):
    source = Corpus([str(data)], reading)
    source.in_processes = in_processes
    assert bool(source.parts()) == in_processes
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRANSFORMER_CACHE_DIR", f"{out}-cache")  # so that each learns its own BPE
        tokenizer = choose_tokenizer(kind, [source], None, False)
    with recorded_warnings() as notices:
        source.write(out, Tokenizer(tokenizer.definition, {"chat_template": TEMPLATE}))
    return contents(out), {
        re.sub(r"\d+|(?<=record)s|\. The first.*", "", notice) for notice in notices
    }  # each process counts its own


@pytest.mark.parametrize("parse_special", [False, True])
@pytest.mark.parametrize("kind", ["char", "byte", "bpe"])
@pytest.mark.parametrize("corpus_name", CORPORA)
def test_joined_groups_are_the_folder_of_one_pass(tmp_path, monkeypatch, corpus_name, kind, parse_special):
    monkeypatch.setattr(workers, "map_parts", lambda *arguments: contextlib.nullcontext(map(*arguments)))
    monkeypatch.setattr(vocabulary, "BPE_PIECE", 7)
    monkeypatch.setattr(vocabulary, "BPE_SAMPLE", 60)
    (data := tmp_path / "data").mkdir()
    for name, text in CORPORA[corpus_name].items():
        (data / name).write_text(text)
    (data / "z.txt").write_text("user: assistant" if "chats" in corpus_name and kind == "char" else " ")
    reading = Reading(parse_special=parse_special)
    one, many = (prepared(data, tmp_path / f"out-{each}", kind, reading, each) for each in (False, True))
    assert one == many


def test_small_files_share_a_group(tmp_path, monkeypatch):
    monkeypatch.setattr(workers, "GROUP_BYTES", 5)
    paths = [tmp_path / name for name in "abcde"]
    for path, size in zip(paths, [2, 2, 2, 9, 1], strict=True):
        path.write_bytes(b"a" * size)
    assert workers.group_files(paths) == [paths[:3], paths[3:4], paths[4:]]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["char", "bpe"])
def test_processes_write_the_same_folder_and_notices(tmp_path, kind):
    (data := tmp_path / "data").mkdir()
    for number in range(5):
        texts = [prose(40 // (1 + number), n) + "é日😀 x"[number] for n in range(9)] + [None, END]
        pyarrow.parquet.write_table(pyarrow.table({"text": texts}), data / f"{number}.parquet")
    one, many = (prepared(data, tmp_path / f"out-{each}", kind, Reading(), each) for each in (False, True))
    assert one == many and len(one[1]) == 2


@pytest.mark.slow
def test_a_workers_error_is_the_commands(tmp_path, cli):
    (data := tmp_path / "data").mkdir()
    for number in range(9):
        (data / f"{number}.jsonl").write_text(lines({"text": "a"}, {"text": "b"}) + "{broken\n" * (number in (1, 7)))
    said = cli("prepare", "--data", data, "--tokenizer", "byte", "--out", tmp_path / "out", status=2).err
    assert "1.jsonl, line 3: not valid JSON" in said and list(tmp_path.iterdir()) == [data]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("victim", "sent", "message"),
    [("parent", signal.SIGINT, "Interrupted"), ("parent", signal.SIGKILL, ""), ("worker", signal.SIGKILL, "killed")],
)
def test_no_worker_outlives_the_command(tmp_path, victim, sent, message):
    (data := tmp_path / "data").mkdir()
    for number in range(4):
        (data / f"{number}.jsonl").write_text(lines({"text": str(number)}) * 2_500_000)
    words = command("prepare", "--data", data, "--tokenizer", "byte", "--out", tmp_path / "out")
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True) as parent:
        while not list(tmp_path.glob("**/tmp*/tokens-*")):
            assert parent.poll() is None
            time.sleep(0.1)
        children = [child for child in psutil.Process(parent.pid).children() if "spawn_main" in str(child.cmdline())]
        os.kill(parent.pid if victim == "parent" else children[0].pid, sent)
        said = parent.communicate(timeout=120)[1]  # the pipe ends only when the workers have ended too
    assert parent.returncode and message in said and "Traceback" not in said and not (tmp_path / "out").exists()
