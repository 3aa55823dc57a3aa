"""Reading sources and targets, tokenising them, and packing them into rows."""

import csv
import gzip
import json
import re
from collections import Counter

import numpy as np
import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

import transformer as tj
from train import Recipe
from train.data.packing import PairRows, row_widths
from train.data.pair_tokens import PairTokens, Texts, tokenize_pairs
from train.data.pairs import PairCorpus
from train.data.tally import tally
from train.data.validation_files import open_sources
from train.data.vocabulary import byte_tokenizer
from transformer.inference.sources import target_ids

PAIRS = [("A dog, running.", 'Ein "Hund" läuft.'), ("Two cats", "Zwei Katzen"), ("Yes", "Ja")]


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(files):
    for name, content in files.items():
        with open(name, "wb") as file:
            file.write(content if isinstance(content, bytes) else content.encode())
    return list(files)


def open_recipe_pairs(recipe):
    train, val = open_sources(recipe, PairCorpus)
    return train + val


def texts(source):
    return [(document.prompt, "".join(document.blocks)) for document in source.documents()]


def read(files, **settings):
    return texts(open_recipe_pairs(Recipe(data=write(files), **settings))[0])


def write_records(name, fields):
    records = [{"id": number, fields[1]: target, fields[0]: source} for number, (source, target) in enumerate(PAIRS)]
    if name.endswith(".parquet"):
        pytest.importorskip("pyarrow.parquet").write_table(
            pytest.importorskip("pyarrow").Table.from_pylist(records), name
        )
    elif name.endswith("sv"):
        with open(name, "w", newline="", encoding="utf-8") as file:
            table = csv.DictWriter(file, records[0], delimiter="," if name.endswith("csv") else "\t")
            table.writeheader()
            table.writerows(records)
    elif name.endswith(".jsonl.gz"):
        write({name: gzip.compress("\n".join(map(json.dumps, records)).encode())})
    else:
        write({name: json.dumps({"data": records} if name == "object.json" else records, indent=1)})


@pytest.mark.parametrize("name", ["a.jsonl.gz", "array.json", "object.json", "json.txt", "a.csv", "a.tsv", "a.parquet"])
def test_every_record_format_gives_the_same_pairs(name):
    named = dict(source_field="EN", target_field="de")
    for fields, settings in [(("Source", "TARGET"), {}), (("prompt", "completion"), {}), (("en", "de"), named)]:
        write_records(name, fields)
        assert texts(open_recipe_pairs(Recipe(data=name, **settings))[0]) == PAIRS


@pytest.mark.parametrize("odd", ["\u2028", "\u2029", "\x0c", "\x0b", "\x85", "\x1e", "\r", "\t"])
@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_only_a_line_feed_ends_a_line_of_a_parallel_file(odd, ending):
    sources = ending.join([f"\ufeffone{odd}1", "", "three", "\ufefffour", "five"]) + ending
    targets = f"eins\nzwei\n \nvier\nfünf{odd}5".encode("utf-16")
    with pytest.warns(UserWarning, match="Skipped 2 pairs with an empty source or target"):
        assert read({"a.en": sources, "a.de": targets}) == [
            (f"one{odd}1", "eins"),
            ("four", "vier"),
            ("five", f"fünf{odd}5"),
        ]


def test_a_file_with_no_line_feed_has_carriage_returns_for_them():
    assert read({"a.en": "one\rtwo\r", "a.de": "eins\nzwei"}) == [("one", "eins"), ("two", "zwei")]


def test_globs_are_matched_file_by_file_and_validation_files_leave_together():
    write({"a.en": "one", "a.de": "eins", "b.en": "two", "b.de": "zwei", "c.en": "three", "c.de": "drei"})
    with pytest.warns(UserWarning, match="Left out of training"):
        train, val = open_recipe_pairs(Recipe(data=["*.en", "*.de"], val_data=["b.en", "b.de"]))
    assert texts(train) == [("one", "eins"), ("three", "drei")] and texts(val) == [("two", "zwei")]
    with pytest.raises(tj.UserError, match="3 files of sources.* 2 of targets"):
        open_recipe_pairs(Recipe(data=["*.en", "[ab].de"]))
    with pytest.raises(tj.UserError, match="the sources first"):
        open_recipe_pairs(Recipe(data="a.*"))


def test_lines_that_look_like_records_are_text_if_the_user_says_so():
    files = {"a.en": "one\ntwo\n", "a.out": '{"n": 1}\n{"n": 2}\n'}
    with pytest.raises(tj.UserError, match="--data-format text"):
        read(files)
    assert read(files, data_format="text") == [("one", '{"n": 1}'), ("two", '{"n": 2}')]


@pytest.mark.parametrize(
    ("files", "settings", "message"),
    [
        ({"a.en": "1\n2\n3\n", "a.de": "1\n2\n"}, {}, "a.en has 3 lines and a.de has 2"),
        ({"a.en": "1\n2", "a.de": "1\n2\n\n"}, {}, "a.en has 2 lines and a.de has 3"),
        ({"a.en": "1\n"}, {}, "plain text, and an encoder-decoder needs pairs"),
        ({}, {}, "there is no --data"),
        ({"a.bin": b"\0\0\1\0"}, {}, "holds tokens"),
        (
            {"a.csv": "en,de\nx,y\n"},
            {},
            "no field 'source'. Choose with --source-field and --target-field from: en, de",
        ),
        ({"a.csv": "en,de\nx,y\n"}, {"source_field": "en", "target_field": "EN"}, "both the field 'en'"),
        ({"a.jsonl": '{"source": "x", "target": "y"}\n{"source": "x"}'}, {}, "line 2"),
        ({"a.jsonl": '{"source": "x", "target": [1]}'}, {}, "expected text in 'target'"),
        ({"a.json": '["x", "y"]'}, {}, "not a pair"),
        ({"a.json": '{"source": ["x"], "target": ["y"]}'}, {}, "write a record for each row"),
    ],
)
def test_mistakes_in_the_data_are_named(files, settings, message):
    with pytest.raises(tj.UserError, match=re.escape(message)):
        read(files, **settings)


@pytest.mark.parametrize("key", ["text_field", "source_field", "target_field"])
def test_a_field_of_parallel_files_gets_a_notice(key):
    with pytest.warns(UserWarning, match=f"--{key.replace('_', '-')} has no effect"):
        read({"a.en": "one", "a.de": "eins"}, **{key: "x"})


def wrapping(template):
    backend = byte_tokenizer(masked=False).backend
    backend.add_special_tokens(["<s>"])
    special = [("<|endoftext|>", 256), ("<s>", 257)]
    backend.post_processor = tokenizers.processors.TemplateProcessing(template, special_tokens=special)
    return tj.Tokenizer(backend.to_str())


def tokenized(tokenizer, limit):
    (source,) = open_recipe_pairs(Recipe(data=write({"a.en": "ab\nabcdefg", "a.de": "xyz\nx"})))
    with tally() as note:
        pairs = tokenize_pairs(source.documents(), tokenizer, limit, False, note)
    return [[side.text(number).tolist() for number in range(2)] for side in (pairs.sources, pairs.targets)]


@pytest.mark.parametrize(
    ("template", "opening", "closing"),
    [("$A", [], []), ("$A <|endoftext|>", [], [256]), ("<s> $A <|endoftext|>", [257], [256])],
)
def test_a_source_has_the_special_tokens_and_a_target_one_end_token(template, opening, closing):
    sources, targets = tokenized(wrapping(template), 9)
    assert sources == [[*opening, *text, *closing] for text in (b"ab", b"abcdefg")]
    assert targets == [[*opening, *text, 256] for text in (b"xyz", b"x")]
    assert targets == [target_ids(wrapping(template), text) for text in ("xyz", "x")]  # as `score` reads them


def test_a_long_text_is_cut_with_a_notice_and_keeps_its_special_tokens():
    with pytest.warns(UserWarning, match="1 source is over 5 tokens.*a.en, line 2"):
        sources, targets = tokenized(wrapping("<s> $A <|endoftext|>"), 5)
    assert sources[1] == [257, *b"abc", 256] and targets[0] == [257, *b"xyz", 256]


def numbered(sizes):
    """Pairs of these lengths, in which no id occurs twice on a side."""
    bounds = [np.cumsum([0, *lengths]) for lengths in zip(*sizes, strict=True)]
    return PairTokens(*(Texts(np.arange(2, each[-1] + 2, dtype=np.int32), each) for each in bounds))


def unpacked(batch):
    found = []
    for row, segments in enumerate(batch["segment_ids"]):
        for segment in np.unique(segments[batch["targets"][row] >= 0]):
            tokens, target = (batch[name][row, segments == segment].tolist() for name in ("tokens", "targets"))
            assert tokens == [1, *target[:-1]]
            found.append((tuple(batch["source"][row, batch["source_segment_ids"][row] == segment]), tuple(target)))
    return found


@given(st.lists(st.tuples(st.integers(1, 20), st.integers(1, 20)), min_size=1, max_size=40), st.integers(20, 50))
def test_each_epoch_holds_each_pair_once_and_whole(sizes, length):
    pairs = numbered(sizes)
    rows = PairRows(pairs, row_widths([pairs], length), start_token=1)
    expected = Counter((tuple(pairs.sources.text(n)), tuple(pairs.targets.text(n))) for n in range(len(sizes)))
    for epoch in range(2):
        batch = rows.shuffled(3, np.array([-1, *range(epoch * rows.count, (epoch + 1) * rows.count)]))
        assert Counter(unpacked(batch)) == expected and (batch["targets"][0] == -1).all()
    assert max(rows.widths) == length


@pytest.mark.parametrize(("source_mean", "target_mean", "length"), [(14, 16, 64), (100, 12, 512)])
def test_little_is_padding_and_the_order_depends_on_the_seed_and_the_epoch(source_mean, target_mean, length):
    rng = np.random.default_rng(0)
    scale = rng.uniform(0.4, 1.6, (700, 1))
    pairs = numbered(1 + rng.poisson(scale * [source_mean, target_mean]))
    rows = PairRows(pairs, row_widths([pairs], length), start_token=1)
    draws = np.arange(rows.count)
    batch = rows.shuffled(0, draws)
    padding = ((batch["source"] == 0).sum() + (batch["targets"] < 0).sum()) / (rows.count * sum(rows.widths))
    assert rows.padding == pytest.approx(padding) and padding < 0.1
    assert np.array_equal(rows.shuffled(0, draws[5:7])["source"], batch["source"][5:7])
    for other in (rows.shuffled(1, draws), rows.shuffled(0, draws + rows.count)):
        assert not np.array_equal(other["source"], batch["source"])
