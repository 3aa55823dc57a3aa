"""A run's folder while it trains: claiming it, resuming from it, and saving to it in the background."""

import contextlib
import errno
import json
import os
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax

from train.devices import hosts
from train.recipe import idle
from train.recipe.file import by_name, to_flat, to_toml, with_defaults
from train.recipe.schema import Recipe
from train.run.events import Events
from train.start import origin
from train.start.model import Start
from train.step import Program, State
from train.terminal import say
from transformer.config import CODE_SETTINGS, EXECUTION, to_record
from transformer.errors import UserError
from transformer.parts import Params
from transformer.storage import checkpoint, files
from transformer.storage.run_folder import RunFolder
from transformer.weights.spec import count_params

# With the model, the optimiser and the data, these make a run what it is. Other settings may change.
IDENTITY = ("seed", "batch_size", "val_fraction", "mask_rate", "lora_rank", "lora_alpha")
DATA_RULES = 2  # the version of how text becomes tokens. A run keeps the one that it began with


def identity_of(recipe: Recipe, start: Start, data: dict[str, Any]) -> dict[str, Any]:
    settings = {key: value for key, value in to_flat(recipe).items() if key in IDENTITY or key.startswith("optimizer.")}
    model = {f"model.{name}": value for name, value in to_record(start.config).items()}
    identity = data | settings | model | {"window": start.length, "fine-tuning": recipe.init is not None}
    return json.loads(json.dumps(identity))  # as it will be read back, with lists for tuples


class Keeper:
    """Everything that a run writes. Only the leading process touches files other than Orbax's."""

    def __init__(self, folder: RunFolder, recipe: Recipe, start: Start, program: Program) -> None:
        self.folder, self.recipe, self.start, self.program = folder, recipe, start, program
        self.pool = ThreadPoolExecutor(1, "checkpoint")
        self.saving: Future[None] | None = None
        self.events: Events | None = None

    @contextlib.contextmanager
    def claim(self, identity: dict[str, Any]) -> Iterator[int]:
        """Lock the folder, and yield the step to resume from. On the way out, wait for the last save."""
        with contextlib.ExitStack() as stack:
            hosts.from_leader(lambda: stack.enter_context(self.folder.lock()))
            stack.callback(self.pool.shutdown)
            hosts.require_shared(self.folder.path)
            yield hosts.from_leader(lambda: self._open(identity))
            self.wait()

    def _open(self, identity: dict[str, Any]) -> int:
        folder, recipe, tokenizer = self.folder, self.recipe, self.start.tokenizer
        before = folder.read() if folder.exists else None
        if before is not None:
            self._require_same(before, identity)
        step = self._last_whole_step()
        if step > recipe.steps:
            raise UserError(f"{folder.path} is already at step {step}. Raise --steps, or choose another --out.")
        if before is not None and before["steps"] != recipe.steps:
            say(
                f"The run now ends at step {recipe.steps}, not {before['steps']}. From step {step} on, the learning "
                f"rate is that of a {recipe.steps}-step schedule, so it may jump."
            )
        record = {
            "identity": identity,
            "execution": {f"model.{name}": getattr(self.start.config, name) for name in EXECUTION}
            | {"mesh": "x".join(map(str, self.program.mesh.shape.values())), "micro_batches": recipe.micro_batches},
            "data_rules": DATA_RULES if before is None else before.get("data_rules", 1),
            "steps": recipe.steps,
            "parameters": count_params(self.start.config),
            **origin.describe(recipe.init, before if step else None),
            "tokenizer": None if tokenizer is None else tokenizer.settings,
            "tokenizer_source": [recipe.tokenizer, recipe.model.vocab_size, recipe.model.causal],
        }
        folder.write(record, to_toml(recipe), None if tokenizer is None else tokenizer.definition)
        folder.sweep()
        kept = [row for row in folder.metrics() if row["step"] <= step]
        folder.write_metrics(kept)
        with files.writing(folder.events):
            self.events = Events(folder.events, kept)
        return step

    def _require_same(self, before: dict[str, Any], identity: dict[str, Any]) -> None:
        old = with_defaults(before["identity"], identity)
        # Whoever heeds a notice, and drops a setting that did nothing, still has the same run.
        # A window is idle by its own value, so the old one may not have been.
        harmless = idle.idle_settings(self.recipe, self.start.config).keys() - {"model.window"}
        # The first release recorded a part's name alone, so any settings will do for it.
        unrecorded = {f"model.{key}" for key in CODE_SETTINGS.values()} - old.keys()
        old = by_name(old)
        new = by_name({key: value for key, value in identity.items() if key not in unrecorded})
        changes = [
            f"  {key}: was {old.get(key)}, now {new.get(key)}"
            for key in old | new
            if old.get(key) != new.get(key) and key not in harmless
        ]
        if not origin.is_same(before, self.recipe.init):
            changes.append(f"  init: was {before['init']}, now {self.recipe.init}")
        if changes:
            heading = f"{self.folder.path} holds a different run. Choose another --out, or undo the difference:"
            raise UserError("\n".join([heading, *changes]))

    def _last_whole_step(self) -> int:
        for step in reversed(self.folder.steps()):
            try:
                checkpoint.verify(self.folder.checkpoint(step))
                return step
            except checkpoint.DamagedError as error:
                aside = self.folder.set_aside(step)
                say(
                    f"The checkpoint of step {step} is damaged: {error.cause}. It is kept as {aside}; "
                    "falling back to the one before."
                )
        return 0

    def best_loss(self) -> float | None:
        def read() -> float | None:
            best = self.folder.best_step()
            return None if best is None else checkpoint.read_manifest(self.folder.checkpoint(best))["val_loss"]

        return hosts.from_leader(read)

    def _trees(self, state: State, frozen: Any) -> dict[str, Any]:
        """The model's weights are a tree of their own, so that `load` reads nothing else."""
        weights = {"params": state["weights"]} if frozen is None else {"params": frozen, "lora": state["weights"]}
        # By position: Optax may rename its state's classes and fields, and a run must still resume.
        moments = {f"{i:04}": x for i, x in enumerate(jax.tree.leaves(state["optimizer"])) if x.size}
        counters = {name: state[name] for name in ("step", "skipped", "streak")}
        return weights | {"state": counters | moments}

    def restore(self, step: int) -> tuple[State, Params | None]:
        program = self.program
        frozen = program.abstract_frozen
        wanted = self._trees(program.abstract, frozen)
        if checkpoint.read_manifest(self.folder.checkpoint(step))["optimizer"] != _shapes(wanted["state"]):
            raise UserError(f"{self.folder.path} was trained with another optimizer. Use that one, or another out.")
        trees = checkpoint.restore(self.folder.checkpoint(step), wanted)
        leaves, structure = jax.tree.flatten(program.abstract["optimizer"])
        moments = [
            trees["state"].pop(f"{i:04}") if x.size else jax.numpy.zeros(x.shape, x.dtype, device=x.sharding)
            for i, x in enumerate(leaves)
        ]
        state = trees["state"] | {
            "weights": trees.get("lora", trees["params"]),
            "optimizer": jax.tree.unflatten(structure, moments),
        }
        return state, trees["params"] if frozen else None

    def log(self, row: dict[str, Any]) -> None:
        if self.events is not None:
            with files.writing(self.folder.path):
                self.folder.append_metrics(row)
                self.events.write(row)
        if self.saving is not None and self.saving.done():
            self.wait()  # report a failed save now, not at the next one

    def save(self, step: int, state: State, frozen: Params | None, val_loss: float | None) -> None:
        self.wait()
        hosts.from_leader(lambda: None)  # the leader has finished tidying up after the last save
        trees = self._trees(state, frozen)
        record = {
            "config": to_record(self.start.config),
            "details": self.start.details,
            "step": step,
            "val_loss": val_loss,
            "optimizer": _shapes(trees["state"]),
            "lora": None if frozen is None else {"rank": self.recipe.lora_rank, "scale": self.program.lora_scale},
        }
        with self._saving_errors():
            finish = checkpoint.start_save(self.folder.checkpoint(step), trees, record, self.start.tokenizer)
        self.saving = self.pool.submit(self._finish, finish)

    def _finish(self, finish: Callable[[], None]) -> None:
        finish()
        if hosts.leads():
            self.folder.prune(self.recipe.keep_checkpoints)

    def wait(self) -> None:
        saving, self.saving = self.saving, None
        if saving is not None:
            with self._saving_errors():
                saving.result()

    @contextlib.contextmanager
    def _saving_errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError
            self.folder.sweep()
            code = files.full_disk_code(error)
            cause = f"the disk is full ({os.strerror(code)})" if code else str(error)[:300]
            raise OSError(
                code or errno.EIO,
                f"A checkpoint could not be saved in {self.folder.path}: {cause}. "
                "The earlier ones are whole. Make room, then run the same command again.",
            ) from error


def _shapes(tree: dict[str, Any]) -> dict[str, list[Any]]:
    return {name: [str(x.dtype), *x.shape] for name, x in tree.items()}
