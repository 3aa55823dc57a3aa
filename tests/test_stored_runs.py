"""A run of each objective that release 26024e4 stopped at step 3 of 6, with what that release would have done next.

The data was read rightly then, so these runs must go on as they would have. Some records in each file repeat.
"""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import metrics

from train.recipe.file import read_recipe
from train.run.identity import require_same
from train.trainer import Trainer
from transformer import UserError
from transformer.storage.run_folder import RunFolder

ARCHIVE = Path(__file__).parent / "frozen/objectives-26024e4.tar.gz"
RUNS = [
    *("prose", "completions", "chats", "masked", "pairs", "mixture"),
    *("classify", "tag", "span", "contrastive", "preference"),
]
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # notices may change


@pytest.fixture
def expected(name, tmp_path, monkeypatch):
    shutil.unpack_archive(ARCHIVE, tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TRANSFORMER_CACHE_DIR", str(tmp_path / "cache"))
    return json.loads(Path("expected.json").read_text())[name]


def comparable(batch):
    """`text_ids` says only which texts are equal, so each id becomes the place where it first stands."""
    found = {key: np.asarray(array).tolist() for key, array in batch.items()}
    if "text_ids" in found:
        ids = np.ravel(found["text_ids"]).tolist()
        found["text_ids"] = [-1 if each < 0 else ids.index(each) for each in ids]
    return found


@pytest.mark.parametrize("name", RUNS)
def test_a_stored_run_keeps_its_batches(name, expected):
    trainer = Trainer(read_recipe(name, expected["flags"]), None, RunFolder(Path(name)))
    for step, batch in enumerate(expected["batches"]):
        assert comparable(trainer.batch(step)) == comparable(batch), f"step {step}"


@pytest.mark.slow
@pytest.mark.parametrize("name", RUNS)
def test_a_stored_run_ends_as_it_would_have(name, expected, cli):
    words = []
    for key, value in expected["flags"].items():
        words += [f"--{key}", *([value] if isinstance(value, str) else value)]
    assert "Resuming from step 3" in cli("train", name, *words).err
    rows = metrics(Path(name))
    np.testing.assert_allclose([row["loss"] for row in rows], expected["losses"], rtol=1e-4)
    assert {key: rows[-1].get(key) for key in expected["validation"]} == pytest.approx(expected["validation"], rel=1e-4)


@pytest.mark.parametrize("name", ["negatives", "system"])
def test_a_run_on_misread_data_goes_on_with_the_right_reading_unless_its_file_is_newer(name, tmp_path, monkeypatch):
    """The release ignored `negative_1` and `negative_2`, and a `system` text beside a prompt."""
    shutil.unpack_archive(ARCHIVE.with_name("misread-26024e4.tar.gz"), tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    expected = json.loads(Path("expected.json").read_text())[name]
    trainer = Trainer(read_recipe(name, expected["flags"]), None, RunFolder(Path(name)))
    assert comparable(trainer.batch(3)) != comparable(expected["batches"][3])
    with pytest.warns(UserWarning, match="read its data otherwise"):
        require_same(Path(name), trainer, {})
    os.utime(f"{name}.jsonl", (0, Path(name, "run.json").stat().st_mtime + 60))
    with pytest.raises(UserError, match="is newer than the run"):
        require_same(Path(name), trainer, {})
