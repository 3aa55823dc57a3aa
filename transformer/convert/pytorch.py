"""Weights from a torch.nn.TransformerEncoder. torch is imported only when this is called."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from transformer.config import Config
from transformer.errors import UserError
from transformer.parts import Params
from transformer.trees import unflatten
from transformer.weights.checks import check_params
from transformer.weights.spec import stack_spec

MODULES = {
    "attn/out": "self_attn.out_proj",
    "mlp/up": "linear1",
    "mlp/down": "linear2",
    "attn_norm": "norm1",
    "mlp_norm": "norm2",
}


def from_torch(encoder: Any, *, causal: bool = False) -> tuple[Params, Config]:
    """The weights and Config with which `apply_blocks` computes what `encoder` does, batch first."""
    import torch

    if not isinstance(encoder, torch.nn.TransformerEncoder):
        raise UserError(f"from_torch takes a torch.nn.TransformerEncoder, got a {type(encoder).__name__}.")
    config, *others = (_config(layer, encoder, causal) for layer in encoder.layers)
    if any(other != config for other in others):
        raise UserError("The encoder's layers differ in their settings, and a Config describes only one kind.")
    layers = [_layer(layer) for layer in encoder.layers]
    flat = {f"blocks/{path}": np.stack([layer[path] for layer in layers]) for path in layers[0]}
    if (final := encoder.norm) is not None:
        if not isinstance(final, torch.nn.LayerNorm) or final.eps != config.norm_eps:
            raise UserError(f"The final norm must be a LayerNorm with the layers' eps, {config.norm_eps}.")
        flat["final_norm/scale"] = np.ones(config.d_model) if final.weight is None else _numpy(final.weight)
        if final.bias is not None or config.bias:
            flat["final_norm/bias"] = np.zeros(config.d_model) if final.bias is None else _numpy(final.bias)
    params = unflatten({path: jnp.array(x, jnp.float32) for path, x in flat.items()})
    check_params(params, stack_spec(config))
    return params, config


def _numpy(tensor: Any) -> np.ndarray:
    return tensor.detach().cpu().float().numpy()


def _layer(layer: Any) -> dict[str, np.ndarray]:
    state = {name: _numpy(tensor) for name, tensor in layer.state_dict().items()}
    flat: dict[str, np.ndarray] = {}
    for kind, ours in (("weight", "kernel"), ("bias", "bias")):
        if (fused := state.pop(f"self_attn.in_proj_{kind}", None)) is not None:
            flat |= {f"attn/{name}/{ours}": x.T for name, x in zip("qkv", np.split(fused, 3), strict=True)}
        for path, module in MODULES.items():
            if (x := state.pop(f"{module}.{kind}", None)) is not None:
                is_scale = kind == "weight" and "norm" in path
                flat[f"{path}/scale" if is_scale else f"{path}/{ours}"] = x.T
    if state:
        raise UserError(f"The encoder's layers have weights that we have no place for: {', '.join(state)}.")
    return flat


def _config(layer: Any, encoder: Any, causal: bool) -> Config:
    import torch
    from torch.nn import functional

    standard = type(layer).forward is torch.nn.TransformerEncoderLayer.forward and not layer.self_attn.add_zero_attn
    if not standard or not all(isinstance(n, torch.nn.LayerNorm) for n in (layer.norm1, layer.norm2)):
        raise UserError("from_torch takes only PyTorch's own TransformerEncoderLayer, unchanged.")
    known = {
        functional.relu: "relu", torch.relu: "relu", torch.nn.ReLU: "relu",
        functional.gelu: "gelu", torch.nn.GELU: "gelu", functional.silu: "silu", torch.nn.SiLU: "silu",
    }  # fmt: skip
    activation: Any = known.get(layer.activation) or known.get(type(layer.activation))
    if activation is None:
        raise UserError(f"The activation {layer.activation!r} is not supported. Use ReLU, GELU or SiLU.")
    return Config(
        d_model=layer.self_attn.embed_dim,
        num_layers=len(encoder.layers),
        num_heads=layer.self_attn.num_heads,
        d_ff=layer.linear1.out_features,
        causal=causal,
        norm_position="pre" if layer.norm_first else "post",
        norm_eps=layer.norm1.eps,
        final_norm=encoder.norm is not None,
        activation="gelu_tanh" if getattr(layer.activation, "approximate", None) == "tanh" else activation,
        bias=layer.linear1.bias is not None,
        positions="none",
        dropout=layer.dropout1.p,
        attention_dropout=None if layer.self_attn.dropout == layer.dropout1.p else layer.self_attn.dropout,
        mlp_dropout=None if layer.dropout.p == layer.dropout1.p else layer.dropout.p,
    )
