"""Which weights an optimiser should treat as matrices."""

import jax

from transformer.config import Config
from transformer.parts import Params, Spec, Weight
from transformer.weights.spec import is_stacked, is_table, model_spec


def _is_matrix(weight: Weight) -> bool:
    stacked = is_stacked(weight)
    by_expert = "experts" in (weight.axes or ())[stacked : stacked + 1]  # so the experts' biases are no matrix
    return len(weight.shape) - stacked - by_expert >= 2


def decay_mask_of(spec: Spec) -> Params:
    return jax.tree.map(_is_matrix, spec)


def muon_axes_of(spec: Spec) -> Params:
    from optax.contrib import MuonDimensionNumbers

    def axes(weight: Weight) -> MuonDimensionNumbers | None:
        rank = len(weight.shape)
        is_block_matrix = is_stacked(weight) and _is_matrix(weight) and not is_table(weight)
        return MuonDimensionNumbers(rank - 2, rank - 1) if is_block_matrix else None

    return jax.tree.map(axes, spec)


def weight_decay_mask(config: Config) -> Params:
    """True for matrices and embedding tables; false for biases and norm scales, stacked or not."""
    return decay_mask_of(model_spec(config))


def muon_axes(config: Config) -> Params:
    """Optax's `muon_weight_dimension_numbers`: each block matrix on its own, and None (AdamW) elsewhere."""
    return muon_axes_of(model_spec(config))
