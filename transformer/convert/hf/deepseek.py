"""DeepSeek-V3."""

from transformer.convert.hf.tables import Family

FAMILIES: tuple[Family, ...] = ()
