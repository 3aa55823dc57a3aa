"""An objective may name the metric that marks its best checkpoint."""

import json

import pytest
from helpers import recipe, same_bits

import transformer as tj
from train import fit
from train.tasks.language import NextToken
from transformer.storage.validation_score import ValidationScore


def test_the_highest_metric_wins_and_then_the_lowest_loss():
    rising = [
        ValidationScore(),
        ValidationScore(0.1, "f1", None),
        ValidationScore(0.2, "f1", -1),
        ValidationScore(9, "f1", 0),
        ValidationScore(8, "f1", 0),
    ]
    for low, lower in enumerate(rising):
        assert [other.beats(lower) for other in rising] == [high > low for high in range(len(rising))]
    assert not ValidationScore(None, "f1", 1).beats(ValidationScore())
    assert ValidationScore.of({"val_loss": 1}).beats(ValidationScore(2))


@pytest.mark.slow
def test_the_metric_decides_through_a_resume_pruning_and_compare(corpus, tmp_path, monkeypatch, cli, capsys):
    def score(self, params, batch, config):  # the opposite of the loss's own order
        loss = self.loss(params, batch, config, None)[0]
        return loss, {"height": loss}

    monkeypatch.setattr(NextToken, "val_loss", score)
    monkeypatch.setattr(NextToken, "best_by", "height")
    settings = recipe(corpus, out=tmp_path / "a", steps=4, eval_every=2, checkpoint_every=0, keep_checkpoints=1)
    early = fit(settings.replace(out=tmp_path / "b", steps=2))
    fit(settings)
    run = fit(settings.replace(steps=10, keep_checkpoints=9))
    assert "Step 2 has the best validation height" in capsys.readouterr().err
    assert sorted(int(path.name) for path in run.out.glob("checkpoints/*")) == [2, 4, 10]
    assert same_bits(tj.load(run.out, step="best").params, tj.load(run.out, step=2).params)

    first, second = json.loads(cli("compare", run.out, early.out, "--json").out)
    assert first["runs"] == [str(early.out)] and first["val_loss"] > second["val_loss"]
    assert (second["best_by"], second["val_metric"]) == ("height", run.val_metrics["height"])
    assert "height" in cli("compare", run.out, early.out).out
