"""What transformers' tokenizer classes make of a tokenizer.json.

A class keeps the file's vocabulary and builds the steps around it from tokenizer_config.json. So an import has to
apply those keys, and an export may name a class only if it would build the steps that the file has.
"""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from transformer.convert.hf.keys import optional
from transformer.text.tokenizer import END

Backend = tokenizers.Tokenizer
Settings = Mapping[str, Any]
Steps = dict[str, Any]  # attributes of a Backend, such as "normalizer"

PLAIN = "PreTrainedTokenizerFast"  # takes tokenizer.json as it is
PLAIN_NAMES = ("PreTrainedTokenizer", "TokenizersBackend", "PythonBackend")
SPACE = "▁"
QWEN2_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN3_5_WORDS = QWEN2_WORDS.replace(r"?\p{L}+", r"?[\p{L}\p{M}]+").replace(r"[^\s\p{L}", r"[^\s\p{L}\p{M}")


def token_text(token: Any) -> Any:
    """A special token is written as its text, or as an object that holds it."""
    return token.get("content") if isinstance(token, dict) else token


def _described(step: Any) -> Any:
    """A step as JSON, without the option that moves only offsets."""
    if step is None:
        return None
    return json.loads(step.__getstate__(), object_hook=lambda d: {k: d[k] for k in d if k != "trim_offsets"})


def _members(step: Any) -> list[Any]:
    is_sequence = isinstance(step, normalizers.Sequence | pre_tokenizers.Sequence)
    return list(step) if is_sequence else [step]


def _byte_steps(backend: Backend) -> list[Any]:
    return [step for step in _members(backend.pre_tokenizer) if isinstance(step, pre_tokenizers.ByteLevel)]


def _pairs(backend: Backend, settings: Settings, *roles: str) -> list[tuple[str, Any]]:
    names = [token_text(settings[role]) for role in roles]
    return [(name, backend.token_to_id(name)) for name in names]


def _gpt2(backend: Backend, settings: Settings) -> Steps:
    split = pre_tokenizers.ByteLevel(add_prefix_space=bool(settings.get("add_prefix_space")))
    # Its options do nothing, and files differ in them.
    decoder = backend.decoder if isinstance(backend.decoder, decoders.ByteLevel) else decoders.ByteLevel()
    return {"normalizer": None, "pre_tokenizer": split, "decoder": decoder}


def _qwen2(backend: Backend, settings: Settings, pattern: str = QWEN2_WORDS) -> Steps:
    words = pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated")
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=bool(settings.get("add_prefix_space")), use_regex=False)
    split = pre_tokenizers.Sequence([words, to_bytes])
    return _gpt2(backend, settings) | {"normalizer": normalizers.NFC(), "pre_tokenizer": split}


def _qwen3_5(backend: Backend, settings: Settings) -> Steps:
    """A combining mark counts as a letter."""
    return _qwen2(backend, settings, QWEN3_5_WORDS)


def _roberta(backend: Backend, settings: Settings) -> Steps:
    closing, opening = _pairs(backend, settings, "sep_token", "cls_token")
    wrap = processors.RobertaProcessing(closing, opening, add_prefix_space=bool(settings.get("add_prefix_space")))
    return _gpt2(backend, settings) | {"post_processor": wrap}


def _bert(backend: Backend, settings: Settings) -> Steps:
    pairs = _pairs(backend, settings, "cls_token", "sep_token")
    opening, closing = (name for name, _ in pairs)
    single = [opening, "$A", closing]
    return {
        "normalizer": normalizers.BertNormalizer(
            handle_chinese_chars=bool(settings.get("tokenize_chinese_chars", True)),
            strip_accents=settings.get("strip_accents"),
            lowercase=bool(settings.get("do_lower_case", True)),
        ),
        "pre_tokenizer": pre_tokenizers.BertPreTokenizer(),
        "decoder": decoders.WordPiece(),
        "post_processor": processors.TemplateProcessing(single, [*single, "$B:1", f"{closing}:1"], pairs),
    }


def _llama(backend: Backend, settings: Settings) -> Steps:
    decoding = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if settings.get("add_prefix_space") is False:
        scheme = "never"
    else:
        scheme = "always" if settings.get("legacy") else "first"
        decoding.append(decoders.Strip(" ", 1))
    split = pre_tokenizers.Metaspace(SPACE, scheme, split=False)
    return {"normalizer": None, "pre_tokenizer": split, "decoder": decoders.Sequence(decoding)}


def _mpnet(backend: Backend, settings: Settings) -> Steps:
    closing, opening = _pairs(backend, settings, "sep_token", "cls_token")
    wrap = processors.RobertaProcessing(closing, opening, add_prefix_space=False)
    return _bert(backend, settings) | {"post_processor": wrap}


def _gemma(backend: Backend, settings: Settings) -> Steps:
    return {
        "normalizer": normalizers.Replace(" ", SPACE),
        "pre_tokenizer": pre_tokenizers.Split(" ", "merged_with_previous"),
        "decoder": decoders.Sequence([decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]),
    }


def _sentencepiece(backend: Backend, scheme: str) -> Steps:
    split = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace(SPACE, scheme)]
    tables = [step for step in _members(backend.normalizer) if isinstance(step, normalizers.Precompiled)]
    return {
        "normalizer": tables[0] if tables else None,
        "pre_tokenizer": pre_tokenizers.Sequence(split),
        "decoder": decoders.Metaspace(SPACE, scheme),
    }


def _xlm_roberta(backend: Backend, settings: Settings) -> Steps:
    pairs = _pairs(backend, settings, "bos_token", "eos_token")
    opening, closing = (name for name, _ in pairs)
    single = [opening, "$A", closing]
    wrap = processors.TemplateProcessing(single, [*single, closing, "$B", closing], pairs)
    scheme = "always" if settings.get("add_prefix_space", True) else "never"
    return _sentencepiece(backend, scheme) | {"post_processor": wrap}


def _t5(backend: Backend, settings: Settings) -> Steps:
    pairs = _pairs(backend, settings, "eos_token")
    closing = pairs[0][0]
    wrap = processors.TemplateProcessing(["$A", closing], ["$A", closing, "$B", closing], pairs)
    return _sentencepiece(backend, "always") | {"post_processor": wrap}


def _sentinels(settings: Settings) -> list[str]:
    """The tokens that stand for T5's hidden spans."""
    count = optional(settings, "extra_ids", int, "tokenizer_config.json")
    return [f"<extra_id_{number}>" for number in range(100 if count is None else count)]


@dataclass(frozen=True)
class TokenizerClass:
    model: type
    steps: Callable[[Backend, Settings], Steps]
    tokens: Mapping[str, str | None]  # each role's default
    wraps_with: tuple[str, ...] = ()  # the roles that it puts around a text
    byte_level: bool = False
    unknown_id: int = 3  # in a Unigram vocabulary
    more_tokens: Callable[[Settings], list[str]] = lambda settings: []  # special tokens that have no role
    pads_left: bool = False

    def fits(self, backend: Backend, settings: Settings) -> bool:
        """Whether the vocabulary is of this class's kind. If not, the class would garble text."""
        if not isinstance(backend.model, self.model) or bool(_byte_steps(backend)) != self.byte_level:
            return False
        needed = [token_text(settings.get(role, self.tokens[role])) for role in self.wraps_with]
        if self.steps in (_llama, _gemma):
            needed.append(SPACE)
        return all(name is not None and backend.token_to_id(name) is not None for name in needed)

    def changes(self, backend: Backend, settings: Settings) -> Steps:
        """The steps that this class builds and the backend does not have."""
        built = self.steps(backend, {**self.tokens, **settings})
        return {name: step for name, step in built.items() if _described(step) != _described(getattr(backend, name))}

    def apply(self, backend: Backend, settings: Settings) -> bool:
        """Give the backend this class's steps, and say whether that changed it."""
        changes = self.changes(backend, settings)
        changed = False
        if self.byte_level:
            # The merges were learnt under the file's own rule for splitting words, so that rule stays.
            changes.pop("normalizer", None)
            changes.pop("pre_tokenizer", None)
            wanted = bool(settings.get("add_prefix_space"))
            for step in _byte_steps(backend):
                changed = changed or step.add_prefix_space != wanted
                step.add_prefix_space = wanted
        if isinstance(backend.model, models.WordPiece):
            unknown = token_text(settings.get("unk_token", self.tokens["unk_token"]))
            if unknown not in (None, backend.model.unk_token) and backend.token_to_id(unknown) is not None:
                backend.model.unk_token, changed = unknown, True
        for name, step in changes.items():
            setattr(backend, name, step)
        return changed or bool(changes)

    def reproduces(self, backend: Backend, settings: Settings) -> bool:
        """Whether transformers, with this class, would tokenise as the backend does."""
        if not self.fits(backend, settings) or self.changes(backend, settings):
            return False
        added = {token.content for token in backend.get_added_tokens_decoder().values()}
        if not added.issuperset(self.more_tokens(settings)):
            return False
        model = backend.model
        if isinstance(model, models.WordPiece):
            unknown = token_text(settings.get("unk_token", self.tokens["unk_token"]))
            options = (model.unk_token, model.continuing_subword_prefix, model.max_input_chars_per_word)
            return options == (unknown, "##", 100)
        if isinstance(model, models.Unigram):
            options = _described(model)
            return (options["unk_id"], options["byte_fallback"]) == (self.unknown_id, False)
        if model.dropout or model.ignore_merges or model.continuing_subword_prefix or model.end_of_word_suffix:
            return False
        if self.byte_level:
            return model.unk_token is None
        return model.byte_fallback and backend.token_to_id("<0xF0>") is not None  # the class has no unknown token


_GPT2 = {"bos_token": END, "eos_token": END, "unk_token": END}
_LLAMA = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
_ROBERTA = _LLAMA | {"cls_token": "<s>", "sep_token": "</s>", "pad_token": "<pad>", "mask_token": "<mask>"}
_BERT = {f"{role}_token": f"[{role.upper()}]" for role in ("unk", "sep", "pad", "cls", "mask")}
_GEMMA = {f"{role}_token": f"<{role}>" for role in ("unk", "bos", "eos", "pad", "mask")}
_T5 = {"eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>"}
_ENDS = ("cls_token", "sep_token")

CLASSES = {
    "GPT2Tokenizer": TokenizerClass(models.BPE, _gpt2, _GPT2, byte_level=True),
    "Qwen2Tokenizer": TokenizerClass(
        models.BPE, _qwen2, {**_GPT2, "bos_token": None, "pad_token": END}, byte_level=True
    ),
    "RobertaTokenizer": TokenizerClass(models.BPE, _roberta, _ROBERTA, _ENDS, byte_level=True),
    "LlamaTokenizer": TokenizerClass(models.BPE, _llama, _LLAMA, pads_left=True),
    "BertTokenizer": TokenizerClass(models.WordPiece, _bert, _BERT, _ENDS),
    "XLMRobertaTokenizer": TokenizerClass(models.Unigram, _xlm_roberta, _ROBERTA, ("bos_token", "eos_token")),
}
CLASSES |= {f"{name}Tokenizer": CLASSES["BertTokenizer"] for name in ("DistilBert", "Electra", "MobileBert")}
GENERAL = tuple(CLASSES)  # an export of any family may name these for a tokenizer that names none
CLASSES |= {
    "BartTokenizer": CLASSES["RobertaTokenizer"],
    "GemmaTokenizer": TokenizerClass(models.BPE, _gemma, _GEMMA, pads_left=True),
    "MPNetTokenizer": TokenizerClass(models.WordPiece, _mpnet, _ROBERTA | {"unk_token": "[UNK]"}, _ENDS),
    "Qwen3_5Tokenizer": TokenizerClass(models.BPE, _qwen3_5, CLASSES["Qwen2Tokenizer"].tokens, byte_level=True),
    "T5Tokenizer": TokenizerClass(models.Unigram, _t5, _T5, ("eos_token",), unknown_id=2, more_tokens=_sentinels),
}

USUAL_CLASS = {
    "gpt2": "GPT2Tokenizer",
    "qwen2": "Qwen2Tokenizer",
    "qwen3": "Qwen2Tokenizer",
    "qwen3_next": "Qwen2Tokenizer",
    **dict.fromkeys(("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"), "Qwen3_5Tokenizer"),
    "bert": "BertTokenizer",
    "distilbert": "BertTokenizer",
    "roberta": "RobertaTokenizer",
    "xlm-roberta": "XLMRobertaTokenizer",
    "mpnet": "MPNetTokenizer",
    "gemma2": "GemmaTokenizer",
    "gemma3": "GemmaTokenizer",
    "gemma3_text": "GemmaTokenizer",
    "t5": "T5Tokenizer",
    "bart": "RobertaTokenizer",
    "blenderbot": "BlenderbotTokenizer",
}
OVERRULED = ("mistral", "qwen2", "modernbert", "phi3", "olmo3", "qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text")


def class_used(model_type: str | None, settings: Settings) -> str:
    """The class that AutoTokenizer picks. For some families it overrules the folder, unless that has an auto_map."""
    named = settings.get("tokenizer_class")
    overruled = model_type in OVERRULED and "auto_map" not in settings
    if overruled or named is None:
        return USUAL_CLASS.get(str(model_type), PLAIN)
    name = named.removesuffix("Fast")
    return PLAIN if name in PLAIN_NAMES else name
