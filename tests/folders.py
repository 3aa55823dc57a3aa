"""Tiny Hugging Face folders: a shape for each family, a tokenizer of each kind, and edits to their files."""

import json

import tokenizers
from helpers import byte_model
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

from transformer.convert.hf.tokenizer_classes import QWEN2_WORDS

ROTARY = dict(norm="rms", positions="rotary", gated=True, activation="silu", bias=False, num_kv_heads=2)
ENCODER = dict(
    causal=False, norm_position="post", final_norm=False, embed_norm=True, head="mlm", vocab_size=258, norm_eps=1e-12
)
FITS = {
    "gpt2": {},
    "llama": ROTARY | dict(rope_scaling="llama3", rope_factor=4.0, rope_original_len=16, tie_embeddings=False),
    "mistral": ROTARY | dict(window=3),
    "qwen2": ROTARY | dict(qkv_bias=True),
    "qwen3": ROTARY | dict(qk_norm=True, head_dim=8),
    "bert": ENCODER | dict(num_token_types=2, tie_embeddings=False),
    "roberta": ENCODER | dict(num_token_types=1),
    "xlm-roberta": ENCODER | dict(num_token_types=1, head="none"),
    "distilbert": ENCODER,
}
CORPUS = ["The green grass is playing in 2024. Café: the grass\n\n  is 12 é, eeeeeee 한 中文"] * 9
ROBERTA_TOKENS = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]


def _byte_level(special, split=None):
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer = split or pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=330, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(CORPUS, trainer)
    return backend


def gpt2():
    return _byte_level(["<|endoftext|>"])


def qwen2():
    words = pre_tokenizers.Split(tokenizers.Regex(QWEN2_WORDS), "isolated")
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend = _byte_level(["<|endoftext|>", "<|im_end|>"], pre_tokenizers.Sequence([words, to_bytes]))
    backend.normalizer = normalizers.NFC()
    return backend


def roberta():
    backend = _byte_level(ROBERTA_TOKENS)
    backend.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0), add_prefix_space=False)
    return backend


def llama():
    """As Llama 2's file has it: a normalizer writes the leading-space mark."""
    trained = tokenizers.Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.Metaspace()
    trained.train_from_iterator(CORPUS, trainers.BpeTrainer(vocab_size=70, show_progress=False))
    learnt = json.loads(trained.to_str())["model"]
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *learnt["vocab"]]
    vocabulary, merges = {piece: i for i, piece in enumerate(pieces)}, [tuple(pair) for pair in learnt["merges"]]
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    backend.decoder = decoders.Sequence(steps)
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    backend.add_special_tokens(pieces[:3])
    return backend


def bert():
    """It keeps case."""
    letters = sorted(set(CORPUS[0] + CORPUS[0].lower()) - set(" \n"))
    pieces = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "[MASK]", *letters, *(f"##{letter}" for letter in letters)]
    pieces += ["The", "the", "green", "grass", "play", "##ing"]
    backend = tokenizers.Tokenizer(models.WordPiece({piece: i for i, piece in enumerate(pieces)}, unk_token="[UNK]"))
    backend.normalizer = normalizers.BertNormalizer(lowercase=False)
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()
    backend.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    backend.add_special_tokens(pieces[:5])
    return backend


def unigram():
    letters = sorted(set(CORPUS[0]) - set(" \n"))
    pieces = ["▁", "▁the", "▁grass", "ing", "ee", "▁eee", "eeeee", "12", *letters]
    scored = [(token, 0.0) for token in ROBERTA_TOKENS] + [(piece, -2 - n**0.5) for n, piece in enumerate(pieces)]
    backend = tokenizers.Tokenizer(models.Unigram(scored, 3, False))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    backend.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 2)])
    backend.add_special_tokens(ROBERTA_TOKENS)
    return backend


TOKENIZERS = {kind.__name__: kind for kind in (gpt2, qwen2, roberta, llama, bert, unigram)}


def read_json(path):
    return json.loads(path.read_text())


def edit_json(path, **changes):
    """The file is made if it is not there."""
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps((read_json(path) if path.exists() else {}) | changes))


def make_folder(path, family, kind, **tokenizer_config):
    """A family's weights, and beside them a tokenizer as its maker saved it."""
    model = byte_model(**FITS[family] | {"vocab_size": 340})
    model.tokenizer, model.details["family"] = None, family
    model.save(path, format="hf")
    TOKENIZERS[kind]().save(str(path / "tokenizer.json"))
    edit_json(path / "tokenizer_config.json", **tokenizer_config)
    return path


def add_pooling(folder, *steps, **pooling):
    """Make it a sentence-transformers folder. `steps` follow the pooling."""
    modules = []
    for number, kind in enumerate(["Transformer", "Pooling", *steps]):
        path = f"{number}_{kind}" if number else ""
        modules.append(
            {"idx": number, "name": str(number), "path": path, "type": f"sentence_transformers.models.{kind}"}
        )
    (folder / "modules.json").write_text(json.dumps(modules))
    edit_json(folder / "1_Pooling/config.json", word_embedding_dimension=16, **pooling)
    return folder
