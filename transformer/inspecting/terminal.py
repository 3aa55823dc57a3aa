"""A trace as plain text."""

from collections.abc import Iterable, Sequence

import numpy as np
from rich.cells import cell_len

from transformer.inspecting.recording import Recording, input_steps, part_notice, updates
from transformer.inspecting.text import piece_label, printable

DIMENSIONS, KEYS, TOKENS = 3, 8, 16  # how many are shown


def _vector(x: np.ndarray) -> str:
    shown = " ".join(f"{value:6.2f}" for value in x[:DIMENSIONS])
    return f"[{shown} …]" if len(x) > DIMENSIONS else f"[{shown}]"


def _bar(weight: float) -> str:
    return f"{weight:.3f} {'█' * round(10 * weight)}"


def _other_keys(count: int, shown_weights: np.ndarray) -> list[str]:
    return [f"  and {count} more keys, with weight {max(0, 1 - shown_weights.sum()):.3f} in all"] if count else []


def _table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> list[str]:
    cells = [list(header), *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    lines = []
    for row in cells:
        padded = [cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)]
        lines.append("  " + "  ".join(padded).rstrip())
    return lines


def _embeddings(trace: Recording, token: int, labels: list[str]) -> list[str]:
    first = max(0, min(token - TOKENS // 2, len(labels) - TOKENS))
    shown = range(first, min(first + TOKENS, len(labels)))
    present = input_steps(trace)
    rows = ([t, labels[t], trace.ids[t], *(_vector(x[t]) for x in present.values())] for t in shown)
    title = f"Tokens ({len(shown)} of {len(labels)})" if len(shown) < len(labels) else "Tokens"
    if len(present) <= 3:
        return [title, *_table(["#", "piece", "id", *present], rows)]
    # So many columns would not fit a terminal, so only the chosen token's steps are shown.
    ids = _table(["#", "piece", "id"], ([t, labels[t], trace.ids[t]] for t in shown))
    steps = _table([f"token {token} {labels[token]}", ""], ([name, _vector(x[token])] for name, x in present.items()))
    return [title, *ids, "", *steps]


def _attention(trace: Recording, layer: int, head: int, token: int, labels: list[str]) -> list[str]:
    at = {site: x[layer] for site, x in trace.activations.items() if site != "embed"}
    group = head * at["k"].shape[1] // at["q"].shape[1]
    raw, scaled, weights = (at[site][head, token] for site in ("raw_scores", "attn_scores", "attn_weights"))
    seen = np.flatnonzero(trace.visible_by_layer[layer, token])
    heaviest_first = seen[np.argsort(-weights[seen], kind="stable")]
    shown = np.sort(heaviest_first[:KEYS])
    rows = (
        [
            s,
            labels[s],
            _vector(at["k"][s, group]),
            f"{raw[s]:8.3f}",
            f"{scaled[s]:7.3f}",
            _bar(weights[s]),
            _vector(at["v"][s, group]),
        ]
        for s in shown
    )
    return [
        f"Layer {layer}, head {head}, token {token} {labels[token]}",
        f"  query        {_vector(at['q'][token, head])}",
        *_table(["#", "piece", "key", "     q·k", "  score", "weight", "value"], rows),
        *_other_keys(len(seen) - len(shown), weights[shown]),
        f"  mixed value  {_vector(at['head_out'][token, head])}",
    ]


def _cross_attention(trace: Recording, source: Recording, layer: int, head: int, token: int) -> list[str]:
    scores, weights = (trace.activations[f"cross_attn_{name}"][layer, head, token] for name in ("scores", "weights"))
    shown = np.sort(np.argsort(-weights, kind="stable")[:KEYS])
    rows = ([s, piece_label(source.pieces[s]), f"{scores[s]:7.3f}", _bar(weights[s])] for s in shown)
    return [
        f"Cross-attention of that head to the source: {printable(source.text)}",
        f"  query        {_vector(trace.activations['cross_q'][layer, token, head])}",
        *_table(["#", "piece", "  score", "weight"], rows),
        *_other_keys(len(weights) - len(shown), weights[shown]),
        f"  mixed value  {_vector(trace.activations['cross_head_out'][layer, token, head])}",
    ]


def _layers(trace: Recording, token: int, labels: list[str]) -> list[str]:
    titles = updates(trace)
    sizes = [np.linalg.norm(trace.activations[site][:, token], axis=-1) for site in titles]
    rows = [[str(layer), *(f"{size[layer]:8.2f}" for size in sizes)] for layer in range(trace.config.num_layers)]
    header = ["layer", *(title.rjust(8) for title in titles.values())]
    if trace.predictions:
        header.append("top predictions")
        for row, tops in zip(rows, trace.predictions, strict=True):
            row.append("  ".join(f"{piece_label(piece)} {chance:.0%}" for piece, chance in tops[token][:3]))
    return [
        f"Token {token} {labels[token]} by layer: the length of each update, and of the residual stream",
        *_table(header, rows),
    ]


def _comparison(trace: Recording) -> list[str]:
    stages = ["table", *range((trace.source or trace).config.num_layers)]
    rows = ([stage, *(f"{cosines[i]:.3f}" for cosines in trace.similarity.values())] for i, stage in enumerate(stages))
    return [
        f"Cosine with the same word in: {printable(trace.compared or '')}",
        *_table(["layer", *trace.similarity], rows),
    ]


def render(trace: Recording, layer: int, head: int, token: int) -> str:
    labels = [piece_label(piece) for piece in trace.pieces]
    sections = [
        _embeddings(trace, token, labels),
        _attention(trace, layer, head, token, labels),
        _layers(trace, token, labels),
    ]
    if notice := part_notice(trace):
        sections[1].append(f"  {printable(notice)}")
    if trace.source is not None:
        sections.insert(2, _cross_attention(trace, trace.source, layer, head, token))
    if trace.similarity:
        sections.append(_comparison(trace))
    return "\n\n".join("\n".join(lines) for lines in sections)
