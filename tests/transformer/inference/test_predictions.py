"""Task heads, from `forward` to classify, tag and answer, against float64 NumPy."""

import jax
import numpy as np
import pytest
import reference
from helpers import SMALL, byte_model, close, random_params, random_tokens, same_bits
from tiny_tokenizers import WORDPIECE

import transformer as tj
from transformer.inference.entities import group_tags
from transformer.inference.labels import read_label
from transformer.inference.spans import best_answer
from transformer.text.tasks import TaskEncoder

NAMES, TAGS = ("a", "b", "c"), ("O", "B-X", "I-X")
ENCODER = SMALL.replace(num_layers=1, causal=False, vocab_size=WORDPIECE.vocab_size)


def task_model(head, labels=(), **changes):
    config = ENCODER.replace(head=head, labels=labels, **changes)
    return tj.Model(random_params(config), config, WORDPIECE)


def expected_logits(model, tokens):
    p, c = reference.wide(model.params), model.config
    x = reference.hidden(p, p["embed"]["tokens"][tokens], c)
    if c.head not in ("tagger", "span"):
        x = {"first": x[0], "mean": x.mean(0), "last": x[-1]}[c.head_pooling or ("last" if c.causal else "first")]
    if c.head_layer != "none":
        x = reference.dense(p["head"]["transform"], x)
        if c.head_layer == "norm":
            x = reference.norm(p["head"]["norm"], reference.ACTIVATIONS[c.activation](x), c)
        else:
            x = np.tanh(x) if c.head_layer == "tanh" else np.maximum(x, 0)
    return reference.dense(p["head"]["out"], x)


@pytest.mark.parametrize(
    "shape",
    [dict(head_layer="tanh"), dict(head_layer="norm", head_pooling="mean"), dict(head_layer="relu", causal=True)],
)
def test_a_text_is_pooled_wherever_its_padding_lies(shape):
    model, tokens = task_model("classifier", NAMES, **shape), random_tokens((3, 6))
    real = np.array([[1, 1, 1, 0, 0, 0], [0, 0, 1, 1, 1, 1], [0] * 6], bool)
    logits = tj.forward(model.params, tokens, model.config, mask=real).logits
    close(logits[:2], np.stack([expected_logits(model, tokens[row, real[row]]) for row in range(2)]))
    assert np.isfinite(logits).all()


def test_classify_keeps_the_order_and_counts_what_it_cuts():
    model = task_model("classifier", NAMES)
    with pytest.warns(UserWarning, match="1 text was cut to fit 8 tokens. The first is text 1 of 3"):
        labels = model.classify(["the grass " * 9, ("is", "green"), ""], max_length=8)
    rows = ["[CLS]" + " the grass" * 3 + "[SEP]", "[CLS] is [SEP] green [SEP]", "[CLS][SEP]"]
    for label, row in zip(labels, rows, strict=True):
        logits = expected_logits(model, WORDPIECE.encode(row, parse_special=True))
        close(label.logits, logits)
        close(label.probability, reference.softmax(logits).max())
        assert label.label == NAMES[logits.argmax()]
    close([label.logits for label in model.classify("")], [labels[2].logits])
    assert model.classify([]) == []


def test_several_labels_and_numbers():
    logits = np.log(np.array([3, 0.25, 9], np.float32))
    several = read_label(logits, ENCODER.replace(head="multilabel", labels=NAMES))
    assert (several.label, several.labels) == ("c", ("a", "c"))
    assert several.probabilities == pytest.approx({"a": 0.75, "b": 0.2, "c": 0.9})
    number = ENCODER.replace(head="regression", labels=("score",))
    assert (read_label(logits[:1], number).score, read_label(logits[:1], number).probability) == (logits[0], None)
    assert read_label(logits[:1], number, is_log_odds=True).probability == pytest.approx(0.75)


def test_a_long_text_is_tagged_to_its_end():
    model = task_model("tagger", TAGS, positions="none", window=1)  # each token alone, so that windows change nothing
    words = np.random.default_rng(0).choice(["the", "green", "grass", "is", "Answer", "12", "é", "."], 90).tolist()
    tags = [TAGS[expected_logits(model, WORDPIECE.encode(word))[0].argmax()] for word in words]
    expected = [" ".join(words[first:after]) for _, first, after in group_tags(tags)]
    text = " ".join(words)
    found, empty = model.tag([text, " "])
    assert [entity.text for entity in found] == [text[e.start : e.end] for e in found] == expected
    assert len(expected) > 5 and empty == []


def test_the_answer_is_the_best_span_of_any_window():
    model, context = (
        task_model("span"),
        "the grass is green . Answer : 12 is playing é . green : the é is grass 21 Answer",
    )
    (windows,), _ = TaskEncoder(WORDPIECE, model.config, {}, 16).questions(["is"], [context])
    spans = []
    for window in windows:
        logits, inside = expected_logits(model, window.row.tokens), range(3, len(window.row.tokens) - 1)
        pairs = [(i, j) for i in inside for j in inside if 0 <= j - i < 3]
        spans += [(logits[i, 0] + logits[j, 1], window.offsets[i, 0], window.offsets[j, 1]) for i, j in pairs]
    _, start, end = max(spans)
    answer, none = model.answer(["is", "is"], [context, ""], max_length=16, max_answer_tokens=3)
    assert (answer.start, answer.end, answer.text, none.text) == (start, end, context[start:end], "")

    even = best_answer(context, windows[:1], [np.zeros((16, 2), np.float32)])
    assert even.probability == pytest.approx(13**-2)  # 12 tokens of context, and no answer


def test_a_task_model_is_never_taken_for_a_language_model():
    model, tokens = byte_model(head="classifier", labels=NAMES, num_layers=1), random_tokens((1, 4))
    for call, message in [
        (lambda: model.generate("a"), "Use Model.classify"),
        (lambda: model.score("a", "b"), "Use Model.classify"),
        (lambda: tj.generate(model.params, tokens, model.config, jax.random.key(0), max_new_tokens=1), "head"),
        (
            lambda: tj.language_model_loss(model.params, {"tokens": tokens, "targets": tokens}, model.config),
            "classifier",
        ),
        (lambda: tj.forward(model.params, tokens, model.config, segment_ids=tokens), "one text in each row"),
        (lambda: model.tag("a"), "Use classify"),
        (lambda: byte_model().answer("a", "b"), "--objective span"),
        (lambda: model.classify(("a", "b")), "one pair or two inputs"),
        (lambda: model.classify([("a", None)]), "a text or a pair"),
        (lambda: model.classify("a", max_length=65), "max_len=64"),
        (lambda: model.config.replace(labels=["a"]), "2 or more"),
        (lambda: model.config.replace(encoder_layers=1), "encoder-decoder"),
    ]:
        with pytest.raises(tj.UserError, match=message):
            call()


def test_only_the_head_drops_at_head_dropout():
    model, tokens = task_model("tagger", TAGS, head_dropout=0.5), random_tokens((1, 4))
    module, variables = tj.linen.Transformer(model.config), {"params": model.params}
    noisy = module.apply(variables, tokens, deterministic=False, rngs={"dropout": jax.random.key(0)})
    plain = module.apply(variables, tokens)
    close(plain.logits[0], expected_logits(model, tokens[0]))
    close(noisy.hidden, plain.hidden)
    assert not np.allclose(noisy.logits, plain.logits, atol=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("head", ["classifier", "tagger", "span"])
def test_a_saved_model_predicts_alike_on_meshes(head, tmp_path):
    model = task_model(head, () if head == "span" else TAGS, head_layer="tanh", num_token_types=2)
    model.save(tmp_path / "model")
    rows, _ = model._predictor().encoder.texts([("the grass", "is green"), "playing"])
    for mesh in (tj.make_mesh(data=2, fsdp=2, tensor=2), jax.make_mesh((2, 4), ("data", "tensor"))):
        loaded = tj.load(tmp_path / "model", mesh=mesh)
        assert loaded.config == model.config and same_bits(loaded.params, model.params)
        close(loaded._predictor().logits(rows), model._predictor().logits(rows))
        close(loaded.embed("the grass"), model.embed("the grass"))
