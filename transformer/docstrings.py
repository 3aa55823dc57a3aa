"""What makes `help()` readable: signatures without their long annotations, and the list of a class's settings."""

import inspect
import textwrap
from collections.abc import Callable
from typing import Any, TypeVar

from transformer.settings import choices, is_per_layer, settings_of

Function = TypeVar("Function", bound=Callable[..., Any])
Class = TypeVar("Class", bound=type)


def plain_signature(function: Function) -> Function:
    """A decorator. Printed, one array annotation can take 300 characters, so the docstring gives the shapes."""
    signature = inspect.signature(function)
    parameters = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
    function.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return function


def lists_settings(cls: Class) -> Class:
    """A decorator for a dataclass. Its docstring then ends with each setting's default, meaning and choices."""
    lines = []
    for name, field in settings_of(cls).items():
        text = field.metadata["help"].replace("; none: ", "; None: ")
        if choices(field):
            text += f". One of {', '.join(map(repr, choices(field)))}"
        if is_per_layer(field):
            text += ". May differ by layer"
        lines += textwrap.wrap(
            f"{name}={field.default!r}: {text}.", 110, initial_indent=" " * 4, subsequent_indent=" " * 8
        )
    cls.__doc__ = "\n".join([inspect.cleandoc(cls.__doc__ or ""), "", "Settings, with their defaults:", *lines])
    plain_signature(cls.__init__)  # type: ignore[misc]
    return cls
