"""Scoring a model on files: loss and perplexity over any length, and LAMBADA's last-word test."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from train.data.corpus import Source
from train.data.shards import Tokens
from train.data.windows import scramble
from train.devices.layout import make_layout
from train.objectives.base import Objective
from train.objectives.language import language_objective
from train.recipe.schema import Recipe
from train.recipe.sections import MeshSizes
from train.terminal import progress
from train.tools.eval_windows import EvalWindows
from transformer.errors import UserError
from transformer.inference.batching import ACCELERATOR_TOKENS, CPU_TOKENS, bucket
from transformer.model import Model
from transformer.sharding import param_shardings
from transformer.text.tokenizer import BYTE_TOKEN, REPLACEMENT, Tokenizer


def _unscored_bytes(model: Model, tokens: Tokens) -> int:
    """Bytes of each document's first token, which has nothing to be predicted from."""
    assert model.tokenizer is not None
    ids, counts = np.unique(
        tokens.read(np.zeros(1, int) if tokens.starts is None else tokens.starts), return_counts=True
    )
    special = model.tokenizer.special_ids.values()
    total = 0
    for token, count in zip(ids.tolist(), counts.tolist(), strict=True):
        if token not in special:
            total += count * _token_bytes(model.tokenizer, token)
    return total


def _token_bytes(tokenizer: Tokenizer, token: int) -> int:
    text = tokenizer.decode([token])
    if REPLACEMENT not in text:
        return len(text.encode())
    name = str(tokenizer.backend.id_to_token(token))  # of part of a character: a symbol for each byte, or <0xE2>
    return 1 if BYTE_TOKEN.fullmatch(name) else len(name)


def perplexity(loss: float) -> float:
    return math.exp(min(loss, 700))


def total_loss(
    model: Model,
    objective: Objective,
    read: Callable[[np.ndarray], Any],
    count: int,
    length: int,
    sizes: MeshSizes | None,
) -> tuple[float, float]:
    """The summed loss of `count` rows of `length` tokens, and how many tokens it is of. `read` gives rows by number."""
    config = model.config
    budget = CPU_TOKENS if jax.default_backend() == "cpu" else ACCELERATOR_TOKENS
    width = jax.device_count() * max(1, min(budget // length, count // jax.device_count()))
    layout = make_layout(sizes or MeshSizes(), width, 1, config, jax.devices())
    params = jax.device_put(model.params, param_shardings(config, layout.mesh))

    @jax.jit
    def score(params: Any, batch: Any) -> tuple[jax.Array, Any]:
        batch = jax.tree.map(lambda x: x[0], batch)
        return objective.score(params, batch, config)[0], objective.count(batch)

    total = counted = 0.0
    with progress("Scoring", count) as update:
        for first in range(0, count, width):
            loss, weight = map(float, score(params, layout.place(read, first + layout.rows)))
            total, counted = total + loss * weight, counted + weight
            update(first + width)
    return total, counted


def evaluate(
    model: Model, source: Source, window: int | None = None, stride: int | None = None, sizes: MeshSizes | None = None
) -> dict[str, Any]:
    """The mean loss of a text's tokens, each scored once: see `EvalWindows`."""
    config = model.config
    objective = language_objective(Recipe(), config)
    objective.check(config)
    make_batch = objective.batch_maker(model.tokenizer)
    window = min(config.max_len, 1024) if window is None else window
    if stride is None:
        stride = max(1, window // 2) if config.causal else window
    if not 1 <= stride <= window <= config.max_len:
        raise UserError(
            f"It must hold that 1 <= --stride ({stride}) <= --window ({window}) <= the context ({config.max_len})."
        )
    tokens = source.tokens(model.tokenizer)
    opening, closing = ([], []) if model.tokenizer is None else model.tokenizer.wrapping
    windows = EvalWindows(tokens, window, stride, objective.overlap, opening, [] if config.causal else closing)
    length = min(window, bucket(len(tokens)))

    def read(index: np.ndarray) -> dict[str, np.ndarray]:
        rows = windows.read(index, length + objective.overlap)
        tokens.check_ids(config.vocab_size or 0, rows.ids)
        return make_batch(rows, scramble(index))

    total, counted = total_loss(model, objective, read, windows.count, length, sizes)
    if not counted:
        raise UserError(f"{source.name} is too short to score. Give more text.")
    result = {"loss": total / counted, "perplexity": perplexity(total / counted), "bits_per_byte": None}
    if config.causal and tokens.text_bytes and tokens.answers is None:
        result["bits_per_byte"] = total / math.log(2) / max(1, tokens.text_bytes - _unscored_bytes(model, tokens))
    return result | {"tokens": int(counted), "window": window, "stride": windows.stride}


def last_word(model: Model, texts: Sequence[str]) -> dict[str, Any]:
    """Accuracy, and perplexity per word, on each text's last word, as lm-evaluation-harness defines them."""
    if model.config.encoder_layers:
        raise UserError("--last-word needs a decoder alone. Without it, an encoder-decoder is scored on pairs.")
    splits = [text.rstrip().rpartition(" ") for text in texts]
    for number, (context, _, _) in enumerate(splits, 1):
        if not context:
            raise UserError(f"Text {number} is a single word, so its last word has no context.")
    scores = []
    with progress("Scoring", len(texts)) as update:
        for first in range(0, len(texts), 256):
            part = splits[first : first + 256]
            scores += model.score([context for context, _, _ in part], [" " + word for _, _, word in part])
            update(len(scores))
    loss = -sum(score.logprob for score in scores) / len(scores)
    accuracy = sum(score.is_greedy for score in scores) / len(scores)
    return {"accuracy": accuracy, "perplexity": perplexity(loss), "loss": loss, "texts": len(scores)}
