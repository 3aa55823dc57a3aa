"""Whether a part is causal, ignores padding, keeps packed documents apart, and decodes as it trains.

Each check runs the part on random weights and vectors in two ways that must agree.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from transformer.config import PARTS, Config
from transformer.errors import UserError
from transformer.functional.cache import Cache
from transformer.functional.call import Call, run_part
from transformer.functional.inputs import Inputs
from transformer.functional.masks import clear_padding
from transformer.functional.memories import Sublayer, cache_for, sublayers_of
from transformer.functional.passes import begin
from transformer.part_records import is_built_in
from transformer.parts import Params, Part, Weight

QUICK_LENGTH = 4  # tokens, in the check before a cache is made
QUICK_TOLERANCE = 1e-2  # of the largest value; a part may compute in bfloat16
ROWS = 2
Chain = tuple[Sublayer, ...]  # the sublayer to check, after any that publish what it reads
Pair = tuple[Array, Array]  # two results that must agree


@dataclasses.dataclass(frozen=True)
class Trial:
    """A chain with its weights. A text is an array of indices into `vectors` and `ids`."""

    chain: Chain
    params: list[Params]
    vectors: Array
    ids: Array

    def run(self, text: np.ndarray, cache: Cache | None = None, **inputs: Any) -> tuple[Array, Cache | None]:
        """The last sublayer's result. Each of the chain gets the same vectors, and is one layer of the cache."""
        shared = begin(self.chain[-1].config, Inputs(self.ids[text], cache=cache, **inputs))
        x = self.vectors[text]
        shared = dataclasses.replace(shared, embeddings=clear_padding(x, shared.queries.real))
        published, layers, states = dict[str, Any](), [], []
        for index, (sublayer, params) in enumerate(zip(self.chain, self.params, strict=True)):
            assert sublayer.part is not None
            stored = None if cache is None else cache.layers[index]
            state = cache.states[index] if cache is not None and cache.states else {}
            call = Call(sublayer.config, shared, jnp.int32(0), stored, None, state, published)
            update = run_part(sublayer.name, sublayer.part, params, x, call)
            published = published | call.collector.published
            layers.append(tuple(call.collector.written))
            states.append(call.collector.kept)
        return update, shared.cache and dataclasses.replace(shared.cache, layers=tuple(layers), states=tuple(states))

    def in_pieces(self, text: np.ndarray, cuts: Sequence[int], real: np.ndarray | None = None) -> Array:
        layers = [[sublayer] for sublayer in self.chain]
        cache: Cache | None = cache_for(layers, ROWS, text.shape[1], jnp, rings=True)
        pieces = []
        for start, end in itertools.pairwise([0, *cuts, text.shape[1]]):
            piece, cache = self.run(text[:, start:end], cache, mask=None if real is None else real[:, start:end])
            pieces.append(piece)
        return jnp.concatenate(pieces, 1)


def _causal(trial: Trial, text: np.ndarray) -> Pair:
    half = text.shape[1] // 2
    other_ending = np.concatenate([text[:, :half], text[::-1, half:]], 1)
    return trial.run(text)[0][:, :half], trial.run(other_ending)[0][:, :half]


def _padded(text: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The text with three tokens of padding: on the left of one row, and inside and on the right of the other."""
    width = text.shape[1] + 3
    real = np.ones((ROWS, width), bool)
    real[0, :3] = real[1, [2, width // 2, -1]] = False
    padded = np.zeros(real.shape, int)
    padded[real] = text.ravel()
    return padded, real


def _ignores_padding(trial: Trial, text: np.ndarray) -> Pair:
    padded, real = _padded(text)
    whole = trial.run(text)[0]
    return whole, trial.run(padded, mask=real)[0][real].reshape(whole.shape)


def _resets(trial: Trial, text: np.ndarray) -> Pair:
    row = text.reshape(1, -1)
    whole = trial.run(text)[0]
    return whole, trial.run(row, segment_ids=np.arange(ROWS).repeat(text.shape[1])[None])[0].reshape(whole.shape)


def _decodes(trial: Trial, text: np.ndarray) -> Pair:
    return trial.run(text)[0], trial.in_pieces(text, [text.shape[1] // 2])


def _decodes_with_padding(trial: Trial, text: np.ndarray) -> Pair:
    """Pieces that are all padding, that end in padding, and that are one token long."""
    padded, real = _padded(text)
    half = padded.shape[1] // 2
    return trial.run(padded, mask=real)[0][real], trial.in_pieces(padded, [2, half + 1, half + 2], real)[real]


NOT_CAUSAL = "is not causal: a token's result changes with the tokens after it"
SEES_PADDING = "does not ignore padding. Where call.real is false, a token must change no state and no other result"
MIXES_DOCUMENTS = "lets one packed document reach the next. It must begin anew where call.starts is true"
DECODES_OTHERWISE = (
    "gives another result with a KV cache than on a whole text, so it cannot decode with one. Only call.attend and "
    "call.state know of earlier tokens, and only call.positions says where a token stands"
)


def check_part(
    part: Part | tuple[Part, ...],
    config: Config | None = None,
    *,
    field: Literal["attention_part", "feed_forward_part"] = "attention_part",
    length: int = 11,
    tolerance: float = 1e-3,
) -> None:
    """Test a custom layer, and raise a UserError that names each fault.

    The part must be causal, ignore padding, keep packed documents apart, and give the same result with a KV cache as
    without. With a bidirectional `config`, only padding and documents are tested. It runs in float32 on random weights.

    Args:
        part: The `Part`. If it reads what another part publishes, give a tuple of both, in order.
        config: The `Config` to test it in. The default is a small decoder with RoPE.
        field: Which sublayer the part replaces.
        length: The number of tokens to test on. Make it longer than any chunk or window that the part has.
        tolerance: The largest difference allowed, as a fraction of the largest output.

    Example:
        >>> import transformer as tj
        >>> tj.check_part(tj.FEED_FORWARD, field="feed_forward_part")
    """
    if field not in PARTS.values() or length < QUICK_LENGTH:
        raise UserError(f"field must be {' or '.join(PARTS.values())}, and length at least {QUICK_LENGTH}.")
    config = config or Config(vocab_size=32, d_model=32, positions="rotary")
    if isinstance(part, tuple):
        config = config.replace(num_layers=max(config.num_layers, len(part)))
    checks = [(SEES_PADDING, _ignores_padding), (MIXES_DOCUMENTS, _resets)]
    if config.causal:
        checks = [(NOT_CAUSAL, _causal), *checks, (DECODES_OTHERWISE, _decodes_with_padding)]
    faults = []
    for chain in _chains(sublayers_of(config.replace(**{field: part}), ROWS)):
        if PARTS[chain[-1].name] == field:
            faults += _faults(chain, tuple(checks), length, tolerance)
    if faults:
        raise UserError("\n".join(dict.fromkeys(faults)))


def require_cacheable(layers: Sequence[Sequence[Sublayer]]) -> None:
    """The quickest of the checks, for each of a user's parts. Built-in ones have their tests, and may be huge."""
    for chain in _chains(layers):
        part = chain[-1].part
        if part is not None and not is_built_in(part):
            for fault in _faults(chain, ((DECODES_OTHERWISE, _decodes),), QUICK_LENGTH, QUICK_TOLERANCE):
                raise UserError(f"{fault} To generate without a cache, call forward on the whole text for each token.")


def _chains(layers: Sequence[Sequence[Sublayer]]) -> list[Chain]:
    distinct = list(dict.fromkeys(sublayer for layer in layers for sublayer in layer if sublayer.part is not None))
    return [
        (*(earlier for earlier in distinct[:place] if earlier.publishes and sublayer.reads), sublayer)
        for place, sublayer in enumerate(distinct)
    ]


@functools.lru_cache(64)
def _faults(
    chain: Chain, checks: tuple[tuple[str, Callable[..., Pair]], ...], length: int, tolerance: float
) -> list[str]:
    plain = dict(attention="plain", dtype="float32", relative_buckets=0)
    chain = tuple(sublayer._replace(config=sublayer.config.replace(**plain)) for sublayer in chain)
    with ThreadPoolExecutor(1) as pool:  # a new thread is outside the caller's jit and mesh
        pairs = pool.submit(_both_ways, chain, [check for _, check in checks], length).result()
    part = chain[-1].part
    assert part is not None
    if not all(np.isfinite(expected).all() for expected, _ in pairs):
        # Random weights may overflow where trained ones do not, so only a check that was asked for fails on that.
        return [f"The part {part.name!r} is not finite on random weights, so it cannot be checked."] * (len(checks) > 1)
    return [
        f"The part {part.name!r} {fault}."
        for (fault, _), (expected, found) in zip(checks, pairs, strict=True)
        if not abs(expected - found).max() <= tolerance * abs(expected).max()
    ]


def _both_ways(chain: Chain, checks: Sequence[Callable[..., Pair]], length: int) -> list[tuple[np.ndarray, np.ndarray]]:
    random, config = np.random.default_rng(0), chain[-1].config

    def draw(weight: Weight) -> np.ndarray:
        """Never zeros, which would hide what a trained weight lets through."""
        if len(weight.shape) < 2:
            return np.asarray(0.5 + random.random(weight.shape, np.float32))
        return (random.random(weight.shape, np.float32) - 0.5) * np.float32(2 / weight.shape[-2] ** 0.5)

    text = 1 + np.arange(ROWS * length).reshape(ROWS, length)  # 0 is for padding

    @jax.jit
    def run(params: list[Params], vectors: Array, ids: Array) -> list[Pair]:
        return [check(Trial(chain, params, vectors, ids), text) for check in checks]

    params = [jax.tree.map(draw, sublayer.part.weights(sublayer.config)) for sublayer in chain if sublayer.part]
    vectors = random.standard_normal((1 + text.size, config.d_model), np.float32)
    return jax.device_get(run(params, vectors, random.integers(config.vocab_size or 1, size=len(vectors))))
