import pytest
import reference
from helpers import byte_model, close

import transformer as tj
from transformer.inference.completions import Completion
from transformer.inspecting.trace import make_pair_trace


@pytest.mark.slow
def test_a_trace_follows_both_stacks():
    model = byte_model(encoder_layers=1, start_token=256)
    trace = model.trace("a cat", target="chat")
    chances = reference.softmax(reference.logits(model.params, trace.ids, model.config, list(b"a cat")))
    close([top[0][1] for top in trace.predictions[-1]], list(chances.max(1)))
    assert trace.ids == [256, *b"chat"] and trace.source.ids == list(b"a cat")
    assert f"{trace.activations['cross_attn_weights'][1, 0, 4].max():.3f}" in trace.render(layer=1).split("Cross-")[1]
    assert trace.source.visible.all() and "Cross-" not in str(trace.source)


def test_only_an_encoder_decoder_takes_a_target():
    with pytest.raises(tj.UserError, match="encoder-decoder"):
        byte_model().trace("a cat", target="chat")


@pytest.mark.slow
def test_a_cut_reply_says_so():
    model = byte_model(encoder_layers=1, start_token=256, max_len=12)
    assert model.generate(["a"], temperature=0, max_new_tokens=11)[0].stop_reason == "length"
    own, given = model.trace("a"), model.trace("a", target="le chat é.")
    assert "cut at 11 tokens" in str(own) and "cut at 11 tokens" in own.html()
    assert "cut at" not in str(given) + given.html() + str(own.source)
    assert given.pieces[9:] == ["é…", "é…", "."] and given.last_token == 11


@pytest.mark.slow
def test_a_reply_opens_on_its_last_word():
    model, reply = byte_model(encoder_layers=1, start_token=256), Completion("le chat.", [*b"le chat.", 256], "eos")
    trace = make_pair_trace(model.params, model.config, model.tokenizer, "a cat", None, reply)
    assert (trace.text, trace.pieces[trace.last_token], trace.is_cut) == ("le chat.", "c", False)


@pytest.mark.parity
def test_t5_shows_its_own_formula_tokens_and_reply():
    model, text = tj.load("google-t5/t5-small"), "translate English to German: The house has 3 élan."
    trace = model.trace(text)
    assert "".join(trace.source.pieces) == f"{text}</s>" and " " in trace.source.pieces
    assert "".join(trace.pieces) == f"<pad>{trace.text}</s>" and trace.text.startswith("Das Haus")
    assert trace.pieces[trace.last_token].strip().isalpha() and not trace.is_cut
    for shown in (str(trace), str(trace.source)):
        assert "score = query · key + bias" in shown and "√" not in shown
    assert model.trace("translate English to German: " + "The house is very old, and the garden is new. " * 5).is_cut
