"""A trace as one HTML page. The page only shows numbers; it computes none of the model's."""

import base64
from typing import Any

import jinja2
import numpy as np

from transformer.errors import UserError
from transformer.inspecting.recording import Recording
from transformer.inspecting.steps import (
    LayerSteps,
    Mixer,
    Scores,
    Vectors,
    decimals,
    input_steps,
    layer_steps,
    norms_by_layer,
)
from transformer.inspecting.text import piece_label, printable
from transformer.inspecting.wording import cut_note
from transformer.plurals import counted

DIMENSIONS = 6  # of each vector, on the page
MAX_PAIRS = 2**23  # layers x heads x visible (query, key) pairs: about 70 MB


class Packer:
    """Turns steps into JSON values, in which an array is its place in `arrays`. Equal arrays are stored once."""

    def __init__(self) -> None:
        self.arrays: dict[tuple[tuple[int, ...], str, str], int] = {}  # shape, type and base64, to their place

    def array(self, x: np.ndarray, dtype: str = "<f4") -> int:
        packed = x.shape, dtype, base64.b64encode(x.astype(dtype).tobytes()).decode()
        return self.arrays.setdefault(packed, len(self.arrays))

    def vectors(self, vectors: Vectors) -> list[dict[str, Any]]:
        digits = decimals(vectors)
        return [
            {"title": title, "size": x.shape[-1], "digits": digits, "array": self.array(x[..., :DIMENSIONS])}
            for title, x in vectors.items()
        ]

    def scores(self, scores: Scores) -> dict[str, Any]:
        """Only visible pairs are stored. `slots` says where each is, or -1."""
        visible = scores.visible
        terms = {title: x[:, visible] for title, x in scores.terms.items()}
        products, *_, final = terms.values()
        is_only_scaled = np.allclose(products * scores.scale, final, rtol=1e-4, atol=1e-4)
        packed = []
        for title, x in terms.items():
            array, factor = (final, 1 / scores.scale) if x is products and is_only_scaled else (x, 1)
            packed.append({"title": title, "array": self.array(array), "factor": factor})
        sinks = None
        if scores.sinks is not None:
            sinks = {"scores": self.array(scores.sinks), "weights": self.array(scores.sink_weights)}
        weights = scores.weights[:, visible]
        are_shares = ((weights >= 0) & (weights <= 1)).all()  # a part with its own formula may give others
        return {
            "slots": self.array(np.where(visible, visible.cumsum().reshape(visible.shape) - 1, -1), "<i4"),
            "terms": packed,
            "weights": self.array(np.round(weights * 65535), "<u2") if are_shares else self.array(weights),
            "unit": 1 / 65535 if are_shares else 1,
            "sinks": sinks,
        }

    def mixer(self, mixer: Mixer) -> dict[str, Any]:
        vectors = {name: self.vectors(getattr(mixer, name)) for name in ("inputs", "columns", "outputs")}
        return vars(mixer) | vectors | {"heads": mixer.heads, "scores": mixer.scores and self.scores(mixer.scores)}

    def layer(self, steps: LayerSteps) -> dict[str, Any]:
        routing = None
        if steps.feed_forward.routing is not None:
            routing = {name: self.array(x) for name, x in vars(steps.feed_forward.routing).items() if x is not None}
        return {
            "heads": steps.heads,
            "mixer": self.mixer(steps.mixer),
            "cross": steps.cross and self.mixer(steps.cross),
            "feedForward": vars(steps.feed_forward) | {"routing": routing},
            "stream": self.vectors(steps.stream),
            "streamNotes": steps.stream_notes,
        }


def _labelled(top: list[tuple[str, float]]) -> list[tuple[str, float]]:
    return [(piece_label(piece), round(chance, 4)) for piece, chance in top]


def _require_few_pairs(layers: list[LayerSteps]) -> None:
    scores = [mixer.scores for steps in layers for mixer in (steps.mixer, steps.cross) if mixer and mixer.scores]
    pairs = sum(len(each.weights) * int(each.visible.sum()) for each in scores)
    if pairs > MAX_PAIRS:
        raise UserError(f"A page holds up to {MAX_PAIRS:,} attention weights, and this text has {pairs:,}. Shorten it.")


def _summary(trace: Recording, layers: list[LayerSteps]) -> str:
    kind = "a decoder" if trace.config.causal else "an encoder"
    summary = f"{counted(len(trace.ids), '{} tokens')} through {kind} of {counted(len(layers), '{} layers')}"
    heads = {steps.mixer.heads for steps in layers}
    if without := sum(steps.mixer.scores is None for steps in layers):
        summary += f" ({without} without attention)"
    elif len(heads) == 1:
        summary += f", {counted(heads.pop(), '{} heads')}"
    return f"{summary} and width {trace.config.d_model}"


def render(trace: Recording, layer: int, head: int, token: int, is_held: bool) -> str:
    layers, packer = [layer_steps(trace, index) for index in range(len(trace.layers))], Packer()
    _require_few_pairs(layers)
    data = {
        "pieces": [piece_label(piece) for piece in trace.pieces],
        "sourcePieces": [] if trace.source is None else [piece_label(piece) for piece in trace.source.pieces],
        "ids": trace.ids,
        "embedding": packer.vectors(input_steps(trace)),
        "layers": [packer.layer(steps) for steps in layers],
        "norms": [{"title": title, "array": packer.array(x)} for title, x in norms_by_layer(trace).items()],
        "arrays": list(packer.arrays),
        "lens": [[_labelled(top) for top in row] for row in trace.predictions],
        "similarity": list(trace.similarity.items()),
        "view": {"layer": layer, "head": head, "token": token},
        "isHeld": is_held,
    }
    templates = jinja2.Environment(loader=jinja2.PackageLoader("transformer.inspecting", "assets"), autoescape=True)
    return templates.get_template("page.html").render(
        text=printable(trace.text),
        source=None if trace.source is None else printable(trace.source.text),
        compared=printable(trace.compared or ""),
        config=trace.config,
        summary=_summary(trace, layers),
        cut=cut_note(trace),
        data=data,
    )
