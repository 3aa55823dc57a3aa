"""Weights from torch.nn's Transformer modules. torch is imported only when this is called."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from transformer.config import Config
from transformer.errors import UserError
from transformer.parts import Params
from transformer.plan import encoder_of
from transformer.trees import flatten, unflatten
from transformer.weights.checks import check_params
from transformer.weights.spec import model_spec

MODULES = {
    "attn/out": "self_attn.out_proj",
    "mlp/up": "linear1",
    "mlp/down": "linear2",
    "attn_norm": "norm1",
    "mlp_norm": "norm2",
}
DECODER_MODULES = MODULES | {"cross/out": "multihead_attn.out_proj", "cross_norm": "norm2", "mlp_norm": "norm3"}
ATTENTIONS = {"attn": "self_attn", "cross": "multihead_attn"}


def from_torch(encoder: Any, *, causal: bool = False) -> tuple[Params, Config]:
    """Convert a torch.nn.TransformerEncoder, TransformerDecoder or Transformer. For Hugging Face models, use `load`.

    Args:
        encoder: The PyTorch module.
        causal: Whether you call it with a causal mask, which PyTorch does not store in the module. For a whole
            Transformer this is `tgt_mask`, and its encoder is never causal.

    Returns:
        The weights and the `Config` that compute the same function. Their inputs are [batch, length, d_model].

    Example:
        >>> import numpy as np, torch, transformer as tj
        >>> layer = torch.nn.TransformerEncoderLayer(32, 4, batch_first=True)
        >>> params, config = tj.from_torch(torch.nn.TransformerEncoder(layer, num_layers=2))
        >>> tj.forward(params, None, config, embeddings=np.ones((1, 5, 32), np.float32)).hidden.shape
        (1, 5, 32)
    """
    import torch

    module = encoder
    if isinstance(module, torch.nn.Transformer):
        flat, config = _whole(module, causal)
    elif isinstance(module, torch.nn.TransformerEncoder | torch.nn.TransformerDecoder):
        flat, config = _stack(module, causal)
    else:
        raise UserError(
            "from_torch takes a torch.nn.TransformerEncoder, TransformerDecoder or Transformer, "
            f"got a {type(module).__name__}."
        )
    flat = _zero_biases(config) | flat
    params = unflatten({path: jnp.array(x, jnp.float32) for path, x in flat.items()})
    check_params(params, model_spec(config))
    return params, config


def _whole(module: Any, causal: bool) -> tuple[dict[str, np.ndarray], Config]:
    import torch

    sides = ((module.encoder, torch.nn.TransformerEncoder), (module.decoder, torch.nn.TransformerDecoder))
    for side, kind in sides:
        if type(side).forward is not kind.forward:
            raise UserError(f"from_torch needs PyTorch's own {kind.__name__} here, got a {type(side).__name__}.")
    encoder_weights, encoder = _stack(module.encoder, False)
    decoder_weights, decoder = _stack(module.decoder, causal)
    config = decoder.replace(encoder_layers=encoder.num_layers, cross_attention=False)

    implied, actual = vars(encoder_of(config)), vars(encoder.replace(head="none"))
    if differing := [name for name in actual if actual[name] != implied[name]]:
        raise UserError(f"The encoder and the decoder differ in {', '.join(differing)}, and a Config holds one value.")
    return decoder_weights | {f"encoder/{path}": x for path, x in encoder_weights.items()}, config


def _stack(stack: Any, causal: bool) -> tuple[dict[str, np.ndarray], Config]:
    import torch

    is_decoder = isinstance(stack, torch.nn.TransformerDecoder)
    config, *others = (_config(layer, stack, is_decoder, causal) for layer in stack.layers)
    if any(other != config for other in others):
        raise UserError("The layers differ in their settings, and a Config describes only one kind.")
    layers = [_layer(layer, DECODER_MODULES if is_decoder else MODULES) for layer in stack.layers]
    flat = {f"blocks/{path}": np.stack([layer[path] for layer in layers]) for path in layers[0]}
    if (final := stack.norm) is not None:
        if not isinstance(final, torch.nn.LayerNorm) or final.eps != config.norm_eps:
            raise UserError(f"The final norm must be a LayerNorm with the layers' eps, {config.norm_eps}.")
        flat["final_norm/scale"] = np.ones(config.d_model) if final.weight is None else _numpy(final.weight)
        if final.bias is not None:
            flat["final_norm/bias"] = _numpy(final.bias)
            config = config.replace(bias=True)
    return flat, config


def _zero_biases(config: Config) -> dict[str, np.ndarray]:
    """A Config has one switch for the biases of layers and of final norms, and a module may have only some."""
    spec = flatten(model_spec(config))
    return {path: np.zeros(weight.shape) for path, weight in spec.items() if path.endswith("/bias")}


def _numpy(tensor: Any) -> np.ndarray:
    return tensor.detach().cpu().float().numpy()


def _layer(layer: Any, modules: dict[str, str]) -> dict[str, np.ndarray]:
    state = {name: _numpy(tensor) for name, tensor in layer.state_dict().items()}
    flat: dict[str, np.ndarray] = {}
    for kind, ours in (("weight", "kernel"), ("bias", "bias")):
        for path, module in ATTENTIONS.items():
            if (fused := state.pop(f"{module}.in_proj_{kind}", None)) is not None:
                flat |= {f"{path}/{name}/{ours}": x.T for name, x in zip("qkv", np.split(fused, 3), strict=True)}
        for path, module in modules.items():
            if (x := state.pop(f"{module}.{kind}", None)) is not None:
                is_scale = kind == "weight" and "norm" in path
                flat[f"{path}/scale" if is_scale else f"{path}/{ours}"] = x.T
    if state:
        raise UserError(f"The layers have weights that we have no place for: {', '.join(state)}.")
    return flat


def _check_standard(layer: Any, is_decoder: bool) -> None:
    import torch

    kind = torch.nn.TransformerDecoderLayer if is_decoder else torch.nn.TransformerEncoderLayer
    refusal = UserError(f"from_torch takes only PyTorch's own {kind.__name__}, unchanged.")
    if type(layer).forward is not kind.forward:
        raise refusal
    attentions = [layer.self_attn, layer.multihead_attn] if is_decoder else [layer.self_attn]
    norms = [layer.norm1, layer.norm2, layer.norm3] if is_decoder else [layer.norm1, layer.norm2]
    if any(part.add_zero_attn or part.num_heads != layer.self_attn.num_heads for part in attentions):
        raise refusal
    if not all(isinstance(norm, torch.nn.LayerNorm) and norm.eps == layer.norm1.eps for norm in norms):
        raise refusal


def _config(layer: Any, stack: Any, is_decoder: bool, causal: bool) -> Config:
    import torch
    from torch.nn import functional

    _check_standard(layer, is_decoder)
    known = {
        functional.relu: "relu", torch.relu: "relu", torch.nn.ReLU: "relu",
        functional.gelu: "gelu", torch.nn.GELU: "gelu", functional.silu: "silu", torch.nn.SiLU: "silu",
    }  # fmt: skip
    activation: Any = known.get(layer.activation) or known.get(type(layer.activation))
    if activation is None:
        raise UserError(f"The activation {layer.activation!r} is not supported. Use ReLU, GELU or SiLU.")
    return Config(
        d_model=layer.self_attn.embed_dim,
        num_layers=len(stack.layers),
        cross_attention=is_decoder,
        num_heads=layer.self_attn.num_heads,
        d_ff=layer.linear1.out_features,
        causal=causal,
        norm_position="pre" if layer.norm_first else "post",
        norm_eps=layer.norm1.eps,
        final_norm=stack.norm is not None,
        activation="gelu_tanh" if getattr(layer.activation, "approximate", None) == "tanh" else activation,
        bias=layer.linear1.bias is not None,
        positions="none",
        dropout=layer.dropout1.p,
        attention_dropout=None if layer.self_attn.dropout == layer.dropout1.p else layer.self_attn.dropout,
        mlp_dropout=None if layer.dropout.p == layer.dropout1.p else layer.dropout.p,
    )
