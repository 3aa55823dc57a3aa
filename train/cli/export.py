"""Export a model for Hugging Face transformers. LoRA adapters are merged, or written for PEFT."""

import argparse

from train.cli import options
from train.recipe.parts import read_parts
from train.terminal import say
from transformer.errors import UserError
from transformer.parts import Params


def arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser, devices=False, dtype="float32")  # so that an export never rounds a weight unasked
    parser.add_argument("--out", required=True, metavar="DIR", help="a new or empty directory to write to")
    text = "hf is what transformers reads; orbax is our own format, which holds any model (default: hf)"
    parser.add_argument("--format", choices=("hf", "orbax"), default="hf", type=str.lower, help=text)
    parser.add_argument("--adapter", action="store_true", help="write only a LoRA run's adapters, as PEFT reads them")


def run(args: argparse.Namespace) -> None:
    from transformer.storage.files import any_path, claim_folder
    from transformer.storage.stored import EXTRA_FILE

    with claim_folder(any_path(args.out)):
        extra = _export_adapter(args) if args.adapter else _export_model(args)
    say(f"Wrote {args.out}" + (f", with the extra weights in {EXTRA_FILE}" if extra and args.format == "hf" else ""))


def _export_model(args: argparse.Namespace) -> Params:
    from transformer.storage.files import any_path, read_json
    from transformer.storage.stored import read_extra_weights

    model = options.load_model(args)
    extra = read_extra_weights(any_path(args.model), args.step, None, args.ema)
    model.save(args.out, format=args.format, extra_weights=extra)
    if args.format == "hf":
        say(f"transformers opens it as {read_json(any_path(args.out) / 'config.json')['architectures'][0]}.")
    return extra


def _export_adapter(args: argparse.Namespace) -> Params:
    import jax

    from train.base_model import base_of
    from transformer.convert.hf.peft_export import save_adapter
    from transformer.storage.files import any_path
    from transformer.storage.stored import read_adapters, read_extra_weights
    from transformer.weights.target_scale import with_target_scale

    if args.format != "hf" or args.quantize:
        raise UserError("--adapter writes PEFT's format. Leave out --format and --quantize.")
    adapters = read_adapters(any_path(args.model), args.step, read_parts(args.parts), args.ema)
    weights, config = with_target_scale(adapters.weights, adapters.config, 0.0, 1.0)
    weights = jax.tree.map(lambda x: x.astype(args.dtype), weights)
    extra = read_extra_weights(adapters.folder, "latest", None, args.ema)
    base = base_of(adapters.folder)
    architecture = save_adapter(any_path(args.out), adapters._replace(weights=weights, config=config), base, extra)
    labels = f" with num_labels={len(adapters.config.labels)}" if adapters.config.labels else ""
    say(f"This adapts {base or 'its base model'}. For PEFT, open that model as {architecture}{labels}.")
    return extra
