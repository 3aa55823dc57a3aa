"""Which layers slide: config.json's sliding_window and layer_types, to and from Config's `window`."""

import math
from collections.abc import Mapping
from typing import Any

from transformer.config import Config
from transformer.convert.hf.keys import optional, positive
from transformer.errors import UserError
from transformer.plan import plan_of

SLIDING, FULL = "sliding_attention", "full_attention"
DEEPEST = 4096  # Config refuses more layers


def layer_windows(config: Config) -> list[Any]:
    return [layer.window for layer in plan_of(config).layers]


def simplest_window(windows: list[int | None], max_len: float) -> int | tuple[int | None, ...] | None:
    """The shortest `window` that gives each layer its own."""
    if len(set(windows)) == 1:
        return windows[0]
    if all(window is None or window >= max_len for window in windows):
        return None  # they hide nothing
    period = next(n for n in range(1, len(windows) + 1) if windows[n:] == windows[:-n])
    return tuple(windows[:period])


def read_window(settings: Mapping[str, Any], first_sliding: int) -> int | tuple[int | None, ...] | None:
    """Without layer_types, layers slide from `first_sliding` on."""
    window = positive({"sliding_window": 4096, **settings}, "sliding_window", "config.json")
    depth = positive(settings, "num_hidden_layers", "config.json") or 32
    kinds = optional(settings, "layer_types", list, "config.json")
    if kinds is None:
        kinds = [SLIDING if layer >= first_sliding else FULL for layer in range(min(depth, DEEPEST))]
    elif len(kinds) != depth or any(kind not in (SLIDING, FULL) for kind in kinds):
        raise UserError(f"layer_types must say {FULL} or {SLIDING} for each of {depth} layers.")
    max_len = positive(settings, "max_position_embeddings", "config.json") or math.inf
    return simplest_window([window if kind == SLIDING else None for kind in kinds], max_len)


def write_window(config: Config) -> dict[str, Any]:
    """There is one sliding_window, so layers of two widths do not survive the round trip that an export checks."""
    windows = layer_windows(config)
    keys: dict[str, Any] = {"sliding_window": min(filter(None, windows), default=None)}
    if len(set(windows)) > 1:
        keys["layer_types"] = [FULL if window is None else SLIDING for window in windows]
    return keys
