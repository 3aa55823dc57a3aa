"""The tokenizer of a Hugging Face folder."""

from pathlib import Path
from typing import Any

from transformer.formats.files import read_json
from transformer.formats.tokenizer import Tokenizer, read_tokenizer


def read_tokenizer_folder(folder: Path) -> Tokenizer:
    settings: dict[str, Any] = {}
    for name in ("special_tokens_map.json", "tokenizer_config.json"):
        settings |= read_json(folder / name) if (folder / name).is_file() else {}
    if (folder / "chat_template.jinja").is_file():
        settings["chat_template"] = (folder / "chat_template.jinja").read_text(encoding="utf-8")
    return read_tokenizer(folder / "tokenizer.json", settings)
