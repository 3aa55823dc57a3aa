"""`--tracker wandb`, offline."""

import json
import sys
import threading
import types

import pytest
from helpers import FLAGS, recipe
from servers import require_only_loopback

from train import fit
from train.run import tracker


def history(file):
    from wandb.proto.wandb_internal_pb2 import Record

    data, place, rows = file.read_bytes(), 7, []  # LevelDB's log format, of which a tiny run fills one block
    assert len(data) < 32768
    while place < len(data):
        length = int.from_bytes(data[place + 4 : place + 6], "little")
        record = Record.FromString(data[place + 7 : place + 7 + length])
        if record.HasField("history"):
            rows.append({item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item})
        place += 7 + length
    return rows


@pytest.mark.services
def test_a_resumed_run_is_the_same_tracked_run(corpus, tmp_path, monkeypatch):
    def stop(row):
        if row["step"] == 3:
            raise KeyboardInterrupt

    require_only_loopback()
    for name, value in dict(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", WANDB_DIR=str(tmp_path)).items():
        monkeypatch.setenv(name, value)
    chosen = recipe(corpus, out=tmp_path / "run", tracker="wandb")
    fit(chosen, on_metrics=stop)
    threading.Event().wait(1)  # wandb names its folders by the second
    run = fit(chosen)
    import wandb

    wandb.teardown()
    run_id = json.loads((tmp_path / "run/run.json").read_text())["tracker_id"]
    parts = sorted(tmp_path.glob(f"wandb/offline-run-*/run-{run_id}.wandb"))
    sent = [row for part in parts for row in history(part)]
    assert len(parts) == 2
    assert [(row["step"], row["loss"]) for row in sent] == [(row["step"], row["loss"]) for row in run.metrics]


@pytest.mark.parametrize("fault", ["start", "log", "hang"])
def test_a_trackers_failure_is_a_notice(fault, monkeypatch):
    def fail(*args, **kwargs):
        if fault == "hang":
            threading.Event().wait()
        raise RuntimeError("no route")

    monkeypatch.setattr(tracker, "LAST_WAIT", 0.5)
    monkeypatch.setattr(tracker, "_start", fail if fault == "start" else lambda *_: types.SimpleNamespace(log=fail))
    with pytest.warns(UserWarning, match="wandb failed .(no route|it did not finish)"):
        sender = tracker.Tracker("id", None, {})
        for step in range(3):
            sender.log({"step": step})
        sender.close(has_failed=False)


def test_a_missing_extra_is_named_before_any_work(corpus, tmp_path, cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    said = cli("train", "--data", corpus, *FLAGS, "--out", tmp_path / "run", "--tracker", "wandb", status=2).err
    assert "transformer-jax[wandb]" in said and not (tmp_path / "run").exists()
