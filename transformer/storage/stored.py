"""Our own stored models: finding one in a run directory or a saved folder, and reading or writing its weights."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array

from transformer.config import Config, from_record, to_record
from transformer.errors import UserError
from transformer.part_records import Parts
from transformer.parts import Params, Spec, Weight
from transformer.storage import checkpoint, frozen
from transformer.storage.placing import AS_STORED, Reader, dtype_of, int8_targets, place, targets
from transformer.storage.run_folder import RunFolder
from transformer.text.tokenizer import Tokenizer
from transformer.trees import flatten, unflatten
from transformer.weights import lora
from transformer.weights.int8 import has_int8
from transformer.weights.spec import model_spec

# A model's Config, tokenizer and details, and what reads its weights.
Opened = tuple[Config, Tokenizer | None, dict[str, Any], Reader]
EXTRA = "extra_weights"  # a checkpoint's tree of what trained beside the model, and the manifest's key for its shapes
TRAINED = "trained"  # in the details of a model that comes from one of our runs
EXTRA_FILE = f"{EXTRA}.safetensors"


class VanishedError(UserError):
    """A checkpoint was deleted while it was being read."""


@contextlib.contextmanager
def _reading(folder: Path) -> Iterator[Path]:
    try:
        yield folder
    except Exception:
        if checkpoint.is_finished(folder) or not folder.name.isdecimal():
            raise
        raise VanishedError(f"The trainer deleted {folder} while it was being read. Try again.") from None


def is_stored(path: Path) -> bool:
    return RunFolder(path).exists or any((path / name).exists() for name in (checkpoint.MANIFEST, "params"))


def _find(path: Path, step: int | str) -> Path:
    run = RunFolder(path)
    if not run.exists and step != "latest":
        raise UserError(f"{path} is one saved model, so it has no step {step!r}. Only run directories have steps.")
    return run.find(step) if run.exists else path


def ema_tree(name: str) -> str:
    """The tree of a checkpoint that holds the moving average of the one with this name."""
    return f"ema_{name}"


def no_ema(source: Any) -> UserError:
    return UserError(f"{source} holds no EMA of its weights. Only a run with --ema-decay, or its checkpoint, has one.")


def _trained(name: str, ema: bool) -> str:
    return ema_tree(name) if ema else name


def _restore(folder: Path, tree: str, wanted: Params) -> Params:
    return checkpoint.restore(folder, {tree: wanted})[tree]


def open_stored(path: Path, step: int | str, parts: Parts, ema: bool = False) -> Opened:
    folder = _find(path, step)
    with _reading(folder):
        manifest = checkpoint.verify(folder, skip="state")
        tokenizer = checkpoint.stored_tokenizer(folder, manifest)
    if "config" not in manifest:
        raise UserError(f"{path} holds a run's frozen weights, and is no model by itself. Give the run directory.")
    if ema and checkpoint.EMA not in manifest:
        raise no_ema(path)
    config = from_record(manifest["config"], parts)
    has_own_base = not manifest.get("lora") or checkpoint.FROZEN not in manifest
    base = folder if has_own_base else frozen.find(folder, manifest[checkpoint.FROZEN])

    is_int8 = checkpoint.QUANTIZE in manifest

    def read(dtype: str, mesh: Mesh | None, int8: bool = False) -> Params:
        dtype = manifest.get("dtype", "float32") if dtype == AS_STORED else dtype
        has_lora = bool(manifest.get("lora"))
        spec = lora.frozen_spec(config) if has_lora else model_spec(config)
        with _reading(folder):
            rounds = int8 and not is_int8  # on the host
            adapters = _read_lora(folder, manifest, config, None if rounds else mesh, ema) if has_lora else {}
            scale = manifest["lora"]["scale"] if has_lora else 1.0
            tree = _trained("params", ema and not has_lora)
            if is_int8:  # adapters stay apart: added to rounded weights and rounded again, most would vanish
                return lora.attach(_restore(base, tree, int8_targets(spec, config, dtype, mesh)), adapters, scale)
            if rounds:
                weights = _each_merged(base, tree, spec, adapters, scale, None)
                return _read_rounded(weights, int8_targets(model_spec(config), config, dtype, mesh))
            if has_lora:
                return _read_merged(_each_merged(base, tree, spec, adapters, scale, mesh), dtype)
            return _restore(base, tree, targets(spec, dtype, mesh))

    return config, tokenizer, manifest["details"] | ({TRAINED: True} if "step" in manifest else {}), read


def _each_merged(
    base: Path, tree: str, spec: Spec, adapters: Params, scale: float, mesh: Mesh | None
) -> Iterator[tuple[str, Array]]:
    """The model's weights with their paths, in float32. Each is read only when it is asked for."""
    factors = lora.factors_by_kernel(adapters)
    yield from ((path, weight) for path, weight in flatten(adapters).items() if "/lora/" not in path)
    for path, weight in checkpoint.restore_each(base, tree, targets(spec, "float32", mesh)):
        if path in factors:
            weight = lora.add_in_place(weight, *factors[path], scale)
        yield path, weight
        del weight


def _read_merged(weights: Iterator[tuple[str, Array]], dtype: str) -> Params:
    """Only one weight at a time is ever wider than `dtype`."""
    params = {}
    for path, weight in weights:
        params[path] = weight.astype(dtype).block_until_ready()
        del weight
    return unflatten(params)


def _read_rounded(weights: Iterator[tuple[str, Array]], wanted: Params) -> Params:
    """Only one weight at a time is ever wide."""
    places, params = flatten(wanted), {}
    for path, weight in weights:
        params[path] = place(weight, places[path])
        del weight
    return unflatten(params)


def _read_lora(folder: Path, manifest: dict[str, Any], config: Config, mesh: Mesh | None, ema: bool) -> Params:
    """What trained in a verified LoRA checkpoint."""
    spec = lora.lora_spec(config, manifest["lora"]["rank"])
    return _restore(folder, _trained("lora", ema), targets(spec, "float32", mesh))


class Adapters(NamedTuple):
    """A LoRA checkpoint without its frozen weights."""

    weights: Params  # the factors, and a task's head
    rank: int
    scale: float
    config: Config
    tokenizer: Tokenizer | None
    details: dict[str, Any]
    folder: Path


def read_adapters(path: Path, step: int | str, parts: Parts, ema: bool = False) -> Adapters:
    refusal = UserError(f"{path} has no adapters of ours. Only a run with --lora-rank, or its checkpoint, has them.")
    if not is_stored(path):
        raise refusal
    with _reading(_find(path, step)) as folder:
        manifest = checkpoint.verify(folder, skip="state")
        if not manifest.get("lora"):
            raise refusal
        if ema and checkpoint.EMA not in manifest:
            raise no_ema(path)
        config, tokenizer = from_record(manifest["config"], parts), checkpoint.stored_tokenizer(folder, manifest)
        weights = _read_lora(folder, manifest, config, None, ema)
    rank, scale = manifest["lora"]["rank"], manifest["lora"]["scale"]
    return Adapters(weights, rank, scale, config, tokenizer, manifest["details"], folder)


def read_extra_weights(path: Path, step: int | str, mesh: Mesh | None, ema: bool = False) -> Params:
    """Those of a run, a checkpoint or an export. Empty if it has none."""
    if not is_stored(path):
        if not (path / EXTRA_FILE).is_file():
            return {}
        extra = unflatten(safetensors.numpy.load((path / EXTRA_FILE).read_bytes()))
        return jax.device_put(extra, None if mesh is None else NamedSharding(mesh, PartitionSpec()))
    with _reading(_find(path, step)) as folder:
        shapes = checkpoint.verify(folder, skip="state").get(EXTRA)
        if shapes is None:
            return {}
        spec = unflatten({name: Weight(tuple(shape)) for name, shape in shapes.items()})
        return _restore(folder, _trained(EXTRA, ema), targets(spec, "float32", mesh))


def read_reference(run: RunFolder, config: Config, mesh: Mesh | None) -> Params:
    """The model that a run began with, which it keeps if it learns from preferences."""
    folder = run.find("latest")
    manifest = checkpoint.read_manifest(folder)
    spec, path = lora.frozen_spec(config), frozen.find(folder, manifest[checkpoint.FROZEN])
    is_int8 = checkpoint.QUANTIZE in manifest
    wanted = int8_targets(spec, config, config.dtype, mesh) if is_int8 else targets(spec, config.dtype, mesh)
    return _restore(path, "params", wanted)


def write_extra_file(folder: Path, extra: Params | None) -> None:
    """Beside a format that has no place for them."""
    if extra:
        arrays = {name: np.asarray(weight, order="C") for name, weight in flatten(extra).items()}
        (folder / EXTRA_FILE).write_bytes(safetensors.numpy.save(arrays))


def save_stored(
    path: Path, params: Params, config: Config, tokenizer: Tokenizer | None, details: Any, extra: Params | None = None
) -> None:
    trees, record = {"params": jax.tree.map(jnp.asarray, params)}, {"config": to_record(config), "details": details}
    record["dtype"] = dtype_of(params)
    if has_int8(params):
        record[checkpoint.QUANTIZE] = "int8"
    if (parted := lora.detach(trees["params"], config)) is not None:
        trees["params"], trees["lora"], rank = parted
        record["lora"] = {"rank": rank, "scale": 1.0}
    if extra:
        trees[EXTRA], record[EXTRA] = extra, {name: list(weight.shape) for name, weight in flatten(extra).items()}
    checkpoint.save(path, trees, record, tokenizer)
