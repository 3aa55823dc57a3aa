"""Rounding the blocks' matrices and the token tables to 8 bits. Norms, biases and task heads stay as they are."""

import dataclasses
import re
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from transformer.config import PARTS, Config
from transformer.parts import Spec, Weight
from transformer.trees import flatten, unflatten
from transformer.weights.layers import without_group
from transformer.weights.spec import may_be_typed
from transformer.weights.typed import Int8, Int8Table

LARGEST = 127
MATRIX = re.compile(r"(encoder/)?blocks/(?P<sublayer>attn|cross|mlp)/(\w+/)*(kernel|experts/(up|gate|down))")
TABLES = ("embed/tokens", "head/tokens")
UNROUNDED = ("multi_head_attention", "feed_forward")
CHUNK = 4096  # rows of a table that are rounded at a time


def int8_spec(spec: Spec, config: Config) -> Spec:
    """`spec`, with a typed weight of Weights in each place that is rounded."""
    # Stored models that name one of these two for every layer hold its matrices unrounded.
    whole = [name for name, field in PARTS.items() if getattr(getattr(config, field), "name", None) in UNROUNDED]
    # BERT's kind of encoder bears 8-bit activations. Others have a few huge ones, beside which the rest would vanish.
    passes = 1 if config.norm_position == "post" and not config.causal else 2
    typed = flatten(spec)
    for path, weight in typed.items():
        matrix = MATRIX.fullmatch(without_group(path))
        if path in TABLES:
            rows, width = (Weight((size,), (axis,)) for size, axis in zip(weight.shape, weight.axes, strict=True))
            typed[path] = Int8Table(weight, rows, rows, width, width)
        elif matrix and matrix["sublayer"] not in whole and may_be_typed(path, config):
            *stack, inputs, outputs = zip(weight.shape, weight.axes, strict=True)
            by_output = _weight(*stack, outputs)
            typed[path] = Int8(_weight(*stack, outputs, inputs), by_output, by_output, passes)
    return unflatten(typed)


def _weight(*axes: tuple[int, str | None]) -> Weight:
    return Weight(tuple(size for size, _ in axes), tuple(name for _, name in axes))


def _round_rows(rows: Float[np.ndarray, "O I"]) -> tuple[np.ndarray, np.ndarray]:
    scale = np.abs(rows).max(-1) / np.float32(LARGEST)  # NaN for a row that has one, so that it still shows
    scaled = rows / np.where(scale > 0, scale, 1)[:, None]
    with np.errstate(invalid="ignore"):
        return np.rint(scaled, out=scaled).astype(np.int8, order="C"), scale


def empty_like(target: Int8) -> Int8:
    """On the host, for `round_into` to fill."""
    return jax.tree.map(lambda part: np.empty(part.shape, part.dtype), target)


def round_into(weight: Int8, place: tuple[int, ...], matrix: Float[np.ndarray, "I O"]) -> None:
    """`place` is the matrix's layer, and then its expert."""
    weight.values[place], weight.scale[place] = _round_rows(np.asarray(matrix, np.float32).T)
    weight.totals[place] = weight.values[place].sum(-1)


def round_table(table: Float[np.ndarray, "V D"]) -> Int8Table:
    """Each column is standardised first. GPT-2's nearly constant ones meet activations of 200, and would cost it 4%."""
    chunks = [slice(start, start + CHUNK) for start in range(0, len(table), CHUNK)]
    centre = table.mean(0, dtype=np.float64).astype(np.float32)
    squares = sum(np.square(table[chunk].astype(np.float32) - centre).sum(0) for chunk in chunks)
    spread = np.sqrt(squares / len(table), dtype=np.float32)
    values, scale = np.empty(table.shape, np.int8), np.empty(len(table), np.float32)
    for chunk in chunks:
        standard = (table[chunk].astype(np.float32) - centre) / np.where(spread > 0, spread, 1)
        values[chunk], scale[chunk] = _round_rows(standard)
    return Int8Table(values, scale, values.sum(-1).astype(np.float32), centre, spread)


def round_like(target: Int8 | Int8Table, weight: np.ndarray) -> Int8 | Int8Table:
    if isinstance(target, Int8Table):
        return round_table(weight)
    rounded = empty_like(target)
    for place in np.ndindex(weight.shape[:-2]):
        round_into(rounded, place, weight[place])
    return rounded


def has_int8(params: Any) -> bool:
    return any(getattr(leaf, "dtype", None) == np.int8 for leaf in jax.tree.leaves(params))


def for_training(params: Any) -> Any:
    """The same weights, in products that round no activation."""

    def is_int8(weight: Any) -> bool:
        return isinstance(weight, Int8)

    return jax.tree.map(lambda w: dataclasses.replace(w, passes=0) if is_int8(w) else w, params, is_leaf=is_int8)
