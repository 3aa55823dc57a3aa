"""The trace of layers that differ from each other, or from what the Config says."""

import re

import numpy as np
import pytest
import reference
from helpers import byte_model, close

import transformer as tj
from transformer.inspecting.pieces import piece_reader

TEXT = "a cat sat"
DISTANCE = np.subtract.outer(np.arange(9), np.arange(9))


def slope(scores, head, query, key):
    return scores - 200.0 * (query - key)  # so steep that a visible key's weight is 0


def twice(params, x, config, call):
    first = tj.ATTENTION.apply(params, 2 * x, config, call)
    return first - tj.ATTENTION.apply(params, x, config.replace(window=2, score_mod=slope), call)


@pytest.mark.parametrize(
    ("changes", "windows"),
    [
        ({"window": (3, None), "num_layers": 3, "scan": True}, [3, 9, 3]),
        ({"attention_part": tj.Part("twice", tj.ATTENTION.weights, twice)}, [2, 2]),
    ],
    ids=["windows", "part"],
)
def test_each_layer_shows_its_own_keys_and_numbers_that_add_up(changes, windows):
    trace, has_part = byte_model(**changes).trace(TEXT), "attention_part" in changes
    sites, visible = trace.activations, np.array([(DISTANCE >= 0) & (window > DISTANCE) for window in windows])
    assert (trace.visible_by_layer == visible).all() and (trace.visible == visible.any(0)).all()

    raw = np.einsum("lthk,lshk->lhts", sites["q"], sites["k"])
    scores = raw / 2 - 200.0 * DISTANCE * has_part
    weights = reference.softmax(np.where(visible[:, None], scores, -np.inf))
    close([sites["raw_scores"], sites["attn_scores"], sites["attn_weights"]], [raw, scores, weights])
    close(sites["head_out"], np.einsum("lhts,lshk->lthk", weights, sites["v"]))

    for layer, window in enumerate(windows):
        attention = trace.render(layer=layer, token=7).split("\n\n")[1]
        assert re.findall(r"^  (\d) ", attention, re.MULTILINE) == [str(key) for key in range(8)[-window:]]
        assert ("the last time is shown" in " ".join(attention.split())) == ("score_mod(" in attention) == has_part


def test_parts_of_a_character_are_named_by_their_bytes():
    trace = byte_model().trace("a😀")
    guesses = {piece for layer in trace.predictions for top in layer for piece, _ in top}
    assert trace.pieces == ["a", *4 * ["😀…"]] and "\ufffd" not in trace.render() + "".join(guesses)
    assert [piece_reader(byte_model().tokenizer)(byte) for byte in (0x9F, 0xAD, 0xF0)] == ["<0x9F>", "<0xAD>", "<0xF0>"]


def test_an_encoders_first_step_adds_up_in_the_terminal():
    model = byte_model(causal=False, embed_norm=True, num_token_types=2)
    trace, tables = model.trace("ab"), model.params["embed"]
    total = tables["tokens"][ord("b")] + tables["positions"][1] + tables["types"][0]
    (line,) = (line for line in trace.render().splitlines() if "= sum" in line)
    assert " ".join(f"{value:6.2f}" for value in total[:3]) in line
