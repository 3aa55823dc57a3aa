"""A run's frozen weights: those under LoRA's adapters, or a reference model. They are stored once, as a checkpoint.

Each of the run's checkpoints names them by a fingerprint of their values. Unlike a hash of Orbax's files, it is the
same when they are written again, from any mesh.
"""

import hashlib
from pathlib import Path

import jax
import jax.numpy as jnp
from jaxtyping import Array, UInt32

from transformer.errors import UserError
from transformer.parts import Params
from transformer.storage import checkpoint, files
from transformer.storage.run_folder import RunFolder
from transformer.trees import flatten

ODD = 0x9E3779B1  # multiplying by an odd number loses no bit


@jax.jit
def _checksum(weight: Array) -> UInt32[Array, ""]:
    """Of each value with its place. Integer sums do not depend on their order, so neither on the devices."""
    mixed = jax.lax.bitcast_convert_type(weight.astype(jnp.float32), jnp.uint32)
    for axis in range(weight.ndim):
        mixed = (mixed + jax.lax.broadcasted_iota(jnp.uint32, weight.shape, axis)) * jnp.uint32(ODD)
        mixed ^= mixed >> 15
    return mixed.sum(dtype=jnp.uint32)


def fingerprint(weights: Params) -> str:
    """Every process calls this."""
    by_path = sorted(flatten(weights).items())
    sums = [(path, int(_checksum(part))) for path, weight in by_path for part in jax.tree.leaves(weight)]
    return hashlib.sha256(repr(sums).encode()).hexdigest()


def save(path: Path, weights: Params, name: str) -> None:
    """`name` is their fingerprint. Every process calls this, and nothing is at `path`."""
    finish = checkpoint.start_save(path, {"params": weights}, {checkpoint.FROZEN: name}, None)
    finish()


def fault(path: Path, name: str) -> str | None:
    """What keeps the folder from being the weights with this fingerprint, if anything."""
    if not path.exists():
        return "are missing"
    try:
        manifest = checkpoint.verify(path)
    except checkpoint.DamagedError as error:
        return f"are damaged ({error.cause})"
    return None if manifest.get(checkpoint.FROZEN) == name and "config" not in manifest else "are another run's"


def find(folder: Path, name: str) -> Path:
    """The verified frozen weights of the checkpoint in `folder`, which may be a link or lie in a linked folder."""
    places = [RunFolder.around(path).frozen for path in (files.any_path(files.absolute(folder)), folder.resolve())]
    path = next((place for place in places if place.exists()), places[0])
    problem = fault(path, name)
    if problem is None:
        return path
    if not RunFolder(path.parent).exists:
        raise UserError(
            f"{folder} holds only LoRA adapters: the frozen weights under them are stored once, in the run directory "
            "that it came from. Copy that whole folder, or write one model with `transformer export RUN`."
        )
    raise UserError(
        f"The frozen weights of {folder}, in {path}, {problem}. Put back a copy, "
        f"or run `transformer train {path.parent}`, which writes them again from the run's --init."
    )
