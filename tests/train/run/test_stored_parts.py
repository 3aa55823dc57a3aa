"""Frozen runs with a score_mod, each stopped at step 2 of 4, and the losses that it would have gone on to.

`named` is from the first release, which recorded a part's name alone. `version-2` has its settings, and extra weights.
"""

import json
import shutil
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from helpers import close, metrics

import train
import transformer as tj

ALIBI = """
from functools import partial

def alibi(scores, head, query, key, strength=1.0):
    return scores - strength * abs(query - key)

weak = partial(alibi, strength=0.5)
"""


def alibi(scores, head, query, key, strength=1.0):
    return scores - strength * abs(query - key)


def scaled_loss(params, batch, config, key):
    logits = tj.forward(params, batch["tokens"], config).logits
    return tj.cross_entropy(params["scale"] * logits, batch["targets"])


@pytest.fixture
def expected(tmp_path, monkeypatch):
    shutil.unpack_archive(Path(__file__).parents[2] / "frozen/parts.tar.gz", tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    return json.loads(Path("expected.json").read_text())


@pytest.mark.slow
def test_a_run_that_recorded_a_name_alone_loads_and_resumes(expected, cli):
    other = partial(alibi, strength=3)
    assert tj.load("named", parts=[other]).config.score_mod is other
    Path("mine.py").write_text(ALIBI)
    printed = cli("train", "named", "--data", "text.txt", "--parts", "mine.py").err
    assert "Resuming from step 2" in printed and "It takes alibi(strength=0.5)" in printed
    close([row["loss"] for row in metrics(Path("named"))], expected["named"], 1e-4)
    with pytest.raises(tj.UserError, match="same settings"):
        tj.load("named", parts=[other])


@pytest.mark.slow
def test_a_version_2_run_loads_and_resumes(expected):
    assert json.loads(Path("version-2/checkpoints/2/transformer.json").read_text())["format_version"] == 2
    close(train.load_extra_weights("version-2")["scale"], np.array(expected["scale"]))
    with pytest.raises(tj.UserError, match="same settings"):
        tj.load("version-2", parts=[alibi])
    model = {"score_mod": partial(alibi, strength=0.5)}
    recipe = train.Recipe.load("version-2", out="version-2", data="text.txt", model=model)
    run = train.fit(recipe, loss=scaled_loss, extra_weights={"scale": 1.0})
    close([row["loss"] for row in run.metrics], expected["version-2"], 1e-4)
