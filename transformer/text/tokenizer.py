"""Tokenizer: a Hugging Face `tokenizers` pipeline, and what its special tokens are for."""

import functools
import itertools
import json
import operator
import re
import secrets
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NoReturn

import tokenizers

from transformer.arguments import as_texts, one_of, whole_number
from transformer.errors import UserError
from transformer.text.batches import TokenBatch, encode_rows, pad_rows
from transformer.text.chat import render_chat
from transformer.unknown_names import explains_attributes

END, MASK = "<|endoftext|>", "<|mask|>"
REPLACEMENT = "\ufffd"  # stands for bytes that are no character
BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")  # how a tokenizer with byte fallback names a byte
# For folders whose tokenizer_config.json leaves a role to its tokenizer class.
USUAL_NAMES = {
    "eos_token": (END, "</s>", "<|end_of_text|>"),
    "bos_token": ("<s>", "<|begin_of_text|>", END),
    "mask_token": (MASK, "[MASK]", "<mask>"),
    "pad_token": ("[PAD]", "<pad>"),
}

SIDES = ("left", "right")
TRUNCATIONS = (False, True, "longest_first", "only_first", "only_second")
NO_LIMIT = 1e20  # a model_max_length above this stands for none


PARSE_SPECIAL = "parses special tokens"  # a key of `settings` that no file has, for a task that was asked to
DROPS_UNKNOWN = "drops unknown characters"  # another, for a run that must go on with the characters that it has


class CharacterSet:
    """Finds the characters that a text adds to those seen before, several times as fast as `set(text)` does."""

    def __init__(self) -> None:
        self.characters: set[str] = set()
        self._ascii = b""

    def missing(self, text: str) -> set[str]:
        rest = text.encode(errors="surrogatepass").translate(None, delete=self._ascii)
        return set(rest.decode(errors="surrogatepass")) - self.characters

    def update(self, characters: Iterable[str]) -> None:
        for character in characters:
            self.characters.add(character)
            if character.isascii():
                self._ascii += character.encode()


@explains_attributes
class Tokenizer:
    """Turns text into token ids and back. A `Model` has one, as `model.tokenizer`.

    Args:
        definition: The text of a tokenizer.json.
        settings: The contents of a tokenizer_config.json, which names the special tokens and the chat template.

    Example:
        >>> import transformer as tj
        >>> tokenizer = tj.load("distilbert/distilgpt2").tokenizer
        >>> tokenizer.encode("Hello world"), tokenizer.decode([15496, 995])
        ([15496, 995], 'Hello world')
    """

    def __init__(self, definition: str, settings: Mapping[str, Any] | None = None) -> None:
        self.definition = definition
        self.settings = dict(settings or {})
        self.backend = self._build(parse_special=self.settings.get(PARSE_SPECIAL, False))
        self._checked = CharacterSet()
        self._cutting_backends: dict[bool, tokenizers.Tokenizer] = {}  # `batch` alone uses these, and sets them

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

    @functools.cached_property
    def special_pattern(self) -> re.Pattern[str]:
        """Finds the special tokens that are typed in a text."""
        return any_of(self.special_ids)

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
        closing = itertools.compress(encoding.ids[first:], added[first:])
        return encoding.ids[:first], list(closing)

    def __call__(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise TypeError("A Tokenizer is not callable. Use tokenizer.encode(text), or tokenizer.batch(texts) to pad.")

    def encode(self, text: str, *, add_special: bool = False, parse_special: bool = False) -> list[int]:
        """Return the token ids of a text.

        `add_special` adds the tokens that the model expects around a text, such as [CLS] and [SEP]. A special token
        that is typed in the text, such as "[MASK]", stays plain text unless `parse_special` is true.
        """
        if not isinstance(text, str):
            raise UserError(f"Expected text, got a {type(text).__name__}.")
        self.check_characters(self.special_pattern.sub("", text) if parse_special else text)
        backend = self._parsing_backend if parse_special else self.backend
        return backend.encode(text, add_special_tokens=add_special).ids

    def encode_batch(self, texts: list[str], *, parse_special: bool = False) -> list[list[int]]:
        """`encode` on all cores, for texts that have been through `check_characters`."""
        backend = self._parsing_backend if parse_special else self.backend
        return [encoding.ids for encoding in backend.encode_batch_fast(texts, add_special_tokens=False)]

    def batch(
        self,
        texts: str | Sequence[str],
        pairs: str | Sequence[str] | None = None,
        *,
        max_length: int | None = None,
        truncation: bool | Literal["longest_first", "only_first", "only_second"] = False,
        padding: Literal["longest", "max_length"] = "longest",
        padding_side: Literal["left", "right"] | None = None,
        add_special: bool = True,
        parse_special: bool = False,
    ) -> TokenBatch:
        """Tokenize and pad texts, and return a `TokenBatch` of [batch, length] arrays for `forward`.

        Args:
            texts: A text or a list of texts, one for each row.
            pairs: A second text for each row, for a model that reads pairs.
            max_length: The most tokens in a row. If truncation or padding needs it, it defaults to the tokenizer's.
            truncation: How to cut a longer row, as in transformers. With False, such a row raises an error.
            padding: Pad to the "longest" row, or to "max_length".
            padding_side: "left" or "right". The default is the tokenizer's.
            add_special, parse_special: As in `encode`.

        Example:
            >>> import transformer as tj
            >>> tokenizer = tj.load("distilbert/distilgpt2").tokenizer
            >>> tokenizer.batch(["Hello world", "Hello"]).mask.tolist()
            [[True, True], [True, False]]
        """
        firsts = as_texts("texts", texts)
        seconds = [] if pairs is None else as_texts("pairs", pairs)
        if pairs is not None and len(firsts) != len(seconds):
            raise UserError(f"pairs must have one entry for each text. Got {len(seconds)} for {len(firsts)}.")
        for text in (*firsts, *seconds):
            self.check_characters(self.special_pattern.sub("", text) if parse_special else text)
        strategy = one_of("truncation", truncation, TRUNCATIONS) or None
        if strategy and not isinstance(strategy, str):
            strategy = "longest_first"
        is_fixed = one_of("padding", padding, ("longest", "max_length")) == "max_length"
        side = one_of("padding_side", padding_side or self.settings.get("padding_side", "right"), SIDES)
        if max_length is not None:
            max_length = whole_number("max_length", max_length, least=1)
        elif strategy or is_fixed:
            max_length = self._declared_length()

        if parse_special not in self._cutting_backends:
            self._cutting_backends[parse_special] = self._build(parse_special)
        backend, cut_side = self._cutting_backends[parse_special], self.settings.get("truncation_side", "right")
        inputs = firsts if pairs is None else list(zip(firsts, seconds, strict=True))
        rows = encode_rows(backend, inputs, add_special, max_length, strategy, cut_side)
        return pad_rows(rows, max_length if is_fixed else None, self._pad_id, side)

    def _declared_length(self) -> int:
        declared = self.settings.get("model_max_length")
        if declared is None or declared > NO_LIMIT:
            raise UserError("This tokenizer declares no length to cut or pad to. Give max_length.")
        return int(declared)

    @property
    def _pad_id(self) -> int:
        """The mask hides padding, so any id serves a tokenizer that has no pad token."""
        for role in ("pad_token", "eos_token"):
            if (number := self.role_id(role)) is not None:
                return number
        return 0

    def decode(self, ids: Iterable[int]) -> str:
        """Return the text of some token ids, special tokens included. Bytes that are not valid UTF-8 become U+FFFD."""
        numbers = checked_ids(ids, self.vocab_size)
        text = self.backend.decode(numbers, skip_special_tokens=False)
        if REPLACEMENT not in text or not self._has_byte_fallback:
            return text
        tokens = filter(None, map(self.backend.id_to_token, numbers))
        return self.backend.decoder.decode(_mend_bytes(tokens))

    @functools.cached_property
    def _has_byte_fallback(self) -> bool:
        decoder = self.backend.decoder
        return decoder is not None and "<0x41>" not in decoder.decode(["<0x41>"])

    def check_characters(self, text: str, source: str = "the text") -> None:
        """Refuse characters that would vanish, and warn of those that become the unknown token."""
        fresh = sorted(self._checked.missing(text))
        if not fresh:
            return
        if any("\ud800" <= c <= "\udfff" for c in fresh):
            raise UserError(f"{source} holds half of a surrogate pair, which is not valid Unicode.")
        unknown = self._unknown_id
        pieces = [e.ids for e in self.backend.encode_batch_fast(fresh, add_special_tokens=False)]
        lost = [character for character, ids in zip(fresh, pieces, strict=True) if self._is_lost(character, ids)]
        if lost:
            listed = ", ".join(map(repr, lost[:10]))
            if len(lost) > 10:
                listed += f" and {len(lost) - 10} more"
            problem = f"The tokenizer does not know {listed} in {source}"
            if unknown is None and not self.settings.get(DROPS_UNKNOWN):
                raise UserError(
                    f"{problem}, because its vocabulary has only the characters of the text that it was built from. "
                    "Remove what it lacks from your text. To read any text, a model must be trained from scratch with "
                    "--tokenizer byte or bpe."
                )
            fate = "is left out" if unknown is None else f"becomes {self.backend.id_to_token(unknown)}"
            warnings.warn(f"{problem}; each {fate}.", stacklevel=3)
        self._checked.update(fresh)

    def _is_lost(self, character: str, ids: list[int]) -> bool:
        """Whether it vanishes or is unknown, unless the normalizer means it to count as white space or nothing."""
        is_known = bool(ids) if self._unknown_id is None else self._unknown_id not in ids
        if is_known:
            return False
        normalizer, splitter = self.backend.normalizer, self.backend.pre_tokenizer
        if character.isspace() and splitter is not None and not splitter.pre_tokenize_str(character):
            return False  # it only separates words
        return normalizer is None or bool(normalizer.normalize_str(character).strip())

    @functools.cached_property
    def _unknown_id(self) -> int | None:
        if isinstance(self.backend.model, tokenizers.models.Unigram):
            return json.loads(self.definition)["model"].get("unk_id")
        name = getattr(self.backend.model, "unk_token", None)
        return self.backend.token_to_id(name) if name else None

    def encode_chat(self, messages: Sequence[Mapping[str, Any]], **variables: Any) -> list[int]:
        """The ids of a conversation up to the assistant's turn. Only the template can write special tokens.

        `variables`, such as `tools` and `enable_thinking`, go to the template.
        """
        return self._encode_rendered(self._render_chat(messages, variables))

    def _render_chat(
        self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any], opens_reply: bool = True
    ) -> str:
        """The template's text, with an alias for each special token that is typed in a message."""

        def to_alias(text: str) -> str:
            return self.special_pattern.sub(lambda found: self._aliases[found[0]], text)

        return render_chat(messages, self.settings, self._named_tokens(), to_alias, opens_reply, variables)

    def _encode_rendered(self, text: str) -> list[int]:
        names, typed = self._aliased
        if not typed.search(text):
            return self.encode(text, parse_special=True)
        # Swap them: what was typed is text again, and the template's own tokens are aliases, which are parsed.
        # The conversation is still tokenised whole, so no piece of it is taken for the start of a text.
        self.check_characters(typed.sub(lambda found: names[found[0]], self.special_pattern.sub("", text)))
        swaps = names | self._aliases
        swapped = any_of(swaps).sub(lambda found: swaps[found[0]], text)
        backend = self._alias_backend
        real_ids = {backend.token_to_id(alias): self.special_ids[name] for alias, name in names.items()}
        return [real_ids.get(i, i) for i in backend.encode(swapped, add_special_tokens=False).ids]

    def _named_tokens(self) -> dict[str, str]:
        """What a template knows as bos_token, unk_token and so on. One that the model lacks is undefined."""
        named = {key: token for key, token in self.settings.items() if key.endswith("_token")}
        if not any(isinstance(token, str | dict) for token in named.values()):  # our own tokenizers name none
            named = {role: self.role(role) for role in USUAL_NAMES}
        for key in ("extra_special_tokens", "model_specific_special_tokens"):
            if isinstance(self.settings.get(key), Mapping):
                named |= self.settings[key]
        texts = {key: token.get("content") if isinstance(token, dict) else token for key, token in named.items()}
        return {key: text for key, text in texts.items() if isinstance(text, str)}

    @functools.cached_property
    def _aliases(self) -> dict[str, str]:
        """A name for each special token that no message holds, in characters that no filter changes."""
        secret = secrets.randbits(128)
        return {name: f"[{secret}:{number}]" for name, number in self.special_ids.items()}

    @functools.cached_property
    def _aliased(self) -> tuple[dict[str, str], re.Pattern[str]]:
        """The special token that each alias stands for, and a pattern that finds the aliases."""
        names = {alias: name for name, alias in self._aliases.items()}
        return names, any_of(names)

    @functools.cached_property
    def _alias_backend(self) -> tokenizers.Tokenizer:
        backend = self._build(parse_special=False)
        for token in backend.get_added_tokens_decoder().values():
            if token.special:
                rules = {rule: getattr(token, rule) for rule in ("single_word", "lstrip", "rstrip", "normalized")}
                backend.add_tokens([tokenizers.AddedToken(self._aliases[token.content], **rules)])
        return backend

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is built afresh: a copied backend would forget that typed special tokens stay text."""
        return type(self), (self.definition, self.settings)

    def __repr__(self) -> str:
        return f"Tokenizer(vocab_size={self.vocab_size})"


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """A pattern for the longest of these texts that fits. With no texts, it finds nothing."""
    longest_first = sorted(texts, key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


def checked_ids(ids: Iterable[Any], vocab_size: int) -> list[int]:
    """Token ids as plain numbers. One that is not whole, or is outside the vocabulary, is refused."""
    if hasattr(ids, "tolist"):
        ids = ids.tolist()
    if isinstance(ids, str) or not isinstance(ids, Iterable):
        raise UserError(f"Expected a list of token ids, got a {type(ids).__name__}.")
    numbers = []
    for given in ids:
        try:
            number = int(given) if isinstance(given, float) and given.is_integer() else operator.index(given)
        except TypeError:
            raise UserError(f"A token id must be a whole number, got {given!r:.40}.") from None
        if not 0 <= number < vocab_size:
            raise UserError(f"Token id {number} is out of range: it must be from 0 to {vocab_size - 1}.")
        numbers.append(number)
    return numbers


def _mend_bytes(tokens: Iterable[str]) -> list[str]:
    """Spell U+FFFD for each stray byte. Left in, it would make the library discard its whole run of bytes."""
    mended: list[str] = []
    for are_bytes, run in itertools.groupby(tokens, lambda token: BYTE_TOKEN.fullmatch(token) is not None):
        if are_bytes:
            text = bytes(int(token[3:5], 16) for token in run).decode(errors="surrogateescape")
            valid = re.sub("[\udc80-\udcff]", REPLACEMENT, text).encode()
            mended += [f"<0x{byte:02X}>" for byte in valid]
        else:
            mended += run
    return mended


def read_tokenizer(file: Path, settings: Mapping[str, Any] | None = None) -> Tokenizer:
    """From one tokenizer.json."""
    if not file.is_file():
        raise UserError(f"{file} is missing. With transformers, AutoTokenizer's save_pretrained writes one.")
    return Tokenizer(file.read_text(encoding="utf-8-sig", errors="replace"), settings)


def require_tokenizer(tokenizer: Tokenizer | None) -> Tokenizer:
    if tokenizer is None:
        raise UserError("This model has no tokenizer (tokenizer.json), so it cannot read text.")
    return tokenizer


def has_template(tokenizer: Tokenizer | None) -> bool:
    return tokenizer is not None and bool(tokenizer.settings.get("chat_template"))
