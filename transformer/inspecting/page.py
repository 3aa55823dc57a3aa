"""A trace as one HTML page. The page only shows numbers; it computes none of the model's."""

import base64

import jinja2
import numpy as np

from transformer.errors import UserError
from transformer.inspecting.recording import Recording, input_steps, part_notice, updates
from transformer.inspecting.text import piece_label, printable

DIMENSIONS = 6  # of each vector, on the page
MAX_PAIRS = 2**23  # layers x heads x visible (query, key) pairs: about 70 MB


def _packed(x: np.ndarray, dtype: str = "<f4") -> dict[str, object]:
    return {"shape": x.shape, "type": dtype, "data": base64.b64encode(x.astype(dtype).tobytes()).decode()}


def _packed_weights(weights: np.ndarray) -> dict[str, object]:
    return _packed(np.round(weights * 65535), "<u2")


def _arrays(trace: Recording) -> dict[str, dict[str, object]]:
    sites = trace.activations
    vectors = {name: sites[name] for name in ("q", "k", "v", "head_out")}
    vectors["inputs"] = np.stack(list(input_steps(trace).values()))
    arrays = {name: _packed(x[..., :DIMENSIONS]) for name, x in vectors.items()}
    arrays |= {name: _packed(np.linalg.norm(sites[name], axis=-1)) for name in updates(trace)}
    if trace.source is not None:
        arrays["cross_scores"] = _packed(sites["cross_attn_scores"])
        arrays["cross_weights"] = _packed_weights(sites["cross_attn_weights"])

    # Only pairs that some layer sees are stored. `slots` says where each is, or -1, for each kind of layer.
    stored = trace.visible
    places = stored.cumsum().reshape(stored.shape) - 1
    masks, kinds = np.unique(trace.visible_by_layer, axis=0, return_inverse=True)
    arrays["slots"] = _packed(np.where(masks, places, -1), "<i4")
    arrays["kinds"] = _packed(kinds.reshape(-1), "<i4")
    scores, raw = sites["attn_scores"][:, :, stored], sites["raw_scores"][:, :, stored]
    arrays["scores"] = _packed(scores)
    arrays["weights"] = _packed_weights(sites["attn_weights"][:, :, stored])
    is_modified = not np.allclose(raw / np.sqrt(sites["q"].shape[-1]), scores, rtol=1e-4, atol=1e-4)
    if is_modified:  # otherwise the page gets them from the scores
        arrays["raw"] = _packed(raw)
    return arrays


def _labelled(top: list[tuple[str, float]]) -> list[tuple[str, float]]:
    return [(piece_label(piece), round(chance, 4)) for piece, chance in top]


def render(trace: Recording, layer: int, head: int, token: int) -> str:
    depth, _, heads, head_size = trace.activations["q"].shape
    source_pieces = [] if trace.source is None else trace.source.pieces
    pairs = depth * heads * (int(trace.visible.sum()) + len(trace.ids) * len(source_pieces))
    if pairs > MAX_PAIRS:
        raise UserError(f"A page holds up to {MAX_PAIRS:,} attention weights, and this text has {pairs:,}. Shorten it.")
    data = {
        "pieces": [piece_label(piece) for piece in trace.pieces],
        "sourcePieces": [piece_label(piece) for piece in source_pieces],
        "updates": list(updates(trace).items()),
        "inputSteps": list(input_steps(trace)),
        "ids": trace.ids,
        "width": trace.config.d_model,
        "headSize": head_size,
        "valueSize": trace.activations["v"].shape[-1],
        "arrays": _arrays(trace),
        "lens": [[_labelled(top) for top in row] for row in trace.predictions],
        "similarity": list(trace.similarity.items()),
        "view": {"layer": layer, "head": head, "token": token},
    }
    templates = jinja2.Environment(loader=jinja2.PackageLoader("transformer.inspecting", "assets"), autoescape=True)
    return templates.get_template("page.html").render(
        text=printable(trace.text),
        source=None if trace.source is None else printable(trace.source.text),
        compared=printable(trace.compared or ""),
        config=trace.config,
        heads=heads,
        notice=part_notice(trace),
        data=data,
    )
