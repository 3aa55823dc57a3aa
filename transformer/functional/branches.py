"""Several continuations of one text in one row of a cache, as beam search needs them.

A branch sees only the slots of its own past. So branches share a prompt and a source, and no key ever moves.
"""

import dataclasses

from jaxtyping import Array, Bool, Float, Int

from transformer.config import Config
from transformer.functional.cache import Cache
from transformer.functional.hooks import Edit
from transformer.functional.inputs import Inputs
from transformer.functional.masks import Side
from transformer.functional.network import run_network
from transformer.functional.passes import begin
from transformer.functional.source import Source
from transformer.parts import Params


def extend_branches(
    params: Params,
    tokens: Int[Array, "B K"],
    positions: Int[Array, "B K"],
    visible: Bool[Array, "B K C"],
    cache: Cache,
    source: Source | None,
    config: Config,
    edits: tuple[Edit, ...],
) -> tuple[Float[Array, "B K D"], Cache]:
    """Feed each of K branches a token. They take the row's next K slots, and `visible` includes a branch's own."""
    inputs = Inputs(tokens, attention_mask=visible, positions=positions, cache=cache)
    shared = begin(config, inputs, edits=edits)
    longer = shared.cache
    assert longer is not None
    # A window counts along a branch, and not along the slots.
    queries, keys = Side(positions, positions), Side(longer.positions, longer.positions)
    shared = dataclasses.replace(shared, queries=queries, keys=keys, source=source)
    hidden, collected = run_network(params, inputs, config, shared)
    return hidden, dataclasses.replace(longer, layers=collected.cached)
