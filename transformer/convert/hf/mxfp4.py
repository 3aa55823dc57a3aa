"""MXFP4, the format of gpt-oss's experts: blocks of 32 four-bit floats that share one power of two."""

import functools

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, UInt8

MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # by the low three bits; the fourth is the sign
BLOCK_BYTES = 16
EXPONENT_BIAS = 127


@functools.cache
def _pairs() -> Float[np.ndarray, "65536 2"]:
    """The two values in a byte, low bits first, at row 256 * scale + byte. bfloat16 holds them exactly."""
    values, byte = np.concatenate([MAGNITUDES, np.negative(MAGNITUDES)]), np.arange(256)
    unscaled = np.stack([values[byte % 16], values[byte // 16]], -1)
    scales = 2.0 ** (byte - EXPONENT_BIAS)
    with np.errstate(over="ignore"):
        return (scales[:, None, None] * unscaled).astype(np.float32).astype(jnp.bfloat16).reshape(-1, 2)


def decode(blocks: UInt8[np.ndarray, "E O G 16"], scales: UInt8[np.ndarray, "E O G"]) -> Float[np.ndarray, "E I O"]:
    """Each expert's matrix. Its I inputs are stored as G blocks."""
    experts, outputs, groups, _ = blocks.shape
    matrices = np.empty((experts, outputs, groups * 2 * BLOCK_BYTES), jnp.bfloat16)
    for expert in range(experts):  # the indices of a whole layer would take gigabytes
        rows = 256 * scales[expert, ..., None].astype(np.uint16) + blocks[expert]
        matrices[expert] = _pairs().take(rows, axis=0).reshape(outputs, -1)
    return matrices.swapaxes(1, 2)
