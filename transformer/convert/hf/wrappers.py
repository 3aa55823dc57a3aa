"""A text model that is stored beside a vision or audio tower. Only the text model is read."""

import re
from collections.abc import Mapping
from typing import Any

from transformer.convert.hf.generation import GENERATION_KEYS, TOKEN_IDS
from transformer.convert.hf.keys import optional
from transformer.convert.hf.tables import Family
from transformer.errors import UserError

TOWER = re.compile(r"(?:model\.)?(vision_tower|visual|audio_tower|multi_modal_projector|embed_vision|embed_audio)\..+")
TEXT_MODEL = re.compile(r"^(model\.)?language_model\.")


def table_name(stored: str, family: Family) -> str:
    """A stored tensor's name in the family's table."""
    name = TEXT_MODEL.sub("", stored) if family.wrappers else stored
    return name.removeprefix(family.prefix)


def tower_of(name: str, family: Family) -> str | None:
    """The module outside the text model that this tensor belongs to, if any."""
    found = TOWER.fullmatch(name) if family.wrappers else None
    return found[1] if found else None


def unwrap(outer: Mapping[str, Any], family: Family) -> dict[str, Any]:
    """The config.json that the text model would have on its own."""
    text = dict(optional(outer, "text_config", dict, "config.json") or {})
    if text.setdefault("model_type", family.model_type) != family.model_type:
        raise UserError(f"A {outer['model_type']} model around a {text['model_type']!r} text model is not supported.")
    for key in family.unused_when_wrapped:
        if text.get(key):
            raise UserError(f"The setting text_config.{key}={text[key]!r} is not supported in {outer['model_type']}.")
    # The head belongs to the outer model, so transformers never asks text_config whether it is tied.
    tie, by_default = family.settings["tie_embeddings"]
    text[tie] = outer.get(tie, by_default) or False
    text |= {key: outer[key] for key in (*TOKEN_IDS, *GENERATION_KEYS) if outer.get(key) is not None}
    declared = optional(outer, "architectures", list, "config.json") or []
    return text | {"architectures": [_text_architecture(str(name), family) for name in declared]}


def _text_architecture(name: str, family: Family) -> str:
    """A name that is not known stays, to be refused."""
    bare, with_head, *_ = family.architectures
    if name.endswith("ForConditionalGeneration"):
        return with_head
    return bare if name == bare.replace("Text", "") else name
