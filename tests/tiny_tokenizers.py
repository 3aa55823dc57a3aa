"""Tiny tokenizers of each sort that models use, trained here."""

import json

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

from transformer import Tokenizer

WORDS = ["the", "green", "grass", "is", "play", "ing", "Answer", ":", ".", "12", "é", "한", "😀", " ", " ", "  ", "\n"]
CORPUS = ["the green grass is playing. Answer: green\n\n\n  the  grass 12 é"] * 9


def _byte_level():
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=320, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator([*CORPUS, "한한 😀😀한"], trainer)
    backend.add_special_tokens(["<|endoftext|>"])
    return Tokenizer(backend.to_str(), {"eos_token": "<|endoftext|>"})


def _wordpiece():
    letters = sorted(set("".join(WORDS)) - set(" \n"))
    pieces = ["[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *(f"##{letter}" for letter in letters)]
    pieces += ["the", "green", "grass", "is", "play", "playing", "##ing", "Answer"]
    backend = tokenizers.Tokenizer(models.WordPiece({piece: i for i, piece in enumerate(pieces)}, unk_token="[UNK]"))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()
    backend.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 1))
    backend.add_special_tokens(pieces[:4])
    return Tokenizer(backend.to_str(), {"unk_token": "[UNK]", "cls_token": "[CLS]", "sep_token": "[SEP]"})


def _llama(marks_every_part):
    """A leading-space mark and byte fallback. Llama 2's first files put the mark after each special token too."""
    trained = tokenizers.Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.Metaspace()
    trained.train_from_iterator(CORPUS, trainers.BpeTrainer(vocab_size=70, show_progress=False))
    learnt = json.loads(trained.to_str())["model"]
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *learnt["vocab"]]
    vocabulary, merges = {piece: i for i, piece in enumerate(pieces)}, [tuple(pair) for pair in learnt["merges"]]
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    if marks_every_part:
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    backend.decoder = decoders.Sequence(steps)
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    backend.add_special_tokens(pieces[:3])
    return Tokenizer(backend.to_str(), {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"})


BYTE_LEVEL, WORDPIECE, LLAMA, OLD_LLAMA = SORTS = _byte_level(), _wordpiece(), _llama(False), _llama(True)


def library(tokenizer):
    """The same file in the tokenizers library, untouched by our code. It parses special tokens."""
    return tokenizers.Tokenizer.from_str(tokenizer.definition)


def in_transformers(tokenizer):
    import transformers

    return transformers.PreTrainedTokenizerFast(tokenizer_object=library(tokenizer), **tokenizer.settings)
