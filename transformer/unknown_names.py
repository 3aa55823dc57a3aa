"""What to tell someone who gave a setting, an argument or a choice by a name that we do not have."""

import functools
import inspect
import re
from collections.abc import Callable, Collection
from typing import Any, ParamSpec, TypeVar

from transformer.errors import UserError, suggest
from transformer.foreign_names import ATTRIBUTES, Table

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Class = TypeVar("Class", bound=type)
Advice = Callable[[str, Collection[str]], str]  # from the unknown name and the known ones
TYPO = 0.75  # a name that is less alike may well be a setting that we lack, and the closest of ours would mislead


class UnknownNameError(UserError, TypeError):
    """A TypeError too, since that is what Python raises for a keyword that a function does not take."""


def plain_name(typed: str) -> str:
    return typed.strip().lower().lstrip("-").replace("-", "_")


def advise(
    typed: str, known: Collection[str], table: Table, spell: Callable[[str], str] = repr, otherwise: str | None = None
) -> str:
    """Our name for another library's, the right section for a key, or else the closest of the `known` names.

    `spell` writes a known name as the user would type it. `otherwise` takes the place of a list of them all.
    """
    name = plain_name(typed)
    last = name.rpartition(".")[2]
    for row in table:
        if last in row.theirs.split() and (row.ours is None or row.ours in known):
            question = "" if row.ours is None else f"Did you mean {spell(row.ours)}?"
            remark = re.sub(r"`(.+?)`", lambda found: spell(found[1]), row.remark)
            return f"{question} {remark}".strip()
    by_last_part: dict[str, str] = {}
    for key in known:
        by_last_part.setdefault(key.rpartition(".")[2], key)
    if "." in name and last not in by_last_part:
        return suggest(name, known, spell, otherwise, TYPO)
    return suggest(last, by_last_part, lambda close: spell(by_last_part[close]), otherwise, TYPO)


def advice_from(table: Table) -> Advice:
    return lambda name, known: advise(name, known, table)


def explains_keywords(advice: Advice) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """A decorator. The function then answers an unknown keyword with `advice`, in place of Python's bare TypeError."""

    def decorate(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        known = [name for name in inspect.signature(function).parameters if name != "self"]

        @functools.wraps(function)
        def checked(*args: Arguments.args, **keywords: Arguments.kwargs) -> Result:
            for name in keywords:
                if name not in known:
                    raise UnknownNameError(f"{function.__qualname__} has no argument {name!r}. {advice(name, known)}")
            return function(*args, **keywords)

        return checked

    return decorate


def explains_attributes(cls: Class) -> Class:
    """A decorator. Asked for a method or an attribute of transformers, the class then says what to use here."""
    remarks = {name: row.remark for row in ATTRIBUTES for name in row.theirs.split()}

    def missing(self: Any, name: str) -> Any:
        if name in remarks:
            raise AttributeError(f"{cls.__name__} has no {name!r}. {remarks[name]}")
        return object.__getattribute__(self, name)  # for Python's own error, or the one that a property raised

    cls.__getattr__ = missing  # type: ignore[attr-defined]
    return cls
