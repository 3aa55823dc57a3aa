"""cuDNN on rows of several documents, with no mask.

The kernel has a fixed number of slots, one for each document of the batch, and its memory grows with them.
A batch that fits them takes one call. Any other is sorted, and takes several. Given `max_segments`, which of the two
is settled when the program is compiled. Otherwise the device decides, and the host waits for it.
Padding counts as a document of its own, so that every token is written.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from transformer.devices import Chip
from transformer.functional.positions import count_segments, opens_segment, segment_order
from transformer.kernels import cudnn_calls as calls
from transformer.kernels.arrange import Keys, Queries, reorder, restore_order
from transformer.kernels.cudnn_calls import Limits, Rule, Statistics

TOKENS_PER_SLOT, LEAST_SLOTS_PER_ROW = 256, 4
WORKSPACE_BYTES = 2**32  # the backward kernel may keep a whole row of float32 queries for each slot


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Documents:
    real: Bool[Array, "B T"]
    segments: Int[Array, "B T"]
    most: int | None = field(metadata={"static": True})  # in a row, where they are known to lie in order


def can_pack(chip: Chip) -> bool:
    return chip.capability >= 9 and calls.version() >= calls.PACKING_FROM


def usual_segments(length: int) -> int:
    """Room for this many documents in a row costs little."""
    return max(LEAST_SLOTS_PER_ROW, length // TOKENS_PER_SLOT)


def _count_slots(q: Queries, documents: Documents) -> int:
    wanted = documents.most or usual_segments(q.shape[1])
    return len(q) * max(2, min(wanted, WORKSPACE_BYTES // (4 * q.size)))  # one slot a row means no packing to XLA


def _number(real: Bool[Array, "B T"], segments: Int[Array, "B T"]) -> Int[Array, "B T"]:
    """Each token's document, counted through the whole batch."""
    return jnp.cumsum(opens_segment(real, segments).reshape(-1), dtype=jnp.int32).reshape(real.shape) - 1


def _limits(numbers: Int[Array, "B T"], slots: int, first: Array | int = 0) -> Limits:
    wanted = first + jnp.arange(slots + 1, dtype=jnp.int32)
    return Limits(starts=jnp.searchsorted(numbers.reshape(-1), wanted, method="compare_all"))


def _either(
    at_once: Callable[[Limits], list[Array]], in_turns: Callable[[], list[Array]], q: Queries, documents: Documents
) -> list[Array]:
    slots = _count_slots(q, documents)
    one_call = functools.partial(at_once, _limits(_number(documents.real, documents.segments), slots))
    if documents.most is not None:
        return one_call() if len(q) * documents.most <= slots else in_turns()
    counts = count_segments(documents.real, documents.segments)
    return jax.lax.cond((counts > 0).all() & (counts.sum() <= slots), one_call, in_turns)


def _in_turns(call: Callable[..., list[Array]], results: int, documents: Documents, *arrays: Array) -> list[Array]:
    """`call(limits, *arrays)` on the sorted batch, for each slotful of documents. Its results are like the arrays."""
    order, slots = segment_order(documents.real, documents.segments), _count_slots(arrays[0], documents)
    numbers = _number(*(jnp.take_along_axis(x, order, 1) for x in (documents.real, documents.segments)))
    ordered = [reorder(x, order) for x in arrays]

    def turn(index: Array, done: list[Array]) -> list[Array]:
        fresh = call(_limits(numbers, slots, index * slots), *ordered)
        served = (numbers // slots == index)[:, :, None, None]
        return [jnp.where(served, new, old) for new, old in zip(fresh, done, strict=True)]

    last = numbers[-1, -1] if documents.most is None else len(numbers) * documents.most - 1
    done = jax.lax.fori_loop(0, last // slots + 1, turn, [jnp.zeros_like(x) for x in ordered[:results]])
    return [restore_order(x, order) for x in done]


def forward(rule: Rule, training: bool, q: Queries, k: Keys, v: Keys, documents: Documents) -> list[Array]:
    at_once = functools.partial(calls.forward, rule, training, q, k, v)

    def one_turn(limits: Limits, q: Queries, k: Keys, v: Keys) -> list[Array]:
        return calls.forward(rule, False, q, k, v, limits)

    def in_turns() -> list[Array]:
        starts = jnp.zeros(_count_slots(q, documents) + 1, jnp.int32)
        _, *statistics = jax.eval_shape(at_once, Limits(starts=starts))  # the backward pass makes its own
        unused = [jnp.zeros_like(q, x.dtype, shape=x.shape) for x in statistics]
        return _in_turns(one_turn, 1, documents, q, k, v) + unused

    return _either(at_once, in_turns, q, documents)


def backward(
    rule: Rule, q: Queries, k: Keys, v: Keys, documents: Documents, out: Queries, statistics: Statistics, grad: Queries
) -> list[Array]:
    def at_once(limits: Limits) -> list[Array]:
        return calls.backward(rule, q, k, v, limits, out, statistics, grad)

    def one_turn(limits: Limits, q: Queries, k: Keys, v: Keys, grad: Queries) -> list[Array]:
        out, statistics = calls.forward(rule, True, q, k, v, limits)  # there was no room to keep every turn's
        return calls.backward(rule, q, k, v, limits, out, statistics, grad)

    return _either(at_once, functools.partial(_in_turns, one_turn, 3, documents, q, k, v, grad), q, documents)
