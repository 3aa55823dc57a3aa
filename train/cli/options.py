"""Flags that several commands share."""

import argparse
import dataclasses
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from train.recipe.parts import read_parts
from train.recipe.reading import CODE_KEYS, PartNames, built_in, find_recipe, parse, read_typed
from train.recipe.schema import FIELDS, Recipe
from train.recipe.sections import MeshSizes
from transformer.config import code_of
from transformer.settings import choices, is_per_layer, kinds, warn_idle
from transformer.trees import unflatten

if TYPE_CHECKING:
    from train.data.read import Source
    from transformer.model import Model

READING = ("text_field", "encoding", "data_format", "sheet", "parse_special")
DEVICES = ("cpu_devices", "mesh.data", "mesh.fsdp", "mesh.tensor", "mesh.sequence", "mesh.expert")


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
        elif is_per_layer(field):
            style = {"metavar": f"{style['metavar']}[,...]" if choices(field) else "N[,N...]"}
        elif key in ("out", "init", "teacher", "branch"):
            style = {"metavar": {"out": "DIR", "branch": "RUN"}.get(key, "MODEL")}
        elif key == "optimizer.multipliers":
            style = {"nargs": "+", "action": "extend", "metavar": "NAME=X"}
        elif key in ("data", "val_data"):
            style = {"nargs": "+", "action": "extend", "metavar": "PATH"}
        elif key == "mix":
            style = {"nargs": "+", "action": "extend", "metavar": "WEIGHT"}
        text = field.metadata["help"].partition("; none")[0] if key in required else field.metadata["help"]
        flag = "--" + key.replace("_", "-")
        groups[section].add_argument(
            flag, dest=f"set:{key}", default=argparse.SUPPRESS, required=key in required, help=text, **style
        )


def typed_settings(args: argparse.Namespace) -> dict[str, Any]:
    return {name.removeprefix("set:"): value for name, value in vars(args).items() if name.startswith("set:")}


def settings(args: argparse.Namespace) -> Recipe:
    """The settings of a command that has no recipe, checked as a recipe's are."""
    values = unflatten(parse(typed_settings(args), FIELDS), ".")
    return Recipe(init=getattr(args, "model", None) if "objective" in values else None).replace(**values)


def open_source(args: argparse.Namespace, fixed: Iterable[str] = ()) -> "Source":
    """The command's `--data`, read as the model's run read its own, but for `fixed`. It does not wait for the model."""
    from train.data.read import Source, warn_of_choices
    from train.tools.run_settings import reading_for

    chosen = settings(args)
    source = Source(chosen.data, reading_for(args.model, chosen, {*typed_settings(args), *fixed}))
    warn_of_choices([source])
    return source


def add_recipe(parser: argparse.ArgumentParser, keys: Iterable[str] = FIELDS) -> None:
    parser.add_argument(
        "recipe", nargs="?", metavar="RECIPE", help=f"a TOML file, a run folder, or one of: {', '.join(built_in())}"
    )
    add_settings(parser, keys)
    group = parser.add_argument_group("your own parts")
    add_parts(group)
    for key in CODE_KEYS:
        flag = "--" + key.replace("_", "-")
        group.add_argument(
            flag, dest=f"set:{key}", default=argparse.SUPPRESS, metavar="NAME", help="built in, or from that file"
        )


def add_parts(parser: argparse._ActionsContainer) -> None:
    text = "a Python file to run, which defines the model's own Parts or score_mod"
    parser.add_argument("--parts", action="append", default=[], metavar="FILE.py", help=text)


def add_reward(parser: argparse._ActionsContainer) -> None:
    text = "grpo: a Python file to run, which defines reward(prompts, completions, **fields)"
    parser.add_argument("--reward", metavar="FILE.py", help=text)


def recipe_name(args: argparse.Namespace) -> str:
    typed = typed_settings(args)
    return args.recipe or typed.get("branch") or ("finetune" if "init" in typed else "tiny")


def recipe(args: argparse.Namespace) -> tuple[Recipe, PartNames]:
    """Without its parts, whose file may start JAX, and so must wait until the process is set up."""
    return read_typed(Recipe, recipe_name(args), typed_settings(args))


def with_parts(args: argparse.Namespace, recipe: Recipe, names: PartNames) -> Recipe:
    from train.recipe import stored_parts

    return stored_parts.with_parts(recipe, names, read_parts(args.parts), find_recipe(recipe_name(args)))


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")


def add_model(parser: argparse.ArgumentParser, devices: bool = True) -> None:
    parser.add_argument(
        "model", metavar="MODEL", help="a run folder, a saved model, a Hugging Face folder or a Hub name"
    )
    parser.add_argument("--step", default="latest", help="of a run folder: latest, best or a number")
    parser.add_argument(
        "--ema", action="store_true", help="of a run with --ema-decay: the moving average of its weights"
    )
    parser.add_argument("--revision", metavar="REF", help="of a Hub model: a branch, a tag or a commit")
    parser.add_argument(
        "--dtype",
        choices=("float32", "bfloat16"),
        type=str.lower,
        help="of the weights and the compute (default: float32, but a model runs in its own on an accelerator)",
    )
    parser.add_argument("--quantize", choices=("int8",), type=str.lower, help="hold the large weights in 8 bits")
    add_parts(parser)
    add_settings(parser, DEVICES if devices else ())


def load_model(args: argparse.Namespace) -> "Model":
    chosen = settings(args)
    import jax

    from transformer import load, make_mesh, runtime

    runtime.set_cpu_devices(chosen.cpu_devices)
    runtime.use_compilation_cache()
    if chosen.cpu_devices is not None and jax.default_backend() != "cpu":
        warn_idle({"--cpu-devices": f"the model runs on a {jax.default_backend().upper()}"})
    mesh = None if chosen.mesh == MeshSizes() else make_mesh(**dataclasses.asdict(chosen.mesh))
    model = load(
        args.model,
        dtype=args.dtype,
        step=args.step,
        mesh=mesh,
        parts=read_parts(args.parts),
        quantize=args.quantize,
        revision=args.revision,
        ema=args.ema,
    )
    if args.parts and not code_of(model.config):
        warn_idle({"--parts": f"{args.model} was built with no part"})
    return model
