"""What each layer of a model does, worked out once from its Config."""

from dataclasses import dataclass
from typing import Any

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
    patterns = _patterns(config)
    if not patterns:
        return Plan((config,), config.num_layers)
    depth = config.num_layers
    layers = [{name: values[index % len(values)] for name, values in patterns.items()} for index in range(depth)]
    length = next(n for n in range(1, depth + 1) if layers[n:] == layers[:-n])
    return Plan(tuple(config.replace(**settings) for settings in layers[:length]), depth)


def _patterns(config: Config) -> dict[str, tuple[Any, ...]]:
    """The settings that differ by layer."""
    return {name: value for name, value in vars(config).items() if isinstance(value, tuple) and name != "labels"}


def only_layer(config: Config) -> Config:
    """The Config of a layer that is run on its own, where nothing says which of the model's it is."""
    first, *others = plan_of(config).kinds
    if others:
        name, values = next(iter(_patterns(config).items()))
        raise UserError(
            f"The layers of this Config differ ({name}={values}), so one on its own is ambiguous. "
            f"Give that layer's: config.replace({name}=...)."
        )
    return first


def encoder_of(config: Config) -> Config:
    """An encoder-decoder model's encoder, as a model of its own. It has the decoder's widths, windows and parts."""
    alone = dict(encoder_layers=0, cross_attention=False, start_token=None)
    return config.replace(num_layers=config.encoder_layers, causal=False, head="none", **alone)
