import pytest
import reference
from helpers import byte_model, close

import transformer as tj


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
