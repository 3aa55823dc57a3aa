"""Where each token stands, and the sinusoidal and rotary encodings of that."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from transformer.config import Config
from transformer.errors import UserError
from transformer.plan import only_layer

YARN_FAST, YARN_SLOW = 32, 1  # turns in the original context: faster waves stay, and slower ones stretch fully


class Frequencies(NamedTuple):
    """RoPE's frequencies, for `call.rotate(x, frequencies=...)`.

    `radians` has the angle per position for each pair of a head's dimensions. `amplitude` scales the cosines and sines.

    Example:
        >>> import transformer as tj
        >>> slow = tj.ops.Frequencies(radians=(0.1, 0.01))  # for 4 dimensions
    """

    radians: tuple[float, ...]
    amplitude: float = 1.0


def segment_order(real: Bool[Array, "B T"] | None, segments: Int[Array, "B T"] | None) -> Int[Array, "B T"]:
    """The permutation that brings each segment's real tokens together, in order, and padding last."""
    keys = [] if segments is None else [segments]
    if real is not None:
        keys.append(~real)  # the last key sorts first
    return jnp.lexsort(keys, axis=1)


def opens_segment(real: Bool[Array, "*rows T"], segments: Int[Array, "*rows T"]) -> Bool[Array, "*rows T"]:
    """True where a run of one segment's tokens begins. Padding is one run, whatever its segment ids."""
    changes = (real[..., 1:] != real[..., :-1]) | (real[..., 1:] & (segments[..., 1:] != segments[..., :-1]))
    return jnp.concatenate([jnp.ones_like(real[..., :1]), changes], -1)


def count_segments(real: Bool[Array, "*rows T"] | None, segments: Int[Array, "*rows T"]) -> Int[Array, " *rows"]:
    """Each row's runs. It is 0 unless the row's segment ids never fall and its padding comes last."""
    real = jnp.ones(segments.shape, bool) if real is None else real
    follows = real[..., :-1] & (segments[..., 1:] >= segments[..., :-1])
    in_order = (follows | ~real[..., 1:]).all(-1)
    return jnp.where(in_order, opens_segment(real, segments).sum(-1), 0)


def count_tokens(
    length: int, real: Bool[Array, "B T"] | None, segments: Int[Array, "B T"] | None
) -> Int[Array, "#B T"]:
    """How many real tokens of its own segment come before each token. Padding gets 0."""
    index = jnp.arange(length)[None]
    if segments is not None:
        order = segment_order(real, segments)
        grouped = jnp.take_along_axis(segments, order, 1)
        first = jax.lax.cummax(jnp.where(grouped != jnp.roll(grouped, 1, 1), index, 0), axis=1)
        index = jax.vmap(lambda place, rank: jnp.zeros_like(rank).at[place].set(rank))(order, index - first)
    elif real is not None:
        index = jnp.cumsum(real, 1) - 1
    return index if real is None else jnp.where(real, index, 0)


def in_one_piece(
    starts: Bool[Array, "B T"], real: Bool[Array, "B T"] | None, segments: Int[Array, "B T"]
) -> Bool[Array, " B"]:
    """Whether each document of a row ends before the next begins. `starts` marks their first tokens."""
    latest = jax.lax.cummax(jnp.where(starts, jnp.arange(starts.shape[1])[None], 0), axis=1)
    belongs = jnp.take_along_axis(segments, latest, 1) == segments
    return (belongs if real is None else belongs | ~real).all(1)


def sinusoids(positions: Int[Array, "B T"], width: int) -> Float[Array, "B T D"]:
    """Sines in the even columns and cosines in the odd ones (Vaswani et al., 2017)."""
    column = np.arange(width)[None, None]
    angles = positions[..., None] * (10_000.0 ** (-(column // 2 * 2) / width)).astype(np.float32)
    return jnp.where(column % 2 == 0, jnp.sin(angles), jnp.cos(angles))


def bias_by_distance(table: Float[Array, "buckets H"], config: Config) -> Float[Array, "H distances"]:
    """T5's bias for a key that is from -relative_distance to +relative_distance places after its query.

    Near keys have a bucket each, and far ones share ever wider buckets. An encoder gives half of them to each side.
    """
    offset = np.arange(-config.relative_distance, config.relative_distance + 1)
    if config.causal:
        count = config.relative_buckets
        first, distance = np.zeros_like(offset), np.maximum(-offset, 0)
    else:
        count = config.relative_buckets // 2
        first, distance = count * (offset > 0), abs(offset)
    near = count // 2
    # In float32 and in this order, as transformers has it: some distances fall exactly on a bucket's edge.
    ratio = np.log(np.maximum(distance, 1).astype(np.float32) / np.float32(near))
    steps = ratio / np.float32(math.log(config.relative_distance / near)) * np.float32(count - near)
    far = np.minimum(near + steps.astype(int), count - 1)
    return jnp.asarray(table, jnp.float32)[first + np.where(distance < near, distance, far)].T


def relative_bias(
    by_distance: Float[Array, "H distances"], queries: Int[Array, "#B T"], keys: Int[Array, "#B S"]
) -> Float[Array, "#B H T S"]:
    """The bias of each score, given the positions of its query and its key."""
    reach = by_distance.shape[1] // 2
    offset = jnp.clip(keys[:, None] - queries[:, :, None], -reach, reach)
    return by_distance[:, offset + reach].swapaxes(0, 1)


def rotary_frequencies(config: Config, head_size: int, *, truncate: bool = True) -> Frequencies:
    """Compute RoPE's `Frequencies` for `head_size` dimensions, with the Config's `rope_theta` and `rope_scaling`.

    With `truncate`, YaRN's interpolation range is rounded to whole pairs of dimensions.

    Example:
        >>> import transformer as tj
        >>> len(tj.ops.rope_frequencies(tj.Config(positions="rotary"), 64).radians)
        32
    """
    if head_size % 2:
        raise UserError(f"RoPE needs an even head size, got {head_size}.")
    config = only_layer(config)
    theta, factor = np.float64(config.rope_theta), np.float64(config.rope_factor)  # type: ignore[arg-type]
    frequencies = theta ** (-np.arange(0, head_size, 2) / head_size)
    kept = np.zeros_like(frequencies)
    if config.rope_scaling == "llama3":  # short waves stay, long ones stretch, and those between blend
        turns = config.rope_original_len * frequencies / (2 * np.pi)
        low, high = config.rope_low_freq_factor, config.rope_high_freq_factor
        kept = np.clip((turns - low) / (high - low), 0, 1)
    amplitude = 1.0
    if config.rope_scaling == "yarn":
        kept = _kept_by_yarn(float(theta), head_size, config.rope_original_len, truncate)
        amplitude = yarn_amplitude(factor)
    return Frequencies(tuple(frequencies * (kept + (1 - kept) / factor)), amplitude)


def yarn_amplitude(factor: float, strength: float = 1.0) -> float:
    """Return YaRN's factor on queries and keys, 1 + 0.1 * strength * log(factor), for a context `factor` times longer.

    Example:
        >>> import transformer as tj
        >>> round(tj.ops.yarn_amplitude(4.0), 3)
        1.139
    """
    return 1 + 0.1 * strength * math.log(max(factor, 1))


def _kept_by_yarn(theta: float, head_size: int, context: int, truncate: bool) -> Float[np.ndarray, " half"]:
    """How much of each wave stays as it is (Peng et al., 2023)."""

    def pair_with(turns: int) -> float:
        return head_size / 2 * math.log(context / (2 * math.pi * turns), theta)

    first, last = pair_with(YARN_FAST), pair_with(YARN_SLOW)
    if truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, head_size - 1)
    return 1 - np.clip((np.arange(head_size // 2) - first) / (last - first or 1e-3), 0, 1)


def rotary_table(positions: Int[Array, "B T"], frequencies: Frequencies) -> Float[Array, "2 B T 1 half"]:
    """The cosine and sine of each position's angles."""
    angles = positions[..., None, None] * np.array(frequencies.radians, np.float32)[None, None, None]
    # Without the barrier XLA computes them again for each head of each layer.
    return jax.lax.optimization_barrier(frequencies.amplitude * jnp.stack([jnp.cos(angles), jnp.sin(angles)]))


def rotate(x: Float[Array, "B T H K"], table: Float[Array, "2 #B T 1 half"]) -> Float[Array, "B T H K"]:
    """Rotary positions. Column i pairs with column i + K/2, as in Hugging Face's Llama."""
    cos, sin = table
    first, second = jnp.split(x.astype(jnp.float32), 2, -1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1).astype(x.dtype)


def rotate_neighbours(x: Float[Array, "B T H K"], table: Float[Array, "2 #B T 1 half"]) -> Float[Array, "B T H K"]:
    """The same, but column 2i pairs with column 2i + 1."""
    halves = rotate(jnp.concatenate([x[..., 0::2], x[..., 1::2]], -1), table)
    return jnp.stack(jnp.split(halves, 2, -1), -1).reshape(x.shape)
