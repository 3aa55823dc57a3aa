"""What a release promised: its names, arguments and flags, and the files that it stored.

Add a line to surface.txt for a new name, and a sample to `frozen/` for a new format version. A line goes only with an
entry in CHANGELOG.md, and a sample never does.
"""

import dataclasses
import inspect
import json
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from helpers import close, metrics

import train
import transformer as tj
from train.cli import make_parser
from train.data.corpus import Corpus
from train.data.read import Reading
from train.data.vocabulary import fetch_tokenizer
from train.recipe.reading import built_in
from train.recipe.schema import FIELDS

FROZEN = Path(__file__).parent / "frozen"


def _arguments(name, function):
    for place, argument in enumerate(inspect.signature(function).parameters.values()):
        if argument.name not in ("self", "parent", "name") or argument.kind is not argument.KEYWORD_ONLY:
            default = f"={argument.default!r}" if isinstance(argument.default, str | int | float | tuple | None) else ""
            yield f"{name}({'' if argument.kind is argument.KEYWORD_ONLY else f'{place}: '}{argument.name}{default})"


def _flags(prefix, parser):
    for action in parser._actions:
        yield from (f"{prefix} {flag}" for flag in action.option_strings if flag not in ("-h", "--help"))
        for name, child in action.choices.items() if isinstance(action.choices, dict) else ():
            yield from _flags(f"{prefix} {name}", child) if hasattr(child, "_actions") else ()


def surface():
    built_by_users = (tj.Config, tj.Model, tj.Part, tj.Weight, train.Recipe)
    internal = {
        "Call": {"positions", "real", "context", "layer", "tap", "dropout", "attend", "add_loss"}
        | {"state", "keep", "starts", "is_packed", "has_cache", "tokens", "embeddings", "rotate"}
        | {"publish", "read", "attend_to"},
        "Tokenizer": {"encode", "batch", "decode", "vocab_size", "end_ids"},
    }
    for module in (tj, tj.linen, tj.nnx, tj.ops, train):
        for name in module.__all__:
            value, full = getattr(module, name), f"{module.__name__}.{name}"
            yield full
            if module in (tj.linen, tj.nnx):
                yield from _arguments(full, value.__call__)
            elif inspect.isclass(value):
                fields = [field.name for field in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
                for member in internal.get(name) or {n for n in (*vars(value), *fields) if not n.startswith("_")}:
                    yield f"{full}.{member}"
                    if inspect.isroutine(method := getattr(value, member, None)) and callable(method):
                        yield from _arguments(f"{full}.{member}", method)
                yield from _arguments(full, value) if value in built_by_users else ()
            elif callable(value):
                yield from _arguments(full, value)
    yield from (f"key {key}" for key in FIELDS)
    yield from (f"recipe {name}" for name in built_in())
    yield from (
        flag
        for flag in _flags("transformer", make_parser()[0])
        if not flag.startswith(("transformer train --m", "transformer plan --m", "transformer sweep --m"))
    )


def test_the_public_surface_is_the_listed_one():
    listed, found = set((FROZEN / "surface.txt").read_text().splitlines()), set(surface())
    assert sorted(listed - found) == [], "a released name is gone or has changed"
    assert sorted(found - listed) == [], "a new public name must be added to surface.txt on purpose"


@pytest.fixture
def stored(tmp_path):
    shutil.unpack_archive(FROZEN / "version-1.tar.gz", tmp_path)
    return tmp_path, json.loads((tmp_path / "expected.json").read_text())


@pytest.mark.parametrize("name", ["run", "model", "lora-run"])
def test_version_1_models_load(stored, name):
    folder, expected = stored
    model = tj.load(folder / name)
    close(
        tj.forward(model.params, [model.tokenizer.encode("The cat")], model.config).logits[0, -1],
        np.array(expected[name]),
    )


@pytest.mark.slow
def test_a_version_1_run_resumes_on_version_1_tokens(stored, cli):
    folder, expected = stored
    assert "Resuming from step 3" in cli("train", folder / "run", "--data", folder / "prepared").err
    close([row["loss"] for row in metrics(folder / "run")], expected["losses"], 1e-4)


@pytest.mark.parametrize("file", ["run/run.json", "run/checkpoints/3/transformer.json", "prepared/manifest.json"])
def test_an_unknown_version_is_refused_by_name(stored, cli, file):
    folder, _ = stored
    (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | {"format_version": 9}))
    assert "format version 9" in cli("train", folder / "run", "--data", folder / "prepared", status=2).err
    assert (folder / "run/checkpoints/3").is_dir()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["version-3", "version-4"])
def test_lora_runs_with_frozen_and_int8_weights_load_and_resume(name, tmp_path, cli):
    shutil.unpack_archive(FROZEN / "lora.tar.gz", tmp_path, filter="data")
    expected, model = json.loads((tmp_path / "expected.json").read_text())[name], tj.load(tmp_path / name)
    close(tj.forward(model.params, [[1, 2, 3]], model.config).logits[0, -1, :16], np.array(expected["logits"]), 2e-4)
    assert "Resuming from step 3" in cli("train", tmp_path / name, "--data", tmp_path / "text.txt").err
    close([row["loss"] for row in metrics(tmp_path / name)], expected["losses"], 1e-4)


# Two runs that the first release stopped at step 3 of 6, with their data and its token cache. Today's rules
# tokenise the pairs otherwise, read each file of `corpus` otherwise, and leave its validation file out.
RUNS = {
    "lora-pairs": {"data": "pairs.jsonl", "init": "base"},
    "misread": {"data": "corpus", "val_data": "corpus/val.txt"},
}


@pytest.fixture
def stored_data(tmp_path, monkeypatch):
    shutil.unpack_archive(FROZEN / "version-1-data.tar.gz", tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TRANSFORMER_CACHE_DIR", str(tmp_path / "cache"))
    return json.loads((tmp_path / "expected.json").read_text())


def resumed(cli, name, settings, status=0):
    return cli("train", name, *(word for key, value in settings.items() for word in (f"--{key}", value)), status=status)


@pytest.mark.slow
@pytest.mark.parametrize("name", RUNS)
def test_a_version_1_run_on_misread_files_goes_on_with_the_right_reading(stored_data, cli, name):
    said = resumed(cli, name, RUNS[name]).err
    assert "Resuming from step 3" in said and "read its data otherwise" in said
    close([row["loss"] for row in metrics(Path(name))][:3], stored_data["runs"][name]["losses"][:3])
    assert metrics(Path(name))[-1]["step"] == 6 and "otherwise" not in resumed(cli, name, RUNS[name]).err


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_what_version_1_read_rightly_gives_the_same_tokens(stored_data):
    shutil.rmtree("cache")
    tokenizer = fetch_tokenizer("base")
    found = {path.name: Corpus([str(path)], Reading()).tokens(tokenizer).describe() for path in Path("read").iterdir()}
    assert found == stored_data["files"]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", ["prices", "pairs"])
def test_a_run_under_data_rules_3_ends_as_it_would_have(name, tmp_path, monkeypatch, cli):
    """Both stopped at step 3 of 6. The prices repeat and are standardised, and each source has two targets."""
    shutil.unpack_archive(FROZEN / "data-rules-3.tar.gz", tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    assert "Resuming from step 3" in cli("train", name, "--data", f"{name}.jsonl", "--init", f"{name}-base").err
    rows, expected = metrics(Path(name)), json.loads(Path("expected.json").read_text())[name]
    np.testing.assert_allclose([*(row["loss"] for row in rows), rows[-1]["val_loss"]], expected, rtol=1e-4)


@pytest.mark.slow
def test_the_wheel_trains_from_any_folder(tmp_path):
    build = [sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", tmp_path, Path(__file__).parent.parent]
    subprocess.run(build, check=True, capture_output=True)
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path / "site")
    code = f"""
import sys; sys.path.insert(0, {str(tmp_path / "site")!r})
import train.cli; assert train.__file__.startswith(sys.path[0])
assert train.cli.main("train --steps 1 --batch-size 1 --val-fraction 0.0001 --model.num-layers 1".split()) == 0
assert train.cli.main("trace runs/tiny def --html page.html".split()) == 0
"""
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0 and (tmp_path / "page.html").exists(), done.stderr


@pytest.mark.slow
def test_a_version_5_model_whose_layers_differ_loads(tmp_path):
    shutil.unpack_archive(FROZEN / "layers.tar.gz", tmp_path, filter="data")
    model, expected = tj.load(tmp_path / "model"), json.loads((tmp_path / "expected.json").read_text())
    assert model.config.feed_forward_part == (tj.FEED_FORWARD, tj.EXPERTS, tj.EXPERTS)
    close(tj.forward(model.params, [[1, 2, 3]], model.config).logits[0, -1], np.array(expected))


@pytest.mark.slow
def test_a_version_6_branch_with_an_ema_loads_and_resumes(tmp_path, cli, monkeypatch):
    shutil.unpack_archive(FROZEN / "ema.tar.gz", tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    expected = json.loads(Path("expected.json").read_text())
    model = tj.load("run", ema=True)
    close(tj.forward(model.params, [[1, 2, 3]], model.config).logits[0, -1], np.array(expected["logits"]))
    cli("train", "run", "--data", "text.txt", "--steps", 6)
    close([metrics(Path("run"))[-1][name] for name in ("loss", "val_ema_loss")], expected["losses"], 1e-4)
