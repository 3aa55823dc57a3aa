"""Small models, small corpora and comparisons that many tests share."""

import contextlib
import json
import random
import subprocess
import sys

import jax
import numpy as np

import transformer as tj
from train import Recipe
from train.data.token_writer import new_prepared
from train.data.vocabulary import byte_tokenizer
from train.initial_model import open_initial_model
from train.stored_run import NEW_RUN
from train.tasks.base import choose_task
from transformer.trees import flatten, unflatten
from transformer.weights.spec import model_spec

SMALL = tj.Config(vocab_size=19, max_len=32, d_model=16, num_layers=2, num_heads=4)
MODERN = SMALL.replace(
    norm="rms", positions="rotary", gated=True, activation="silu", num_kv_heads=2, qk_norm=True, bias=False
)
SHAPE = dict(max_len=16, d_model=16, num_layers=1, num_heads=2)
FLAGS = [word for key, value in SHAPE.items() for word in (f"--model.{key}", value)] + ["--batch-size", 2]


def random_params(config, seed=0):
    """Large weights, and biases and scales that are not 0 and 1, so that a mistake in any of them shows."""
    rng = np.random.default_rng(seed)
    flat = {}
    for path, weight in flatten(model_spec(config)).items():
        spread = weight.shape[-2] ** -0.5 if path.endswith("kernel") else 0.3
        flat[path] = (rng.normal(path.endswith("scale"), spread, weight.shape)).astype(np.float32)
    return jax.device_put(unflatten(flat))


def random_tokens(shape, vocab=19, seed=0):
    return np.random.default_rng(seed).integers(vocab, size=shape, dtype=np.int32)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def byte_model(**changes):
    config = SMALL.replace(**{"vocab_size": 257, "max_len": 64} | changes)
    return tj.Model(random_params(config), config, byte_tokenizer(masked=not config.causal))


def scripted(text):
    """A model that writes `text` and then the end token after a one-byte prompt, whatever that is."""
    model = byte_model(d_model=64, tie_embeddings=False, num_layers=1, norm="rms")
    params = jax.tree.map(np.zeros_like, model.params)
    params["embed"]["positions"], params["final_norm"]["scale"] = (
        np.eye(64, dtype=np.float32),
        np.ones(64, np.float32),
    )
    for position, token in enumerate([*text.encode(), 256]):
        params["head"]["tokens"][token, position] = 10
    return tj.Model(params, model.config, model.tokenizer)


def close(actual, expected, tolerance=2e-5):
    """Within `tolerance` of the largest expected value, or of 1, and finite."""
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
        assert a.shape == b.shape
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * max(1, np.abs(b).max()), equal_nan=False)


@contextlib.contextmanager
def unoptimised():
    """For a tiny model among the parity tests, where compiling would be nearly all of its time."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    try:
        yield
    finally:
        jax.config.update("jax_disable_most_optimizations", before)


def same_bits(a, b):
    return all(np.array_equal(x, y) for x, y in zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True))


def prose(sentences, seed=0):
    rng = random.Random(seed)
    parts = [["The cat", "A dog", "My aunt"], ["sat on", "ran past", "saw"], ["the mat.", "a river bank.", "us!"]]
    return "".join(" ".join(map(rng.choice, parts)) + rng.choice(" \n") for _ in range(sentences))


def recipe(data=(), **changes):
    base = Recipe(data=data, model=SHAPE, steps=6, batch_size=2, log_every=1, eval_batches=2)
    return base.replace(optimizer=dict(learning_rate=1e-2, warmup_steps=2)).replace(**changes)


def losses(rows):
    return [(row["step"], row["loss"], row.get("val_loss")) for row in rows]


def metrics(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def command(*words):
    return [sys.executable, "-P", "-m", "train.cli", *map(str, words)]


def python(code, **options):
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=300, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def write_prepared(folder, documents, tokenizer, parse_special=False):
    with new_prepared(folder, tokenizer, parse_special) as writer:
        writer.write(documents, tokenizer, lambda done: None)


def opened(recipe):
    """The task, its dataset and its initial model."""
    initial = open_initial_model(recipe, "cpu")
    task = choose_task(recipe, initial.config)
    return task, *task.open(initial, NEW_RUN)
