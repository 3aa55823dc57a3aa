"""Chat records: how they are read, stored, fitted to windows, trained on and scored."""

import csv
import gzip
import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from chats import HEADED, JOINING, chat, chat_model, write_records
from helpers import close, metrics

import transformer as tj
from train.data import documents
from train.data.corpus import Corpus
from train.data.read import Reading
from train.data.windows import Windows
from train.tasks.language import next_token_batch

CHATS = [chat("Who?", "Me, é.", "Why?", 'It\'s "so".', system="Be brief"), chat("Hi", "Yes\nno")]
SHARED = {"user": "human", "assistant": "gpt"}
SHAREGPT = [
    {
        "id": number,
        "Conversations": [{"from": SHARED[m["role"]], "value": m["content"]} for m in turns if m["role"] in SHARED],
        "system": "Be brief" if number == 0 else "",
    }
    for number, turns in enumerate(CHATS)
]


@pytest.fixture(scope="module")
def model():
    return chat_model()


@pytest.fixture(scope="module")
def saved(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat") / "model"
    model.save(folder)
    return folder


def read(path, **choices):
    return [document.chat.messages for document in Corpus([str(path)], Reading(**choices)).documents(True)]


def read_texts(paths, reading):
    return [text for _, text in documents.read_texts(Corpus(paths, reading).tables())]


def tokens_of(model, path, records):
    return Corpus([str(write_records(path, records))], Reading()).tokens(model.tokenizer)


def scored_texts(model, tokens, length):
    """For each row, its targets as text."""
    windows = Windows(tokens, 0, len(tokens), length, 1)
    batch = next_token_batch(windows.in_order(np.arange(windows.count)), None)
    return [model.tokenizer.decode(row[row >= 0]) for row in batch["targets"]]


def test_each_way_to_save_chats_gives_the_same_messages(tmp_path):
    in_parts = [[m | {"content": [{"type": "text", "text": c} for c in m["content"]]} for m in each] for each in CHATS]
    by_key = [{key: [m[key] for m in each] for key in ("role", "content")} for each in CHATS]
    for name, records in {
        "plain": [{"prompt": "unread", "messages": each} for each in CHATS],
        "parts": [{"messages": each} for each in in_parts],
        "by-key": [{"conversation": each} for each in by_key],
        "sharegpt": SHAREGPT,
    }.items():
        write_records(tmp_path / f"{name}.jsonl", records)
        (tmp_path / f"{name}.json.gz").write_bytes(gzip.compress(json.dumps({"data": records}).encode("utf-16")))
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / f"{name}.parquet")
    write_records(tmp_path / "lists.jsonl", CHATS)
    for name, spell in {"json": json.dumps, "pandas": repr}.items():
        with (tmp_path / f"{name}.csv").open("w", encoding="utf-8-sig", newline="") as file:
            rows = [[each["id"], spell(each["Conversations"]), each["system"]] for each in SHAREGPT]
            csv.writer(file, delimiter=";").writerows([["id", "Conversations", "System"], *rows])
    for path in tmp_path.iterdir():
        assert read(path) == CHATS, path.name
    assert read(write_records(tmp_path / "one.jsonl", SHAREGPT[:1])) == CHATS[:1]
    assert read(write_records(tmp_path / "named.jsonl", [{"id": "a", "log": CHATS[1]}]), text_field="log") == CHATS[1:]


def test_texts_in_a_field_named_messages_stay_texts(tmp_path):
    (tmp_path / "sms.csv").write_text("messages\nSee you\n[soon]\n")
    assert read_texts([str(tmp_path / "sms.csv")], Reading()) == ["See you", "[soon]"]


@pytest.mark.parametrize(
    ("record", "problem"),
    [
        ({"messages": chat("q", system="s")}, "no assistant turn to learn from. Its roles are: system, user"),
        ({"messages": []}, "no assistant turn"),
        ({"messages": [{"role": "asistant", "content": "a"}]}, "message 1 has the role 'asistant'. Did you mean 'ass"),
        ({"messages": [{"content": "a"}]}, "message 1 has no 'role'"),
        ({"messages": chat("q", None)}, "message 2 has no 'content'"),
        ({"messages": chat("q", 4)}, "message 2 has 4 as its 'content', which is not a string"),
        ({"messages": chat("q", "\ud800")}, "message 2: the text holds half of a surrogate"),
        ({"messages": chat([{"type": "image"}], "a")}, "message 1 has a part that is not text"),
        ({"messages": [*chat("q"), "a"]}, "message 2 is 'a'"),
        ({"messages": json.dumps(chat("q", "a"))[:-9]}, "not valid JSON"),
        ({"messages": "Hello"}, "expected a list of messages, as in .*line 1"),
        ({"messages": CHATS[0], "system": "Be long"}, "both give a system prompt"),
        ({"messages": [*chat("q"), {"role": "assistant", "tool_calls": [{}]}]}, "Message 2 has tool_calls"),
    ],
)
def test_a_bad_chat_is_named_with_its_line(model, tmp_path, record, problem):
    with pytest.raises(tj.UserError, match=f"bad.jsonl, line 2: .*{problem}"):
        tokens_of(model, tmp_path / "bad.jsonl", [{"messages": CHATS[1]}, record])


@pytest.mark.parametrize(
    ("record", "notice"),
    [
        ({"messages": chat("q", "a<close>")}, "holds <close>. In a message it stays plain text"),
        ({"messages": chat("q", " ")}, "1 assistant turn is empty"),
        ({"messages": chat("q", "a"), "tools": [{"name": "f"}]}, "no place for 'tools'"),
        ({"messages": chat("q", "a"), "text": "q a"}, "and not 'messages'"),
        ({"role": "user", "content": "q"}, "write each chat as one record"),
    ],
)
def test_what_may_surprise_gets_a_notice(model, tmp_path, record, notice):
    with pytest.warns(UserWarning, match=notice):
        tokens_of(model, tmp_path / "odd.jsonl", [record, record][: 1 + ("role" in record)])


def test_commands_for_single_texts_refuse_chats(tmp_path):
    with pytest.raises(tj.UserError, match="line 1 is a chat"):
        read_texts([str(write_records(tmp_path / "a.jsonl", [{"messages": CHATS[0]}] * 2))], Reading())


def test_chats_mix_with_pairs_and_texts(model, tmp_path):
    write_records(tmp_path / "a.jsonl", [{"prompt": "P", "completion": "C"}])
    write_records(tmp_path / "b.jsonl", [{"messages": chat("q", "A", "r", "B")}])
    write_records(tmp_path / "c.jsonl", [{"prompt": chat("q", "old", "r"), "completion": chat("", "new")[1:]}])
    (tmp_path / "d.txt").write_text("prose")
    tokens = Corpus([str(tmp_path)], Reading()).tokens(model.tokenizer)
    assert scored_texts(model, tokens, 128) == ["C<|endoftext|>A<close>B<close>new<close>rose<|endoftext|>"]


def test_a_long_chat_loses_its_end_and_never_its_questions(model, tmp_path):
    chats = [chat("q", "A", "r" * 30, "B"), chat("q" * 50, "C"), chat("q", "0123456789" * 3), chat("q", "D")]
    tokens = tokens_of(model, tmp_path / "long.jsonl", [{"messages": each} for each in chats])
    with pytest.warns(UserWarning, match="3 of 4 chats are over model.max_len=24 tokens.*1 chat has no answer"):
        assert scored_texts(model, tokens, 24) == ["A<close>", "01234", "D<close>"]
    with pytest.raises(tj.UserError, match="No chat's first answer begins within model.max_len=8"):
        scored_texts(model, tokens, 8)


def test_tokens_belong_to_their_template(cli, model, saved, tmp_path):
    data = write_records(tmp_path / "a.jsonl", [{"messages": each} for each in CHATS])
    other = chat_model(JOINING).tokenizer
    cached = [Corpus([str(data)], Reading()).tokens(tokenizer) for tokenizer in (model.tokenizer, other)]
    assert other.decode(cached[1].shards[0]).startswith("system: Be brief")
    cli("prepare", "--data", data, "--tokenizer", saved, "--out", tmp_path / "ready")
    prepared = Corpus([str(tmp_path / "ready")], Reading())
    assert prepared.tokens(model.tokenizer).describe() == cached[0].describe()
    with pytest.raises(tj.UserError, match="another chat template"):
        prepared.tokens(other)
    refused = cli("prepare", "--data", data, "--out", tmp_path / "none", status=2)
    assert "a.jsonl, line 1 is a chat, and the tokenizer has no chat template" in refused.err


def test_prepare_takes_the_end_tokens_from_a_folders_generation_settings(cli, model, tmp_path):
    (tmp_path / "tokenizer.json").write_text(model.tokenizer.definition)
    (tmp_path / "chat_template.jinja").write_text(HEADED)
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [256, 258]}')
    data = write_records(tmp_path / "a.jsonl", [{"messages": CHATS[1]}])
    assert "does not stop" not in cli("prepare", "--data", data, "--tokenizer", tmp_path, "--out", tmp_path / "out").err


def test_only_a_folder_with_chats_needs_version_2(cli, tmp_path):
    shutil.unpack_archive(Path(__file__).parents[2] / "frozen" / "chats.tar.gz", tmp_path, filter="data")
    source = Corpus([str(tmp_path / "chats")], Reading())
    model = tj.Model(*(getattr(chat_model(), name) for name in ("params", "config")), source.tokenizer)
    assert scored_texts(model, source.tokens(None), 128) == ['Me, é.<close>It\'s "so".<close>Yes\nno<close>']
    cli("prepare", "--data", write_records(tmp_path / "a.jsonl", [{"text": "a"}]), "--out", tmp_path / "texts")
    versions = [json.loads((tmp_path / name / "manifest.json").read_text()) for name in ("chats", "texts")]
    assert [manifest["format_version"] for manifest in versions] == [2, 1]


def answers_loss(model, chats):
    """Each answer alone, after the prompt that generation feeds."""
    rows = [
        (model.tokenizer.encode_chat(each[:number]), [*message["content"].encode(), 258])
        for each in chats
        for number, message in enumerate(each)
        if message["role"] == "assistant"
    ]
    tokens = np.array([np.pad(prompt + answer, (0, 128))[:128] for prompt, answer in rows])
    logprobs = np.asarray(jax.nn.log_softmax(tj.forward(model.params, tokens, model.config).logits))
    picked = [logprobs[r, len(p) + i - 1, token] for r, (p, a) in enumerate(rows) for i, token in enumerate(a)]
    return -np.mean(picked), len(picked)


def test_eval_scores_each_answer_as_generation_would_meet_it(cli, model, saved, tmp_path):
    result = json.loads(cli("eval", saved, "--data", write_records(tmp_path / "a.jsonl", SHAREGPT), "--json").out)
    close((result["loss"], result["tokens"]), answers_loss(model, CHATS))


@pytest.mark.slow
def test_a_fine_tuned_model_answers_and_stops(cli, tmp_path):
    model, chats = chat_model(d_model=32, max_len=256, num_layers=2), [chat("a", "one", "b", "two"), chat("b", "six")]
    model.save(tmp_path / "model")
    data = write_records(tmp_path / "a.jsonl", [{"messages": each} for each in chats * 10])
    words = ["--data", data, "--out", tmp_path / "run", "--optimizer.learning-rate", 0.01, "--log-every", 1]
    cli("train", "--init", tmp_path / "model", *words, "--val-fraction", 0, "--steps", 150)
    assert tj.load(tmp_path / "run").details["chats"]
    assert metrics(tmp_path / "run")[-1]["loss"] < 0.05
    replies = tj.load(tmp_path / "run").generate([chats[0][:1], chats[0][:3], chats[1][:1]], temperature=0)
    assert [(reply.text, reply.stop_reason) for reply in replies] == [("one", "eos"), ("two", "eos"), ("six", "eos")]
