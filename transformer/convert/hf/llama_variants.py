"""SmolLM3, Phi-3 and OLMo 3."""

from transformer.convert.hf.tables import Family

FAMILIES: tuple[Family, ...] = ()
