import dataclasses
import json
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import tokenizers
from helpers import prose, python, recipe, write_prepared
from hypothesis import given
from hypothesis import strategies as st

from train.data import token_store, token_writer, tokenize, vocabulary
from train.data.bucket_arrays import BucketArray
from train.data.corpus import Corpus
from train.data.documents import Document
from train.data.read import Reading
from train.data.token_store import Tokens, read_token_files
from train.data.windows import Windows, permute, read_rows, scramble
from train.tasks.language import next_token_batch
from train.tasks.masked import Masked
from train.trainer import Trainer
from transformer import Tokenizer, UserError
from transformer.storage.transfer import at_once
from transformer.text.tokenizer import CharacterSet

WORDS = ["The", " cat", "'s", "  ", "\n", "\n\n", " é", "😀", "123456", "!!", ".", "aaaa", "<|endoftext|>", "日本"]


def document(text):
    return [Document("text", [text])]


def _sentencepiece_like():
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="?"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.train_from_iterator(
        ["".join(WORDS) * 9], tokenizers.trainers.BpeTrainer(vocab_size=70, show_progress=False, special_tokens=["?"])
    )
    return Tokenizer(backend.to_str())


TOKENIZERS = [
    vocabulary.alphabet_tokenizer([vocabulary.alphabet_of(document("".join(WORDS)) * 2)], False),
    vocabulary.byte_tokenizer(False),
    vocabulary.bpe_tokenizer(["".join(WORDS) * 9], 300, False),
    _sentencepiece_like(),
]


@given(st.integers(0, 10**6), st.sampled_from(TOKENIZERS), st.integers(20, 90))
def test_pieces_give_the_tokens_of_one_pass(seed, tokenizer, piece):
    text = "".join(np.random.default_rng(seed).choice(WORDS, 400))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tokenize, "PIECE", piece)
        patch.setattr(tokenize, "BATCH", 2 * piece)
        blocks = [text[i : i + 77] for i in range(0, len(text), 77)]
        parts = [ids for _, ids in tokenize.tokenize([Document("text", blocks)], tokenizer)]
    ids = np.concatenate(parts).tolist()
    assert len(parts) > 3 and ids == tokenizer.backend.encode(text).ids
    if tokenizer is not TOKENIZERS[-1]:
        assert tokenizer.decode(ids) == text and tokenizer.role_id("eos_token") not in ids


def test_unknown_characters_are_reported():
    with pytest.raises(UserError, match="does not know 'Z'"):
        TOKENIZERS[0].encode("The Z")
    with pytest.warns(UserWarning, match="'Ж'"):
        TOKENIZERS[-1].encode("The Ж")


@given(st.lists(st.text(st.sampled_from("ab \0\x7f\x80é日😀\ud83d\ude00"))))
def test_a_character_set_finds_what_is_new(texts):
    found = CharacterSet()
    for number, text in enumerate(texts):
        assert found.missing(text) == set(text) - set("".join(texts[:number]))
        found.update(found.missing(text))


def test_the_cache_follows_content_and_mends_itself(tmp_path, monkeypatch):
    monkeypatch.setenv("TRANSFORMER_CACHE_DIR", str(tmp_path / "cache"))

    def ids(name, text):
        (tmp_path / name).write_text(text)
        return Corpus([str(tmp_path / name)], Reading()).tokens(TOKENIZERS[1]).shards[0].tolist()

    assert ids("a.txt", "one") == ids("b.txt", "one") == [*b"one"]
    (shard,) = tmp_path.glob("cache/tokens/*/tokens-*")
    shard.write_bytes(b"\0" * 6)
    assert ids("a.txt", "one") == [*b"one"] and ids("a.txt", "two") == [*b"two"]
    monkeypatch.setenv("TRANSFORMER_CACHE_DIR", str(tmp_path / "a.txt" / "unwritable"))
    assert ids("b.txt", "six") == [*b"six"]


def test_a_prepared_folder_gives_the_same_batches(cli, tmp_path, monkeypatch):
    (data := tmp_path / "a.jsonl").write_text("\n".join(json.dumps({"text": prose(3, n)}) for n in range(40)))
    direct = Trainer(recipe(data, tokenizer="bpe", model={"vocab_size": 280}))
    monkeypatch.setattr(token_writer, "SHARD_TOKENS", 100)
    cli("prepare", "--data", data, "--out", tmp_path / "ready", "--tokenizer", "BPE", "--model.vocab-size", 280)
    assert len(list(tmp_path.glob("ready/tokens-*"))) > 3
    data.unlink()
    prepared = Trainer(recipe(tmp_path / "ready"))
    for step in range(20):
        np.testing.assert_equal(*({k: np.asarray(v) for k, v in t.batch(step).items()} for t in (prepared, direct)))
    assert "not empty" in cli("prepare", "--data", tmp_path, "--out", tmp_path / "ready", status=2).err


def test_ids_past_16_bits(tmp_path):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0, "b": 70_000}, []))
    write_prepared(tmp_path / "out", document("ab"), Tokenizer(backend.to_str()))
    assert token_store.read_prepared(tmp_path / "out")[0].shards[0].tolist() == [0, 70_000]


def test_ready_token_files(tmp_path):
    ids, header = np.arange(100, dtype="<u2"), np.zeros(256, "<i4")
    header[:3] = 20240520, 1, 100
    ids.tofile(tmp_path / "a.bin")
    (tmp_path / "b.BIN").write_bytes(header.tobytes() + ids.tobytes())
    np.save(tmp_path / "c.npy", ids.astype(np.int64))
    tokens = Corpus([str(tmp_path)], Reading()).tokens(None)
    assert tokens.read(np.arange(300)).tolist() == [*range(100)] * 3
    with pytest.raises(UserError, match="id 99, outside the vocabulary of 50"):
        Trainer(recipe(tmp_path, model={"vocab_size": 50}))
    (tmp_path / "b.BIN").write_bytes(header.tobytes() + ids[:60].tobytes())
    np.save(tmp_path / "c.npy", np.array([{}], object))
    for name, message in (("b.BIN", "counts 100 tokens, and it holds 60"), ("c.npy", "integer ids, but holds object")):
        with pytest.raises(UserError, match=message):
            read_token_files([tmp_path / name])


@pytest.mark.parametrize(("dtype", "name"), [("<u4", "uint32"), ("<i4", "uint32"), ("<i8", "int64")])
@pytest.mark.parametrize("vocabulary_size", [4, 50_257, 262_144])
def test_a_bin_of_wider_ids_is_refused(tmp_path, dtype, name, vocabulary_size):
    ids = np.random.default_rng(0).integers(vocabulary_size, size=200)
    ids.astype(dtype).tofile(tmp_path / "a.bin")
    with pytest.raises(UserError, match=f"seems to hold {name}"):
        read_token_files([tmp_path / "a.bin"])


@given(st.integers(0, 999), st.sampled_from([1, 2, 4, 65, 256, 50_257]), st.integers(100, 104), st.integers(0, 200))
def test_a_bin_of_uint16_ids_is_read(tmp_path_factory, seed, vocabulary_size, count, padding):
    ids = np.pad(np.random.default_rng(seed).integers(vocabulary_size, size=count), (0, padding))
    ids.astype("<u2").tofile(path := tmp_path_factory.mktemp("ids") / "a.bin")
    assert read_token_files([path]).shards[0].tolist() == ids.tolist()


def test_empty_and_misnamed_arrays(tmp_path):
    np.save(tmp_path / "none.npy", np.zeros(0, np.int32))
    np.save(tmp_path / "some.npy", np.arange(4))
    (tmp_path / "blank.npy").touch()
    (tmp_path / "some.bin").write_bytes((tmp_path / "some.npy").read_bytes())
    for name, message in (("none.npy", "is empty"), ("blank.npy", "cannot be read as"), ("some.bin", "Rename it")):
        with pytest.raises(UserError, match=message):
            read_token_files([tmp_path / name])
    with pytest.warns(UserWarning, match="none.npy is empty"):
        assert read_token_files([tmp_path / "none.npy", tmp_path / "some.npy"]).read(np.arange(4)).tolist() == [
            0,
            1,
            2,
            3,
        ]


@given(st.integers(0, 10**6), st.integers(1, 40), st.integers(1, 30))
def test_rows_are_those_of_one_array_read_token_by_token(seed, shard_count, width):
    rng = np.random.default_rng(seed)
    ids = rng.integers(1, 999, size=200)
    cuts, starts, gaps = (np.sort(rng.integers(200, size=n)) for n in (shard_count - 1, 20, 30))  # with repeats
    starts[0] = 0
    answers = starts + rng.integers(4, size=20)
    tokens = Tokens("ids", np.split(ids.astype(">u2"), cuts), starts, answers, gaps=gaps)
    begin = rng.integers(200, size=6)
    end = np.minimum(begin + rng.integers(3 * width, size=6), 200)
    rows = read_rows(tokens, begin, end, width)
    for row, column in np.ndindex(6, width):
        offset, expected = begin[row] + column, (0, False, width, False)
        if offset < end[row]:
            first, document = (starts <= begin[row]).sum() - 1, (starts <= offset).sum() - 1
            is_scored = offset >= answers[document] and (gaps <= offset).sum() % 2 == 0
            expected = (ids[offset], True, document - first, is_scored)
        assert tuple(x[row, column] for x in (rows.ids, rows.real, rows.documents, rows.scored)) == expected
    scattered = rng.integers(200, size=(3, 7))
    np.testing.assert_array_equal(tokens.read(scattered), ids[scattered])


def test_threads_share_a_corpus():
    tokens = Tokens("ids", np.split(np.arange(100_000), 1000))
    offsets = np.random.default_rng(0).integers(99_000, size=(32, 64, 1)) + np.arange(300)
    np.testing.assert_array_equal(at_once(tokens.read, offsets), offsets)


@given(st.integers(0, 10**6))
def test_near_spans_in_a_bucket_share_a_request(seed):
    ids, requests = np.arange(60_000, dtype="<u2"), []

    def read_range(first, last):
        requests.append((first, last))
        return ids.tobytes()[first:last]

    shard = BucketArray(SimpleNamespace(read_range=read_range), ids.dtype, 0, len(ids))
    rng = np.random.default_rng(seed)
    offsets = rng.permutation([*rng.integers(3000, size=5), 40_000, 59_990])[:, None] + np.arange(20)
    np.testing.assert_array_equal(Tokens("ids", [shard, shard]).read(offsets), offsets % 60_000)
    assert len(requests) == 4  # the first five rows, the sixth, and the last in each of its shards


@pytest.mark.slow
def test_1000_shards_are_written_and_read_with_64_open_files(tmp_path):
    python(
        """if True:
        import resource, numpy as np
        from pathlib import Path
        from train.data import token_store, token_writer, vocabulary
        from train.data.documents import Document
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        token_writer.SHARD_TOKENS, text = 7, "abcdefghij" * 700
        documents = [Document("text", [text])]
        with token_writer.new_prepared(Path("out"), vocabulary.byte_tokenizer(False), False) as writer:
            writer.write(documents, vocabulary.byte_tokenizer(False), lambda done: None)
        prepared, _ = token_store.read_prepared(Path("out"))
        for number, shard in enumerate(prepared.shards):
            np.save(f"{number:04}.npy", shard)
        for tokens in (prepared, token_store.read_token_files(sorted(Path().glob("*.npy")))):
            assert len(tokens.shards) == 1000 and tokens.read(np.arange(7000)).tolist() == [*text.encode()]
        """,
        cwd=tmp_path,
    )


def test_a_map_lasts_as_long_as_any_view_of_it(tmp_path):
    def is_mapped():
        return str(tmp_path / "ids.npy") in [each.path for each in psutil.Process().memory_maps()]

    np.save(tmp_path / "ids.npy", np.arange(9))
    view = read_token_files([tmp_path / "ids.npy"]).shards[0][3:5]
    assert is_mapped() and view.tolist() == [3, 4] and not view.flags.writeable
    del view
    assert not is_mapped()


def test_a_large_folder_is_described_by_its_manifest(tmp_path, monkeypatch):
    for module in (token_store, token_writer):
        monkeypatch.setattr(module, "SCAN_ITEMS", 10)
    monkeypatch.setattr(token_writer, "SHARD_TOKENS", 50)
    write_prepared(tmp_path / "out", document(prose(9)) * 2, TOKENIZERS[1])
    tokens, _ = token_store.read_prepared(tmp_path / "out")
    assert tokens.described == dataclasses.replace(tokens, described=None).describe()


def test_offsets_past_2_to_the_32(tmp_path):
    with (tmp_path / "huge.bin").open("wb") as file:  # sparse
        file.seek(2 * (2**32 + 160))
        file.write(np.arange(1, 18, dtype="<u2").tobytes())
    tokens = read_token_files([tmp_path / "huge.bin"])
    windows = Windows(tokens, 0, len(tokens), 16, 1)
    assert windows.in_order(np.array([windows.count - 1])).ids.tolist() == [[*range(1, 18)]]
    assert windows.shuffled(0, np.arange(4) + 2**33).real.all() and "4,294,967,473 tokens" in tokens.describe()
    (tmp_path / "huge.bin").unlink()


@given(st.integers(1, 3000), st.integers(0, 2**32 - 1))
def test_the_order_is_a_permutation(size, seed):
    assert sorted(permute(np.arange(size), size, scramble(np.full(size, seed)))) == [*range(size)]


def test_each_epoch_reads_each_window_once_in_a_new_order():
    windows = Windows(Tokens("ids", [np.arange(1000)]), 0, 900, 8, 1)
    epochs = windows.shuffled(3, np.arange(3 * 111)).ids.reshape(3, 111, 9)
    assert epochs.max() < 900 and all(set(np.diff(np.sort(epoch[:, 0]))) == {8} for epoch in epochs)
    assert abs(np.corrcoef([epochs[0, :, 0], epochs[1, :, 0], np.arange(111)]) - np.eye(3)).max() < 0.3


def test_no_target_crosses_a_document_boundary():
    rows = Windows(Tokens("ids", [np.arange(10, 17)], np.array([0, 3])), 0, 7, 6, 1).in_order(np.array([0, -1]))
    batch = next_token_batch(rows, None)
    assert batch["targets"].tolist() == [[11, 12, -1, 14, 15, 16], [-1] * 6] and batch["segment_ids"][0].tolist() == [
        0,
        0,
        0,
        1,
        1,
        1,
    ]


def test_masking_follows_berts_shares():
    objective = Masked(recipe()).batch_maker(vocabulary.byte_tokenizer(True))
    ids = np.tile([*range(99), 256], 2000)
    batch = objective(
        Windows(Tokens("ids", [ids]), 0, len(ids), 100, 0).in_order(np.arange(2000)), scramble(np.arange(2000))
    )
    chosen = batch["targets"] >= 0
    shown = batch["tokens"][chosen]
    assert [chosen.mean(), (shown == 257).mean(), (shown == batch["targets"][chosen]).mean()] == pytest.approx(
        [0.1485, 0.8, 0.1], abs=0.007
    )
    assert not chosen[:, -1].any() and (batch["tokens"].ravel() == ids)[~chosen.ravel()].all()
