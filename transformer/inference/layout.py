"""Weights laid out for decoding one token at a time."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array

from transformer.config import Config
from transformer.parts import Params
from transformer.trees import flatten, unflatten


def decoding_params(params: Params, config: Config, mesh: Mesh | None) -> Params:
    """Per-layer weights, since slicing stacked ones would copy them for each token."""
    stacked = flatten(params["blocks"])
    on_host = mesh is None and jax.default_backend() == "cpu"
    own = (("attn/",) if config.attention_part else ()) + (("mlp/",) if config.feed_forward_part else ())
    layers: list[dict[str, Array]] = [{} for _ in range(config.num_layers)]
    for path, weight in stacked.items():
        turn = on_host and path.endswith("/kernel") and not path.startswith(own)
        # NumPy does this without compiling. A CPU reads [out, in] fastest: see `linear`.
        for layer, x in zip(layers, np.asarray(weight) if on_host else jnp.unstack(weight), strict=True):
            if turn:
                layer[path + "_t"] = jax.device_put(np.ascontiguousarray(x.T))
            else:
                layer[path] = jax.device_put(x)
    ready = {**params, "blocks": [unflatten(layer) for layer in layers]}
    if on_host and config.dtype == "float32":
        table = params["embed" if config.tie_embeddings else "head"]["tokens"]
        even = np.pad(table, ((0, -len(table) % 8), (0, 0))) if len(table) % 8 else table
        ready["decoding_head"] = {"kernel_t": jax.device_put(even)}
    return ready
