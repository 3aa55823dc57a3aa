"""Which weights an optimiser should treat as matrices."""

from typing import Any

import jax

from transformer.config import Config
from transformer.parts import Params, Spec, Weight
from transformer.weights.spec import is_matrix, is_stacked, is_table, model_spec


def decay_mask_of(spec: Spec) -> Params:
    return jax.tree.map(is_matrix, spec)


def muon_axes_of(spec: Spec) -> Params:
    from optax.contrib import MuonDimensionNumbers

    def axes(path: tuple[Any, ...], weight: Weight) -> MuonDimensionNumbers | None:
        rank = len(weight.shape)
        is_convolution = jax.tree_util.DictKey("conv") in path  # its taps treat each column by itself
        is_block_matrix = is_stacked(weight) and is_matrix(weight) and not is_table(weight) and not is_convolution
        return MuonDimensionNumbers(rank - 2, rank - 1) if is_block_matrix else None

    return jax.tree.map_with_path(axes, spec)


def weight_decay_mask(config: Config) -> Params:
    """Return Optax's weight decay `mask` for a Config's weights.

    It is true for matrices and embedding tables, and false for biases and norm scales. A test of `ndim` would not do,
    because the layer axis makes a stacked bias look like a matrix.

    Example:
        >>> import optax, transformer as tj
        >>> optimizer = optax.adamw(1e-3, weight_decay=0.1, mask=tj.weight_decay_mask(tj.Config(vocab_size=100)))
    """
    return decay_mask_of(model_spec(config))


def muon_axes(config: Config) -> Params:
    """Return Optax's `muon_weight_dimension_numbers` for a Config's weights.

    Muon then orthogonalises each matrix of each block by itself. All other weights get None, and so train with AdamW.

    Example:
        >>> import optax, transformer as tj
        >>> optimizer = optax.contrib.muon(1e-2, muon_weight_dimension_numbers=tj.muon_axes(tj.Config(vocab_size=100)))
    """
    return muon_axes_of(model_spec(config))
