import contextlib
import json

import pytest
from helpers import byte_model

import transformer as tj
from train.bench import races, shapes
from train.bench.harness import OURS, Worker

LAYER = ("ours:feed_forward_layer", {"shape": "experts-tiny", "dense": True})


def test_a_race_that_fails_loses_none_before_it(cli, monkeypatch):
    def train(shape, rules):
        if shape == "medium":
            raise tj.UserError("It broke.")
        yield [{"work": f"train {shape}", "name": OURS, "median_ms": 12.5}]

    monkeypatch.setattr(races, "train", train)
    words = ["bench", "train", "--shape", "small", "medium"]
    assert "12.5" in cli(*words, status=2).out
    assert [row["work"] for row in json.loads(cli(*words, "--json", status=2).out)["results"]] == ["train small"]


@pytest.mark.slow
def test_our_rows_outlive_a_peer_that_fails(tmp_path):
    broken = ("ours:decode", {"name": str(tmp_path), "batch": 1, "folder": str(tmp_path), "parts": []})
    race = races._race("work", {OURS: LAYER, "broken": broken}, {"unit": "flops"}, 0, races.Rules(1, profile=True))
    (row,) = next(race)
    assert row["name"] == OURS and row["kernels"]
    with pytest.raises(tj.UserError, match=tmp_path.name):
        next(race)


@pytest.mark.slow
def test_a_peer_that_is_not_ready_in_time_is_left_out(capsys):
    ((row,),) = races._race("work", {OURS: LAYER, "slow": LAYER}, {"unit": "flops"}, 0, races.Rules(1, peer_seconds=0))
    said = capsys.readouterr().err
    assert row["name"] == OURS and said.index(f"{OURS} alone") < said.index("slow was not ready")


@pytest.mark.parity
def test_transformers_writes_the_same_replies_of_mixed_lengths(tmp_path, monkeypatch):
    byte_model(max_len=288, num_layers=1, activation="gelu_tanh").save(tmp_path / "model", format="hf")
    monkeypatch.setattr(shapes, "BATCHES", ())
    monkeypatch.setenv("OMP_WAIT_POLICY", "PASSIVE")  # on a busy machine, spinning threads make this take minutes
    ((ours, peer),) = races.decode(str(tmp_path / "model"), [], None, None, "float32", races.Rules(1, peers=True))
    assert (ours["work"], peer["name"]) == ("decode 64 replies of 8 to 256", "transformers")  # a race checks the tokens


def test_a_killed_contender_is_told_from_one_that_failed():
    with (
        contextlib.ExitStack() as stack,
        pytest.raises(tj.UserError, match="peer was killed, probably for lack of memory"),
    ):
        worker = Worker("peer", LAYER, stack)
        worker.process.kill()
        worker.wait_until_ready()
