"""Run by `make gpu`. In `make rehearsal`, one CPU device and the stand-ins for cuDNN take the place of an H100."""

import json
import os

import jax
import numpy as np
import pytest
import reference
from helpers import MODERN, byte_model, close, normal, prose, random_params, random_tokens, recipe, unoptimised

import transformer as tj
from train import Recipe, fit
from train.trainer import Trainer
from transformer import devices
from transformer.runtime import step_options
from transformer.trees import flatten

REHEARSAL = os.environ.get("TRANSFORMER_TEST_GPU") == "rehearsal"
if REHEARSAL:
    jax.config.update("jax_num_cpu_devices", 1)
pytestmark = pytest.mark.gpu
INDEX = np.arange(128)[None]


@pytest.fixture(autouse=True, scope="module")
def _gpu():
    if REHEARSAL:
        from stand_ins import H100, pretending

        with pretending(H100), unoptimised():
            yield
    elif jax.default_backend() == "gpu":
        yield
    else:
        pytest.skip("JAX finds no GPU")


def documents(folder, sentences):
    path = folder / "many.jsonl"
    texts = [prose(sentences[seed % len(sentences)], seed) for seed in range(300)]
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


def test_this_jax_knows_the_options_of_a_gpu_step():
    """A rehearsal's steps get a CPU's options, but the CPU's compiler knows the same names."""
    assert jax.jit(lambda x: x + 1, compiler_options=step_options("gpu", devices=8))(1) == 2


def test_float32_is_not_tf32():
    params, tokens = random_params(MODERN), random_tokens((1, 16))
    close(tj.forward(params, tokens, MODERN).logits[0], reference.logits(params, tokens[0], MODERN))


@pytest.mark.parametrize(
    ("changes", "length", "inputs"),
    [
        pytest.param({"num_kv_heads": 2, "window": 20}, 128, {}, id="grouped heads, window"),
        pytest.param({"causal": False}, 128, {"mask": (INDEX > 8) & (INDEX < 99)}, id="padding"),
        pytest.param({"num_kv_heads": 2}, 128, {"segment_ids": INDEX // 50}, id="documents"),
        pytest.param({}, 128, {"segment_ids": INDEX % 11}, id="many scattered documents"),
        pytest.param({}, 128, {"attention_mask": normal(2, 128, 128) > 0}, id="a pattern"),
        pytest.param({"d_model": 512, "num_heads": 2, "num_kv_heads": 1}, 128, {}, id="head size 256"),
        pytest.param(
            {"d_model": 512, "num_heads": 2}, 128, {"segment_ids": INDEX // 50}, id="head size 256, documents"
        ),
        # Older versions of cuDNN give NaN gradients on Hopper at this length, so `auto` must know when to avoid it.
        pytest.param({}, 192, {}, id="length 192"),
        pytest.param({}, 192, {"segment_ids": np.arange(192)[None] // 70}, id="length 192, documents"),
    ],
)
def test_cudnn_matches_plain_attention(changes, length, inputs):
    config = tj.Config(**dict(d_model=256, num_layers=1, max_len=length, dtype="bfloat16") | changes)
    if config.head_size > 128 and devices.chip_of_device(jax.devices()[0]).capability != 9:
        pytest.skip("head size 256 needs Hopper")
    params, x = tj.layer_params(random_params(config), 0)["attn"], normal(2, length, config.d_model)

    def run(name):
        def total(x):
            out = tj.multi_head_attention(params, x, config.replace(attention=name), **inputs)
            return (out * normal(*x.shape, seed=1)).sum(), out

        return jax.jit(jax.grad(total, has_aux=True))(x)

    close(run("auto" if length == 192 else "cudnn"), run("plain"), 0.03)


def test_packed_rows_with_spare_slots_train_as_with_plain_attention(tmp_path):
    """Documents longer than a row fill at most half of cuDNN's slots, and the others reach it as empty sequences."""
    model = dict(d_model=128, max_len=128)
    settings = recipe(documents(tmp_path, [8, 12]), steps=4, batch_size=4, model=model)
    rows = np.asarray(Trainer(settings).batch(0)["segment_ids"]).reshape(4, -1)
    assert max(len(set(row)) for row in rows) == 2

    def curve(attention):
        run = fit(settings.replace(model={"attention": attention}, optimizer={"learning_rate": 2e-3}))
        return [(row["loss"], row["grad_norm"]) for row in run.metrics]

    np.testing.assert_allclose(curve("cudnn"), curve("plain"), rtol=0.03, equal_nan=False)


def test_bfloat16_training_and_resuming(tmp_path_factory, tmp_path):
    corpus = documents(tmp_path_factory.mktemp("documents"), range(3, 8))

    def interrupt(row):
        if row["step"] == 20:
            raise KeyboardInterrupt

    settings = recipe(
        corpus, steps=60, batch_size=4, model=dict(d_model=128, max_len=128), optimizer={"learning_rate": 2e-3}
    )
    trainer = Trainer(settings)
    assert (trainer.backend[0], trainer.config.dtype) == ("cudnn", "bfloat16")
    unbroken = fit(settings)
    fit(settings.replace(out=tmp_path), on_metrics=interrupt)
    assert unbroken.val_loss < 0.6 * unbroken.metrics[0]["loss"]
    assert fit(settings.replace(out=tmp_path)).val_loss == pytest.approx(
        unbroken.val_loss, abs=0.05
    )  # a GPU's sums vary


@pytest.mark.parametrize(
    ("changes", "tolerance"),
    [({}, 1e-4), ({"dtype": "bfloat16"}, 0.15), ({"num_experts": 4, "experts_per_token": 2, "bias": False}, 1e-4)],
    ids=["float32", "bfloat16", "experts"],
)
def test_decoding_takes_the_likeliest_tokens(changes, tolerance):
    model = byte_model(tie_embeddings=False, positions="rotary", num_kv_heads=2, **changes)
    prompts = ["hello", "a longer prompt"]
    replies = model.generate(prompts, max_new_tokens=20, temperature=0, stop_at_eos=False)
    for prompt, reply in zip(prompts, replies, strict=True):
        logits = reference.logits(model.params, [*prompt.encode(), *reply.tokens], model.config)[len(prompt) - 1 : -1]
        assert (logits.max(1) - logits[np.arange(20), reply.tokens]).max() <= tolerance


def test_lora_learns_a_low_rank_change_and_merges_it(tmp_path):
    base, ids = byte_model(d_model=64, num_heads=2), random_tokens((4, 33), 257)
    base.save(tmp_path / "base")
    batch = {"tokens": ids[:, :-1], "targets": ids[:, 1:]}
    settings = Recipe(init=str(tmp_path / "base"), lora_rank=4, steps=20, log_every=1)
    settings = settings.replace(optimizer={"learning_rate": 3e-3, "warmup_steps": 2})
    run = fit(settings, batches=lambda step: batch, val_batches=[batch])

    def loss(model):
        return -np.mean([reference.log_probs(model.params, row, base.config) for row in ids])

    assert run.metrics[0]["loss"] == pytest.approx(loss(base), rel=0.02)
    assert run.val_loss == pytest.approx(loss(run.model), rel=0.02)
    assert run.val_loss < 0.8 * loss(base)
    before, after = (flatten(reference.wide(model.params)) for model in (base, run.model))
    strengths = np.linalg.svd((after["blocks/mlp/up/kernel"] - before["blocks/mlp/up/kernel"])[0], compute_uv=False)
    assert strengths[4] < 0.05 * strengths[0]
    close(after["embed/tokens"], before["embed/tokens"], 2**-8)  # frozen, though perhaps in bfloat16


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.05)])
def test_an_expert_layer_and_its_gradient(dtype, tolerance):
    config = MODERN.replace(d_model=64, d_ff=128, num_layers=1, num_experts=8, experts_per_token=2, dtype=dtype)
    params, x = tj.layer_params(random_params(config), 0)["mlp"], normal(600, 64)
    scores = np.sort(x @ np.asarray(params["router"]))
    x = x[scores[:, -2] - scores[:, -3] > 0.2][:300]  # rounding could send the others to another expert
    grad = normal(*x.shape, seed=1)

    def ours(params, x):
        return tj.feed_forward(params, x[None], config)[0].astype(np.float32)

    def every_expert(params, x):
        chances = jax.nn.softmax(x @ params["router"])
        gates = chances * (chances >= jax.lax.top_k(chances, 2)[0][:, -1:])
        up, gate, down = (params["experts"][name] for name in ("up", "gate", "down"))
        outputs = (jax.nn.silu(x @ gate) * (x @ up)) @ down
        return ((gates / gates.sum(1, keepdims=True)).T[..., None] * outputs).sum(0)

    def gradients(layer):
        return jax.jit(jax.grad(lambda *inputs: (layer(*inputs) * grad).sum(), (0, 1)))(params, x)

    close(jax.jit(ours)(params, x), reference.experts(*reference.wide((params, x)), config), tolerance)
    with jax.default_matmul_precision("highest"):
        expected = gradients(every_expert)
    close(gradients(ours), expected, tolerance)


@pytest.mark.skipif(not os.environ.get("TRANSFORMER_TEST_DATA"), reason="needs Tiny Shakespeare, and minutes")
def test_shakespeare_gpu_reaches_nanogpts_loss():
    run = fit(Recipe.load("shakespeare-gpu", data=os.environ["TRANSFORMER_TEST_DATA"]))
    best = min(row["val_loss"] for row in run.metrics if "val_loss" in row)
    print(f"shakespeare-gpu on {jax.devices()[0].device_kind}: best validation loss {best:.4f}")
    assert round(best, 2) <= 1.47
