"""A small, exact and fast transformer for JAX.

Names load on first use, so importing this package starts nothing, not even JAX.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from transformer.config import Config
    from transformer.decoding.sampling import sample
    from transformer.decoding.text import Completion
    from transformer.errors import UserError
    from transformer.formats.pytorch import from_torch
    from transformer.formats.tokenizer import Tokenizer
    from transformer.functional.attention import attention_weights, dot_product_attention
    from transformer.functional.blocks import ATTENTION, FEED_FORWARD, block, feed_forward, multi_head_attention
    from transformer.functional.cache import Cache, init_cache
    from transformer.functional.call import Call
    from transformer.functional.hooks import Edit
    from transformer.functional.losses import cross_entropy, language_model_loss
    from transformer.functional.network import Output, apply_blocks, embed, forward, unembed
    from transformer.model import Model, load
    from transformer.params import count_params, init_params, layer_params, muon_axes, unstack_params, weight_decay_mask
    from transformer.parts import Part, Weight
    from transformer.profiling import RecompileError, Timings, benchmark, no_recompile
    from transformer.runtime import use_all_cores
    from transformer.scoring import Score
    from transformer.sharding import batch_sharding, make_mesh, param_shardings
    from transformer.tracing.analysis import logit_lens, patching_sweep
    from transformer.tracing.trace import Trace

_MODULES = {
    "config": "Config",
    "decoding.sampling": "sample",
    "decoding.text": "Completion",
    "errors": "UserError",
    "formats.pytorch": "from_torch",
    "formats.tokenizer": "Tokenizer",
    "functional.attention": "attention_weights dot_product_attention",
    "functional.blocks": "ATTENTION FEED_FORWARD block feed_forward multi_head_attention",
    "functional.cache": "Cache init_cache",
    "functional.call": "Call",
    "functional.hooks": "Edit",
    "functional.losses": "cross_entropy language_model_loss",
    "functional.network": "Output apply_blocks embed forward unembed",
    "model": "Model load",
    "params": "count_params init_params layer_params muon_axes unstack_params weight_decay_mask",
    "parts": "Part Weight",
    "profiling": "RecompileError Timings benchmark no_recompile",
    "runtime": "use_all_cores",
    "scoring": "Score",
    "sharding": "batch_sharding make_mesh param_shardings",
    "tracing.analysis": "logit_lens patching_sweep",
    "tracing.trace": "Trace",
}
__all__ = [
    "ATTENTION",
    "FEED_FORWARD",
    "Cache",
    "Call",
    "Completion",
    "Config",
    "Edit",
    "Model",
    "Output",
    "Part",
    "RecompileError",
    "Score",
    "Timings",
    "Tokenizer",
    "Trace",
    "UserError",
    "Weight",
    "apply_blocks",
    "attention_weights",
    "batch_sharding",
    "benchmark",
    "block",
    "count_params",
    "cross_entropy",
    "dot_product_attention",
    "embed",
    "feed_forward",
    "forward",
    "from_torch",
    "init_cache",
    "init_params",
    "language_model_loss",
    "layer_params",
    "load",
    "logit_lens",
    "make_mesh",
    "multi_head_attention",
    "muon_axes",
    "no_recompile",
    "param_shardings",
    "patching_sweep",
    "sample",
    "unembed",
    "unstack_params",
    "use_all_cores",
    "weight_decay_mask",
]


def __getattr__(name: str) -> Any:
    if name == "linen":
        return importlib.import_module("transformer.linen")
    for module, names in _MODULES.items():
        if name in names.split():
            globals()[name] = getattr(importlib.import_module(f"transformer.{module}"), name)
            return globals()[name]
    raise AttributeError(f"module 'transformer' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "linen"]
