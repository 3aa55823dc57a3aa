"""cuDNN on rows of several documents, with no mask. It needs compute capability 9.

The kernel has a fixed number of slots, one for each document of the batch, and its memory grows with them.
An ordinary batch fits them, and takes one call. Any other is sorted, and takes as many calls as it needs.
Padding counts as a document of its own, so that every token is written.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from transformer.functional.positions import segment_order
from transformer.kernels import cudnn_calls as calls
from transformer.kernels.arrange import Keys, Queries, reorder, restore_order
from transformer.kernels.cudnn_calls import Limits, Rule, Statistics

TOKENS_PER_SLOT, LEAST_SLOTS_PER_ROW = 256, 4
WORKSPACE_BYTES = 2**32  # the backward kernel keeps a whole row of float32 queries for each slot


class Documents(NamedTuple):
    real: Bool[Array, "B T"]
    segments: Int[Array, "B T"]


def count_slots(q: Queries) -> int:
    wanted = max(LEAST_SLOTS_PER_ROW, q.shape[1] // TOKENS_PER_SLOT)
    affordable = max(2, WORKSPACE_BYTES // (4 * q.size))  # one slot a row would mean no packing to XLA
    return len(q) * min(wanted, affordable)


def _number(documents: Documents) -> Int[Array, "B T"]:
    """Each token's run of like neighbours, counted through the whole batch."""
    real, segments = documents
    changes = (segments[:, 1:] != segments[:, :-1]) | (real[:, 1:] != real[:, :-1])
    opens = jnp.pad(changes, ((0, 0), (1, 0)), constant_values=True)
    return jnp.cumsum(opens.reshape(-1), dtype=jnp.int32).reshape(opens.shape) - 1


def _limits(numbers: Int[Array, "B T"], slots: int, first: Array | int = 0) -> Limits:
    wanted = first + jnp.arange(slots + 1, dtype=jnp.int32)
    return Limits(starts=jnp.searchsorted(numbers.reshape(-1), wanted, method="compare_all"))


def _is_ordinary(documents: Documents, slots: int) -> Bool[Array, ""]:
    """Whether each row has its documents in order and its padding last, and all of them fit the slots."""
    real, segments = documents
    follows = real[:, :-1] & (segments[:, 1:] >= segments[:, :-1])
    return (follows | ~real[:, 1:]).all() & (_number(documents)[-1, -1] < slots)


def _in_turns(call: Callable[..., list[Array]], results: int, documents: Documents, *arrays: Array) -> list[Array]:
    """`call(limits, *arrays)` on the sorted batch, for each slotful of documents. Its results are like the arrays."""
    order, slots = segment_order(*documents), count_slots(arrays[0])
    numbers = _number(Documents(*(jnp.take_along_axis(x, order, 1) for x in documents)))
    ordered = [reorder(x, order) for x in arrays]

    def turn(index: Array, done: list[Array]) -> list[Array]:
        fresh = call(_limits(numbers, slots, index * slots), *ordered)
        served = (numbers // slots == index)[:, :, None, None]
        return [jnp.where(served, new, old) for new, old in zip(fresh, done, strict=True)]

    turns = numbers[-1, -1] // slots + 1
    done = jax.lax.fori_loop(0, turns, turn, [jnp.zeros_like(x) for x in ordered[:results]])
    return [restore_order(x, order) for x in done]


def forward(rule: Rule, training: bool, q: Queries, k: Keys, v: Keys, documents: Documents) -> list[Array]:
    slots = count_slots(q)

    def at_once() -> list[Array]:
        return calls.forward(rule, training, q, k, v, _limits(_number(documents), slots))

    def in_turns() -> list[Array]:
        (out,) = _in_turns(lambda limits, *qkv: calls.forward(rule, False, *qkv, limits), 1, documents, q, k, v)  # type: ignore[call-arg]
        unused = jnp.zeros_like(q, jnp.float32, shape=(slots, q.shape[2], q.shape[1]))
        return [out, unused] if training else [out]

    return jax.lax.cond(_is_ordinary(documents, slots), at_once, in_turns)


def backward(
    rule: Rule, q: Queries, k: Keys, v: Keys, documents: Documents, out: Queries, statistics: Statistics, grad: Queries
) -> list[Array]:
    slots = count_slots(q)

    def at_once() -> list[Array]:
        return calls.backward(rule, q, k, v, _limits(_number(documents), slots), out, statistics, grad)

    def one_turn(limits: Limits, q: Queries, k: Keys, v: Keys, grad: Queries) -> list[Array]:
        out, statistics = calls.forward(rule, True, q, k, v, limits)  # there was no room to keep every turn's
        return calls.backward(rule, q, k, v, limits, out, statistics, grad)

    in_turns = functools.partial(_in_turns, one_turn, 3, documents, q, k, v, grad)
    return jax.lax.cond(_is_ordinary(documents, slots), at_once, in_turns)
