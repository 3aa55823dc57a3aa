"""The numbers of one forward pass, as the trace's page and terminal view read them."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float

from transformer.config import Config


@dataclass(frozen=True, repr=False, eq=False)
class Recording:
    """Its arrays have no batch axis. Of a layer that attends more than once, it holds the last attention."""

    text: str
    pieces: list[str]
    ids: list[int]
    config: Config
    token_rows: Float[np.ndarray, "T D"]
    position_rows: Float[np.ndarray, "T D"] | None  # None if positions are not added to the rows
    activations: dict[str, np.ndarray]  # by site, and "raw_scores": q k^T before scaling
    visible: Bool[np.ndarray, "T T"]  # the keys that a query may see in any layer
    predictions: list[list[list[tuple[str, float]]]]  # [layer][token]: the logit lens's top pieces
    compared: str | None
    similarity: dict[str, list[float]]  # for each shared word: the cosine at the input, and after each layer
    last_token: int  # the last one that is not special
    visible_by_layer: Bool[np.ndarray, "L T T"]
    source: "Recording | None" = None  # in an encoder-decoder model this one is the decoder's, and that the encoder's
    type_rows: Float[np.ndarray, "T D"] | None = None


def input_steps(recording: Recording) -> dict[str, Float[np.ndarray, "T D"]]:
    """From the table's row to the first layer's input, by title. A title's sign says what it does to those above."""
    config, steps = recording.config, {"embedding row": recording.token_rows}
    total = recording.token_rows * np.float32(config.embed_scale)
    if config.embed_scale != 1:
        steps[f"scaled by {config.embed_scale:.3g}"] = total
    for title, rows in (("+ position", recording.position_rows), ("+ token type", recording.type_rows)):
        if rows is not None:
            steps[title], total = rows, total + rows
    if config.embed_norm:
        return steps | {"= sum": total, "normalised: input to layer 0": recording.activations["embed"]}
    return steps | {"= input to layer 0": recording.activations["embed"]}


def updates(recording: Recording) -> dict[str, str]:
    """The sites that a layer adds to the stream, and then the stream, with their titles."""
    titles = {"attn_out": "attention", "cross_out": "cross-attention", "mlp_out": "feed-forward", "resid": "stream"}
    return {site: title for site, title in titles.items() if site in recording.activations}


def part_notice(recording: Recording) -> str | None:
    """What a reader must know when the attention is a user's."""
    part = recording.config.attention_part
    if part is None:
        return None
    if isinstance(part, tuple):
        return "Attention is a part that differs by layer. If one attends more than once, the last time is shown."
    return f"Attention is the part {part.name!r}. If it attends more than once in a layer, the last time is shown."
