"""Flags that several commands share."""

import argparse
import dataclasses
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from train.cli.help import Parser, ShowAll
from train.cli.setting_flags import POST_TRAINING, add_all_settings, add_settings
from train.recipe.parts import read_parts
from train.recipe.reading import CODE_KEYS, PartNames, built_in, find_recipe, parse, read_typed
from train.recipe.schema import FIELDS, Recipe
from train.recipe.sections import MeshSizes
from transformer.config import code_of
from transformer.settings import flag, warn_idle
from transformer.trees import unflatten

if TYPE_CHECKING:
    from train.data.read import Source
    from transformer.model import Model

READING = ("text_field", "encoding", "data_format", "sheet", "parse_special")
DEVICES = ("cpu_devices", "mesh.data", "mesh.fsdp", "mesh.tensor", "mesh.sequence", "mesh.expert")
CODE_HELP = (
    "what replaces attention: a built-in part such as delta, or one from --parts; a list repeats over the layers",
    "what replaces the feed-forward network: a built-in part such as routed_experts, or one from --parts",
    "a function from --parts that changes the attention scores, as ALiBi does",
)


def add_data(parser: argparse.ArgumentParser, more: Iterable[str] = ()) -> None:
    """`--data`, and the flags that say how to read it."""
    add_settings(parser, ["data"], required=["data"])
    add_settings(parser.add_argument_group("reading the data"), (*READING, *more))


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


def add_recipe(parser: Parser, trains: bool = True) -> None:
    text = (
        f"a TOML file, a run directory, or a built-in recipe: {', '.join(built_in())}. "
        "Flags override its settings (default: tiny; with --init: finetune)"
    )
    parser.add_argument("recipe", nargs="?", metavar="RECIPE", help=text)
    parser.add_argument("--help-all", action=ShowAll, nargs=0, default=argparse.SUPPRESS, help="show every setting")
    parser.epilog = (
        "The defaults are those of the default recipes. With --init, the objective and the data can change the steps, "
        f"batch size, length and learning rate. `{parser.prog} --help-all` shows every setting."
    )
    groups = add_all_settings(parser)
    if trains:
        add_reward(groups[POST_TRAINING])
    group = parser.add_argument_group("other kinds of layer")
    actions = [add_parts(group)]
    for key, text in zip(CODE_KEYS, CODE_HELP, strict=True):
        actions.append(
            group.add_argument(flag(key), dest=f"set:{key}", default=argparse.SUPPRESS, metavar="NAME", help=text)
        )
    parser.show_only_in_full(actions)


def add_parts(parser: argparse._ActionsContainer) -> argparse.Action:
    text = "a Python file to run, which defines the model's custom layers (Parts) or its score_mod"
    return parser.add_argument("--parts", action="append", default=[], metavar="FILE.py", help=text)


def add_reward(parser: argparse._ActionsContainer) -> None:
    text = "for GRPO, a Python file to run, which defines reward(prompts, completions, **fields)"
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


def add_model(parser: argparse.ArgumentParser, devices: bool = True, dtype: str | None = None) -> None:
    text = "a run directory, a saved model, a Hugging Face model directory or a Hub name"
    parser.add_argument("model", metavar="MODEL", help=text)
    group = parser.add_argument_group("loading the model")
    text = "which checkpoint of a run to load: latest, best or a step number (default: latest)"
    group.add_argument("--step", default="latest", help=text)
    group.add_argument("--ema", action="store_true", help="load the averaged weights of a run that had --ema-decay")
    group.add_argument("--revision", metavar="REF", help="the branch, tag or commit of a Hub model (default: main)")
    usual = dtype or "float32 on a CPU; on an accelerator, bfloat16 if the checkpoint has 16 bits"
    text = f"float32 or bfloat16, for the weights and the computation (default: {usual})"
    group.add_argument(
        "--dtype", default=dtype, choices=("float32", "bfloat16"), type=str.lower, metavar="NAME", help=text
    )
    text = "quantize the large weights to 8 bits as they load"
    group.add_argument("--quantize", choices=("int8",), type=str.lower, metavar="int8", help=text)
    add_parts(group)
    if devices:
        add_settings(parser.add_argument_group("sharding over devices"), DEVICES)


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
        warn_idle({"--parts": f"{args.model} has no custom layer"})
    return model
