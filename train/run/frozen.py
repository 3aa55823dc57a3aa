"""The frozen weights of a live run: written before the first checkpoint that needs them, and again if they are lost."""

from pathlib import Path

from train.devices import hosts
from train.terminal import say
from train.trainer import Trainer
from transformer.errors import UserError
from transformer.parts import Params
from transformer.storage import checkpoint, frozen
from transformer.storage.run_folder import RunFolder


class FrozenWeights:
    """Every process calls each method."""

    def __init__(self, folder: RunFolder, trainer: Trainer) -> None:
        self.folder, self.trainer = folder, trainer
        self.stored: str | None = None  # their fingerprint, once they are known to be whole on the disk

    def keep(self, weights: Params) -> str:
        """See that they are stored, and return their fingerprint."""
        if self.stored is None:
            name = frozen.fingerprint(weights)
            if self._fault(name) is not None:
                hosts.from_leader(self.folder.discard_frozen)
                frozen.save(self.folder.frozen, weights, name)
            self.stored = name
        return self.stored

    def read(self, path: Path) -> Params:
        return checkpoint.restore(path, {"params": self.trainer.functions.abstract_initial})["params"]

    def restore(self, name: str) -> Params:
        """The weights with this fingerprint. Every checkpoint needs them, so there is none to fall back to."""
        fault = self._fault(name)
        if fault is None:
            self.stored = name
            return self.read(self.folder.frozen)
        init = self.trainer.recipe.init
        problem = f"The run's frozen weights, in {self.folder.frozen}, {fault}"
        advice = "Put back a copy of that folder, or name the model that the run began with in --init."
        try:
            weights = self.trainer.functions.initial_weights(self.trainer.new_state()[1])
        except UserError as error:
            raise UserError(f"{problem}, and {init} cannot be read. {advice} ({error})") from None
        if weights is None or frozen.fingerprint(weights) != name:
            raise UserError(f"{problem}, and {init} now has other weights. {advice}")
        if hosts.leads():
            say(f"{problem}. Writing them again from {init}.")
        return weights

    def _fault(self, name: str) -> str | None:
        return hosts.from_leader(lambda: frozen.fault(self.folder.frozen, name))
