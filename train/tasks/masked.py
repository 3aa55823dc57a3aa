"""Masked language modelling (MLM), for an encoder."""

import numpy as np

from train.data.datasets import Batch, MakeBatch
from train.data.windows import Rows, scramble
from train.tasks.language import LanguageTask, id_batch
from transformer.config import Config
from transformer.errors import UserError
from transformer.text.tokenizer import Tokenizer


class Masked(LanguageTask):
    """BERT's rule: of the chosen tokens, 80% become the mask, 10% a random token, and 10% stay."""

    overlap = 0

    def check(self, config: Config) -> None:
        if config.causal:
            raise UserError("The masked objective needs a bidirectional model. Set model.causal to false.")
        super().check(config)

    def batch_maker(self, tokenizer: Tokenizer | None) -> MakeBatch:
        mask_id = None if tokenizer is None else tokenizer.role_id("mask_token")
        if tokenizer is None or mask_id is None:
            raise UserError(
                "An encoder needs a mask token. Use --tokenizer char, byte, bpe or BERT's, or `prepare --masked`."
            )
        special = np.array(list(tokenizer.special_ids.values()))
        ordinary = np.setdiff1d(tokenizer.ids, special)

        def masked_batch(rows: Rows, keys: np.ndarray) -> Batch:
            pick, fate, other = (scramble(keys[:, None], np.arange(rows.ids.shape[1]), n) for n in range(3))
            chosen = rows.scored & ~np.isin(rows.ids, special) & (pick / 2.0**64 < self.recipe.mask_rate)
            shown = np.select([fate % 10 < 8, fate % 10 == 8], [mask_id, ordinary[other % len(ordinary)]], rows.ids)
            tokens, hidden = np.where(chosen, shown, rows.ids), np.where(chosen, rows.ids, -1)
            return id_batch(tokens=tokens, targets=hidden, segment_ids=rows.documents) | {"mask": rows.real}

        return masked_batch
