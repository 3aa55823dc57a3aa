"""Telling whether a caller of `fit` has changed their loss, batches or optimizer, by what these give on a fixed probe.

Code is never stored, and its text would change with edits that change nothing.
"""

import math
import zlib
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from train.tasks.metrics import finite
from train.trainer import Trainer
from transformer.errors import UserError
from transformer.storage.frozen import fingerprint

TOLERANCES = {"float32": 1e-4, "bfloat16": 2e-2}  # relative; another mesh or machine rounds differently
GRADIENT_SIZES = (1e-3, 1.0, 1e-3, 1.0)  # so that clipping shows


def probe_own_code(trainer: Trainer, before: Mapping[str, Any]) -> dict[str, Any]:
    """JSON values. `before` holds those of the run that resumes, whose probe is repeated."""
    given = trainer.own.given
    probes: dict[str, Any] = {}
    if "frozen" in before and "loss" in given and "frozen" not in given and not trainer.stored.is_parent:
        raise UserError("This run was given frozen weights, which no checkpoint holds. Pass frozen= again.")
    if given & {"loss", "batches"}:
        rows = before.get("loss", {}).get("rows") or trainer.batch_size // trainer.task.micro_batches()
        first, again = _losses(trainer, min(rows, trainer.batch_size))
        if first == again:  # code that draws its own random numbers cannot be recognised
            probes["loss"] = {"rows": rows, "dtype": trainer.config.dtype, "values": [first]}
    if trainer.own.frozen is not None:
        probes["frozen"] = fingerprint(dict(trainer.own.frozen))
    if "optimizer" in given:
        probes["optimizer"] = {
            "steps": trainer.recipe.steps,
            "dtype": trainer.config.dtype,
            "values": _updates(trainer),
        }
    return probes


def changed_code(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """A line for each difference. A longer run may bring a longer schedule."""
    changes = [] if before.get("frozen") == now.get("frozen") else ["  frozen: these are other weights"]
    for name, what in (("loss", "loss or batches"), ("optimizer", "optimizer")):
        if name not in before or name not in now or before[name].get("steps") != now[name].get("steps"):
            continue
        tolerance = max(TOLERANCES[side[name]["dtype"]] for side in (before, now))
        old, new = (np.array(side[name]["values"], float) for side in (before, now))
        if not np.allclose(old, new, rtol=tolerance, atol=0, equal_nan=True):
            place = np.isclose(old, new, rtol=tolerance, atol=0, equal_nan=True).argmin()
            changes.append(f"  your own {what}: on a fixed probe, gave {old[place]:.6g}, now {new[place]:.6g}")
    return changes


def _made_up(abstract: Any, salt: Array | int = 0) -> Any:
    """Arrays of ordinary sizes for a model, which are the same with any mesh and any version of JAX."""

    def fill(path: Any, like: jax.ShapeDtypeStruct) -> Array:
        bits = jnp.full(like.shape, zlib.crc32(jax.tree_util.keystr(path).encode()), jnp.uint32) + salt
        for axis in range(like.ndim):
            bits = (bits + jax.lax.broadcasted_iota(jnp.uint32, like.shape, axis)) * np.uint32(2654435761)
            bits ^= bits >> 15
        noise = (bits >> 8) / 2**23 - 1
        is_matrix = like.ndim - ("blocks" in jax.tree_util.keystr(path)) >= 2
        values = noise / math.sqrt(min(like.shape[-2:])) if is_matrix else 0.75 + noise / 4
        return jax.lax.with_sharding_constraint(values.astype(like.dtype), like.sharding)

    return jax.tree.map_with_path(fill, abstract)


def _losses(trainer: Trainer, rows: int) -> list[float | None]:
    """The loss of the first batch's first rows, twice over."""
    functions = trainer.functions

    @jax.jit
    def loss(batch: Any) -> Float[Array, ""]:
        weights, frozen = _made_up((functions.abstract["weights"], functions.abstract_frozen))
        key = jax.random.key(0, impl="threefry2x32")
        return functions.loss(weights, frozen, jax.tree.map(lambda x: x[0], batch), key)[0]

    def first_rows() -> Any:
        return trainer.layout.place_whole(
            trainer.data.rows(trainer.recipe.seed, trainer.batch_size, 0, np.arange(rows))
        )

    return [finite(loss(first_rows())) for _ in range(2)]


def _updates(trainer: Trainer) -> list[float | None]:
    """The sizes of the first few updates, and of as many from the middle of the schedule."""
    optimizer, abstract = trainer.functions.optimizer, trainer.functions.abstract["weights"]

    def update(state: Any, given: tuple[Any, ...]) -> tuple[Any, Any]:
        salt, size, skipped = given
        state = jax.tree.map_with_path(lambda path, x: x + skipped if _is_count(path, x) else x, state)
        gradient = jax.tree.map(lambda x: size * x, _made_up(abstract, salt))
        updates, new = optimizer.update(gradient, state, _made_up(abstract))
        new = jax.tree.map(lambda x, old: jnp.asarray(x, old.dtype), new, state)
        return new, sum(abs(x).mean() for x in jax.tree.leaves(updates))

    @jax.jit
    def sizes() -> Float[Array, " N"]:
        state = jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x)), optimizer.init(_made_up(abstract)))
        salts = np.arange(1, 2 * len(GRADIENT_SIZES) + 1, dtype=np.uint32)
        skips = np.where(salts == len(GRADIENT_SIZES) + 1, trainer.recipe.steps // 2, 0).astype(np.int32)
        return jax.lax.scan(update, state, (salts, np.array(GRADIENT_SIZES * 2, np.float32), skips))[1]

    return [finite(size) for size in np.asarray(sizes())]


def _is_count(path: Any, leaf: Array) -> bool:
    return jax.tree_util.keystr(path).endswith(".count") and leaf.dtype == jnp.int32
