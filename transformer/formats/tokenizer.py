"""Tokenizer: a Hugging Face `tokenizers` pipeline, and what its special tokens are for."""

import datetime
import functools
import json
import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import tokenizers

from transformer.errors import UserError
from transformer.formats.files import read_json

END, MASK = "<|endoftext|>", "<|mask|>"
# For folders whose tokenizer_config.json leaves a role to its tokenizer class.
USUAL_NAMES = {
    "eos_token": (END, "</s>", "<|end_of_text|>"),
    "bos_token": ("<s>", "<|begin_of_text|>", END),
    "mask_token": (MASK, "[MASK]", "<mask>"),
    "pad_token": ("[PAD]", "<pad>"),
}


class Tokenizer:
    """Text to ids and back. `settings` is a tokenizer_config.json: special tokens and the chat template."""

    def __init__(self, definition: str, settings: Mapping[str, Any] | None = None) -> None:
        self.definition = definition
        self.settings = dict(settings or {})
        self.backend = self._build(parse_special=False)
        self._checked: set[str] = set()

    def _build(self, parse_special: bool) -> tokenizers.Tokenizer:
        try:
            backend = tokenizers.Tokenizer.from_str(self.definition)
        except Exception as error:  # the library raises nothing narrower
            raise UserError(f"tokenizer.json cannot be read: {error}.") from None
        backend.no_truncation()  # a file may ask for either, and would cut text without a word
        backend.no_padding()
        backend.encode_special_tokens = not parse_special
        return backend

    @functools.cached_property
    def _parsing_backend(self) -> tokenizers.Tokenizer:
        return self._build(parse_special=True)

    @functools.cached_property
    def ids(self) -> list[int]:
        """All the ids that can be decoded."""
        return sorted(self.backend.get_vocab().values())

    @property
    def vocab_size(self) -> int:
        return self.ids[-1] + 1

    @functools.cached_property
    def special_ids(self) -> dict[str, int]:
        return {token.content: i for i, token in self.backend.get_added_tokens_decoder().items() if token.special}

    def role(self, role: str) -> str | None:
        """The text of the "eos_token", "bos_token", "mask_token" or "pad_token", if there is one."""
        usual = next((name for name in USUAL_NAMES[role] if name in self.special_ids), None)
        named = self.settings.get(role, usual)
        return named.get("content") if isinstance(named, dict) else named

    def role_id(self, role: str) -> int | None:
        return None if (name := self.role(role)) is None else self.backend.token_to_id(name)

    @property
    def end_ids(self) -> list[int]:
        """The ids that end a generated text."""
        return sorted(i for i in {*self.settings.get("end_ids", ()), self.role_id("eos_token")} if i is not None)

    @functools.cached_property
    def wrapping(self) -> tuple[list[int], list[int]]:
        """The ids that `add_special` puts before and after a text."""
        encoding = self.backend.encode("a")
        added = encoding.special_tokens_mask
        first = added.index(0) if 0 in added else len(added)
        return encoding.ids[:first], [i for i, flag in zip(encoding.ids[first:], added[first:], strict=True) if flag]

    def encode(self, text: str, *, add_special: bool = False, parse_special: bool = False) -> list[int]:
        """`add_special` wraps the text as the model expects. "[MASK]" stays text unless `parse_special`."""
        if not isinstance(text, str):
            raise UserError(f"Expected text, got a {type(text).__name__}.")
        plain = text
        if parse_special:
            plain = functools.reduce(lambda rest, name: rest.replace(name, ""), self.special_ids, text)
        self.check_characters(plain)
        backend = self._parsing_backend if parse_special else self.backend
        return backend.encode(text, add_special_tokens=add_special).ids

    def decode(self, ids: Iterable[int]) -> str:
        numbers = [int(i) for i in ids]
        for number in numbers:
            if not 0 <= number < self.vocab_size:
                raise UserError(f"Token id {number} is out of range: it must be from 0 to {self.vocab_size - 1}.")
        return self.backend.decode(numbers, skip_special_tokens=False)

    def check_characters(self, text: str, source: str = "the text") -> None:
        """Refuse characters that would vanish, and warn of those that become the unknown token."""
        fresh = sorted(set(text) - self._checked)
        if not fresh:
            return
        if any("\ud800" <= c <= "\udfff" for c in fresh):
            raise UserError(f"{source} holds half of a surrogate pair, which is not valid Unicode.")
        unknown = self._unknown_id
        pieces = [e.ids for e in self.backend.encode_batch_fast(fresh, add_special_tokens=False)]
        lost = [c for c, ids in zip(fresh, pieces, strict=True) if (unknown in ids if unknown is not None else not ids)]
        lost = [c for c in lost if self.backend.normalizer is None or self.backend.normalizer.normalize_str(c).strip()]
        if lost:
            listed = ", ".join(map(repr, lost[:10])) + (f" and {len(lost) - 10} more" if len(lost) > 10 else "")
            problem = f"The tokenizer does not know {listed} in {source}"
            if unknown is None:
                raise UserError(
                    f"{problem}. Remove them, or train a new model, without --init, with --tokenizer byte or bpe."
                )
            warnings.warn(f"{problem}; each becomes {self.backend.id_to_token(unknown)}.", stacklevel=3)
        self._checked.update(fresh)

    @functools.cached_property
    def _unknown_id(self) -> int | None:
        if isinstance(self.backend.model, tokenizers.models.Unigram):
            return json.loads(self.definition)["model"].get("unk_id")
        name = getattr(self.backend.model, "unk_token", None)
        return self.backend.token_to_id(name) if name else None

    def encode_chat(self, messages: Sequence[Mapping[str, str]]) -> list[int]:
        """The ids of a conversation up to the assistant's turn. Only the template can write special tokens."""
        typed = [name for name in self.special_ids if any(name in m["content"] for m in messages)]
        if not typed:
            return self.encode(self._render(messages), parse_special=True)
        # Break each typed special token with a noncharacter, which is taken out again after the split.
        special = re.compile("(" + "|".join(map(re.escape, sorted(self.special_ids, key=len, reverse=True))) + ")")
        broken = [
            {**m, "content": special.sub(lambda hit: hit[0][0] + "\ufdd0" + hit[0][1:], m["content"])} for m in messages
        ]
        pieces = enumerate(special.split(self._render(broken)))
        return [i for n, piece in pieces for i in self.encode(piece.replace("\ufdd0", ""), parse_special=n % 2 == 1)]

    def _render(self, messages: Sequence[Mapping[str, str]]) -> str:
        import jinja2.sandbox

        template = self.settings.get("chat_template")
        if isinstance(template, list):
            template = next((entry["template"] for entry in template if entry["name"] == "default"), None)
        if not template:
            raise UserError("This model has no chat template. Use an instruction-tuned model, or a plain prompt.")

        def refuse(message: str) -> None:
            raise jinja2.TemplateError(message)

        sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        sandbox.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
        sandbox.globals |= {"raise_exception": refuse, "strftime_now": lambda f: datetime.datetime.now().strftime(f)}
        roles = {role: self.role(role) or "" for role in USUAL_NAMES}
        try:
            return sandbox.from_string(template).render(messages=messages, add_generation_prompt=True, **roles)
        except Exception as error:  # a template can fail in any way that Python can
            raise UserError(f"The model's chat template failed: {error}") from None

    def __repr__(self) -> str:
        return f"Tokenizer(vocab_size={self.vocab_size})"


def read_tokenizer(path: Path, settings: Mapping[str, Any] | None = None) -> Tokenizer:
    """From a tokenizer.json, or from a folder that holds one with its settings."""
    file = path / "tokenizer.json" if path.is_dir() else path
    if not file.is_file():
        raise UserError(f"{file} is missing. With transformers, AutoTokenizer's save_pretrained writes one.")
    settings = dict(settings or {})
    if path.is_dir():
        for name in ("special_tokens_map.json", "tokenizer_config.json"):
            settings |= read_json(path / name) if (path / name).is_file() else {}
        if (path / "chat_template.jinja").is_file():
            settings["chat_template"] = (path / "chat_template.jinja").read_text(encoding="utf-8")
    return Tokenizer(file.read_text(encoding="utf-8-sig", errors="replace"), settings)
