"""Joins, typed special tokens and `eval`'s windows, on each sort of tokenizer."""

import json
import tempfile
from pathlib import Path

import numpy as np
import pytest
import reference
from helpers import SMALL, close, random_params, write_prepared
from hypothesis import given
from hypothesis import strategies as st
from tiny_tokenizers import BYTE_LEVEL, LLAMA, SORTS, WORDPIECE, WORDS, in_transformers, library

import transformer as tj
from train import Recipe
from train.data import token_store, tokenize
from train.data.corpus import Corpus
from train.data.documents import Document
from train.data.read import Reading
from train.data.sliding_windows import SlidingWindows
from train.data.vocabulary import byte_tokenizer
from train.evaluate import Request
from train.tasks.base import choose_task
from transformer.text.joins import encode_joins

TEXTS = st.lists(st.sampled_from(WORDS), max_size=12).map("".join)
BYTES = byte_tokenizer(False)


def plain(*texts):
    return [Document("text", [text]) for text in texts]


def prepared(documents, tokenizer, **options):
    with tempfile.TemporaryDirectory() as folder:
        write_prepared(Path(folder, "out"), documents, tokenizer, **options)
        tokens = token_store.read_prepared(Path(folder, "out"))[0]
        starts = [0] if tokens.starts is None else tokens.starts.tolist()
        answers = None if tokens.answers is None else tokens.answers.tolist()
        return tokens.shards[0].tolist(), starts, answers


def evaluate(model, corpus, *window_and_stride):
    return choose_task(Recipe(), model.config).evaluate(model, corpus, Request(*window_and_stride))


def model_with(tokenizer):
    config = SMALL.replace(vocab_size=400, num_layers=1)
    return tj.Model(random_params(config), config, tokenizer)


def check_join(context, continuation, tokenizer, encode):
    ((first, rest),) = encode_joins([(context, continuation)], tokenizer.encode_batch)
    whole, alone = encode(context + continuation), encode(context)
    assert first + rest == whole
    assert first == alone[: len(first)]  # nothing of the continuation leaks into the context
    if whole[: len(alone)] == alone and len(whole) > len(alone):
        assert first == alone
    assert len(first) >= len(encode(context.rstrip().rpartition(" ")[0].rstrip()))  # at most a word moves


@given(TEXTS, TEXTS)
def test_a_join_has_the_whole_texts_tokens(context, continuation):
    for tokenizer in SORTS:
        backend = library(tokenizer)
        check_join(
            context, continuation, tokenizer, lambda text, b=backend: b.encode(text, add_special_tokens=False).ids
        )


@pytest.mark.parity
@pytest.mark.parametrize("tokenizer", SORTS)
def test_joins_match_transformers(tokenizer):
    theirs, rng = in_transformers(tokenizer), np.random.default_rng(0)
    for _ in range(1000):
        context, continuation = ("".join(rng.choice(WORDS, rng.integers(8))) for _ in range(2))
        check_join(context, continuation, tokenizer, lambda text: theirs.encode(text, add_special_tokens=False))


@pytest.mark.parametrize(
    ("tokenizer", "context", "continuation", "scored"),
    [
        (BYTE_LEVEL, "Answer: ", "green", ["Ġgreen"]),
        (BYTE_LEVEL, "the gre", "en", ["Ġgreen"]),
        (LLAMA, "Answer: ", "green", ["▁green"]),
        (LLAMA, "the grass", "한", ["<0xED>", "<0x95>", "<0x9C>"]),
        (WORDPIECE, "the grass", "ing", ["##ing"]),
        (WORDPIECE, "the play", "ing", ["playing"]),
        (WORDPIECE, "the Ж", "is", ["[UNK]"]),
    ],
)
def test_what_counts_as_the_continuation(tokenizer, context, continuation, scored):
    ((_, rest),) = encode_joins([(context, continuation)], tokenizer.encode_batch)
    assert [tokenizer.backend.id_to_token(i) for i in rest] == scored


@given(st.integers(0, 10**6), st.sampled_from([*SORTS, BYTES]), st.integers(20, 2000))
def test_training_joins_as_score_does_in_pieces_of_any_size(seed, tokenizer, piece):
    rng = np.random.default_rng(seed)
    prompt, completion = ("".join(rng.choice(WORDS, rng.choice([0, 3, 300]))) + end for end in ("", "is"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tokenize, "PIECE", piece)
        ids, _, answers = prepared([Document("pairs", [completion], prompt)], tokenizer)
    ((first, rest),) = encode_joins([(prompt, completion)], tokenizer.encode_batch)
    opening, closing = tokenizer.wrapping
    assert ids == opening + first + rest + (closing or tokenizer.end_ids) and answers == [len(opening + first)]


def test_eval_and_score_give_each_pair_its_whole_prompt(tmp_path):
    model, pairs = model_with(LLAMA), [("the grass is " * n + "Answer: ", "green") for n in (1, 5, 6, 2, 6, 6)]
    (tmp_path / "a.jsonl").write_text("\n".join(json.dumps({"prompt": p, "completion": c}) for p, c in pairs))
    tails = []
    for prompt, completion in pairs:
        ids = [*library(LLAMA).encode(prompt + completion).ids, 2]
        assert len(ids) <= 33
        tails.append(reference.log_probs(model.params, ids, model.config)[len(LLAMA.encode(prompt.rstrip())) :])
    result = evaluate(model, Corpus([str(tmp_path / "a.jsonl")], Reading()))
    close(result["loss"], -np.concatenate(tails).mean())
    close([score.logprob for score in model.score(*zip(*pairs, strict=True))], [tail[:-1].sum() for tail in tails])


@pytest.mark.parity
def test_a_prompts_last_space_with_distilgpt2(tmp_path, cli):
    record = {"prompt": "Question: What colour is grass? Answer: ", "completion": "green"}
    (tmp_path / "a.jsonl").write_text(json.dumps(record))
    result = json.loads(cli("eval", "distilbert/distilgpt2", "--data", tmp_path / "a.jsonl", "--json").out)
    assert result["loss"] == pytest.approx(4.739, abs=1e-3)
    gpt2 = tj.load("distilbert/distilgpt2").tokenizer
    assert prepared(plain("One.<|endoftext|>Two."), gpt2, parse_special=True)[:2] == (
        [3198, 13, 50256, 7571, 13],
        [0, 3],
    )


@given(st.lists(TEXTS, min_size=2, max_size=5), st.sampled_from([*SORTS[::2], SORTS[3], BYTES]), st.integers(1, 40))
def test_a_typed_end_token_parts_documents_as_records_do(texts, tokenizer, block):
    end = tokenizer.role("eos_token")
    text = end.join(texts) + end
    blocks = [text[i : i + block] for i in range(0, len(text), block)]
    assert prepared([Document("text", blocks)], tokenizer, parse_special=True) == prepared(plain(*texts), tokenizer)


def test_typed_tokens_are_not_doubled_and_leave_a_pair_whole():
    assert prepared(plain("a<|endoftext|>b"), BYTES, parse_special=True) == ([97, 256, 98], [0, 2], None)
    assert prepared(plain("a<|endoftext|>", "b"), BYTES, parse_special=True) == ([97, 256, 98, 256], [0, 2], None)
    pair = Document("pairs", ["c<|endoftext|>"], "a<|endoftext|>b")
    assert prepared([pair], BYTES, parse_special=True) == ([97, 256, 98, 99, 256], [0], [3])
    for tokenizer, text in ((LLAMA, "<s>the</s><s>is</s>"), (WORDPIECE, "[CLS] the [MASK] [SEP]")):
        expected = library(tokenizer).encode(text, add_special_tokens=False).ids
        assert prepared(plain(text), tokenizer, parse_special=True)[0] == expected


def test_an_unparsed_special_token_gets_a_notice_from_the_cache_too(tmp_path):
    with pytest.warns(UserWarning, match="endoftext.*plain text.*--parse-special"):
        assert prepared([Document("text", ["a<|endo", "ftext|>"])], BYTES)[0] == [*b"a<|endoftext|>"]
    (tmp_path / "a.txt").write_text("One.<|endoftext|>Two.")
    for _ in range(2):
        with pytest.warns(UserWarning, match="end token is </s>"):
            Corpus([str(tmp_path / "a.txt")], Reading()).tokens(LLAMA)


@pytest.mark.parametrize("stride", [8, 3])
def test_every_eval_window_opens_with_bos(tmp_path, stride):
    model, text = model_with(LLAMA), "the green grass is playing. 한 Answer: 12 " * 2
    (tmp_path / "a.txt").write_text(text)
    ids, scored = library(LLAMA).encode(text).ids, {}
    for begin in range(0, len(ids) - 1, stride):
        window = [1, *ids[begin + 1 : begin + 9]]
        for place, value in enumerate(reference.log_probs(model.params, window, model.config), begin + 1):
            scored.setdefault(place, value)
    result = evaluate(model, Corpus([str(tmp_path / "a.txt")], Reading()), 8, stride)
    assert result["tokens"] == len(ids) - 1 > 16
    close(result["loss"], -np.mean(list(scored.values())))


@given(st.lists(st.integers(1, 30), min_size=1, max_size=5), st.integers(4, 12), st.integers(1, 12), st.booleans())
def test_windows_are_wrapped_and_score_each_token_once(lengths, window, stride, causal):
    opening, closing = [1], [] if causal else [2]
    words = iter(range(10, 1000))
    documents = [[*opening, *(next(words) for _ in range(length)), *closing] for length in lengths]
    ids, starts = np.concatenate(documents), np.cumsum([0, *map(len, documents)])[:-1]
    windows = SlidingWindows(
        token_store.Tokens("ids", [ids], starts), window, min(stride, window), causal, opening, closing
    )
    rows = windows.read(np.arange(windows.count + 2), window + causal)
    assert [i for i in rows.ids[rows.scored] if i >= 10] == [i for i in ids if i >= 10]
    assert not rows.real[windows.count :].any()
    for row, real in zip(rows.ids[: windows.count], rows.real, strict=False):
        assert row[0] == 1 and (causal or row[real][-1] == 2)


def test_bits_per_byte_counts_part_of_a_character_as_its_bytes(tmp_path):
    (tmp_path / "a.txt").write_text("한한 the grass")
    result = evaluate(model_with(BYTES), Corpus([str(tmp_path / "a.txt")], Reading()), 8)
    assert result["bits_per_byte"] == pytest.approx(result["loss"] / np.log(2))
