"""Training on several corpora, each with a weight."""

import json
import shutil
import tomllib

import helpers
import numpy as np
import pytest
from chats import chat, chat_model, write_records
from helpers import FLAGS, SHAPE, close, losses, metrics, recipe, same_bits
from reference import log_probs

import transformer as tj
from train import Recipe, fit
from train.cli import main
from train.data.mixture import short_names
from train.recipe.file import read_recipe

LOWER, DIGITS, UPPER = "abcdefgh", "0123456789", "ABCDEFGH"


def letters(alphabet, count, seed=0):
    return "".join(np.random.default_rng(seed).choice(list(alphabet), count))


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """`book` is one document and `notes` many. A token shows which it is from."""
    folder = tmp_path_factory.mktemp("mixture")
    (folder / "book.txt").write_text(letters(LOWER, 1500))
    (folder / "other.txt").write_text(letters(UPPER, 300))
    write_records(folder / "notes.jsonl", [{"text": letters(DIGITS, 3 + n % 9, n)} for n in range(60)])
    for name, source, kind in [
        ("book", "book.txt", "byte"),
        ("notes", "notes.jsonl", "byte"),
        ("notes-char", "notes.jsonl", "char"),
    ]:
        assert main(["prepare", "--data", str(folder / source), "--tokenizer", kind, "--out", str(folder / name)]) == 0
    return folder


def mixed(data, *names, **changes):
    return recipe([data / name for name in names or ("book", "notes")], **{"mix": [0.7, 0.3]} | changes)


def opened(chosen):
    _, mixture, initial = helpers.opened(chosen)
    return mixture, initial.tokenizer


def is_from(alphabet, tokenizer, tokens):
    """For each row."""
    return np.isin(tokens, tokenizer.encode(alphabet)).any(axis=1)


@pytest.mark.parametrize("names", [("book", "notes"), ("book.txt", "notes.jsonl"), ("book.txt", "notes")])
def test_rows_come_in_proportion_with_their_documents_apart(data, names):
    mixture, tokenizer = opened(mixed(data, *names))
    for step in (0, 10**9 - 1):
        batch = mixture.rows(3, 20, step, np.arange(20))
        book, notes = (is_from(alphabet, tokenizer, batch["tokens"]) for alphabet in (LOWER, DIGITS))
        assert (book.sum(), notes.sum(), (book & notes).sum()) == (14, 6, 0)
        ends = np.isin(batch["tokens"], tokenizer.end_ids)
        np.testing.assert_array_equal(batch["segment_ids"], np.cumsum(ends, axis=1) - ends)
        np.testing.assert_array_equal(batch["targets"] < 0, ends)


def test_any_share_of_a_batch_is_that_part_of_the_whole(data):
    mixture, _ = opened(mixed(data, "book.txt", "notes.jsonl", model={"causal": False}))
    whole = mixture.rows(1, 12, 5, np.arange(12))
    for rows in ([0], [1], [11, 3, -1, 4], [-1]):
        rows = np.array(rows)
        part, real = mixture.rows(1, 12, 5, rows), rows >= 0
        assert same_bits({name: x[real] for name, x in part.items()}, {k: x[rows[real]] for k, x in whole.items()})
        assert (part["targets"][~real] == -1).all()
    assert not same_bits(whole, mixture.rows(2, 12, 5, np.arange(12)))


def test_each_source_is_read_in_whole_passes_of_its_own_order(tmp_path):
    for name, first in (("a", 0), ("b", 1000)):
        np.save(tmp_path / f"{name}.npy", np.arange(first, first + 16 * 21 + 1, dtype=np.uint16))
    with pytest.warns(UserWarning, match="nothing validates"):
        mixture, _ = opened(mixed(tmp_path, "a.npy", "b.npy", val_fraction=0, model={"vocab_size": 2000}))
    batch = mixture.rows(0, 200, 0, np.arange(200))
    assert "segment_ids" not in batch and mixture.epochs(200) == {"a.npy": 7, "b.npy": 3}
    starts = batch["tokens"][:, 0]
    passes = np.concatenate([starts[starts < 1000], starts[starts >= 1000]]).reshape(10, 20)
    assert (np.diff(np.sort(passes)) == 16).all()
    assert len({tuple(np.argsort(each)) for each in passes}) == 10


def test_a_mixture_of_one_is_that_corpus(data):
    plain, mixture = (opened(mixed(data, "notes", mix=mix))[0] for mix in ((), [5]))
    assert same_bits(plain.rows(4, 8, 9, np.arange(8)), mixture.rows(4, 8, 9, np.arange(8)))


def test_without_weights_the_paths_stay_one_corpus(data):
    corpus, _ = opened(mixed(data, "book.txt", "other.txt", mix=()))
    assert corpus.train[0].stop == int(1802 * 0.9) and "mix" not in corpus.identity


def test_a_new_tokenizer_learns_from_every_source(data):
    _, tokenizer = opened(mixed(data, "other.txt", "notes.jsonl", tokenizer="bpe", model={"vocab_size": 330}))
    merged = [token for token in tokenizer.backend.get_vocab() if len(token) > 1]
    assert any(map(str.isdigit, merged)) and any(map(str.isupper, merged))


def test_chats_mix_with_text_and_score_only_their_answers(data, tmp_path):
    chat_model().save(tmp_path / "base")
    write_records(tmp_path / "chats.jsonl", [{"messages": chat("QQQ", letters(DIGITS, 4, n))} for n in range(20)])
    mixture, tokenizer = opened(
        Recipe(init=tmp_path / "base", data=[data / "book.txt", tmp_path / "chats.jsonl"], mix=[1, 1])
    )
    batch = mixture.rows(0, 8, 0, np.arange(8))
    is_chat = is_from("Q", tokenizer, batch["tokens"])
    assert is_chat.sum() == 4 and (batch["targets"][~is_chat] >= 0).all()
    scored = batch["targets"][is_chat]
    assert set(tokenizer.decode(scored[scored >= 0].tolist()).replace("<close>", "")) <= set(DIGITS)
    assert (scored >= 0).sum() == 5 * (batch["tokens"] == ord("Q")).sum() // 3


def reference_loss(model, ids):
    """In float64: windows of 16, cut after each end token, and each piece on its own."""
    terms = []
    for start in range(0, len(ids) - 1, 16):
        window = np.array(ids[start : start + 17])
        for piece in np.split(window, np.flatnonzero(window == 256) + 1):
            if len(piece) > 1:
                terms += list(-log_probs(model.params, piece, model.config))
    return np.mean(terms)


def held_out(data):
    texts = [json.loads(line)["text"] for line in (data / "notes.jsonl").read_text().splitlines()]
    book, notes = list((data / "book.txt").read_bytes()), [i for text in texts for i in [*text.encode(), 256]]
    return {"book": book[int(len(book) * 0.9) :], "notes": notes[int(len(notes) * 0.9) :]}


@pytest.mark.slow
def test_the_command_reports_each_source_and_resumes(data, tmp_path, cli):
    out = tmp_path / "run"
    words = ["train", *FLAGS, "--data", data / "book", data / "notes", "--out", out, "--steps", 5, "--eval-batches", 1]
    said = cli(*words, "--mix", 0.7, 0.3).err
    last, model = metrics(out)[-1], tj.load(out)
    expected = {name: reference_loss(model, ids) for name, ids in held_out(data).items()}
    close([last["val_loss/book"], last["val_loss/notes"]], [expected["book"], expected["notes"]])
    close(last["val_loss"], 0.7 * expected["book"] + 0.3 * expected["notes"])
    assert (last["epochs/book"], last["epochs/notes"]) == (7 / 83, 3 / 25)
    assert f"  notes: loss {last['val_loss/notes']:.4f}, 0.12 epochs" in said
    assert "  book: 70% of the rows; 1,350 tokens to train, 150 to validate; 0.08 epochs by the end" in said

    assert tomllib.loads((out / "recipe.toml").read_text())["mix"] == [0.7, 0.3]
    assert "Already finished" in cli("train", out).err
    assert "Already finished" in cli(*words, "--mix", 70, 30).err
    assert "mix: was [0.7, 0.3], now [0.5, 0.5]" in cli(*words, "--mix", 1, 1, status=2).err


@pytest.mark.slow
def test_a_run_is_the_same_when_resumed_and_on_any_mesh(data, tmp_path):
    def stop(row):
        if row["step"] == 3:
            raise KeyboardInterrupt

    chosen = mixed(data, batch_size=8, eval_every=2, eval_batches=1, model={"dropout": 0.1})
    whole = fit(chosen)
    assert fit(chosen.replace(out=tmp_path / "run"), on_metrics=stop).step == 3
    resumed = fit(chosen.replace(out=tmp_path / "run"))
    assert losses(resumed.metrics) == losses(whole.metrics) and same_bits(resumed.model.params, whole.model.params)
    other = fit(chosen.replace(mesh={"data": 2, "fsdp": 2, "tensor": 2}))
    close([row["loss"] for row in other.metrics], [row["loss"] for row in whole.metrics])
    close(other.val_metrics, whole.val_metrics)


@pytest.mark.slow
@pytest.mark.parametrize("causal", [True, False])
def test_validation_sets_belong_to_their_sources_or_to_the_run(data, tmp_path, causal):
    (tmp_path / "a.txt").write_text(letters(LOWER, 200, 1))
    (tmp_path / "b.txt").write_text(letters(DIGITS, 200, 1))
    chosen = mixed(data, "book.txt", "notes.jsonl", tokenizer="byte", model={"causal": causal})
    paired = fit(chosen.replace(val_data=[tmp_path / "a.txt", tmp_path / "b.txt"]))
    common = fit(chosen.replace(val_data=tmp_path / "b.txt"))
    assert same_bits(paired.model.params, common.model.params) and common.val_metrics == {}
    close(paired.val_metrics["loss/notes.jsonl"], common.val_loss)
    if causal:
        close(
            paired.val_metrics["loss/book.txt"], reference_loss(paired.model, list((tmp_path / "a.txt").read_bytes()))
        )


@pytest.mark.slow
def test_a_source_of_weight_zero_only_validates_and_epochs_count_the_rest(data):
    run = fit(mixed(data, "book", "notes", "other.txt", mix=[1, 1, 0], batch_size=8).replace(epochs=1))
    assert run.step == 14 and run.metrics[-1]["epochs/other.txt"] == 0  # 83 + 25 windows
    assert run.val_metrics["loss/other.txt"] > run.val_loss
    close(run.val_loss, (run.val_metrics["loss/book"] + run.val_metrics["loss/notes"]) / 2)


@pytest.mark.slow
def test_a_mixture_beside_your_own_loss_or_batches(data):
    batch = {"tokens": np.ones((2, 16), np.int32), "targets": np.ones((2, 16), np.int32)}
    by_batches = fit(mixed(data), batches=lambda step: batch).metrics[-1]
    assert "val_loss/book" in by_batches and "epochs/book" not in by_batches
    by_loss = fit(mixed(data), loss=lambda *args: 2 * tj.language_model_loss(*args)).metrics[-1]
    assert {"val_loss/book", "epochs/book"} <= by_loss.keys()
    with pytest.warns(UserWarning, match="eval_batches has no effect"):
        by_validation = fit(mixed(data), val_batches=[batch]).metrics[-1]
    assert "val_loss/book" not in by_validation and {"val_loss", "epochs/book"} <= by_validation.keys()


def test_a_validation_file_is_kept_out_of_every_source(data, tmp_path):
    for name in ("book.txt", "other.txt"):
        shutil.copy(data / name, tmp_path)
    with pytest.warns(UserWarning, match="Left out of training"):
        mixture, _ = opened(recipe([data / "notes.jsonl", tmp_path], mix=[1, 1], val_data=data / "other.txt"))
    assert mixture.train[1].stop == 1500
    with pytest.warns(UserWarning, match="Named more than once"):
        opened(recipe([tmp_path / "other.txt", tmp_path], mix=[1, 1]))
    with pytest.raises(tj.UserError, match="only memorising"):
        opened(mixed(data, val_data=data / "notes"))


def test_different_tokenizers_are_refused_and_the_advice_mends_it(data, tmp_path, cli):
    with pytest.raises(tj.UserError, match=f"different tokenizers.* again with --tokenizer {data / 'book'},"):
        opened(mixed(data, "book", "notes-char"))
    cli("prepare", "--data", data / "notes.jsonl", "--tokenizer", data / "book", "--out", tmp_path / "again")
    assert opened(mixed(data, "book", tmp_path / "again"))[0].identity == opened(mixed(data))[0].identity

    definition = json.loads((tmp_path / "again/tokenizer.json").read_text()) | {"normalizer": {"type": "Lowercase"}}
    (tmp_path / "again/tokenizer.json").write_text(json.dumps(definition))
    with pytest.raises(tj.UserError, match="different tokenizers"):
        opened(mixed(data, "book", tmp_path / "again"))


def test_token_files_are_never_given_a_tokenizer_in_silence(data, tmp_path):
    np.save(tmp_path / "ids.npy", np.arange(500, dtype=np.uint16) % 8)
    with pytest.raises(tj.UserError, match="Pass --tokenizer"):
        opened(mixed(data, "book.txt", tmp_path / "ids.npy"))
    with pytest.warns(UserWarning, match="ids.npy is assumed to have the tokenizer of"):
        opened(mixed(data, tmp_path / "ids.npy", "book"))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--mix 1", "has 1 for 2"),
        ("--mix 1 2 3", "has 3 for 2"),
        ("--mix 1 -0.5", "not negative, got -0.5"),
        ("--mix nan 1", "finite"),
        ("--mix inf 1", "finite"),
        ("--mix 0 0", "all 0"),
        ("--mix 0,7 0,3", "takes numbers"),
        ("--mix 1 1 --val-data a b c", "one for each path of data"),
        ("--mix 1 1 --model.encoder-layers 1", "pairs objective cannot mix"),
        ("--mix 1 1 --objective classify --init some/model", "classify objective cannot mix"),
        ("--mix 1 1 1 --data ./book.txt", "in the mixture twice"),
        ("--mix 1 1 --model.max-len 512", "other.txt is too short"),
    ],
)
def test_mistakes_are_named(data, tmp_path, cli, monkeypatch, words, message):
    monkeypatch.chdir(data)
    said = cli("train", *FLAGS, "--data", "book.txt", "other.txt", "--out", tmp_path / "run", *words.split(), status=2)
    assert message in said.err and not (tmp_path / "run").exists()


def test_weights_in_a_recipe_and_in_python(tmp_path):
    (tmp_path / "mine.toml").write_text("mix = [7, 0.5]\n")
    loaded = Recipe.load(tmp_path / "mine.toml", data=["a", "b"])
    assert loaded.mix == (7, 0.5) and loaded == Recipe(data=["a", "b"], mix=np.array([7, 0.5]))
    assert read_recipe(tmp_path / "mine.toml", {"mix": ["none"], "data": ["a"]}).mix == ()
    for wrong in ({"a": 1}, [True, False], "0.7 0.3", [[1], [2]]):
        with pytest.raises(tj.UserError, match="mix takes numbers"):
            Recipe(mix=wrong)
    with pytest.raises(tj.UserError, match="has 2 for 0"):
        opened(Recipe(mix=[1, 1], model=SHAPE))


def test_names_are_as_short_as_tells_them_apart():
    paths = ["/d/web/", "/d/en/train.txt", "/d/de/train.txt", "/d/code/*.jsonl", "/train.txt"]
    assert short_names(paths) == ["web", "en/train.txt", "de/train.txt", "code/*.jsonl", "/train.txt"]
