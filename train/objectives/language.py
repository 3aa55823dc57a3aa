"""What a model is asked to predict: the next token, or masked ones. A target of -1 is not counted."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from jaxtyping import Int

from train.data.windows import Rows, scramble
from transformer.config import Config
from transformer.errors import UserError
from transformer.functional.cache import require_causal
from transformer.text.tokenizer import Tokenizer

Batch = dict[str, np.ndarray]


def _batch(**arrays: np.ndarray | None) -> Batch:
    return {name: x.astype(np.int32) for name, x in arrays.items() if x is not None}


@dataclass(frozen=True)
class NextToken:
    overlap: ClassVar[int] = 1

    def __call__(self, rows: Rows, keys: np.ndarray) -> Batch:
        # Padding follows the real tokens, so causality already hides it.
        counted, documents = rows.scored[:, 1:], rows.documents
        if documents is not None:
            counted, documents = counted & (documents[:, 1:] == documents[:, :-1]), documents[:, :-1]
        return _batch(tokens=rows.ids[:, :-1], targets=np.where(counted, rows.ids[:, 1:], -1), segment_ids=documents)


@dataclass(frozen=True)
class Masked:
    """BERT's rule: of the chosen tokens, 80% become the mask, 10% a random token, and 10% stay."""

    overlap: ClassVar[int] = 0
    rate: float
    mask_id: int
    special: Int[np.ndarray, " N"]
    ordinary: Int[np.ndarray, " M"]

    def __call__(self, rows: Rows, keys: np.ndarray) -> Batch:
        pick, fate, other = (scramble(keys[:, None], np.arange(rows.ids.shape[1]), n) for n in range(3))
        chosen = rows.scored & ~np.isin(rows.ids, self.special) & (pick / 2.0**64 < self.rate)
        shown = np.select(
            [fate % 10 < 8, fate % 10 == 8], [self.mask_id, self.ordinary[other % len(self.ordinary)]], rows.ids
        )
        batch = _batch(
            tokens=np.where(chosen, shown, rows.ids), targets=np.where(chosen, rows.ids, -1), segment_ids=rows.documents
        )
        return batch | {"mask": rows.real}


Objective = NextToken | Masked


def check_objective(name: str, config: Config) -> None:
    if name == "next_token":
        require_causal(config, "The next-token objective")
    if name == "masked" and config.causal:
        raise UserError("The masked objective needs a bidirectional model. Set model.causal to false.")
    if config.head == "none":
        raise UserError("This model has no head, so it cannot predict tokens. Use a model with one.")


def make_objective(config: Config, tokenizer: Tokenizer | None, mask_rate: float = 0.15) -> Objective:
    if config.causal:
        return NextToken()
    mask_id = None if tokenizer is None else tokenizer.role_id("mask_token")
    if tokenizer is None or mask_id is None:
        raise UserError(
            "An encoder needs a mask token. Use --tokenizer char, byte, bpe or BERT's, or `prepare --masked`."
        )
    special = np.array(list(tokenizer.special_ids.values()))
    return Masked(mask_rate, mask_id, special, np.setdiff1d(tokenizer.ids, special))
