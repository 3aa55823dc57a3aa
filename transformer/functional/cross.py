"""Cross-attention: queries from the decoder's stream, keys and values from the source, and the same formula."""

from transformer.config import Config
from transformer.functional.attention import apply_formula, project
from transformer.functional.layers import Hidden, linear
from transformer.functional.passes import LayerPass
from transformer.functional.source import SourceHeads
from transformer.parts import Params


def cross_attention(params: Params, x: Hidden, config: Config, call: LayerPass) -> Hidden:
    """No token of the source is hidden by its place, and places play no part."""
    if call.source_heads is None:
        keys, values = source_heads(params, call.source_hidden, config)
    else:
        keys, values = call.source_heads
    by_source_row = x.reshape(keys.shape[0], -1, x.shape[-1])
    across = call.across(by_source_row.shape[1], keys.shape[2])

    q = across.tap("q", project(params, "q", by_source_row, config))
    mixed = apply_formula(q, keys, values, across)
    return linear(params["out"], mixed.reshape(*x.shape[:2], -1))


def source_heads(params: Params, encoded: Hidden, config: Config) -> SourceHeads:
    keys, values = (project(params, name, encoded, config).swapaxes(1, 2) for name in "kv")
    return keys, values
