"""Which wheels `make gpu` puts in front of an image's own packages."""

import runpy
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement

SCRIPT = runpy.run_path(Path(__file__).parent.parent / ".ci/wheels.py")


def wheels(folder, packages):
    folder.mkdir()
    for package, requires in packages.items():
        name, version = package.split("-")
        lines = [f"Name: {name}", f"Version: {version}", *(f"Requires-Dist: {line}" for line in requires)]
        with zipfile.ZipFile(folder / f"{package}-py3-none-any.whl", "w") as wheel:
            wheel.writestr(f"{package}.dist-info/METADATA", "\n".join(lines))
    return SCRIPT["wheels_in"](folder)


@pytest.fixture
def choose(tmp_path):
    extras = ["zipp; extra == 'path'", "gcsfs; extra == 'path'", "absent; extra == 'other'"]
    gathered = {"orbax-2": ["store>=2", "etils[path]", "jax", "absent; python_version < '3.12'"], "etils-2": extras}
    gathered = wheels(tmp_path / "wheels", gathered | {"store-2": [], "zipp-1": [], "rich-2": [], "jax-2": []})
    image = wheels(tmp_path / "image", {"orbax-1": [], "store-1": [], "etils-1": extras, "rich-1": [], "jax-1": []})
    installed = {name: SCRIPT["opened"](path) for name, path in image.items()}

    def choose(*lines):
        chosen = SCRIPT["needed"](map(Requirement, lines), gathered, installed.get, "3.12")
        return [path.name.split("-")[0] for path in chosen]

    return choose


def test_only_what_is_missing_or_too_old_is_taken(choose):
    assert choose("orbax", "rich", "jax") == []
    assert choose("orbax>=2", "rich", "jax") == ["orbax", "store", "zipp"]


@pytest.mark.parametrize(
    ("line", "message"), [("jax>=2", "never replaced"), ("absent", "make wheels"), ("rich>=3", "make wheels")]
)
def test_what_cannot_be_supplied_is_named(choose, line, message):
    with pytest.raises(SystemExit, match=f"{line}.*{message}"):
        choose(line)
