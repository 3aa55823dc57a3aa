"""Trace: the real numbers of one forward pass."""

import dataclasses
import html
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from transformer.arguments import whole_number
from transformer.config import Config
from transformer.errors import UserError
from transformer.explicit import any_mesh
from transformer.functional.encoder import encoder_params
from transformer.functional.inputs import Inputs, check_inputs
from transformer.functional.positions import sinusoids
from transformer.inference.batching import tuned
from transformer.inference.completions import Completion
from transformer.inspecting import page, terminal
from transformer.inspecting.analysis import logit_lens
from transformer.inspecting.pieces import piece_reader, reply_pieces, text_pieces
from transformer.inspecting.recorder import record_pass
from transformer.inspecting.recording import Recording
from transformer.inspecting.steps import layer_steps
from transformer.kernels.tables import look_up
from transformer.parts import Params
from transformer.plan import encoder_of
from transformer.storage.files import write_new_text
from transformer.text.tokenizer import Tokenizer

MAX_TOKENS = 256
TRACED_REPLY = 32  # tokens of a model's own reply, where no target is given
TOP = 5


@dataclass(frozen=True, repr=False, eq=False)
class Trace(Recording):
    """The numbers of one forward pass on one text, as `Model.trace` returns them.

    Print it, end a notebook cell with it, save it as a page, or read its arrays, which have no batch axis:

        trace = model.trace("The river bank flooded")
        print(trace.render(layer=4, head=11))
        trace.save_html("trace.html")
        weights = trace.activations["attn_weights"][4]  # layer 4's, as [heads, queries, keys]
    """

    def render(self, *, layer: int = 0, head: int = 0, token: int | None = None) -> str:
        """The trace as text for a terminal, with the steps of one layer, head and token. -1 is the last of each."""
        return terminal.render(self, *self._view(layer, head, token))

    def html(self, *, layer: int = 0, head: int = 0, token: int | None = None) -> str:
        """One self-contained page, which opens at this layer and head. A `token` given here stays selected."""
        return page.render(self, *self._view(layer, head, token), is_held=token is not None)

    def save_html(self, path: str | os.PathLike[str], **view: Any) -> None:
        """Write `html(**view)` to a new file. An existing file is never replaced."""
        write_new_text(Path(path), self.html(**view))

    def _view(self, layer: int, head: int, token: int | None) -> tuple[int, int, int]:
        layer = _index("layer", layer, self.config.num_layers)
        heads = layer_steps(self, layer).heads
        head = _index("head", head, heads, f" in layer {layer}") if heads else 0
        return layer, head, _index("token", self.last_token if token is None else token, len(self.ids))

    def _repr_html_(self) -> str:
        frame = 'sandbox="allow-scripts" title="Trace" style="width:100%;height:900px;border:0"'
        return f'<iframe {frame} srcdoc="{html.escape(self.html())}"></iframe>'

    def __str__(self) -> str:
        return self.render()

    def __repr__(self) -> str:
        return f"Trace({len(self.ids)} tokens, {self.config.num_layers} layers)"


def _index(name: str, given: Any, count: int, where: str = "") -> int:
    """From 0, where -1 is the last."""
    index = whole_number(name, given)
    if not -count <= index < count:
        raise UserError(f"There is no {name} {index}{where}. Choose from 0 to {count - 1}.")
    return index % count


@any_mesh
def _numbers(params: Params, inputs: Inputs, config: Config) -> dict[str, Any]:
    embedded, layers = record_pass(params, inputs, config)
    tables, tokens = params["embed"], inputs.tokens
    numbers = {
        "embedded": embedded,
        "rows": look_up(tables["tokens"], tokens, config.dtype)[0],
        "added": _position_rows(tables, tokens, config),
        "types": tables["types"][0 * tokens[0]] if config.num_token_types else None,
    }
    numbers = jax.tree.map(lambda x: x.astype(jnp.float32), numbers)
    numbers["sites"], numbers["layers"] = zip(*layers, strict=True)

    def likeliest(resid: Float[Array, "T D"]) -> tuple[Array, ...]:
        probs = jax.nn.softmax(logit_lens(params, resid.astype(config.dtype), config))
        return tuple(jax.lax.top_k(probs, min(TOP, probs.shape[-1])))

    if config.has_head:
        numbers["top"] = jax.lax.map(likeliest, jnp.stack([sites["resid"] for sites in numbers["sites"]]))
    return numbers


def _position_rows(tables: Params, tokens: Int[Array, "1 T"], config: Config) -> Float[Array, "T D"] | None:
    length = tokens.shape[1]
    if config.positions == "learned":
        return tables["positions"][:length]
    if config.positions == "sinusoidal":
        return sinusoids(jnp.arange(length)[None], config.d_model)[0]
    return None


def _run(params: Params, config: Config, ids: list[int], source: list[int] | None = None) -> dict[str, Any]:
    limit = min(MAX_TOKENS, config.max_len)
    if not 0 < len(ids) <= limit:
        raise UserError(f"A trace of this model takes 1 to {limit} tokens, and the text has {len(ids)}.")
    inputs = check_inputs(config, Inputs(np.array([ids]), source=None if source is None else np.array([source])))
    plain = config.replace(attention="plain", remat="none")
    numbers = jax.device_get(tuned(_numbers, "config")(params, inputs, plain))
    if not all(
        np.isfinite(x).all() for sites in numbers["sites"] for site, x in sites.items() if site != "attn_scores"
    ):
        raise UserError("The model's activations are not finite on this text, so there is nothing to show.")
    hidden = np.zeros((len(ids), len(ids)), bool)
    numbers["visible"] = np.stack([sites.pop("visible", hidden) for sites in numbers["sites"]])
    numbers["sites"] = {"embed": numbers["embedded"], **_by_site(numbers["sites"])}
    return numbers


def _by_site(layers: Sequence[dict[str, np.ndarray]]) -> dict[str, Any]:
    """Each site as one array, or as a list where the layers differ. A layer that lacks the site has None."""
    by_site: dict[str, Any] = {}
    for site in dict.fromkeys(site for sites in layers for site in sites):
        values: list[Any] = [sites.get(site) for sites in layers]
        are_alike = len({getattr(x, "shape", None) for x in values}) == 1
        by_site[site] = np.stack(values) if are_alike else values
    return by_site


def _run_text(params: Params, config: Config, tokenizer: Tokenizer, text: str) -> tuple[Any, dict[str, Any]]:
    numbers = _run(params, config, tokenizer.encode(text, add_special=True))
    return tokenizer.backend.encode(text), numbers


def _word_vectors(text: str, encoding: Any, numbers: dict[str, Any]) -> dict[str, Float[np.ndarray, "L+1 D"]]:
    """Each word's last token: its row of the table, then its vector after each layer."""
    states = np.concatenate([numbers["rows"][None], numbers["sites"]["resid"]])
    vectors: dict[str, np.ndarray] = {}
    for word in re.finditer(r"\w+", text):
        covering = [t for t, (start, end) in enumerate(encoding.offsets) if start < word.end() <= end]
        if covering:
            vectors.setdefault(word[0].lower(), states[:, covering[-1]])
    return vectors


def _cosines(a: np.ndarray, b: np.ndarray) -> list[float]:
    lengths = np.linalg.norm(a, axis=-1) * np.linalg.norm(b, axis=-1)
    return ((a * b).sum(-1) / np.maximum(lengths, 1e-30)).tolist()


def _predictions(numbers: dict[str, Any], piece: Callable[[int], str]) -> list[list[list[tuple[str, float]]]]:
    if "top" not in numbers:
        return []

    def named(probs: np.ndarray, ids: np.ndarray) -> list[tuple[str, float]]:
        return list(zip(map(piece, ids.tolist()), probs.tolist(), strict=True))

    return [list(map(named, probs, ids)) for probs, ids in zip(*numbers["top"], strict=True)]


def _recorded(text: str, ids: list[int], numbers: dict[str, Any], config: Config, piece: Callable[[int], str]) -> Trace:
    return Trace(
        text=text,
        pieces=list(map(piece, ids)),
        ids=ids,
        config=config,
        token_rows=numbers["rows"],
        position_rows=numbers["added"],
        activations=numbers["sites"],
        visible=numbers["visible"].any(0),
        predictions=_predictions(numbers, piece),
        compared=None,
        similarity={},
        last_token=len(ids) - 1,
        visible_by_layer=numbers["visible"],
        layers=list(numbers["layers"]),
        type_rows=numbers["types"],
    )


def make_trace(params: Params, config: Config, tokenizer: Tokenizer, text: str, compare: str | None) -> Trace:
    encoding, numbers = _run_text(params, config, tokenizer, text)
    similarity = {}
    if compare is not None:
        here = _word_vectors(text, encoding, numbers)
        there = _word_vectors(compare, *_run_text(params, config, tokenizer, compare))
        similarity = {word: _cosines(vectors, there[word]) for word, vectors in here.items() if word in there}
        if not similarity:
            raise UserError("The two texts share no word, so there is nothing to compare.")

    piece = piece_reader(tokenizer)
    ordinary = [place for place, special in enumerate(encoding.special_tokens_mask) if not special]
    return dataclasses.replace(
        _recorded(text, encoding.ids, numbers, config, piece),
        pieces=text_pieces(text, encoding, piece),
        compared=compare,
        similarity=similarity,
        last_token=max(ordinary, default=0),
    )


def _last_word(pieces: list[str], ordinary: list[int]) -> int:
    """The first token of the last word. An end token or a full stop shows little of a translation."""
    of_words = [place for place in ordinary if any(map(str.isalnum, pieces[place]))]
    firsts = [place for place in of_words if pieces[place].startswith(" ") or place - 1 not in of_words]
    return max(firsts or ordinary, default=0)


def make_pair_trace(
    params: Params, config: Config, tokenizer: Tokenizer, text: str, compare: str | None, target: str | Completion
) -> Trace:
    """The decoder's pass over `target`, or over its own reply. The encoder's pass over `text` is its `source`."""
    if config.start_token is None:
        raise UserError("This model's Config has no start_token, so its decoder has nothing to begin with.")
    source = make_trace(encoder_params(params, config), encoder_of(config), tokenizer, text, compare)
    piece, special = piece_reader(tokenizer), set(tokenizer.special_ids.values())
    if isinstance(target, str):
        opening = [config.start_token, *tokenizer.wrapping[0]]
        ids, written = opening + tokenizer.encode(target), target
        encoding = tokenizer.backend.encode(target, add_special_tokens=False)
        pieces = [*map(piece, opening), *text_pieces(target, encoding, piece)]
        last_token = len(ids) - 1
    else:
        ids = [config.start_token, *target.tokens]
        written = tokenizer.decode(number for number in target.tokens if number not in special)
        pieces = [piece(config.start_token), *reply_pieces(written, target.tokens, special, piece)]
        last_token = _last_word(pieces, [place for place, number in enumerate(ids) if number not in special])
    return dataclasses.replace(
        _recorded(written, ids, _run(params, config, ids, source.ids), config, piece),
        pieces=pieces,
        source=source,
        compared=compare,
        similarity=source.similarity,
        last_token=last_token,
        is_cut=isinstance(target, Completion) and target.stop_reason == "length",
    )
