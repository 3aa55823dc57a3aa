"""From files to a run's data: validation files, prepared folders, notices, and the embed command."""

import gzip
import json
import subprocess
import threading
import warnings

import numpy as np
import pytest
from helpers import byte_model, close, command, prose, recipe

from train import fit
from train.cli.train import _first_prompt
from train.data.corpus import Corpus
from train.data.documents import read_texts
from train.data.read import Reading
from train.data.tokenizer_choice import choose_tokenizer
from train.data.validation_files import open_sources
from train.data.vocabulary import byte_tokenizer
from train.initial_model import InitialModel
from train.recipe.file import read_recipe
from train.stored_run import NEW_RUN
from train.tasks.language import NextToken
from train.trainer import Trainer
from transformer import Tokenizer, UserError
from transformer.storage import files

MODEL = byte_model(num_layers=1)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    MODEL.save(path := tmp_path_factory.mktemp("model") / "saved")
    return path


@pytest.mark.parametrize("way", ["itself", "link", "copy"])
def test_validation_files_are_left_out_of_training(tmp_path, way):
    (corpus := tmp_path / "corpus").mkdir()
    (corpus / "train.txt").write_text(prose(20))
    (corpus / "val.txt").write_text(prose(20) + "Only here.")
    val = corpus / "val.txt" if way == "itself" else tmp_path / "other.txt"
    if way == "link":
        val.symlink_to(corpus / "val.txt")
    elif way == "copy":
        val.write_bytes(gzip.compress((corpus / "val.txt").read_bytes().replace(b"\n", b"\r\n")))
    with pytest.warns(UserWarning, match=r"Left out of training.*corpus/val\.txt"):
        found = Trainer(recipe(corpus, val_data=val)).data
    assert found.identity == Trainer(recipe(corpus / "train.txt", val_data=val)).data.identity


def test_training_files_are_left_out_of_a_wider_validation_set(tmp_path):
    for name in ("a", "b"):
        (tmp_path / name).write_text(name * 99)
    with pytest.warns(UserWarning, match="Left out of validation"):
        (train,), (val,) = open_sources(recipe(tmp_path / "a", val_data=tmp_path), Corpus)
    assert (train.paths, val.paths) == ([tmp_path / "a"], [tmp_path / "b"])
    with pytest.raises(UserError, match="All of the training data is validation data too"):
        Trainer(recipe(tmp_path, val_data=tmp_path))


@pytest.mark.parametrize("made", ["char", "byte", "bpe"])
def test_prepared_tokens_refuse_another_tokenizer(cli, corpus, saved, tmp_path, made):
    cli("prepare", "--data", corpus, "--out", tmp_path / "ready", "--tokenizer", made)
    for asked in ("char", "byte", "bpe", str(saved)):
        if made == ("byte" if asked == str(saved) else asked):
            Trainer(recipe(tmp_path / "ready", tokenizer=asked))
        else:
            with pytest.raises(UserError, match="was prepared with"):
                Trainer(recipe(tmp_path / "ready", tokenizer=asked))


def test_a_built_in_recipes_tokenizer_gives_way_to_prepared_tokens(cli, corpus, tmp_path):
    cli("prepare", "--data", corpus, "--out", tmp_path / "ready")
    large = read_recipe("llama-7b", {"data": str(tmp_path / "ready")})
    _, start = NextToken(large).open(InitialModel(large.model, 16), NEW_RUN)
    assert large.tokenizer == "bpe" and len(start.tokenizer.encode("The cat")) == 7


def test_a_reading_flag_with_no_effect_gets_a_notice(corpus, tmp_path):
    with pytest.warns(UserWarning, match="--text-field has no effect: the data is read as prose"):
        Trainer(recipe(corpus, text_field="body"))
    (tmp_path / "a.txt").write_text(prose(20), "utf-16")
    with pytest.warns(UserWarning, match="--encoding has no effect"):
        Trainer(recipe(tmp_path / "a.txt", encoding="cp1252"))
    np.save(tmp_path / "a.npy", np.arange(200))
    with pytest.warns(UserWarning, match="--data-format has no effect: the data is already tokenised"):
        Trainer(recipe(tmp_path / "a.npy", tokenizer="byte", data_format="csv"))
    (tmp_path / "a.csv").write_text("id,note\n1,a cat\n")
    Trainer(recipe([corpus, tmp_path / "a.csv"], text_field="note"))  # one table is enough


def test_each_notice_is_given_once_with_or_without_the_cache(tmp_path):
    (tmp_path / "a.csv").write_text(f"{tmp_path.name}\n\nid,text\n1,a<|endoftext|>\n2,\n")
    for _ in range(2):
        with warnings.catch_warnings(record=True, action="always") as caught:
            Corpus([str(tmp_path / "a.csv")], Reading()).tokens(byte_tokenizer(False))
        starts = sorted(str(each.message)[:10] for each in caught)
        assert starts == ["Skipped 1 ", "The data h", "The header"]


@pytest.mark.parametrize("kind", ["char", "bpe"])
def test_a_new_tokenizer_has_the_end_token_that_the_text_spells_out(tmp_path, kind):
    (tmp_path / "a.txt").write_text("A cat.<|endoftext|>" * 9)
    source = Corpus([str(tmp_path / "a.txt")], Reading(parse_special=True))
    tokenizer = choose_tokenizer(kind, [source], None, False)
    tokens = source.tokens(tokenizer)
    assert len(tokens.starts) == 9 and tokens.shards[0][-1] == tokenizer.role_id("eos_token")
    assert [name for name in tokenizer.backend.get_vocab() if "end" in name] == ["<|endoftext|>"]


def test_the_first_prompt_is_only_a_suggestion(corpus, tmp_path):
    (tmp_path / "a.jsonl").write_text(json.dumps({"prompt": "2+2=", "completion": "4"}))
    assert _first_prompt(recipe(tmp_path / "a.jsonl"), MODEL) == ["2+2="]
    assert _first_prompt(recipe(corpus), MODEL) == _first_prompt(recipe(tmp_path / "gone"), MODEL) == []


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "a\n\nb\n"),
        ("a.csv", "text\na\n\nb\n"),
        ("a.csv", "id,text\n1,a\n2,\n\n3,b\n"),
        ("a.jsonl", '{"text": "a"}\n{"text": null}\n\n{"text": "b"}\n'),
        ("a.json", '["a", "", "b"]'),
    ],
)
def test_a_blank_line_or_record_keeps_its_place(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    assert [text for _, text in read_texts(Corpus([str(tmp_path / name)], Reading()).tables())] == ["a", "", "b"]


def test_embed_writes_a_row_for_each_line_and_alone(cli, saved, tmp_path):
    (data := tmp_path / "a.txt").write_text("A cat naps.\n\nRates rose.")
    out, claimed, done = tmp_path / "v.npy", threading.Event(), threading.Event()

    def other_command():
        with files.claim(out):
            claimed.set()
            done.wait(60)

    (other := threading.Thread(target=other_command)).start()
    claimed.wait(60)
    try:
        assert "Another command is writing" in cli("embed", saved, "--data", data, "--out", out, status=2).err
    finally:
        done.set()
        other.join()
    cli("embed", saved, "--data", data, "--out", out)
    first, last = MODEL.embed(["A cat naps.", "Rates rose."])
    close(np.load(out), np.stack([first, np.zeros_like(first), last]))


@pytest.mark.slow
def test_embed_on_a_full_disk(saved, tmp_path):
    (tmp_path / "a.txt").write_text("A cat naps.\n" * 3000)
    limit = f'ulimit -f {2**17 // 512}; exec "$@"'
    words = command("embed", saved, "--data", tmp_path / "a.txt", "--out", tmp_path / "v.npy")
    done = subprocess.run(["sh", "-c", limit, "sh", *words], capture_output=True, text=True)
    *progress, error = done.stderr.splitlines()  # a slow machine reports its progress first
    assert done.returncode == 1 and "the disk is full" in error and all("%" in line for line in progress), done.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["a.txt"]


def test_a_file_that_is_named_twice_gets_a_notice(tmp_path):
    (book := tmp_path / "book.txt").write_text("Some prose.")
    with pytest.warns(UserWarning, match="more than once.*book.txt"):
        assert len(open_sources(recipe([tmp_path, book]), Corpus)[0][0].paths) == 2


def test_tokens_prepared_under_other_rules_are_refused_except_in_a_stored_run(tmp_path):
    (tmp_path / "book.txt").write_text("Some prose.")
    Corpus([str(tmp_path / "book.txt")], Reading()).write(tmp_path / "tokens", byte_tokenizer(False))
    lowering = Tokenizer(
        json.dumps(json.loads(byte_tokenizer(False).definition) | {"normalizer": {"type": "Lowercase"}})
    )
    with pytest.raises(UserError, match="same tokens but other rules.*Prepare it again"):
        Corpus([str(tmp_path / "tokens")], Reading()).tokens(lowering)
    with pytest.warns(UserWarning, match="same tokens but other rules"):
        Corpus([str(tmp_path / "tokens")], Reading()).tokens(lowering, refuses=False)


@pytest.mark.slow
def test_embed_reads_the_field_that_its_run_read(cli, tmp_path):
    (table := tmp_path / "reviews.csv").write_text("text,review\n" + "".join(f"x,good {n}\n" for n in range(99)))
    model = fit(recipe([str(table)], text_field="review", tokenizer="byte", steps=1, out=tmp_path / "run")).model
    printed = cli("embed", tmp_path / "run", "--data", table, "--out", tmp_path / "vectors.npy")
    assert "--text-field review" in printed.err
    close(np.load(tmp_path / "vectors.npy")[7], model.embed(["good 7"])[0])
