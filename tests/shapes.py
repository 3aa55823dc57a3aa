"""The checker that jaxtyping's import hook applies to the source: arrays have their annotated shapes and dtypes.

It judges a call only once that has returned, so that bad input meets the product's own error and not this one.
NumPy's arrays and JAX's count alike, and what is not an array is left to mypy.
"""

import functools
import inspect
import types
import typing

from jaxtyping import AbstractArray


def _arrays(annotation):
    """The array types among an annotation's alternatives."""
    if typing.get_origin(annotation) in (typing.Union, types.UnionType):
        return [array for alternative in typing.get_args(annotation) for array in _arrays(alternative)]
    if inspect.isclass(annotation) and issubclass(annotation, AbstractArray):
        return [annotation.dtype[typing.Any, annotation.dim_str]]
    return []


def _check(name, value, annotation):
    if typing.get_origin(annotation) is tuple and isinstance(value, tuple):
        for item, item_annotation in zip(value, typing.get_args(annotation), strict=False):
            _check(name, item, item_annotation)
    elif hasattr(value, "shape") and hasattr(value, "dtype") and (allowed := _arrays(annotation)):
        assert isinstance(value, tuple(allowed)), f"{name} is {value.dtype}{list(value.shape)}, not {annotation}"


def checked(function):
    """jaxtyping calls this on two stand-ins for each function: one runs before it, and one after, with its result."""
    signature = inspect.signature(function)
    if signature.return_annotation is typing.Any or "jaxtyping" not in str(signature):
        return function

    @functools.wraps(function)
    def after(*args, **kwargs):
        for name, value in signature.bind(*args, **kwargs).arguments.items():
            _check(name, value, signature.parameters[name].annotation)
        result = function(*args, **kwargs)
        _check("the result", result, signature.return_annotation)
        return result

    return after
