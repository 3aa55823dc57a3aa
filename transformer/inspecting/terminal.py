"""A trace as plain text."""

import textwrap
from collections.abc import Callable, Iterable, Sequence

import numpy as np
from rich.cells import cell_len

from transformer.inspecting.recording import Recording
from transformer.inspecting.steps import (
    FeedForward,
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

DIMENSIONS, KEYS, TOKENS = 3, 8, 16  # how many are shown
WIDTH = 100  # of a paragraph


def _vector(x: np.ndarray, digits: int = 2) -> str:
    if len(x) == 1:
        return f"{x[0]:.3f}"
    shown = " ".join(f"{value:{digits + 4}.{digits}f}" for value in x[:DIMENSIONS])
    return f"[{shown} …]" if len(x) > DIMENSIONS else f"[{shown}]"


def _bar(weight: float) -> str:
    return f"{weight:.3f} {'█' * round(10 * min(weight, 1))}"


def _explained(formula: list[str], notes: list[str]) -> list[str]:
    return [f"  {line}" for line in (*formula, *textwrap.wrap(" ".join(notes), WIDTH, break_on_hyphens=False))]


def _table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> list[str]:
    cells = [list(header), *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    lines = []
    for row in cells:
        padded = [cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)]
        lines.append("  " + "  ".join(padded).rstrip())
    return lines


def _rows(vectors: Vectors) -> list[str]:
    width = max(map(len, vectors), default=0)
    return [f"  {title.ljust(width)}  {_vector(x, decimals(vectors))}" for title, x in vectors.items()]


def _embeddings(trace: Recording, token: int, labels: list[str]) -> list[str]:
    first = max(0, min(token - TOKENS // 2, len(labels) - TOKENS))
    shown = range(first, min(first + TOKENS, len(labels)))
    present = input_steps(trace)
    digits = decimals(present)
    rows = ([t, labels[t], trace.ids[t], *(_vector(x[t], digits) for x in present.values())] for t in shown)
    title = f"Tokens ({len(shown)} of {len(labels)})" if len(shown) < len(labels) else "Tokens"
    if len(present) <= 3:
        return [title, *_table(["#", "token", "id", *present], rows)]
    # So many columns would not fit a terminal, so only the chosen token's steps are shown.
    ids = _table(["#", "token", "id"], ([t, labels[t], trace.ids[t]] for t in shown))
    steps = _rows({name: x[token] for name, x in present.items()})
    return [title, *ids, "", f"Embedding of token {token} {labels[token]}", *steps]


def _mixer(mixer: Mixer, heading: str, head: int, token: int, labels: list[str]) -> list[str]:
    """`labels` are those of the tokens that it reads."""
    head = min(head, mixer.heads - 1)  # self-attention and cross-attention may differ in their heads

    def of(vectors: Vectors, place: int) -> Vectors:
        return {title: x[place, head * x.shape[1] // mixer.heads] for title, x in vectors.items()}

    def cells(place: int) -> list[object]:
        return [place, labels[place], *map(_vector, of(mixer.columns, place).values())]

    table = []
    if mixer.scores is not None:
        table = _keys(mixer.scores, head, token, cells)
    elif mixer.columns:
        first = max(0, token + 1 - KEYS)
        table = _table(["#", "token", *mixer.columns], map(cells, range(first, token + 1)))
        table += [f"  and {counted(first, '{} earlier tokens')}"] if first else []
    inputs, outputs = _rows(of(mixer.inputs, token)), _rows(of(mixer.outputs, token))
    return [heading, *_explained(mixer.formula, mixer.notes), *inputs, *table, *outputs]


def _keys(scores: Scores, head: int, token: int, cells: Callable[[int], list[object]]) -> list[str]:
    """The keys with the largest weights, then the others as one, then any sink."""
    weights, seen = scores.weights[head, token], np.flatnonzero(scores.visible[token])
    heaviest_first = seen[np.argsort(-weights[seen], kind="stable")]
    rows = []
    for place in np.sort(heaviest_first[:KEYS]).tolist():
        *start, value = cells(place)
        rows.append(
            [*start, *(f"{x[head, token, place]:8.3f}" for x in scores.terms.values()), _bar(weights[place]), value]
        )

    def add(name: str, weight: str, score: str = "") -> None:
        rows.append(["", name, *[""] * len(scores.terms), score, weight, ""])

    total = weights.sum()
    if len(others := heaviest_first[KEYS:]):
        add(f"({len(others)} more)", _bar(weights[others].sum()))
    if scores.sinks is not None:
        add("(sink)", _bar(scores.sink_weights[head, token]), f"{scores.sinks[head]:8.3f}")
        total += scores.sink_weights[head, token]
    add("(total)", f"{total:.3f}")
    return _table(["#", "token", "key", *(title.rjust(8) for title in scores.terms), "weight", "value"], rows)


def _feed_forward(step: FeedForward, token: int) -> list[str]:
    lines, routing = [step.title, *_explained(step.formula, step.notes)], step.routing
    if routing is None:
        return lines
    chosen = zip(routing.experts[token], routing.logits[token], routing.weights[token], strict=True)
    rows = [[expert, f"{logit:12.3f}", _bar(weight)] for expert, logit, weight in chosen]
    if routing.shared is not None:
        rows.append(["shared", "", _bar(routing.shared[token])])
    return lines + _table(["expert", "router logit", "weight"], rows)


def _layers(trace: Recording, token: int, labels: list[str]) -> list[str]:
    norms = norms_by_layer(trace)
    header = ["layer", *(title.rjust(8) for title in norms)]
    rows = [[str(layer)] for layer in range(len(trace.layers))]
    for title, sizes in zip(header[1:], norms.values(), strict=True):
        for row, size in zip(rows, sizes[:, token], strict=True):
            row.append("" if np.isnan(size) else f"{size:{len(title)}.2f}")
    if trace.predictions:
        header.append("top predictions (logit lens)")
        for row, tops in zip(rows, trace.predictions, strict=True):
            row.append("  ".join(f"{piece_label(piece)} {chance:.0%}" for piece, chance in tops[token][:3]))
    return [
        f"Token {token} {labels[token]} by layer: the L2 norm of each update, and of the residual stream",
        *_table(header, rows),
    ]


def _comparison(trace: Recording) -> list[str]:
    stages = ["embedding", *range((trace.source or trace).config.num_layers)]
    rows = ([stage, *(f"{cosines[i]:.3f}" for cosines in trace.similarity.values())] for i, stage in enumerate(stages))
    return [
        f"Cosine similarity with the same word in: {printable(trace.compared or '')}",
        *_table(["layer", *trace.similarity], rows),
    ]


def render(trace: Recording, layer: int, head: int, token: int) -> str:
    labels, steps = [piece_label(piece) for piece in trace.pieces], layer_steps(trace, layer)

    def place(mixer: Mixer) -> str:
        own = f", head {min(head, mixer.heads - 1)}" if mixer.heads else ""
        return f"Layer {layer}{own}, token {token} {labels[token]}: {mixer.title}"

    sections = [_embeddings(trace, token, labels), _mixer(steps.mixer, place(steps.mixer), head, token, labels)]
    if cut := cut_note(trace):
        sections[0].append(f"  {cut}")
    if steps.cross is not None and trace.source is not None:
        heading = f"{place(steps.cross)} to the source: {printable(trace.source.text)}"
        sections.append(_mixer(steps.cross, heading, head, token, list(map(piece_label, trace.source.pieces))))
    stream = _rows({title: x[token] for title, x in steps.stream.items()})
    sections += [
        _feed_forward(steps.feed_forward, token),
        ["Residual stream", *_explained([], steps.stream_notes), *stream],
        _layers(trace, token, labels),
    ]
    if trace.similarity:
        sections.append(_comparison(trace))
    return "\n\n".join("\n".join(lines) for lines in sections)
