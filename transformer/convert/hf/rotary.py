"""Rotary settings in config.json: one set for the model, or one for each kind of layer."""

import math
from collections.abc import Mapping
from typing import Any

from transformer.config import Config, distinct_layers
from transformer.convert.hf.keys import checked, optional
from transformer.convert.hf.windows import FULL, SLIDING, layer_kinds, shortest_pattern
from transformer.errors import UserError
from transformer.functional.positions import YARN_FAST, YARN_SLOW, yarn_amplitude
from transformer.plan import plan_of

LLAMA3_ROPE = {
    "rope_low_freq_factor": "low_freq_factor",
    "rope_high_freq_factor": "high_freq_factor",
    "rope_original_len": "original_max_position_embeddings",
}
YARN_ONLY = {"beta_fast": YARN_FAST, "beta_slow": YARN_SLOW, "truncate": True, "mscale": None}


def rope_key(settings: Mapping[str, Any]) -> str:
    """transformers 5 writes rope_parameters; older folders have rope_theta and rope_scaling."""
    return "rope_scaling" if settings.get("rope_scaling") else "rope_parameters"


def declared_rope(settings: Mapping[str, Any]) -> dict[str, Any]:
    key = rope_key(settings)
    rope = optional(settings, key, dict, "config.json") or {}
    if any(isinstance(value, dict) for value in rope.values()):
        raise UserError(f"{key} for each kind of layer is not supported.")
    return rope


def read_rope(settings: Mapping[str, Any]) -> dict[str, Any]:
    rope = declared_rope(settings)
    if original := settings.get("original_max_position_embeddings"):
        rope = rope | {"original_max_position_embeddings": original}
    return _fields({"rope_theta": settings.get("rope_theta", 10_000.0)} | rope, settings)


def _fields(rope: Mapping[str, Any], settings: Mapping[str, Any]) -> dict[str, Any]:
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind not in ("default", "linear", "llama3", "yarn"):
        raise UserError(f"The RoPE scaling {kind!r} is not supported. Only linear, llama3 and yarn are.")
    if rope.get("partial_rotary_factor", 1) != 1:
        raise UserError(f"partial_rotary_factor={rope['partial_rotary_factor']} is not supported.")
    for key in ("rope_theta", "factor"):
        if isinstance(rope.get(key), list):
            raise UserError(f"The RoPE {key} in config.json must be one number. It is {rope[key]}.")
    fields = {"rope_theta": rope["rope_theta"]}
    if kind != "default":
        fields |= {"rope_scaling": kind, "rope_factor": rope.get("factor")}
    if kind == "llama3":
        fields |= {ours: rope.get(theirs) for ours, theirs in LLAMA3_ROPE.items()}
    if kind == "yarn":
        for key, only in YARN_ONLY.items():
            if rope.get(key, only) != only:
                raise UserError(f"YaRN with {key}={rope[key]!r} is not supported: it would change the result.")
        _require_usual_amplitude(rope.get("attention_factor"), rope.get("factor"))
    if kind in ("llama3", "yarn"):
        original = rope.get("original_max_position_embeddings")
        fields["rope_original_len"] = original or settings.get("max_position_embeddings")
    return fields


def _require_usual_amplitude(amplitude: Any, factor: Any) -> None:
    """Some folders spell out the attention_factor that YaRN has anyway."""
    if amplitude is None:
        return
    are_numbers = isinstance(amplitude, int | float) and isinstance(factor, int | float)
    if not are_numbers or not math.isclose(amplitude, yarn_amplitude(factor)):
        raise UserError(f"YaRN with attention_factor={amplitude!r} is not supported: it would change the result.")


def with_yarn_context(config: Config) -> Config:
    """Model cards have users add YaRN to config.json, and leave max_position_embeddings as it was."""
    layers = [layer for layer in distinct_layers(config) if layer.rope_scaling == "yarn"]
    stretched = [int(layer.rope_original_len * layer.rope_factor) for layer in layers]
    return config.replace(max_len=max(config.max_len, *stretched)) if stretched else config


def _scaling(layer: Config) -> dict[str, Any] | None:
    if layer.rope_scaling == "none":
        return None
    scaling: dict[str, Any] = {"rope_type": layer.rope_scaling, "factor": layer.rope_factor}
    if layer.rope_scaling == "llama3":
        scaling |= {theirs: getattr(layer, ours) for ours, theirs in LLAMA3_ROPE.items()}
    if layer.rope_scaling == "yarn":
        scaling["original_max_position_embeddings"] = layer.rope_original_len
    return scaling


def write_rope(config: Config) -> dict[str, Any]:
    """The older form, which every version of transformers reads.

    It holds the first layer's settings, so layers that differ do not survive the round trip that an export checks.
    """
    first = plan_of(config).period[0]
    return {"rope_theta": first.rope_theta, "rope_scaling": _scaling(first)}


Bases = Mapping[str, tuple[str, float]]  # a kind of layer: (the older key for its rope_theta, its default)


def read_rope_by_kind(
    settings: Mapping[str, Any], kinds: list[str], bases: Bases, scaled: tuple[str, ...]
) -> dict[str, Any]:
    """`kinds` has each layer's kind. The older key rope_scaling applies to the kinds in `scaled`."""
    declared = optional(settings, "rope_parameters", dict, "config.json") or {}
    if not declared.keys() <= {FULL, SLIDING}:
        raise UserError(f"rope_parameters in config.json must have the keys {FULL} and {SLIDING}.")
    older = optional(settings, "rope_scaling", dict, "config.json") or {}

    by_kind = {}
    for kind in dict.fromkeys(kinds):
        rope = checked(declared.get(kind) or {"rope_type": "default"}, dict, f"rope_parameters.{kind}", "config.json")
        if kind in scaled:
            rope = rope | older
        by_kind[kind] = _fields({"rope_theta": settings.get(*bases[kind])} | rope, settings)

    # A kind with no scaling has a factor of 1. What it does not use follows the other kind, to keep Config short.
    unused = {name: value for own in by_kind.values() for name, value in own.items()} | {"rope_factor": 1.0}
    return {name: shortest_pattern([by_kind[kind].get(name, unused[name]) for kind in kinds]) for name in unused}


def older_scaling(rope: Mapping[str, Any]) -> dict[str, Any] | None:
    """The key rope_scaling, from one kind's rope_parameters."""
    return None if rope["rope_type"] == "default" else {key: x for key, x in rope.items() if key != "rope_theta"}


def write_rope_by_kind(config: Config, bases: Bases) -> dict[str, Any]:
    """rope_parameters, and the older keys for the two bases. One layer speaks for all of its kind."""
    layers = plan_of(config).layers
    examples = dict(zip(layer_kinds(config), layers, strict=True))
    keys: dict[str, Any] = {"rope_parameters": {}}
    for kind, (older_key, _) in bases.items():
        layer = examples.get(kind, layers[0])
        scaling = _scaling(layer) if layer.rope_factor != 1 else None
        keys["rope_parameters"][kind] = {"rope_type": "default", "rope_theta": layer.rope_theta} | (scaling or {})
        keys[older_key] = layer.rope_theta
    return keys
