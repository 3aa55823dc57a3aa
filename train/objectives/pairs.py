"""Predicting a target's next token, given its source."""

from train.objectives.language import TokenObjective
from train.start.model import InitialModel
from train.start.pair_feed import PairCorpus, open_pairs
from transformer.config import Config
from transformer.errors import UserError
from transformer.functional.cache import require_causal
from transformer.storage.run_folder import RunFolder


class Pairs(TokenObjective):
    inputs = ("tokens", "source")

    def check(self, config: Config) -> None:
        if not config.encoder_layers:
            raise UserError(
                "The pairs objective needs an encoder to read the sources. Set --model.encoder-layers, or use the "
                "translate recipe."
            )
        require_causal(config, "The pairs objective")
        super().check(config)

    def open(self, initial: InitialModel, folder: RunFolder | None) -> tuple[PairCorpus, InitialModel]:
        self.check(initial.config)
        return open_pairs(self.recipe, initial, folder)
