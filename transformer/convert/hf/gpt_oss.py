"""gpt-oss."""

from transformer.convert.hf.tables import Family

FAMILIES: tuple[Family, ...] = ()
