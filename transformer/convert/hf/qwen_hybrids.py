"""Qwen3-Next and Qwen3.5."""

from transformer.convert.hf.tables import Family

FAMILIES: tuple[Family, ...] = ()
