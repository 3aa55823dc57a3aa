"""Our own stored models: finding one in a run folder or a saved folder, and reading or writing its weights."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, make_single_device_sharding

from transformer.config import Config, from_record, to_record
from transformer.errors import UserError
from transformer.part_records import Parts
from transformer.parts import Params, Spec, Weight
from transformer.sharding import spec_shardings
from transformer.storage import checkpoint, frozen
from transformer.storage.run_folder import RunFolder
from transformer.text.tokenizer import Tokenizer
from transformer.trees import unflatten
from transformer.weights import lora
from transformer.weights.spec import model_spec

# A model's Config, tokenizer and details, and a function of (dtype, mesh) that reads its weights.
Opened = tuple[Config, Tokenizer | None, dict[str, Any], Callable[[str, Mesh | None], Params]]
EXTRA = "extra_weights"  # a checkpoint's tree of what trained beside the model, and the manifest's key for its shapes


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


def targets(spec: Spec, dtype: str, mesh: Mesh | None) -> Params:
    """Where each weight should be put, and as what."""
    here = make_single_device_sharding(jax.local_devices()[0])
    shardings = jax.tree.map(lambda _: here, spec) if mesh is None else spec_shardings(spec, mesh)
    return jax.tree.map(lambda w, s: jax.ShapeDtypeStruct(w.shape, jnp.dtype(dtype), sharding=s), spec, shardings)


def _find(path: Path, step: int | str) -> Path:
    run = RunFolder(path)
    if not run.exists and step != "latest":
        raise UserError(f"{path} is one saved model, so it has no step {step!r}. Only run folders have steps.")
    return run.find(step) if run.exists else path


def open_stored(path: Path, step: int | str, parts: Parts) -> Opened:
    folder = _find(path, step)
    with _reading(folder):
        manifest = checkpoint.verify(folder, skip="state")
        tokenizer = checkpoint.stored_tokenizer(folder, manifest)
    if "config" not in manifest:
        raise UserError(f"{path} holds a run's frozen weights, and is no model by itself. Give the run folder.")
    config = from_record(manifest["config"], parts)
    has_own_base = not manifest.get("lora") or checkpoint.FROZEN not in manifest
    base = folder if has_own_base else frozen.find(folder, manifest[checkpoint.FROZEN])

    def read(dtype: str, mesh: Mesh | None) -> Params:
        wanted = targets(model_spec(config), dtype, mesh)
        with _reading(folder):
            if not manifest.get("lora"):
                return checkpoint.restore(folder, {"params": wanted})["params"]
            adapters = _read_lora(folder, manifest, config, mesh)
            params = checkpoint.restore(base, {"params": targets(lora.frozen_spec(config), "float32", mesh)})["params"]
        merged = lora.merge(params, adapters, manifest["lora"]["scale"])
        return jax.tree.map(lambda x, target: jax.device_put(x.astype(dtype), target.sharding), merged, wanted)

    return config, tokenizer, manifest["details"], read


def _read_lora(folder: Path, manifest: dict[str, Any], config: Config, mesh: Mesh | None) -> Params:
    """What trained in a verified LoRA checkpoint."""
    spec = lora.lora_spec(config, manifest["lora"]["rank"])
    return checkpoint.restore(folder, {"lora": targets(spec, "float32", mesh)})["lora"]


class Adapters(NamedTuple):
    """A LoRA checkpoint without its frozen weights."""

    weights: Params  # the factors, and a task's head
    rank: int
    scale: float
    config: Config
    tokenizer: Tokenizer | None
    details: dict[str, Any]
    folder: Path


def read_adapters(path: Path, step: int | str, parts: Parts) -> Adapters:
    refusal = UserError(f"{path} has no adapters of ours. Only a run with --lora-rank, or its checkpoint, has them.")
    if not is_stored(path):
        raise refusal
    with _reading(_find(path, step)) as folder:
        manifest = checkpoint.verify(folder, skip="state")
        if not manifest.get("lora"):
            raise refusal
        config, tokenizer = from_record(manifest["config"], parts), checkpoint.stored_tokenizer(folder, manifest)
        weights = _read_lora(folder, manifest, config, None)
    rank, scale = manifest["lora"]["rank"], manifest["lora"]["scale"]
    return Adapters(weights, rank, scale, config, tokenizer, manifest["details"], folder)


def read_extra_weights(path: Path, step: int | str, mesh: Mesh | None) -> Params:
    if not is_stored(path):
        raise UserError(f"{path} is neither a run folder nor a checkpoint.")
    with _reading(_find(path, step)) as folder:
        shapes = checkpoint.verify(folder, skip="state").get(EXTRA)
        if shapes is None:
            raise UserError(f"{path} holds no extra weights. Only a run of fit(..., extra_weights=) has them.")
        spec = unflatten({name: Weight(tuple(shape)) for name, shape in shapes.items()})
        return checkpoint.restore(folder, {EXTRA: targets(spec, "float32", mesh)})[EXTRA]


def save_stored(path: Path, params: Params, config: Config, tokenizer: Tokenizer | None, details: Any) -> None:
    trees = {"params": jax.tree.map(jnp.asarray, params)}
    checkpoint.save(path, trees, {"config": to_record(config), "details": details}, tokenizer)
