"""What the tasks that predict tokens share. A target of -1 is not counted."""

import hashlib
import json
from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from train.data.split import report_all_shared
from train.tasks.base import Measured, Task, with_auxiliary
from transformer.config import Config
from transformer.errors import UserError
from transformer.functional.losses import language_model_terms
from transformer.parts import Params
from transformer.storage.placing import targets
from transformer.text.tokenizer import Tokenizer
from transformer.weights.spec import model_spec


class TokenTask(Task):
    """The cross-entropy of a batch's `targets`, plus the losses that the model's parts add."""

    inputs: ClassVar[tuple[str, ...]] = ("tokens",)  # the ids that the model cannot run without
    takes_max_segments = True

    def check(self, config: Config) -> None:
        if config.head == "none":
            raise UserError(
                "This model has no head, so it cannot predict tokens. Use a model with one, or for sentence embeddings "
                "pass --objective contrastive."
            )

    def loss(self, params: Params, batch: Any, config: Config, key: PRNGKeyArray | None) -> Measured:
        return with_auxiliary("cross_entropy", *language_model_terms(params, batch, config, key))

    def val_loss(self, params: Params, batch: Any, config: Config) -> Measured:
        return language_model_terms(params, batch, config, None)[0], {}

    def takes_fillers(self, config: Config) -> bool:
        """A filler has no targets, but a loss that a part adds would count its tokens."""
        if self.is_by_row(config):
            return True
        config = config.replace(vocab_size=config.vocab_size or 2)
        rows = self.recipe.batch_size // self.recipe.micro_batches
        length = min(config.max_len, self.recipe.model.max_len)
        ids = jax.ShapeDtypeStruct((rows, length), np.int32)

        def added(params: Params, batch: Any) -> dict[str, Any]:
            return language_model_terms(params, batch, config, jax.random.key(0))[1]

        batch = dict.fromkeys((*self.inputs, "targets"), ids)
        return not jax.eval_shape(added, targets(model_spec(config), "float32", None), batch)


def token_identity(
    train: Sequence[str], val: Sequence[str], shares: Sequence[float], tokenizer: Tokenizer | None, is_new: bool
) -> dict[str, Any]:
    """From what each source's `describe` gave. Only a mixture has `shares`."""
    if any(described in val for described, share in zip(train, shares or [1], strict=True) if share):
        report_all_shared("a source of the mixture" if shares else "the training data", is_new)
    identity: dict[str, Any] = {"data": train, "mix": list(shares)} if shares else {"data": train[0]}
    identity |= {"val_data": val[0] if len(val) == 1 else val or None, "tokenizer": None}
    if tokenizer is not None:
        vocabulary = json.dumps(tokenizer.backend.get_vocab(), sort_keys=True)
        identity["tokenizer"] = f"hash {hashlib.sha256(vocabulary.encode()).hexdigest()[:16]}"
    return identity
