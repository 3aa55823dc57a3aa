"""Refusing a user's loss that leaves out an auxiliary loss, such as the one that balances experts."""

import re
from collections.abc import Callable
from typing import Any

import jax
from jax.interpreters.partial_eval import dce_jaxpr

from transformer.config import Config
from transformer.errors import UserError
from transformer.functional.passes import LOSS_MARK


def require_auxiliary_losses(loss: Callable[..., Any], config: Config, *arguments: Any) -> None:
    """`loss(*arguments)` is one number. What the model gave to `add_loss` must be among the things that make it."""
    traced = jax.make_jaxpr(loss)(*arguments).jaxpr
    needed, _ = dce_jaxpr(traced, [True])
    added, kept = (set(re.findall(rf"{LOSS_MARK}<(.*?)>", str(jaxpr))) for jaxpr in (traced, needed))
    dropped = added - kept - ({"balance"} if config.num_experts and not config.balance_weight else set())
    if dropped:
        raise UserError(
            f"The model has the auxiliary loss {', '.join(map(repr, sorted(dropped)))}, and your loss leaves it out. "
            "With out = tj.forward(...), add the line: loss += sum(out.losses.values()). "
            "To train without it on purpose, add 0 times that sum."
        )
