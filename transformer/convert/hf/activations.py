"""The names of activations, theirs and ours."""

from typing import Any

from transformer.config import Config
from transformer.errors import UserError

# Their name: ours. An export writes the first that fits.
ACTIVATIONS = {name: name for name in ("gelu", "relu", "relu2", "silu")} | {
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "swish": "silu",
}


def read_activation(name: Any) -> str:
    if str(name) not in ACTIVATIONS:
        raise UserError(f"The activation {name!r} is not supported. The supported ones are: {', '.join(ACTIVATIONS)}.")
    return ACTIVATIONS[name]


def write_activation(config: Config) -> str:
    return next(theirs for theirs, ours in ACTIVATIONS.items() if ours == config.activation)
