"""Task heads against transformers: a tiny random model of each family and task, then published ones."""

import numpy as np
import pytest
import tokenizers
from folders import edit_json, read_json
from helpers import byte_model, close, random_tokens, same_bits, unoptimised
from jax.random import key
from test_parity_families import EXPERTS, GEMMA, MODERN, T5, save_random
from test_parity_hf import GROUPED, SIZES
from test_qwen_hybrids import DENSE, SPARSE
from tiny_tokenizers import BYTE_LEVEL, WORDPIECE

import transformer as tj
from transformer.convert.hf.families import FAMILIES
from transformer.convert.hf.folder import open_hf
from transformer.convert.new_head import put_head
from transformer.inference.entities import group_tags

pytestmark = pytest.mark.parity

CLASSES = {"sequence": "ForSequenceClassification", "tagger": "ForTokenClassification", "span": "ForQuestionAnswering"}
ONE_LAYER = dict(num_hidden_layers=1, pad_token_id=1)
BODIES = dict.fromkeys(("bert", "roberta", "xlm-roberta", "mpnet"), SIZES | ONE_LAYER)
BODIES |= dict.fromkeys(("llama", "mistral", "qwen2", "qwen3"), GROUPED | ONE_LAYER)
BODIES |= dict.fromkeys(("smollm3", "phi3", "olmo3"), GROUPED | ONE_LAYER | dict(bos_token_id=0, eos_token_id=0))
BODIES |= {
    "qwen3_5_text": DENSE | dict(vocab_size=50, pad_token_id=1),
    "qwen3_next": SPARSE | dict(vocab_size=50, pad_token_id=1, hidden_size=16, moe_intermediate_size=8),
    "gpt_oss": EXPERTS | ONE_LAYER | dict(num_local_experts=4, head_dim=8),
    "distilbert": dict(vocab_size=50, dim=32, n_layers=1, n_heads=4, hidden_dim=48, pad_token_id=1),
    "modernbert": MODERN | dict(num_hidden_layers=2, pad_token_id=1),
    "t5-encoder": T5 | dict(num_layers=1),
    "gpt2": dict(vocab_size=50, n_embd=32, n_layer=1, n_head=4, n_positions=64, pad_token_id=1),
    "gemma2": GEMMA | ONE_LAYER | dict(final_logit_softcapping=0.5),  # which a classifier does not apply
    "gemma3_text": GEMMA | ONE_LAYER,
    "mixtral": EXPERTS | ONE_LAYER | dict(num_local_experts=4),
    "qwen3_moe": EXPERTS | ONE_LAYER | dict(num_experts=4, moe_intermediate_size=8),
}
NAMES = ("no", "maybe", "yes")
CASES = [(name, task, {}) for name, family in FAMILIES.items() for task in family.tasks]
CASES += [
    ("modernbert", "sequence", dict(classifier_pooling="mean", classifier_bias=True, classifier_dropout=0.3)),
    ("bert", "sequence", dict(problem_type="multi_label_classification", classifier_dropout=0.3)),
    ("bert", "sequence", dict(problem_type="regression")),
]


def theirs(folder, task):
    import transformers

    module, report = getattr(transformers, f"AutoModel{CLASSES[task]}").from_pretrained(
        folder, output_loading_info=True
    )
    assert not any(report.values())
    return module.eval().requires_grad_(False)


def their_logits(module, **inputs):
    import torch

    out = module(**{name: torch.as_tensor(x).long() for name, x in inputs.items()})
    return out.logits.numpy() if "logits" in out else np.stack([out.start_logits, out.end_logits], -1)


def assert_same_logits(model, *modules):
    real = np.arange(12) < np.array([[12], [5]])
    tokens = np.where(real, 2 + random_tokens((2, 12), 48), 1)
    logits = tj.forward(model.params, tokens, model.config, mask=real).logits
    chosen = real if logits.ndim == 3 else slice(None)
    for module in modules:
        close(logits[chosen], their_logits(module, input_ids=tokens, attention_mask=real)[chosen], 1e-4)


@pytest.mark.parametrize(("family", "task", "settings"), CASES)
@unoptimised()
def test_tiny_random_models_import_and_export(family, task, settings, tmp_path):
    names = {} if task == "span" else dict(id2label=dict(enumerate(NAMES)))
    source = save_random(tmp_path / "in", FAMILIES[family].model_type, CLASSES[task], BODIES[family] | names | settings)
    model = tj.load(source)
    model.save(tmp_path / "out", format="hf")
    before, after = theirs(source, task), theirs(tmp_path / "out", task)
    assert_same_logits(model, before, after)
    assert model.config.labels == (NAMES if names else ())
    for name in ("architectures", "id2label", *settings):
        assert getattr(after.config, name) == getattr(before.config, name)
    assert same_bits(tj.load(tmp_path / "out").params["head"], model.params["head"])


@pytest.mark.parametrize(
    ("family", "old", "settings", "kept"),
    [
        ("bert", "", {}, "pooler.dense.weight"),
        ("modernbert", "ForMaskedLM", dict(classifier_pooling="mean"), "head.dense.weight"),
        ("distilbert", "ForSequenceClassification", {}, "pre_classifier.weight"),
        ("roberta", "ForTokenClassification", {}, None),
        ("qwen3", "ForCausalLM", {}, None),
    ],
)
@unoptimised()
def test_a_new_head_exports_and_keeps_what_transformers_keeps(family, old, settings, kept, tmp_path):
    from safetensors.numpy import load_file

    source = save_random(tmp_path / "in", family, old, BODIES[family] | settings)
    config, _, details, read = put_head(open_hf(source), "classifier", NAMES, key(0))
    model = tj.Model(read("float32", None), config, details=details)
    model.save(tmp_path / "out", format="hf")
    module = theirs(tmp_path / "out", "sequence")
    assert_same_logits(model, module)
    assert tuple(module.config.id2label.values()) == NAMES
    assert all(getattr(module.config, name) == value for name, value in settings.items())
    if kept:
        assert np.array_equal(
            model.params["head"]["transform"]["kernel"].T, load_file(source / "model.safetensors")[kept]
        )


@pytest.mark.parametrize("closes", [False, True])
@unoptimised()
def test_a_decoder_without_a_pad_token_classifies_batches_there(closes, tmp_path):
    import transformers

    model = byte_model(head="classifier", labels=NAMES)
    if closes:  # with the end token, which then pads too
        backend = tokenizers.Tokenizer.from_str(model.tokenizer.definition)
        end = ("<|endoftext|>", 256)
        backend.post_processor = tokenizers.processors.TemplateProcessing(["$A", end[0]], special_tokens=[end])
        model.tokenizer = tj.Tokenizer(backend.to_str())
    model.save(tmp_path / "out", format="hf")
    texts = ["short", "somewhat longer"]
    batch = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")(texts, padding=True)
    close(
        np.stack([x.logits for x in model.classify(texts)]), their_logits(theirs(tmp_path / "out", "sequence"), **batch)
    )


@pytest.mark.parametrize("causal", [False, True])
@unoptimised()
def test_sentence_transformers_gives_the_vectors_of_a_body_with_a_new_pooling(causal, tmp_path):
    from sentence_transformers import SentenceTransformer

    shape = {} if causal else dict(causal=False, norm_position="post", final_norm=False, embed_norm=True)
    model = byte_model(head="none", vocab_size=258, **shape)
    model.details["pooling"] = {"mode": "last" if causal else "mean", "normalize": True, "max_len": 12}
    model.save(tmp_path / "out", format="hf")
    texts = ["short", "one that has to be cut"]
    with pytest.warns(UserWarning, match="1 text was cut"):
        close(model.embed(texts), SentenceTransformer(str(tmp_path / "out"), device="cpu").encode(texts))


@pytest.mark.parametrize(("family", "tokenizer"), [("bert", WORDPIECE), ("gpt2", BYTE_LEVEL)])
def test_vocabulary_files_stand_in_for_tokenizer_json(family, tokenizer, tmp_path):
    import transformers

    folder = save_random(tmp_path / "in", family, "", BODIES[family] | dict(vocab_size=400))
    tokenizer.backend.model.save(str(folder))
    text = "The GREEN grass is playing:  é 12"
    expected = transformers.AutoTokenizer.from_pretrained(folder)(text).input_ids
    assert tj.load(folder).tokenizer.encode(text, add_special=True) == expected


def test_entities_are_grouped_as_seqeval_groups_them():
    from seqeval.metrics.sequence_labeling import get_entities

    rng = np.random.default_rng(0)
    names = ["O", *(f"{prefix}-{kind}" for prefix in "BIES" for kind in ("PER", "creative-work"))]
    for tags in rng.choice(names, (300, 8)).tolist():
        assert [(kind, first, after - 1) for kind, first, after in group_tags(tags)] == get_entities(tags)


def test_a_published_reranker_keeps_its_scale(tmp_path):
    from sentence_transformers import CrossEncoder

    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    pairs = [("Who lives in Berlin?", "3.5 million people do."), ("Who lives in Berlin?", "Cats nap.")]
    published = CrossEncoder(name)
    published.save_pretrained(str(tmp_path / "saved"))  # which moves its activation out of config.json
    tj.load(tmp_path / "saved").save(tmp_path / "out", format="hf")
    scores = [label.score for label in tj.load(name).classify(pairs)]
    for ranker in (published, CrossEncoder(str(tmp_path / "out"))):
        close(scores, ranker.predict(pairs).tolist(), 1e-4)
    assert read_json(tmp_path / "out/config.json")["problem_type"] is None

    edit_json(tmp_path / "out/config.json", problem_type="regression")
    assert tj.load(tmp_path / "out").classify(pairs)[0].probability is None


def test_a_published_tagger_finds_the_entities_of_the_pipeline():
    import transformers

    name, text = "dslim/bert-base-NER", "Wolfgang Schäuble left the U.N. for Freiburg, said Reuters."
    expected = transformers.pipeline("token-classification", name, aggregation_strategy="first")(text)
    (found,) = tj.load(name).tag(text)
    assert [(e.label, e.start, e.end) for e in found] == [(e["entity_group"], e["start"], e["end"]) for e in expected]
    close([e.probability for e in found], [e["score"] for e in expected], 1e-4)
