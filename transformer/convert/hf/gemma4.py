"""Gemma 4."""

from transformer.convert.hf.tables import Family

FAMILIES: tuple[Family, ...] = ()
