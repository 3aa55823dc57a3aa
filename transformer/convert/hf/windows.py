"""Which layers slide: config.json's sliding_window and layer_types, to and from Config's `window`."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from transformer.config import Config
from transformer.convert.hf.keys import optional, positive
from transformer.errors import UserError
from transformer.plan import plan_of

SLIDING, FULL = "sliding_attention", "full_attention"
DEEPEST = 4096  # Config refuses more layers


def layer_windows(config: Config) -> list[Any]:
    return [layer.window for layer in plan_of(config).layers]


def layer_kinds(config: Config) -> list[str]:
    return [FULL if window is None else SLIDING for window in layer_windows(config)]


def narrowest_window(config: Config) -> int | None:
    return min(filter(None, layer_windows(config)), default=None)


def shortest_pattern(values: list[Any]) -> Any:
    """The shortest setting that gives each layer its value: one value, or a tuple that repeats."""
    period = next(n for n in range(1, len(values) + 1) if values[n:] == values[:-n])
    return values[0] if period == 1 else tuple(values[:period])


def simplest_window(windows: list[int | None], max_len: float) -> int | tuple[int | None, ...] | None:
    """The shortest `window` that gives each layer its own."""
    if len(set(windows)) > 1 and all(window is None or window >= max_len for window in windows):
        return None  # they hide nothing
    return shortest_pattern(windows)


def window_by_kind(kinds: list[str], window: int | None) -> int | tuple[int | None, ...] | None:
    return shortest_pattern([window if kind == SLIDING else None for kind in kinds])


def read_kinds(
    settings: Mapping[str, Any], default_depth: int, is_other: Callable[[int], bool], other: str = SLIDING
) -> list[str]:
    """Each layer's kind: full or `other`. Without layer_types, `is_other` tells it from the layer's number."""
    depth = positive(settings, "num_hidden_layers", "config.json") or default_depth
    kinds = optional(settings, "layer_types", list, "config.json")
    if kinds is None:
        return [other if is_other(layer) else FULL for layer in range(min(depth, DEEPEST))]
    if len(kinds) != depth or any(kind not in (other, FULL) for kind in kinds):
        raise UserError(f"layer_types must say {FULL} or {other} for each of {depth} layers.")
    return kinds


def read_window(settings: Mapping[str, Any], first_sliding: int) -> int | tuple[int | None, ...] | None:
    """Without layer_types, layers slide from `first_sliding` on."""
    window = positive({"sliding_window": 4096, **settings}, "sliding_window", "config.json")
    kinds = read_kinds(settings, 32, lambda layer: layer >= first_sliding)
    max_len = positive(settings, "max_position_embeddings", "config.json") or math.inf
    return simplest_window([window if kind == SLIDING else None for kind in kinds], max_len)


def write_window(config: Config) -> dict[str, Any]:
    """There is one sliding_window, so layers of two widths do not survive the round trip that an export checks."""
    keys: dict[str, Any] = {"sliding_window": narrowest_window(config)}
    if len(set(layer_windows(config))) > 1:
        keys["layer_types"] = layer_kinds(config)
    return keys
