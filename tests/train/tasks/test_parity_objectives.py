"""Each task's loss and gradient against transformers or sentence-transformers, which load the run's export."""

import jax
import numpy as np
import pytest
from folders import add_pooling, make_folder
from helpers import close, opened, unoptimised
from task_files import labelled, pairs, questions, tagged, write_records

import transformer as tj
from train import Recipe

pytestmark = pytest.mark.parity

TOKENIZERS = {"bert": ("bert", dict(do_lower_case=False)), "qwen2": ("qwen2", dict(pad_token="<|endoftext|>"))}
CASES = {
    "classes": ("classify", labelled(6)),
    "pairs": ("classify", [each | {"text_pair": "the grass"} for each in labelled(6)]),
    "several": ("classify", [each | {"label": ["b", "a"][: n % 3]} for n, each in enumerate(labelled(6))]),
    "number": ("classify", [each | {"label": n / 7} for n, each in enumerate(labelled(6))]),
    "tags": ("tag", tagged(6)),
    "answers": ("span", questions(6)),
}
CLASSES = {"classify": "SequenceClassification", "tag": "TokenClassification", "span": "QuestionAnswering"}


def base(path, family):
    kind, settings = TOKENIZERS[family]
    return make_folder(path / "base", family, kind, **settings)


@unoptimised()
def ours(init, name, records, folder, **changes):
    """The model, the batch and the loss. The model and its gradient are exported, to "out" and "gradient"."""
    data = write_records(folder / "a.jsonl", records)
    recipe = Recipe(init=init, objective=name, data=data, val_fraction=0, **changes)
    objective, data, initial = opened(recipe)
    batch = data.examples.batch(np.array([*range(len(records)), -1]), data.widths[-1] + 1)  # with a filler
    params = initial.read("float32", None)
    gradient = jax.jit(jax.value_and_grad(lambda params: objective.loss(params, batch, initial.config, None)[0]))
    loss, grads = gradient(params)
    for place, weights in (("gradient", grads), ("out", params)):
        model = tj.Model(weights, initial.config, initial.tokenizer, details=initial.details)
        model.save(folder / place, format="hf")
    return model, {key: x[:-1] for key, x in batch.items()}, loss


def assert_same_gradient(module, folder):
    found = dict(type(module).from_pretrained(folder / "gradient").named_parameters())
    trained = {name: weight.grad for name, weight in module.named_parameters() if weight.grad is not None}
    assert max(float(grad.abs().max()) for grad in trained.values()) > 0.01
    for name, grad in trained.items():
        close(found[name].detach().numpy(), grad.numpy(), 2e-5)


@pytest.mark.parametrize(("family", "case"), [*(("bert", case) for case in CASES), ("qwen2", "classes")])
def test_a_heads_loss_and_gradient_are_transformers(family, case, tmp_path):
    import torch
    import transformers

    name, records = CASES[case]
    unscaled = {"model": {"target_mean": 0.0, "target_std": 1.0}} if case == "number" else {}  # as transformers trains
    model, batch, loss = ours(base(tmp_path, family), name, records, tmp_path, **unscaled)
    module = getattr(transformers, f"AutoModelFor{CLASSES[name]}").from_pretrained(tmp_path / "out").eval()
    if name != "span":
        assert tuple(module.config.id2label.values()) == model.config.labels
    given = {"input_ids": batch["tokens"], "attention_mask": batch["mask"]}
    given |= {key: batch[key] for key in ("token_type_ids",) if key in batch}
    inputs = {key: torch.tensor(x).long() for key, x in given.items()}
    labels = torch.tensor(batch["labels"])
    labels = labels if labels.is_floating_point() else labels.long()
    if name == "classify":
        texts = [[each[field] for each in records] for field in ("text", "text_pair") if field in records[0]]
        inputs = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")(*texts, padding=True, return_tensors="pt")
        expected = module(**inputs, labels=labels).loss
    elif name == "tag":
        expected = module(**inputs, labels=labels.where(labels >= 0, -100)).loss
    else:  # row by row, since transformers gives padding a share of the probability
        expected = 0
        for row, length in enumerate(batch["mask"].sum(1)):
            alone = {key: x[row : row + 1, :length] for key, x in inputs.items()}
            expected += module(**alone, start_positions=labels[row, :1], end_positions=labels[row, 1:]).loss / 6
    expected.backward()
    close(loss, expected.item())
    assert_same_gradient(module, tmp_path)


@pytest.mark.parametrize(
    ("family", "negatives", "micro_batches"), [("bert", 0, 1), ("bert", 1, 2), ("bert", 3, 1), ("qwen2", 0, 1)]
)
def test_the_contrastive_loss_and_vectors_are_sentence_transformers(family, negatives, micro_batches, tmp_path):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    init, records = base(tmp_path, family), pairs(6)
    if negatives:
        add_pooling(init, pooling_mode_max_tokens=True)
        records = [
            each | {f"negative_{k + 1}": "the grass " * (1 + n) + "is " * k for k in range(negatives)}
            for n, each in enumerate(records)
        ]
    model, _, loss = ours(init, "contrastive", records, tmp_path, micro_batches=micro_batches)
    theirs = SentenceTransformer(str(tmp_path / "out"), device="cpu").eval()
    sides = [[each[field] for each in records] for field in records[0]]
    expected = MultipleNegativesRankingLoss(theirs)([theirs.preprocess(side) for side in sides], None)
    expected.backward()
    close(loss, expected.item())
    assert_same_gradient(theirs[0].auto_model, tmp_path)
    with unoptimised():
        close(model.embed(sides[1]), theirs.encode(sides[1]))
    assert model.details["pooling"]["mode"] == {"bert": "max" if negatives else "mean", "qwen2": "last"}[family]
