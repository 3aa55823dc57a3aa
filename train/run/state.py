"""A trainer's state as the trees of a checkpoint, and back."""

from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from train.run.frozen import FrozenWeights
from train.step import State
from train.trainer import Trainer
from transformer.errors import UserError
from transformer.parts import Params
from transformer.storage import checkpoint
from transformer.storage.stored import EXTRA, ema_tree


def trees_of(trainer: Trainer, state: State) -> dict[str, Any]:
    """The model's weights are a tree of their own, so that `load` reads nothing else."""
    trees = _weight_trees(trainer, state["weights"])
    if "ema" in state:
        trees |= {ema_tree(name): tree for name, tree in _weight_trees(trainer, state["ema"]).items()}
    # By position: Optax may rename its state's classes and fields, and a run must still resume.
    moments = {f"{i:04}": x for i, x in enumerate(jax.tree.leaves(state["optimizer"])) if x.size}
    counters = {name: state[name] for name in ("step", "skipped", "streak")}
    return trees | {"state": counters | moments}


def _weight_trees(trainer: Trainer, weights: Params) -> dict[str, Params]:
    trained, extra = trainer.functions.split(weights)
    return {"lora" if trainer.recipe.lora_rank else "params": trained} | ({EXTRA: extra} if extra else {})


def shapes_of(tree: dict[str, Any]) -> dict[str, list[Any]]:
    return {name: [str(x.dtype), *x.shape] for name, x in tree.items()}


def restore(trainer: Trainer, stored: FrozenWeights, step: int) -> tuple[State, Params | None]:
    """The state in a verified checkpoint of the run that `stored` belongs to, and the frozen weights."""
    abstract, path = trainer.functions.abstract, stored.folder.checkpoint(step)
    manifest = checkpoint.read_manifest(path)
    # A branch may begin an average that its parent did not keep.
    wanted = trees_of(trainer, {name: x for name, x in abstract.items() if name != "ema" or checkpoint.EMA in manifest})
    if manifest["optimizer"] != shapes_of(wanted["state"]):
        raise UserError(f"{stored.folder.path} was trained with another optimizer. Use that one, or begin a new run.")
    frozen = trainer.with_given_weights(_initial_weights(trainer, stored, path, manifest))
    trees = checkpoint.restore(path, wanted)
    leaves, structure = jax.tree.flatten(abstract["optimizer"])
    moments = [
        trees["state"].pop(f"{i:04}") if x.size else jnp.zeros(x.shape, x.dtype, device=x.sharding)
        for i, x in enumerate(leaves)
    ]
    names = _weight_trees(trainer, abstract["weights"])
    weights = {key: entry for name in names for key, entry in trees[name].items()}
    state = trees["state"] | {"weights": weights, "optimizer": jax.tree.unflatten(structure, moments)}
    if "ema" in abstract and checkpoint.EMA in manifest:
        state["ema"] = {key: entry for name in names for key, entry in trees[ema_tree(name)].items()}
    elif "ema" in abstract:
        state["ema"] = jax.tree.map(jnp.copy, weights)
    return state, frozen


def _initial_weights(trainer: Trainer, stored: FrozenWeights, path: Path, manifest: dict[str, Any]) -> Params | None:
    """Those under LoRA's adapters, or the reference model."""
    if trainer.functions.abstract_initial is None:
        return None
    if checkpoint.FROZEN in manifest:
        return stored.restore(manifest[checkpoint.FROZEN])
    if trainer.recipe.lora_rank:  # the checkpoint holds them itself
        return stored.read(path)
    return trainer.functions.initial_weights(
        trainer.new_state()[1]
    )  # a branch needs a reference that its parent lacked
