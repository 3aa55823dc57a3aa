"""The numbers of one forward pass, as the trace's page and terminal view read them."""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jaxtyping import Bool, Float

from transformer.config import Config


@dataclass(frozen=True)
class Attending:
    """How one attention ran."""

    config: Config  # as the formula got it: a part may have changed its scale or its window
    rotated: int = 0  # the dimensions of a head that RoPE turned
    borrowed: str | None = None  # the name under which an earlier layer published its keys and values


@jax.tree_util.register_static
@dataclass(frozen=True)
class Layer:
    """What one layer did, besides its numbers."""

    config: Config
    attended: tuple[Attending, ...]
    cross: Attending | None
    published: tuple[str, ...]


@dataclass(frozen=True, repr=False, eq=False)
class Recording:
    """Its arrays have no batch axis. Of a layer that attends more than once, it holds the last attention."""

    text: str
    pieces: list[str]
    ids: list[int]
    config: Config
    token_rows: Float[np.ndarray, "T D"]
    position_rows: Float[np.ndarray, "T D"] | None  # None if positions are not added to the rows
    activations: dict[str, Any]  # by site, then by layer: an array, or where layers differ a list, with None for gaps
    visible: Bool[np.ndarray, "T T"]  # the keys that a query may see in any layer
    predictions: list[list[list[tuple[str, float]]]]  # [layer][token]: the logit lens's top pieces
    compared: str | None
    similarity: dict[str, list[float]]  # for each shared word: the cosine at the input, and after each layer
    last_token: int  # the last one that is not special; in a reply, the start of its last word
    visible_by_layer: Bool[np.ndarray, "L T T"]  # all false in a layer without attention
    layers: list[Layer]
    source: "Recording | None" = None  # in an encoder-decoder model this one is the decoder's, and that the encoder's
    type_rows: Float[np.ndarray, "T D"] | None = None
    is_cut: bool = False  # the text is the model's own reply, which was stopped before its end


def sites_of(recording: Recording, layer: int) -> dict[str, np.ndarray]:
    """The arrays that one layer has."""
    sites = {site: x[layer] for site, x in recording.activations.items() if site != "embed"}
    return {site: x for site, x in sites.items() if x is not None}
