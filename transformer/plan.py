"""What each layer of a model does, worked out once from its Config."""

from dataclasses import dataclass

from transformer.config import Config
from transformer.errors import UserError


@dataclass(frozen=True)
class Plan:
    """A model's layers are `period` over and over, until there are `depth` of them.

    A layer is described by a Config of its own, in which each setting that may differ has one value.
    """

    period: tuple[Config, ...]
    depth: int

    @property
    def layers(self) -> list[Config]:
        return [self.period[index % len(self.period)] for index in range(self.depth)]

    @property
    def kinds(self) -> list[Config]:
        """The layers that differ from each other."""
        return list(dict.fromkeys(self.period))


def plan_of(config: Config) -> Plan:
    """The plan with the shortest period."""
    if not isinstance(config.window, tuple):
        return Plan((config,), config.num_layers)
    windows = [config.window[index % len(config.window)] for index in range(config.num_layers)]
    length = next(n for n in range(1, len(windows) + 1) if windows[n:] == windows[:-n])
    return Plan(tuple(config.replace(window=window) for window in windows[:length]), config.num_layers)


def only_layer(config: Config) -> Config:
    """The Config of a layer that is run on its own, where nothing says which of the model's it is."""
    first, *others = plan_of(config).kinds
    if others:
        raise UserError(
            f"The layers of this Config differ (window={config.window}), so one on its own is ambiguous. "
            "Give that layer's: config.replace(window=...)."
        )
    return first
