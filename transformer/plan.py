"""What each layer of a model does, worked out once from its Config."""

import functools
from dataclasses import dataclass

from transformer.config import Config, by_layer, layer_settings
from transformer.errors import UserError


@dataclass(frozen=True)
class Run:
    """From the layer `start`, the same `size` layers come `repeats` times."""

    start: int
    size: int
    repeats: int

    @property
    def layers(self) -> range:
        return range(self.start, self.start + self.size * self.repeats)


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

    @functools.cached_property
    def runs(self) -> list[Run]:
        """The layers as stretches that repeat, such as 3 dense ones and then 58 with experts. A scan takes each."""
        number = {kind: index for index, kind in enumerate(self.kinds)}
        layers, runs, start = [number[layer] for layer in self.layers], [], 0
        while start < self.depth:
            run = _longest_run(layers, start)
            runs.append(run)
            start = run.layers.stop
            left = self.depth - start
            if 0 < left < run.size and layers[start:] == layers[run.start : run.start + left]:  # a period cut short
                return [*runs, Run(start, left, 1)]
        return runs


def _longest_run(layers: list[int], start: int) -> Run:
    """The run from `start` that spares the compiler the most layers."""
    best = Run(start, 1, 1)
    for size in range(1, (len(layers) - start) // 2 + 1):
        end = start + size
        while layers[end : end + size] == layers[start : start + size]:
            end += size
        if end - start - size > best.size * (best.repeats - 1):
            best = Run(start, size, (end - start) // size)
    return best


def plan_of(config: Config) -> Plan:
    """The plan with the shortest period."""
    return _plan_by_layer(config) if by_layer(config) else Plan((config,), config.num_layers)


@functools.lru_cache(64)
def _plan_by_layer(config: Config) -> Plan:
    layers, depth = layer_settings(config), config.num_layers
    length = next(n for n in range(1, depth + 1) if layers[n:] == layers[:-n])
    return Plan(tuple(config.replace(**settings) for settings in layers[:length]), depth)


def only_layer(config: Config) -> Config:
    """The Config of a layer that is run on its own, where nothing says which of the model's it is."""
    first, *others = plan_of(config).kinds
    if others:
        name, values = next(iter(by_layer(config).items()))
        raise UserError(
            f"The layers of this Config differ ({name}={values}), so one on its own is ambiguous. "
            "Give that layer's: config.layer(index)."
        )
    return first


def encoder_of(config: Config) -> Config:
    """An encoder-decoder model's encoder, as a model of its own. It has the decoder's widths, windows and parts."""
    alone = dict(encoder_layers=0, cross_attention=False, start_token=None)
    return config.replace(num_layers=config.encoder_layers, causal=False, head="none", **alone)
