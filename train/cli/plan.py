"""Show what a recipe needs without allocating it, here or on a TPU slice."""

import argparse
import json

from train.cli import options
from train.terminal import show, show_table, size


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--target", metavar="SLICE", help="compile the training step for a TPU slice, such as v5e-8")
    options.add_json(parser)
    options.add_recipe(parser)


def run(args: argparse.Namespace) -> None:
    recipe = options.recipe(args)
    from train.cost import MEMORY_ADVICE
    from train.plan import make_plan
    from transformer.runtime import set_cpu_devices

    set_cpu_devices(recipe.cpu_devices)
    plan = make_plan(recipe, args.target)
    if args.json:
        show(json.dumps(plan))
        return
    split = {
        path: [
            " x ".join(map(str, weight["shape"])),
            ", ".join(str(axis or "-") for axis in weight["sharding"]) or "replicated",
        ]
        for path, weight in plan["weights"].items()
    }
    show_table(["weight", "shape", "sharding"], [[path, *cells] for path, cells in split.items()])
    counts = plan["parameters_by_part"] | {"total": plan["parameters"]}
    show_table(["part", "parameters"], [[part, f"{count:,}"] for part, count in counts.items()])
    show_table(["on each device", "estimate"], [[part, size(count)] for part, count in plan["estimated_bytes"].items()])
    mesh = ", ".join(f"{name}={count}" for name, count in plan["mesh"].items())
    show(f"Devices: {plan['devices']} ({mesh}), {plan['dtype']}")
    show(f"Attention: {plan['attention']} ({plan['attention_reason']})")
    show(f"Work: {plan['flops_per_token']:,} FLOPs per token, {plan['tokens_per_step']:,} tokens per step")
    limit = f" of {size(plan['device_bytes'])}" if plan["device_bytes"] else ""
    show(
        f"Memory: {size(plan['bytes_per_device'])}{limit} per device ({plan['method']}): "
        f"it {'fits' if plan['fits'] else 'does not fit'}"
    )
    if not plan["fits"]:
        show(MEMORY_ADVICE)
