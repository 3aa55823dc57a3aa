"""Generating, scoring and embedding with an encoder-decoder model."""

import jax
import numpy as np
import pytest
import reference
from helpers import byte_model, close, normal, random_params
from hypothesis import given
from hypothesis import strategies as st

import transformer as tj
from train.data.vocabulary import byte_tokenizer
from transformer.inference.streaming import TextStream

MODEL = byte_model(encoder_layers=1, num_layers=1, start_token=256, tie_embeddings=False)
for name in "qv":  # so that the source matters more
    MODEL.params["blocks"]["cross"][name]["kernel"] *= 4
PARAMS, CONFIG, KEY = MODEL.params, MODEL.config, jax.random.key(0)
TEXTS = ["a source that is longer than 32 tokens", "b", "mid size"]
GREEDY = dict(temperature=0, stop_at_eos=False, max_new_tokens=6)


def greedy(source, count=6, start=(256,)):
    ids = list(start)
    for _ in range(count):
        ids.append(int(reference.logits(PARAMS, ids, CONFIG, list(source))[-1].argmax()))
    return ids[-count:]


def test_each_source_gets_its_own_target():
    expected = [greedy(text.encode()) for text in TEXTS]
    assert len({*map(tuple, expected)}) == 3
    assert [reply.tokens for reply in MODEL.generate(TEXTS, **GREEDY)] == expected


@pytest.mark.slow
def test_streaming_a_mesh_and_a_trace_give_the_same_target():
    expected = greedy(b"mid size")
    assert "".join(MODEL.stream("mid size", **GREEDY)) == MODEL.tokenizer.decode(expected)
    assert MODEL.trace("mid size").ids[:7] == [256, *expected]
    sharded = jax.device_put(PARAMS, tj.param_shardings(CONFIG, tj.make_mesh(2, 2, 2)))
    model = tj.Model(sharded, CONFIG, MODEL.tokenizer)
    assert model.generate(TEXTS, **GREEDY)[2].tokens == expected
    close(model.score("ab", "c")[0].logprob, MODEL.score("ab", "c")[0].logprob)


@pytest.mark.slow
def test_the_pure_function_under_jit_with_padding_and_a_given_start():
    source, real = np.array([[-1, 5, 6, 7], [8, 9, -1, 3]]), np.array([[0, 1, 1, 1], [1, 1, 0, 1]])

    @jax.jit
    def run(tokens, source, real):
        return tj.generate(
            PARAMS, tokens, CONFIG, KEY, max_new_tokens=6, source=source, source_mask=real, temperature=0
        )

    assert run(None, source, real).tokens.tolist() == [greedy([5, 6, 7]), greedy([8, 9, 3])]
    assert run(np.array([[256, 1], [256, 2]]), source, real).tokens[1].tolist() == greedy([8, 9, 3], start=[256, 2])


@pytest.mark.slow
def test_a_source_that_the_caller_encoded():
    config = CONFIG.replace(encoder_layers=0, cross_attention=True)
    params = {name: entry for name, entry in PARAMS.items() if name != "encoder"}
    encoded = tj.encode(PARAMS, np.array([[5, 6, 7]]), CONFIG)
    written = tj.generate(params, [[256]], config, KEY, max_new_tokens=6, source=encoded, temperature=0)
    assert written.tokens[0].tolist() == greedy([5, 6, 7])


@pytest.mark.slow
def test_edits_reach_the_encoder_and_the_decoder():
    edits = [tj.Edit.add("encoder_resid", 3 * normal(16), layers=0), tj.Edit.scale("cross_out", 2.0, layers=0)]
    tokens = MODEL.generate("abc", edits=edits, **GREEDY)[0].tokens
    logits = tj.forward(PARAMS, [[256, *tokens[:-1]]], CONFIG, source=[[*b"abc"]], edits=edits).logits
    assert tokens == logits[0].argmax(-1).tolist() != greedy(b"abc")


@pytest.mark.slow
def test_scores_are_of_whole_targets_and_vectors_are_the_encoders():
    targets = ["x", "a longer target", ""]
    for text, target, score, vector in zip(
        TEXTS, targets, MODEL.score(TEXTS, targets), MODEL.embed(TEXTS), strict=True
    ):
        ids = [256, *target.encode(), 256]
        chances = reference.softmax(reference.logits(PARAMS, ids[:-1], CONFIG, list(text.encode())))
        close(score.logprob, np.log(chances[np.arange(len(ids) - 1), ids[1:]]).sum())
        close(vector, reference.encode(PARAMS, list(text.encode()), CONFIG).mean(0))


def pure(config=CONFIG, tokens=((1,),), **inputs):
    return tj.generate(random_params(config), np.array(tokens), config, KEY, max_new_tokens=2, **inputs)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: MODEL.generate(["a", ""]), "Source 2 has no token"),
        (lambda: MODEL.generate("x" * 65), "Source 1 has 65 tokens, but the model reads at most 64"),
        (lambda: MODEL.generate("x", max_new_tokens=65), "writes at most 64"),
        (lambda: MODEL.generate("x", slide=True), "slide is for decoders"),
        (lambda: MODEL.score("x" * 65, "y"), "Source 1 has 65"),
        (lambda: MODEL.score("x", "y" * 64), "Target 1 has 65"),
        (lambda: byte_model(encoder_layers=1).generate("a"), "no start_token"),
        (lambda: byte_model(cross_attention=True).generate("a"), "has no encoder"),
        (pure, "Pass source="),
        (lambda: pure(source=[[1], [2]]), "same batch size, got 1 and 2"),
        (lambda: pure(source=[[1]], source_mask=[[0]]), "Row 0 of source_mask"),
        (lambda: pure(CONFIG.replace(positions="rotary"), source=[[1] * 65]), "reads at most 64"),
        (lambda: pure(CONFIG.replace(encoder_layers=0), source=[[1]]), "no encoder"),
    ],
)
def test_mistakes(call, message):
    with pytest.raises(tj.UserError, match=message):
        call()


@given(st.lists(st.sampled_from([" ", ".", "'", "n", "t", "ve", "s", "word"]), max_size=12).map("".join))
def test_tidied_spaces_do_not_depend_on_how_the_tokens_arrive(text):
    tokenizer, ids = byte_tokenizer(masked=False), list(text.encode())
    whole, stream = (TextStream(tokenizer, [], [], tidy=True) for _ in range(2))
    pieces = [stream.add([token]) for token in ids] + [stream.add([], last=True)]
    assert "".join(pieces) == whole.add(ids, last=True)
    assert whole.add(list(b"It is n't , no ."), last=True) == "It isn't, no."
