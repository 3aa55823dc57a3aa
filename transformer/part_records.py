"""What is stored of a part or a score_mod: its name and its settings, and never its code."""

import dataclasses
import enum
import functools
import hashlib
import importlib
import inspect
import math
import warnings
from collections.abc import Callable, Iterable, Mapping, Set
from typing import Any

from transformer.errors import UserError, suggest
from transformer.parts import Part, own_function

Code = Part | Callable[..., Any]
# What a caller supplies. A file of parts gives each under the name of its variable.
Parts = Iterable[Code] | Mapping[str, Code]
LISTED_NUMBERS = 16  # a larger array is recorded by its hash
# The library's own parts by name, each a Part or a PartWithSettings class. They load on first use.
BUILT_IN = {
    "multi_head_attention": "transformer.functional.block:ATTENTION",
    "feed_forward": "transformer.functional.block:FEED_FORWARD",
    "experts": "transformer.functional.experts:EXPERTS",
    "delta": "transformer.sublayers.delta:GatedDeltaNet",
    "gated_attention": "transformer.sublayers.gated_attention:GatedAttention",
    "latent_attention": "transformer.sublayers.latent_attention:LatentAttention",
    "sink_attention": "transformer.sublayers.sink_attention:SinkAttention",
    "partial_rope": "transformer.sublayers.partial_rope:PartialRope",
    "value_embeddings": "transformer.sublayers.value_embeddings:ValueEmbeddings",
    "routed_experts": "transformer.sublayers.routed_experts:RoutedExperts",
    "clamped_experts": "transformer.sublayers.clamped_experts:ClampedExperts",
    "olmo_attention": "transformer.sublayers.olmo_attention:OlmoAttention",
    "gemma_attention": "transformer.sublayers.gemma_attention:GemmaAttention",
    "gemma_feed_forward": "transformer.sublayers.gemma_feed_forward:GemmaFeedForward",
}
OURS = "tj."  # before a built-in part's name in a record, so that it never stands in for a user's of that name


def built_in_part(name: str, settings: Mapping[str, Any]) -> Part:
    """A record chooses from BUILT_IN, and gives plain values. Nothing that it says is imported or run."""
    if name not in BUILT_IN:
        raise UserError(f"This release has no built-in part {name!r}. {suggest(name, BUILT_IN)}")
    module, _, variable = BUILT_IN[name].partition(":")
    found = getattr(importlib.import_module(module), variable)
    known = [] if isinstance(found, Part) else [field.name for field in dataclasses.fields(found) if field.init]
    for key in settings:
        if key not in known:
            advice = suggest(key, known) if known else "It has none."
            raise UserError(f"The part {name!r} has no setting {key!r}. {advice}")
    return found if isinstance(found, Part) else found(**{key: _hashable(x) for key, x in settings.items()})


def _hashable(value: Any) -> Any:
    return tuple(map(_hashable, value)) if isinstance(value, list | tuple) else value


def is_built_in(code: Code | tuple[Part | None, ...]) -> bool:
    """Whether its name and its settings are enough to make it again, or those of each layer's part."""
    if isinstance(code, tuple):
        return all(part is None or is_built_in(part) for part in code)
    if not isinstance(code, Part) or code.name not in BUILT_IN:
        return False
    try:
        return built_in_part(code.name, own_settings(code)) == code
    except UserError:
        return False


def recorded_name(code: Code) -> str:
    if is_built_in(code):
        return OURS + name_of(code)
    if name_of(code).startswith(OURS):
        raise UserError(f"Names that begin with {OURS!r} are for built-in parts. Rename {name_of(code)!r}.")
    return name_of(code)


def name_of(code: Code) -> str:
    if isinstance(code, Part):
        return code.name
    function = getattr(code, "func", code)  # functools.partial
    return getattr(function, "__name__", type(function).__name__)


def own_settings(code: Any) -> dict[str, Any]:
    """As JSON values: a partial's arguments, a dataclass's fields, and a Part's `settings` and its functions'."""
    if isinstance(code, Part):
        return _part_settings(code)
    code = own_function(code)
    if isinstance(code, functools.partial):
        arguments = dict(zip(_argument_names(code), code.args, strict=True)) | code.keywords
        return own_settings(code.func) | _plain(arguments)
    if inspect.ismethod(code):
        return own_settings(code.__self__)
    if dataclasses.is_dataclass(code) and not isinstance(code, type):
        return _plain(_fields(code))
    if hasattr(code, "__wrapped__"):  # jax.jit, jax.checkpoint and other decorators
        return own_settings(code.__wrapped__)
    return {}


def _part_settings(part: Part) -> dict[str, Any]:
    of_subclass = {name: x for name, x in _fields(part).items() if name not in Part.__dataclass_fields__}
    settings = _plain({**part.settings, **of_subclass})
    for role, function in (("apply", own_function(part.apply)), ("weights", part.weights), ("state", part.state)):
        if getattr(function, "__self__", None) is part:
            continue
        for name, value in own_settings(function).items():
            disagrees = settings.get(name, value) != value
            settings[f"{role}.{name}" if disagrees else name] = value
    return settings


def _fields(instance: Any) -> dict[str, Any]:
    """A field that equality ignores, such as a cache, is no setting."""
    return {field.name: getattr(instance, field.name) for field in dataclasses.fields(instance) if field.compare}


def _argument_names(bound: functools.partial[Any]) -> list[str]:
    try:
        parameters = list(inspect.signature(bound.func).parameters.values())
    except ValueError:  # some built-in functions have no signature
        parameters = []
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return [names[place] if place < len(names) else f"argument {place}" for place in range(len(bound.args))]


def _plain(value: Any) -> Any:
    """A JSON value that is the same in every process."""
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, Set):
        return sorted(map(_plain, value), key=repr)
    if isinstance(value, type):
        return value.__name__
    if hasattr(value, "tolist"):
        return _plain_array(value)
    if isinstance(value, Part) or callable(value) or dataclasses.is_dataclass(value):
        return describe(name_of(value), own_settings(value))
    text = repr(value)
    return type(value).__name__ if " at 0x" in text else text


def _plain_array(array: Any) -> Any:
    import numpy as np  # here, so that --help answers at once

    array = np.asarray(array)
    if array.size <= LISTED_NUMBERS:
        return _plain(array.tolist())
    return f"{array.dtype}{list(array.shape)} of hash {hashlib.sha256(array.tobytes()).hexdigest()[:16]}"


def describe(name: str, settings: Mapping[str, Any] | None) -> str:
    """Such as `alibi(strength=0.5)`."""
    if not settings:
        return name
    return f"{name}({', '.join(f'{key}={value!r}' for key, value in sorted(settings.items()))})"


def suits(field: str, code: Any) -> bool:
    """Whether `code` is of the kind that this field of Config takes."""
    return callable(code) and not isinstance(code, Part) if field == "score_mod" else isinstance(code, Part)


def find_part(field: str, name: str, settings: Mapping[str, Any] | None, parts: Parts) -> Code:
    """The one of `parts` that a record describes. The first release recorded no settings, so any will do for it."""
    if name.startswith(OURS) and field != "score_mod":
        return built_in_part(name.removeprefix(OURS), settings or {})
    supplied = parts.values() if isinstance(parts, Mapping) else parts
    named = [code for code in supplied if suits(field, code) and name_of(code) == name]
    built_with = f"This model was built with the {field} {name!r}"
    if not named:
        raise UserError(
            f"{built_with}, which is code and is not stored. "
            "Pass --parts FILE.py, a file that defines it, or in Python load(path, parts=[...])."
        )
    if settings is None:
        # A file that holds `partial(alibi, strength=2)` must also hold `alibi`.
        wrapped = [getattr(code, "func", None) for code in named] if isinstance(parts, Mapping) else []
        fitting = [code for code in named if code not in wrapped]
        if len(fitting) == 1 < len(named):
            taken = describe(name, own_settings(fitting[0]))
            warnings.warn(f"{built_with}, whose settings were not recorded. It takes {taken}.", stacklevel=2)
    else:
        fitting = [code for code in named if own_settings(code) == settings]
    if not fitting:
        offered = ", ".join(describe(name, own_settings(code)) for code in named)
        raise UserError(
            f"This model was built with the {field} {describe(name, settings)}, and was given {offered}. "
            "Supply it with the same settings."
        )
    if any(code != fitting[0] for code in fitting):
        doubt = f"{built_with}, and its record cannot tell apart the {len(fitting)} of that name"
        if isinstance(parts, Mapping):
            raise UserError(f"{doubt}. List only the right one in the file's __all__.")
        warnings.warn(f"{doubt}. It takes the first.", stacklevel=2)
    return fitting[0]
