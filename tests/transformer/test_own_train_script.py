"""A train.py of the user's own takes the name `train`. The trainer is reached all the same."""

import subprocess
import sys

import pytest
from helpers import prose

import train
import transformer as tj

FIT = """
import multiprocessing, transformer as tj
MINE = "mine"

def steps_of(recipe):
    return recipe.steps

if __name__ == "__main__":
    BEFORE
    recipe = tj.Recipe(data="a.txt", steps=2, batch_size=2, model={"max_len": 8, "d_model": 8, "num_layers": 1})
    run = tj.fit(recipe)
    import train
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(run.step, pool.apply(steps_of, (recipe,)), train.MINE, isinstance(run.model, tj.Model))
"""


def run_in(folder, *words):
    return subprocess.run([sys.executable, *words], cwd=folder, capture_output=True, text=True, timeout=300)


def test_with_nothing_in_the_way_they_are_the_same_objects():
    from transformer.train import Run

    assert (tj.fit, tj.Recipe, Run) == (train.fit, train.Recipe, train.Run)


@pytest.mark.slow
@pytest.mark.parametrize("script", ["train.py", "beside.py"])
def test_a_script_trains_and_keeps_its_own_train_module(tmp_path, script):
    (tmp_path / "a.txt").write_text(prose(50))
    (tmp_path / "train.py").write_text("MINE = 'mine'")
    (tmp_path / script).write_text(FIT.replace("BEFORE", "import train" if script == "beside.py" else ""))
    done = run_in(tmp_path, script)
    assert done.stdout.split() == ["2", "2", "mine", "True"], done.stderr


@pytest.mark.slow
def test_the_command_runs_as_a_module_beside_a_train_package(tmp_path):
    (tmp_path / "train").mkdir()
    (tmp_path / "train/__init__.py").write_text("raise SystemExit('the wrong train')")
    (tmp_path / "a.txt").write_text(prose(50))
    done = run_in(tmp_path, "-m", "transformer", "prepare", "--data", "a.txt", "--out", "tokens")
    assert done.returncode == 0 and (tmp_path / "tokens/manifest.json").exists(), done.stderr


@pytest.mark.parametrize(
    ("code", "advice"),
    [
        ("from train import Recipe, fit", "from transformer.train import Recipe, fit"),
        ("import train\nif __name__ == '__main__': train.fit('tiny')", "from transformer.train import fit"),
        ("'from train import fit'", None),
        ("def fit(): pass\nfrom train import fit", None),
    ],
)
def test_a_script_that_would_import_itself_is_told_why(tmp_path, code, advice):
    (tmp_path / "train.py").write_text(f"import transformer\n{code}")
    done = run_in(tmp_path, "train.py")
    if advice is None:
        assert (done.returncode, done.stderr) == (0, "")
    else:
        assert "is named train.py" in done.stderr.splitlines()[-1] and advice in done.stderr
