"""Wheels for a GPU image with no network: `gather` fetches them, and `unpack` lays out those that this Python needs."""

import argparse
import importlib.metadata
import shutil
import subprocess
import sys
import tempfile
import tomllib
import zipfile
from collections.abc import Callable, Iterable
from importlib.metadata import Distribution
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name, parse_wheel_filename

ROOT = Path(__file__).parent.parent
TEST_TOOLS = ["pytest", "pytest-xdist", "hypothesis"]
# The image's CUDA libraries and its PyTorch are built to go with these, so they are never replaced.
IMAGES_OWN = {"jax", "jaxlib", "numpy"}
UNUSED = {
    "gcsfs",  # Orbax asks for it, but reads it only for buckets, and it would bring 20 MiB
    *("grpcio", "markdown", "pillow", "setuptools", "tensorboard-data-server", "werkzeug"),  # for TensorBoard's viewer
}
PLATFORMS = ["manylinux2014_x86_64", *(f"manylinux_2_{glibc}_x86_64" for glibc in range(17, 29))]
MOST_MIB = 56  # they travel with the working tree, and a machine may take no more than 64 MiB


def requirements() -> list[Requirement]:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    return [Requirement(line) for line in project["dependencies"] + TEST_TOOLS]


def wheels_in(folder: Path) -> dict[str, Path]:
    return {parse_wheel_filename(path.name)[0]: path for path in folder.glob("*.whl")}


def opened(wheel: Path) -> Distribution:
    (info,) = (entry for entry in zipfile.Path(wheel).iterdir() if entry.name.endswith(".dist-info"))
    return importlib.metadata.PathDistribution(info)


def installed(name: str) -> Distribution | None:
    return next(iter(importlib.metadata.distributions(name=name)), None)


def needed(
    wanted: Iterable[Requirement],
    wheels: dict[str, Path],
    find_installed: Callable[[str], Distribution | None],
    python: str,
) -> list[Path]:
    """The wheels that stand in for what is missing or of the wrong version, and for what those need in turn."""
    chosen: dict[str, Path] = {}
    waiting = [(requirement, "") for requirement in wanted]
    seen = set()
    while waiting:
        requirement, extra = waiting.pop()
        name, marker = canonicalize_name(requirement.name), requirement.marker
        if name in UNUSED or (marker and not marker.evaluate({"extra": extra, "python_version": python})):
            continue
        if requirement in seen:
            continue
        seen.add(requirement)
        package = opened(chosen[name]) if name in chosen else find_installed(name)
        fits = package is not None and requirement.specifier.contains(package.version, prereleases=True)
        if name in IMAGES_OWN:
            if package is not None and not fits:
                sys.exit(f"{requirement} is needed, but this Python has {package.version}, which is never replaced.")
            continue
        if not fits:
            if name not in wheels or not requirement.specifier.contains(opened(wheels[name]).version):
                sys.exit(f"{requirement} is neither installed nor among the wheels. Run `make wheels` with a network.")
            chosen[name], package = wheels[name], opened(wheels[name])
        # An installed package has what it needs, though perhaps not what its extras do.
        extras = ["", *requirement.extras] if name in chosen else requirement.extras
        waiting += [(Requirement(line), extra) for line in package.requires or [] for extra in extras]
    return sorted(chosen.values())


def pip(*words: object) -> None:
    if status := subprocess.call([sys.executable, "-m", "pip", "--quiet", *map(str, words)]):
        sys.exit(status)


def gather(args: argparse.Namespace) -> None:
    """The image's other versions are not known here, so this takes every wheel that it could lack."""
    with tempfile.TemporaryDirectory() as fetched:
        target = ["--only-binary=:all:", f"--python-version={args.python}", *(f"--platform={x}" for x in PLATFORMS)]
        pip("download", "--dest", fetched, *target, f"jax=={args.jax}", *requirements())
        wheels = needed(requirements(), wheels_in(Path(fetched)), lambda name: None, args.python)
        mib = sum(wheel.stat().st_size for wheel in wheels) / 2**20
        if mib > MOST_MIB:
            sys.exit(f"The wheels take {mib:.0f} MiB, which is more than {MOST_MIB}.")
        args.wheels.mkdir(parents=True, exist_ok=True)
        for old in args.wheels.glob("*.whl"):
            old.unlink()
        for wheel in wheels:
            shutil.move(wheel, args.wheels)
    print(f"{args.wheels} holds {len(wheels)} wheels, {mib:.0f} MiB, for Python {args.python} and jax {args.jax}.")


def unpack(args: argparse.Namespace) -> None:
    """pip's --target would replace every package, and its --prefix would uninstall the image's, so we choose."""
    wheels = needed(requirements(), wheels_in(args.wheels), installed, "{}.{}".format(*sys.version_info))
    if wheels:
        pip(
            "install",
            "--no-index",
            "--no-deps",
            "--no-compile",
            "--root-user-action=ignore",
            "--target",
            args.site,
            *wheels,
        )
    print("From wheels:", ", ".join("-".join(wheel.name.split("-")[:2]) for wheel in wheels) or "nothing")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    gathering, unpacking = commands.add_parser("gather"), commands.add_parser("unpack")
    for command, run in ((gathering, gather), (unpacking, unpack)):
        command.add_argument("wheels", type=Path, help="their directory")
        command.set_defaults(run=run)
    gathering.add_argument("--python", required=True, help="the image's version")
    gathering.add_argument("--jax", required=True, help="the image's version")
    unpacking.add_argument("site", type=Path, help="a new directory, for PYTHONPATH")
    arguments = parser.parse_args()
    arguments.run(arguments)
