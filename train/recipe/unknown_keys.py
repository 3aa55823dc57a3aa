"""Advice on an unknown recipe key, in the spelling of wherever it was given: TOML, a flag, `Recipe` or `fit`."""

from collections.abc import Collection

from transformer.foreign_names import RECIPE, Table
from transformer.settings import flag
from transformer.unknown_names import advise

FIT = "fit."
IN_PYTHON = [row.ours for row in RECIPE if row.ours and row.ours.startswith(FIT)]
ALL_KEYS = "`transformer train --help-all` lists the settings."


def _in_fit(key: str) -> str:
    return f"fit({key.removeprefix(FIT)}=...)"


def _as_key(key: str) -> str:
    return _in_fit(key) if key.startswith(FIT) else repr(key)


def _as_flag(key: str) -> str:
    return _in_fit(key) if key.startswith(FIT) else repr(flag(key))


def _as_argument(key: str) -> str:
    if key.startswith(FIT):
        return _in_fit(key)
    section, _, name = key.rpartition(".")
    return f"Recipe({section}={{{name!r}: ...}})" if section else f"Recipe({name}=...)"


def advise_key(name: str, keys: Collection[str]) -> str:
    return advise(name, [*keys, *IN_PYTHON], RECIPE, _as_key, ALL_KEYS)


def advise_flag(name: str, keys: Collection[str], table: Table, otherwise: str) -> str:
    return advise(name, [*keys, *IN_PYTHON] if table is RECIPE else keys, table, _as_flag, otherwise)


def advise_argument(name: str, keys: Collection[str], of_fit: Collection[str] = ()) -> str:
    """For `Recipe`, or for `fit` if `of_fit` names its arguments. One of those wins over a key of the same name."""

    def spell(key: str) -> str:
        return _in_fit(key) if key in of_fit else _as_argument(key)

    return advise(name, [*of_fit, *keys, *IN_PYTHON], RECIPE, spell, ALL_KEYS)
