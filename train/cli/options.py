"""Flags that several commands share."""

import argparse
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from train.recipe.file import FIELDS, built_in, parse, read_recipe
from train.recipe.schema import MeshSizes, Recipe
from transformer.settings import choices, kinds, warn_idle

if TYPE_CHECKING:
    from transformer.model import Model

READING = ("text_field", "encoding", "data_format", "parse_special")
DEVICES = ("cpu_devices", "mesh.data", "mesh.fsdp", "mesh.tensor")


def add_settings(parser: argparse.ArgumentParser, keys: Iterable[str] = FIELDS, required: Iterable[str] = ()) -> None:
    """One flag for each of these recipe keys."""
    groups: dict[str, Any] = {"": parser}
    for key in keys:
        field, section = FIELDS[key], key.rpartition(".")[0]
        if section not in groups:
            groups[section] = parser.add_argument_group(section)
        kind = kinds(field)[0]
        style: dict[str, Any] = {"metavar": "|".join(choices(field)) or {int: "N", float: "X"}.get(kind, "TEXT")}
        if kind is bool:
            style = {"nargs": "?", "const": "true", "metavar": "BOOL"}
        elif key in ("out", "init"):
            style = {"metavar": "DIR" if key == "out" else "MODEL"}
        elif key in ("data", "val_data"):
            style = {"nargs": "+", "action": "extend", "metavar": "PATH"}
        text = field.metadata["help"].partition("; none")[0] if key in required else field.metadata["help"]
        flag = "--" + key.replace("_", "-")
        groups[section].add_argument(
            flag, dest=f"set:{key}", default=argparse.SUPPRESS, required=key in required, help=text, **style
        )


def typed_settings(args: argparse.Namespace) -> dict[str, Any]:
    return {name.removeprefix("set:"): value for name, value in vars(args).items() if name.startswith("set:")}


def settings(args: argparse.Namespace) -> Recipe:
    """The settings of a command that has no recipe, checked as a recipe's are."""
    return Recipe().replace(**parse(typed_settings(args)))


def add_recipe(parser: argparse.ArgumentParser, keys: Iterable[str] = FIELDS) -> None:
    parser.add_argument(
        "recipe", nargs="?", metavar="RECIPE", help=f"a TOML file, a run folder, or one of: {', '.join(built_in())}"
    )
    add_settings(parser, keys)


def recipe_name(args: argparse.Namespace) -> str:
    return args.recipe or ("finetune" if "init" in typed_settings(args) else "tiny")


def recipe(args: argparse.Namespace) -> Recipe:
    return read_recipe(recipe_name(args), typed_settings(args))


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")


def add_model(parser: argparse.ArgumentParser, devices: bool = True) -> None:
    parser.add_argument(
        "model", metavar="MODEL", help="a run folder, a saved model, a Hugging Face folder or a Hub name"
    )
    parser.add_argument("--step", default="latest", help="of a run folder: latest, best or a number")
    parser.add_argument(
        "--dtype", choices=("float32", "bfloat16"), type=str.lower, help="of the weights and the compute"
    )
    add_settings(parser, DEVICES if devices else ())


def load_model(args: argparse.Namespace) -> "Model":
    chosen = settings(args)
    import jax

    from transformer import load, make_mesh, runtime

    runtime.set_cpu_devices(chosen.cpu_devices)
    runtime.use_compilation_cache()
    if chosen.cpu_devices is not None and jax.default_backend() != "cpu":
        warn_idle({"--cpu-devices": f"the model runs on a {jax.default_backend().upper()}"})
    mesh = None if chosen.mesh == MeshSizes() else make_mesh(chosen.mesh.data, chosen.mesh.fsdp, chosen.mesh.tensor)
    return load(args.model, dtype=args.dtype, step=args.step, mesh=mesh)
