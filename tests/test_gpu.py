"""Run by `make gpu`."""

import json
import os

import jax
import numpy as np
import pytest
import reference
from helpers import MODERN, byte_model, close, normal, prose, random_params, random_tokens, recipe

import transformer as tj
from train import Recipe, fit
from train.trainer import Trainer

pytestmark = [pytest.mark.gpu, pytest.mark.skipif("jax.default_backend() != 'gpu'", reason="JAX finds no GPU")]
INDEX = np.arange(128)[None]


def test_float32_is_not_tf32():
    params, tokens = random_params(MODERN), random_tokens((1, 16))
    close(tj.forward(params, tokens, MODERN).logits[0], reference.logits(params, tokens[0], MODERN))


@pytest.mark.parametrize(
    ("changes", "inputs"),
    [
        ({"num_kv_heads": 2, "window": 20}, {}),
        ({"causal": False}, {"mask": (INDEX > 8) & (INDEX < 99)}),
        ({"num_kv_heads": 2}, {"segment_ids": INDEX // 50}),
        ({}, {"segment_ids": INDEX % 11}),
        ({}, {"attention_mask": normal(2, 128, 128) > 0}),
    ],
    ids=["grouped heads, window", "padding", "documents", "many scattered documents", "a pattern"],
)
def test_cudnn_matches_plain_attention(changes, inputs):
    config = tj.Config(d_model=256, num_layers=1, dtype="bfloat16", **changes)
    params, x = tj.layer_params(random_params(config), 0)["attn"], normal(2, 128, 256)

    def run(name):
        def total(x):
            out = tj.multi_head_attention(params, x, config.replace(attention=name), **inputs)
            return (out * normal(2, 128, 256, seed=1)).sum(), out

        return jax.jit(jax.grad(total, has_aux=True))(x)

    close(run("cudnn"), run("plain"), 0.03)


def test_bfloat16_training_and_resuming(tmp_path_factory, tmp_path):
    corpus = tmp_path_factory.mktemp("documents") / "many.jsonl"
    corpus.write_text("".join(json.dumps({"text": prose(3 + seed % 5, seed)}) + "\n" for seed in range(300)))

    def interrupt(row):
        if row["step"] == 20:
            raise KeyboardInterrupt

    settings = recipe(
        corpus, steps=60, batch_size=16, model=dict(d_model=128, max_len=128), optimizer={"learning_rate": 2e-3}
    )
    trainer = Trainer(settings)
    assert (trainer.backend[0], trainer.config.dtype) == ("cudnn", "bfloat16")
    unbroken = fit(settings)
    fit(settings.replace(out=tmp_path), on_metrics=interrupt)
    assert unbroken.val_loss < 0.6 * unbroken.metrics[0]["loss"]
    assert fit(settings.replace(out=tmp_path)).val_loss == pytest.approx(
        unbroken.val_loss, abs=0.05
    )  # a GPU's sums vary


def test_generation():
    model = byte_model(tie_embeddings=False)
    (reply,) = model.generate("hello", max_new_tokens=20, temperature=0, stop_at_eos=False)
    assert (
        reply.tokens
        == reference.logits(model.params, [*b"hello", *reply.tokens], model.config)[4:-1].argmax(1).tolist()
    )


@pytest.mark.skipif(not os.environ.get("TRANSFORMER_TEST_DATA"), reason="needs Tiny Shakespeare, and minutes")
def test_shakespeare_gpu_reaches_nanogpts_loss():
    run = fit(Recipe.load("shakespeare-gpu", data=os.environ["TRANSFORMER_TEST_DATA"]))
    best = min(row["val_loss"] for row in run.metrics if "val_loss" in row)
    print(f"shakespeare-gpu on {jax.devices()[0].device_kind}: best validation loss {best:.4f}")
    assert round(best, 2) <= 1.47
