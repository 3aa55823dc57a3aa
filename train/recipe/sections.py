"""A recipe's sections: [model], which is a Config, [optimizer] and [mesh]."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from transformer.config import EXECUTION, Config
from transformer.errors import UserError
from transformer.settings import Settings, check_settings, given, setting, settings_of


@dataclass(frozen=True, kw_only=True)
class Optimizer(Settings):
    name: Literal["adamw", "muon"] = setting("adamw", "the optimizer; muon uses AdamW outside the blocks' matrices")
    learning_rate: float = setting(1e-3, "the peak learning rate; Muon's updates are scaled to AdamW's size", 0, 100)
    weight_decay: float = setting(0.1, "the weight decay on matrices and embeddings", 0, 100)
    beta1: float = setting(0.9, "Adam's beta1, which is also Muon's momentum", 0, 0.999999)
    beta2: float = setting(0.99, "Adam's beta2", 0, 0.999999)
    clip: float = setting(1.0, "clip the global gradient norm to this; 0 turns clipping off", 0, 1e9)
    schedule: Literal["cosine", "wsd"] = setting(
        "cosine", "the learning-rate schedule; wsd is warm-up, a stable phase, then linear decay"
    )
    warmup_steps: int = setting(100, "the number of warm-up steps, up to half of the run", 0, 10**9)
    decay_fraction: float = setting(0.2, "the fraction of the run over which the wsd schedule decays", 0, 1)
    final_fraction: float = setting(0.1, "the final learning rate, as a fraction of the peak", 0, 1)
    multipliers: tuple[str, ...] = setting(
        (), "factors on the learning rate of some weights, by name, as in embed=0.1; 0 freezes them"
    )

    def __post_init__(self) -> None:
        object.__setattr__(self, "multipliers", tuple(f"{name}={x!r}" for name, x in factors(self.multipliers).items()))
        check_settings(self, "optimizer.")


def factors(multipliers: Any) -> dict[str, float]:
    """From a dict, or from texts such as "embed=0.1"."""
    if isinstance(multipliers, Mapping):
        pairs = list(multipliers.items())
    else:
        texts = multipliers if isinstance(multipliers, list | tuple) else [multipliers]
        items = [item for text in texts if text not in (None, "none") for item in str(text).split(",")]
        pairs = [item.partition("=")[::2] for item in items]
    found = {}
    for name, typed in pairs:
        try:
            factor = float(typed)
        except (TypeError, ValueError):
            factor = math.nan
        if not 0 <= factor < math.inf:
            raise UserError(
                f"optimizer.multipliers takes a weight's name and a factor of 0 or more, as in embed=0.1. "
                f"For {name!r} it has {typed!r}."
            )
        found[str(name).strip()] = factor
    return found


@dataclass(frozen=True, kw_only=True)
class MeshSizes(Settings):
    data: int | None = setting(None, "the number of devices for data parallelism; none: all that are left", 1, 2**20)
    fsdp: int = setting(
        1, "the number of devices to shard the weights over (FSDP); `train` chooses it if no mesh is given", 1, 2**20
    )
    tensor: int = setting(1, "the number of devices for tensor parallelism", 1, 2**20)
    sequence: int = setting(1, "the number of devices for context parallelism", 1, 2**20)
    expert: int = setting(1, "the number of devices for expert parallelism", 1, 2**20)

    def __post_init__(self) -> None:
        check_settings(self, "mesh.")


SECTIONS: dict[str, type] = {"model": Config, "optimizer": Optimizer, "mesh": MeshSizes}
# A fine-tune takes these fields of its Config from the recipe. Its window is the recipe's max_len.
TUNABLE = ("dropout", "attention_dropout", "mlp_dropout", "head_dropout", *EXECUTION)
NEW_WEIGHTS = ("init_std", "residual_init")
FREE = ("max_len", "balance_weight", "target_mean", "target_std")  # a fine-tune may differ from its model in these
SHAPE = tuple(name for name in settings_of(Config) if name not in (*TUNABLE, *NEW_WEIGHTS, *FREE))


def is_chosen(model: Config, name: str) -> bool:
    """Whether a recipe asks for this value. A run's own recipe.toml gives none, but holds what was once given."""
    return name in given(model) or getattr(model, name) != getattr(Config, name)
