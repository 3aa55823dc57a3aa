"""What makes a stored run the same run, and what it needs in order to go on."""

import json

from helpers import recipe

from train import fit


def edit_record(run, change):
    record = json.loads((run / "run.json").read_text())
    change(record)
    (run / "run.json").write_text(json.dumps(record))


def test_a_setting_that_is_newer_than_a_run_had_its_default_there(cli, corpus, tmp_path):
    old, new = (fit(recipe(corpus, out=tmp_path / str(seed), seed=seed, steps=2)).out for seed in (0, 1))

    def forget(record):
        del record["identity"]["model.norm_eps"], record["identity"]["optimizer.clip"]
        del record["execution"]["model.remat"]

    edit_record(old, forget)
    (group,) = json.loads(cli("compare", old, new, "--json").out)
    assert group["seeds"] == [0, 1]
    assert "optimizer.clip: was 1.0, now 2.0" in cli("train", old, "--optimizer.clip", 2, status=2).err
    assert fit(recipe(corpus, out=old, steps=2)).step == 2
