"""Show the memory and compute that a recipe needs, on this machine or on GPUs or TPUs that you do not have."""

import argparse
import itertools
import json
from typing import Any

from train.cli import options
from train.cli.help import Parser
from train.recipe.reading import find_recipe
from train.terminal import show, show_table, size
from transformer.errors import UserError


def arguments(parser: Parser) -> None:
    text = "the devices to compile for, such as v5e-8 or h100-8 (default: this machine's)"
    parser.add_argument("--target", metavar="CHIPS", help=text)
    parser.add_argument("--hlo", metavar="FILE", help="write the compiled step's HLO to this new file")
    parser.add_argument("--generate", action="store_true", help="plan generation on --target instead of training")
    options.add_json(parser)
    options.add_recipe(parser, trains=False)


def _show_collectives(plan: dict[str, Any]) -> None:
    if collectives := plan.get("collectives"):
        rows = [[row["kind"], row["loop"] or "-", row["count"], f"{row['bytes'] / 1e6:,.1f}"] for row in collectives]
        total = ["total", "", "", f"{sum(row['bytes'] for row in collectives) / 1e6:,.1f}"]
        show_table(["collective", "inside the loop", "times a step", "MB a step"], [*rows, total])


def _show_costliest(step: dict[str, Any]) -> None:
    def cost(ms: float) -> list[str]:
        return [f"{ms:,.2f}", f"{ms / step['ms']:.0%}"]

    top = step["costliest"]
    rows = [[row["operation"], row["part"], row["kind"], row["count"], *cost(row["ms"])] for row in top]
    rows.append(["all the others", "", "", "", *cost(step["ms"] - sum(row["ms"] for row in top))])
    show_table(["costliest operations", "part", "kind", "times a step", "estimated ms a step", "share"], rows)
    show_table(["part", "estimated ms a step", "share"], [[part, *cost(ms)] for part, ms in step["ms_by_part"].items()])


def _show_step_time(plan: dict[str, Any]) -> None:
    step = plan["estimated_step"]
    names = {"memory": "memory traffic"}
    kinds = ", ".join(f"{names.get(kind, kind)} {ms:,.1f} ms" for kind, ms in step["ms_by_kind"].items())
    speed = float(f"{1e3 * plan['tokens_per_step'] / step['ms']:.3g}")
    show(f"Time: about {step['ms']:,.1f} ms a step ({kinds}), or {speed:,.0f} tokens/s on all devices together")
    show("That is an estimate from the compiled program's FLOPs and bytes, and not a measurement.")
    if plan["host_waits"]:
        show(f"It leaves out {plan['host_waits']} branches or loops at which the host waits for the device.")


def _show_generation(plan: dict[str, Any]) -> None:
    show(f"Batch: {plan['rows']} rows of {plan['tokens']:,} tokens. generate takes what fits, up to 256 rows.")
    show(f"On each device: weights {size(plan['weights'])} (dtype {plan['dtype']}), KV cache {size(plan['cache'])}")
    show("The rest of the memory is scratch space, most of it for reading a chunk of the prompts.")
    show(
        f"Memory: {size(plan['bytes_per_device'])} of {size(plan['device_bytes'])} per device: "
        f"it {'fits' if plan['fits'] else 'does not fit'}"
    )


def run(args: argparse.Namespace) -> None:
    recipe, part_names = options.recipe(args)
    from train.tools.plan import make_generation_plan, make_plan
    from transformer.runtime import set_cpu_devices
    from transformer.storage.files import local_path, require_new
    from transformer.storage.run_folder import RunFolder

    set_cpu_devices(recipe.cpu_devices)
    recipe = options.with_parts(args, recipe, part_names)
    hlo = None if args.hlo is None else local_path(args.hlo)
    if hlo is not None:
        require_new(hlo)  # before compiling, which takes a while
    folder = RunFolder(find_recipe(options.recipe_name(args)).parent)
    run_folder = folder if folder.exists else None
    if args.generate and (args.target is None or hlo is not None):
        raise UserError("--generate needs a --target, such as h100-1, and takes no --hlo.")
    if args.generate:
        plan = make_generation_plan(recipe, args.target, run_folder)
    else:
        plan = make_plan(recipe, args.target, hlo, run_folder)
    if args.json:
        show(json.dumps(plan))
    elif args.generate:
        _show_generation(plan)
    else:
        _show_training(plan)


def _show_training(plan: dict[str, Any]) -> None:
    from train.devices.cost import MEMORY_ADVICE

    rows = []
    for path, weight in plan["weights"].items():
        axes = [str(axis or "-") for _, axis in itertools.zip_longest(weight["shape"], weight["sharding"])]
        rows.append([path, " x ".join(map(str, weight["shape"])), " x ".join(axes)])
    show_table(["weight", "shape", "sharding"], rows, "The mesh axis that splits each dimension, or - for none:")
    counts = plan["parameters_by_part"] | {"total": plan["parameters"]}
    show_table(["part", "parameters"], [[part, f"{count:,}"] for part, count in counts.items()])
    show_table(["on each device", "estimate"], [[part, size(count)] for part, count in plan["estimated_bytes"].items()])
    _show_collectives(plan)
    if "estimated_step" in plan:
        _show_costliest(plan["estimated_step"])
    mesh = ", ".join(f"{name}={count}" for name, count in plan["mesh"].items())
    show(f"Devices: {plan['devices']} ({mesh}), {plan['dtype']}")
    show(f"Attention: {plan['attention']} ({plan['attention_reason']})")
    show(f"Work: {plan['flops_per_token']:,} FLOPs per token, {plan['tokens_per_step']:,} tokens per step")
    if "estimated_compute_ms" in plan:
        show(
            f"Compute: {plan['estimated_compute_ms']:,.0f} ms a step, by the compiler's estimate, "
            "which leaves out fused attention, collectives, gathers and sorts"
        )
    if "estimated_step" in plan:
        _show_step_time(plan)
    if plan["merge_bytes"]:
        show(f"Merging the adapters at the end: {size(plan['merge_bytes'])} per device")
    limit = f" of {size(plan['device_bytes'])}" if plan["device_bytes"] else ""
    show(
        f"Memory: {size(plan['bytes_per_device'])}{limit} per device ({plan['method']}): "
        f"it {'fits' if plan['fits'] else 'does not fit'}"
    )
    if plan["remark"]:
        show(plan["remark"])
    if not plan["fits"]:
        show(MEMORY_ADVICE)
