"""Trace: the real numbers of one forward pass."""

import dataclasses
import html
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from transformer.arguments import whole_number
from transformer.config import Config, distinct_layers
from transformer.errors import UserError
from transformer.explicit import any_mesh
from transformer.functional.attention import attention_scores
from transformer.functional.checks import check_range
from transformer.functional.encoder import encoder_params
from transformer.functional.forward import forward
from transformer.functional.hooks import CROSS_SITES, SITES, Edit
from transformer.functional.positions import sinusoids
from transformer.inference.batching import tuned
from transformer.inspecting import page, terminal
from transformer.inspecting.analysis import logit_lens
from transformer.inspecting.pieces import piece_reader, text_pieces
from transformer.inspecting.recording import Recording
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
    """One text's pass. Print it, show it in a notebook, or read its arrays: they have no batch axis."""

    def render(self, *, layer: int = 0, head: int = 0, token: int | None = None) -> str:
        """The compact view for a terminal, with one layer, head and token opened up."""
        return terminal.render(self, *self._view(layer, head, token))

    def html(self, *, layer: int = 0, head: int = 0, token: int | None = None) -> str:
        """One self-contained page, which opens at this layer, head and token."""
        return page.render(self, *self._view(layer, head, token))

    def save_html(self, path: str | os.PathLike[str], **view: Any) -> None:
        write_new_text(Path(path), self.html(**view))

    def _view(self, layer: int, head: int, token: int | None) -> tuple[int, int, int]:
        depth, length, heads, _ = self.activations["q"].shape
        token = self.last_token if token is None else token
        return _index("layer", layer, depth), _index("head", head, heads), _index("token", token, length)

    def _repr_html_(self) -> str:
        frame = 'sandbox="allow-scripts" title="Trace" style="width:100%;height:900px;border:0"'
        return f'<iframe {frame} srcdoc="{html.escape(self.html())}"></iframe>'

    def __str__(self) -> str:
        return self.render()

    def __repr__(self) -> str:
        return f"Trace({len(self.ids)} tokens, {self.config.num_layers} layers)"


def _index(name: str, given: Any, count: int) -> int:
    """From 0, where -1 is the last."""
    index = whole_number(name, given)
    if not -count <= index < count:
        raise UserError(f"There is no {name} {index}. Choose from 0 to {count - 1}.")
    return index % count


@any_mesh
def _numbers(
    params: Params, tokens: Int[Array, "1 T"], source: Int[Array, "1 S"] | None, config: Config
) -> dict[str, Any]:
    wanted = [site for site in SITES if site != "mlp_hidden"]
    if source is not None:
        wanted += CROSS_SITES
    out = forward(params, tokens, config, source=source, capture=wanted, logits=None)
    sites = {site: x[0] if site == "embed" else x[:, 0] for site, x in out.activations.items()}
    sites["raw_scores"] = attention_scores(sites["q"], sites["k"].swapaxes(1, 2), scale=1.0)
    tables = params["embed"]
    numbers = {
        "sites": sites,
        "rows": look_up(tables["tokens"], tokens, config.dtype)[0],
        "added": _position_rows(tables, tokens, config),
    }
    numbers["types"] = tables["types"][0 * tokens[0]] if config.num_token_types else None
    numbers = jax.tree.map(lambda x: x.astype(jnp.float32), numbers)
    numbers["visible"] = _visible(params, tokens, source, config)

    def likeliest(resid: Float[Array, "T D"]) -> tuple[Array, ...]:
        chances = jax.nn.softmax(logit_lens(params, resid, config))
        return tuple(jax.lax.top_k(chances, min(TOP, chances.shape[-1])))

    if config.has_head:
        numbers["top"] = jax.lax.map(likeliest, sites["resid"])
    return numbers


def _position_rows(tables: Params, tokens: Int[Array, "1 T"], config: Config) -> Float[Array, "T D"] | None:
    length = tokens.shape[1]
    if config.positions == "learned":
        return tables["positions"][:length]
    if config.positions == "sinusoidal":
        return sinusoids(jnp.arange(length)[None], config.d_model)[0]
    return None


def _visible(params: Params, tokens: Int[Array, "1 T"], source: Array | None, config: Config) -> Bool[Array, "L T T"]:
    """A part may choose its own mask, so ask the model: with equal scores, just the visible keys get weight."""
    edits = [Edit.zero("attn_scores")]
    even = forward(params, tokens, config, source=source, capture="attn_weights", edits=edits, logits=None)
    return even.activations["attn_weights"][:, 0, 0] > 0


def _run(params: Params, config: Config, ids: list[int], source: list[int] | None = None) -> dict[str, Any]:
    limit = min(MAX_TOKENS, config.max_len)
    if not 0 < len(ids) <= limit:
        raise UserError(f"A trace of this model takes 1 to {limit} tokens, and the text has {len(ids)}.")
    layers = distinct_layers(config)
    is_recurrent = any(layer.attention_part and layer.attention_part.state for layer in layers)
    if is_recurrent or len({(layer.num_heads, layer.kv_heads, layer.head_size) for layer in layers}) > 1:
        raise UserError("A trace needs attention, with the same heads, in every layer. Use forward with capture=.")
    check_range("Token id", np.array(ids), config.vocab_size or 0)
    source_row = None if source is None else np.array([source])
    plain = config.replace(attention="plain")
    numbers = jax.device_get(tuned(_numbers, "config")(params, np.array([ids]), source_row, plain))
    if not all(np.isfinite(x).all() for site, x in numbers["sites"].items() if site != "attn_scores"):
        raise UserError("The model's activations are not finite on this text, so there is nothing to show.")
    return numbers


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

    def named(chances: np.ndarray, ids: np.ndarray) -> list[tuple[str, float]]:
        return list(zip(map(piece, ids.tolist()), chances.tolist(), strict=True))

    return [list(map(named, chances, ids)) for chances, ids in zip(*numbers["top"], strict=True)]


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


def make_pair_trace(
    params: Params, config: Config, tokenizer: Tokenizer, text: str, compare: str | None, target: list[int]
) -> Trace:
    """The decoder's pass over its start token and `target`. The encoder's pass over `text` is its `source`."""
    if config.start_token is None:
        raise UserError("This model's Config has no start_token, so its decoder has nothing to begin with.")
    source = make_trace(encoder_params(params, config), encoder_of(config), tokenizer, text, compare)
    ids = [config.start_token, *target]
    numbers = _run(params, config, ids, source.ids)
    trace = _recorded(tokenizer.decode(target), ids, numbers, config, piece_reader(tokenizer))
    return dataclasses.replace(trace, source=source, compared=compare, similarity=source.similarity)
