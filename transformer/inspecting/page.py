"""A trace as one HTML page. The page only shows numbers; it computes none of the model's."""

import base64
from typing import TYPE_CHECKING

import jinja2
import numpy as np

from transformer.errors import UserError
from transformer.inspecting.text import piece_label, printable

if TYPE_CHECKING:
    from transformer.inspecting.trace import Trace

DIMENSIONS = 6  # of each vector, on the page
MAX_PAIRS = 2**23  # layers x heads x visible (query, key) pairs: about 70 MB


def _packed(x: np.ndarray, dtype: str = "<f4") -> dict[str, object]:
    return {"shape": x.shape, "type": dtype, "data": base64.b64encode(x.astype(dtype).tobytes()).decode()}


def render(trace: "Trace", layer: int, head: int, token: int) -> str:
    sites, config, visible = trace.activations, trace.config, trace.visible
    if (pairs := sites["attn_weights"][..., 0, 0].size * int(visible.sum())) > MAX_PAIRS:
        raise UserError(f"A page holds up to {MAX_PAIRS:,} attention weights, and this text has {pairs:,}. Shorten it.")
    vectors = {name: sites[name] for name in ("embed", "q", "k", "v", "head_out")}
    vectors |= {"rows": trace.token_rows} | ({} if trace.position_rows is None else {"added": trace.position_rows})
    arrays = {name: _packed(x[..., :DIMENSIONS]) for name, x in vectors.items()}
    arrays |= {name: _packed(np.linalg.norm(sites[name], axis=-1)) for name in ("attn_out", "mlp_out", "resid")}
    # Only visible pairs are stored. `slots` says where each is, or -1.
    arrays["slots"] = _packed(np.where(visible, visible.cumsum().reshape(visible.shape) - 1, -1), "<i4")
    arrays["scores"] = _packed(sites["attn_scores"][:, :, visible])
    arrays["weights"] = _packed(np.round(sites["attn_weights"][:, :, visible] * 65535), "<u2")
    if config.score_mod is not None:  # otherwise they are the scores, unscaled
        arrays["raw"] = _packed(sites["raw_scores"][:, :, visible])
    data = {
        "pieces": [piece_label(piece) for piece in trace.pieces],
        "ids": trace.ids,
        "width": config.d_model,
        "headSize": sites["q"].shape[-1],
        "arrays": arrays,
        "lens": [
            [[(piece_label(p), round(chance, 4)) for p, chance in top] for top in row] for row in trace.predictions
        ],
        "similarity": list(trace.similarity.items()),
        "view": {"layer": layer, "head": head, "token": token},
    }
    templates = jinja2.Environment(loader=jinja2.PackageLoader("transformer.inspecting", "assets"), autoescape=True)
    return templates.get_template("page.html").render(
        text=printable(trace.text), compared=printable(trace.compared or ""), config=config, data=data
    )
