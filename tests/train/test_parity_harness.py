"""The harness's adapter, beside its own back end for transformers."""

import pytest
from helpers import byte_model, close

import transformer as tj

pytestmark = [pytest.mark.parity, pytest.mark.filterwarnings("ignore")]
TEXT = "The river rose all night, and by morning the lower town was under water. " * 3


def requests(kind, *arguments):
    from lm_eval.api.instance import Instance

    return [Instance(kind, {}, each, index) for index, each in enumerate(arguments)]


@pytest.fixture(scope="module", params=["distilbert/distilgpt2", "google-t5/t5-small"])
def both(request):
    from lm_eval.models.huggingface import HFLM

    from train.harness import HarnessModel

    return HarnessModel(request.param, max_length=32), HFLM(request.param, max_length=32, device="cpu", dtype="float32")


def test_continuations_score_alike(both):
    asked = requests("loglikelihood", ("The cat sat on the", " floor"), ("Question: why? ", "Because."), (TEXT, " The"))
    ours, theirs = (model.loglikelihood(asked) for model in both)
    close([score for score, _ in ours], [score for score, _ in theirs], 1e-4)
    assert [greedy for _, greedy in ours] == [greedy for _, greedy in theirs]


def test_a_long_text_scores_alike(both):
    close(*(model.loglikelihood_rolling(requests("loglikelihood_rolling", (TEXT,))) for model in both), 1e-4)


def test_greedy_text_is_the_same(both):
    asked = requests("generate_until", ("translate English to German: The river", {"until": ["."], "max_gen_toks": 8}))
    ours, theirs = both
    assert ours.generate_until(asked) == theirs.generate_until(asked) != [""]
    with pytest.raises(tj.UserError, match="'typical_p' is not supported"):
        ours.generate_until(requests("generate_until", ("a", {"until": ["."], "typical_p": 0.5})))


def test_requests_of_one_length_share_a_program_across_chunks(monkeypatch):
    from train.harness import HarnessModel

    model = HarnessModel(byte_model(num_layers=1))
    monkeypatch.setattr(model.model, "replicas", lambda: [model.model.params])
    asked = requests("loglikelihood", *[("a" * (3 + index % 5), " b") for index in range(33)])
    at_once = model.loglikelihood(asked)
    monkeypatch.setattr("train.harness.REQUESTS", 32)
    with tj.no_recompile():
        close([score for score, _ in model.loglikelihood(asked)], [score for score, _ in at_once])
