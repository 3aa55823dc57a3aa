"""The first-run check: a fused kernel must give plain attention's answer on these devices, gradients included."""

import warnings
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from train.devices.layout import batch_ways
from transformer.config import Config
from transformer.devices import chip_of_mesh
from transformer.errors import UserError
from transformer.functional.call import Call
from transformer.functional.inputs import Inputs
from transformer.functional.masks import clear_padding
from transformer.functional.passes import begin
from transformer.kernels.choice import FUSED, Needs, choose_backend, unfused_backend
from transformer.plan import encoder_of, plan_of
from transformer.sharding import batch_sharding

LONGEST = 1024  # tokens: two of splash's blocks
ROWS_PER_DEVICE = 2
TOLERANCE = 0.05  # of a token's vector; rounding to bfloat16 comes to about 0.01
RESULTS = ("output", "gradient of the queries", "gradient of the keys", "gradient of the values")


def with_sound_kernel(config: Config, length: int, inputs: Collection[str], mesh: Mesh) -> tuple[Config, str | None]:
    """The Config to train with, and what was wrong with its kernel, if anything. `inputs` names a batch's arrays."""
    # Without dropout, as in validation, so that a kernel that only validates is checked too.
    name, _ = choose_backend(config, Needs(chip_of_mesh(mesh), length, pattern="attention_mask" in inputs))
    if name not in FUSED.values():
        return config, None
    try:
        fault = _disagreement(config.replace(attention=name), min(length, LONGEST), inputs, mesh)
    except Exception as error:  # a kernel, its library and its compiler each fail in their own ways
        fault = f"it cannot run here ({type(error).__name__}: {str(error).strip()[:300]})"
    if fault is None:
        return config, None
    verdict = f"{name} attention failed its check against plain attention: {fault}"
    if config.attention != "auto":
        raise UserError(f"{verdict}. Nothing was trained. Use --model.attention auto, which falls back.")
    warnings.warn(f"{verdict}. Training uses {unfused_backend(length)} attention, which is slower.", stacklevel=2)
    return config.replace(attention=unfused_backend(length)), f"{name} failed its check"


def _disagreement(config: Config, length: int, inputs: Collection[str], mesh: Mesh) -> str | None:
    """The first fault in any kind of layer."""
    short_enough_to_matter = max(1, length // 4)
    probed = {}
    for layer in plan_of(config).kinds:
        window = min(layer.window, short_enough_to_matter) if isinstance(layer.window, int) else None
        probed[window, layer.num_heads, layer.kv_heads, layer.head_size] = layer.replace(window=window)
    for layer in probed.values():
        if fault := _layer_disagreement(layer, length, inputs, mesh):
            return fault
    return _disagreement(encoder_of(config), length, inputs, mesh) if config.encoder_layers else None


def _layer_disagreement(config: Config, length: int, inputs: Collection[str], mesh: Mesh) -> str | None:
    rows = ROWS_PER_DEVICE * batch_ways(mesh)
    compare = jax.jit(_errors, static_argnums=(0, 2), out_shardings=NamedSharding(mesh, PartitionSpec()))
    # Packed rows take three ways through cuDNN: in one call, in several, and with room made for a known number.
    crowded = max(3, length // 8)
    ways = [(3, None), (crowded, None), (3, crowded + 1)] if "segment_ids" in inputs else [(1, None)]
    for documents_per_row, max_segments in ways:
        masks = _masks(rows, length, inputs, documents_per_row)
        placed = {
            name: jax.make_array_from_callback(x.shape, batch_sharding(mesh), x.__getitem__)
            for name, x in masks.items()
        }
        with jax.set_mesh(mesh):
            errors = np.asarray(compare(config, placed, max_segments))
        for result, error in zip(RESULTS, errors, strict=True):
            if not error <= TOLERANCE:
                return f"its {result} is " + (f"off by {error:.0%}" if np.isfinite(error) else "not finite")
    return None


def _masks(rows: int, length: int, inputs: Collection[str], documents_per_row: int) -> dict[str, np.ndarray]:
    """Masks of the kinds that the run has, and `tokens` for their shape. Every host makes the same ones."""
    random, places = np.random.default_rng(0), np.arange(length)[None]
    masks: dict[str, np.ndarray] = {"tokens": np.zeros((rows, length), np.int32)}
    if "segment_ids" in inputs:
        cuts = random.integers(length, size=(rows, documents_per_row - 1, 1))
        masks["segment_ids"] = (places[None] >= cuts).sum(1, dtype=np.int32)
    if "mask" in inputs:
        lengths = random.integers(length // 2, length, size=(rows, 1))
        lengths[1::2] = length
        masks["mask"] = places <= lengths
    if "attention_mask" in inputs:
        masks["attention_mask"] = np.broadcast_to(random.random((length, length)) < 0.5, (rows, length, length))
    return masks


def _errors(config: Config, masks: dict[str, Any], max_segments: int | None) -> jax.Array:
    """For each of RESULTS, the largest error of any token's vector, as a share of its size."""
    inputs = Inputs(**masks, max_segments=max_segments)
    shape = inputs.shape
    heads = (config.num_heads, config.kv_heads, config.kv_heads, config.num_heads)
    q, k, v, grad = (
        jax.random.normal(jax.random.key(seed), (*shape, count, config.head_size), config.dtype)
        for seed, count in enumerate(heads)
    )

    def results(config: Config) -> list[jax.Array]:
        call = Call(config, begin(config, inputs))
        out, pull_back = jax.vjp(lambda *qkv: clear_padding(call.attend(*qkv), call.real), q, k, v)
        return [x.astype(np.float32).reshape(*shape, -1) for x in (out, *pull_back(grad.astype(out.dtype)))]

    errors = []
    exact = config.replace(attention="plain", dtype="float32")
    for found, expected in zip(results(config), results(exact), strict=True):
        sizes = jnp.linalg.norm(expected, axis=-1)
        # Some are zero, such as the gradient of a query that sees one key, so the usual size is a floor.
        floor = jnp.maximum(sizes.mean(), 1e-2 * expected.shape[-1] ** 0.5)
        misses = jnp.linalg.norm(found - expected, axis=-1) / jnp.maximum(sizes, floor)
        errors.append(jnp.nan_to_num(misses, nan=np.inf, posinf=np.inf).max())
    return jnp.stack(errors)
