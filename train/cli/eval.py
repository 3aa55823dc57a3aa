"""Measure a model on data: its loss, and its perplexity, accuracy, F1 or exact match."""

import argparse
import dataclasses
import json
import warnings
from typing import TYPE_CHECKING, Any

from train.cli import options
from train.recipe.schema import Recipe
from train.terminal import show, show_table
from transformer.errors import UserError
from transformer.settings import warn_idle

if TYPE_CHECKING:
    from transformer.model import Model

MOST_CONFUSED = 12  # classes whose confusion matrix fits a terminal


def arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    fields = ("label_field", "source_field", "target_field")
    options.add_settings(parser, ("data", *options.READING, *fields), required=["data"])
    parser.add_argument("--window", type=int, metavar="N", help="tokens of context; default: the model's, up to 1,024")
    parser.add_argument("--stride", type=int, metavar="N", help="tokens between windows; default: half a window")
    parser.add_argument("--last-word", action="store_true", help="predict each record's last word, as in LAMBADA")
    options.add_json(parser)


def _note_idle_flags(args: argparse.Namespace, parse_special: bool) -> None:
    given = {"--window": args.window is not None, "--stride": args.stride is not None, "--parse-special": parse_special}
    warn_idle({flag: "--last-word reads each text whole, and as plain text" for flag in given if given[flag]})


def _last_words(args: argparse.Namespace, chosen: Recipe) -> dict[str, Any]:
    from train.data.records import reading_of
    from train.data.texts import read_texts
    from train.tools.eval_reading import reading_for
    from train.tools.evaluate import last_word

    _note_idle_flags(args, chosen.parse_special)
    if chosen.label_field is not None:
        warn_idle({"--label-field": "--last-word reads no labels"})
    if chosen.source_field is not None or chosen.target_field is not None:
        raise UserError("--last-word reads single texts, and not pairs. Leave out --source-field and --target-field.")
    reading = dataclasses.replace(reading_of(chosen), parse_special=False)
    typed = {*options.typed_settings(args), "parse_special"}
    texts = read_texts(chosen.data, reading_for(args.model, chosen.data, reading, typed))
    return last_word(options.load_model(args), texts)


def _task(args: argparse.Namespace, chosen: Recipe, model: "Model") -> dict[str, Any]:
    from train.tools.eval_tasks import TaskFiles, evaluate_task

    if chosen.source_field is not None or chosen.target_field is not None:
        raise UserError("--source-field and --target-field are an encoder-decoder's. Use --text-field A,B.")
    if args.stride is not None:
        warn_idle({"--stride": "a task's windows have a fixed overlap"})
    return evaluate_task(model, TaskFiles(args.model, chosen), args.window)


def _note_objective(model: str) -> None:
    from train.recipe.of_run import recipe_of_run

    objective = (recipe_of_run(model) or Recipe()).objective
    advice = "Its own metrics come from training: see its metrics.jsonl, and choose their data with --val-data."
    if objective == "contrastive":
        raise UserError(f"eval scores heads, and {model} makes sentence vectors. {advice}")
    if objective == "preference":
        warnings.warn(f"{model} is scored as a language model here, and not on preferences. {advice}", stacklevel=2)


def _loss(args: argparse.Namespace, chosen: Recipe) -> dict[str, Any]:
    from train.data.corpus import Source
    from train.data.pairs import fields_in
    from train.data.records import reading_of
    from train.objectives.language import refuse_pair_fields
    from train.tools.eval_pairs import evaluate_pairs
    from train.tools.eval_reading import pairs_for, reading_for
    from train.tools.evaluate import evaluate

    with warnings.catch_warnings(action="ignore"):  # a wrong path need not wait for the model
        Source(chosen.data, reading_for(args.model, chosen.data, reading_of(chosen), options.typed_settings(args)))
    _note_objective(args.model)
    model = options.load_model(args)
    if model.config.has_task_head:
        return _task(args, chosen, model)
    if chosen.label_field is not None:
        warn_idle({"--label-field": f"{args.model} has no head for a task, so it is scored as a language model"})
    reading = reading_for(args.model, chosen.data, reading_of(chosen), options.typed_settings(args))
    source = Source(chosen.data, reading)
    if model.config.encoder_layers:
        if args.stride is not None:
            warn_idle({"--stride": "each pair is scored in one piece"})
        pairs = pairs_for(args.model, chosen.data, reading, fields_in(chosen))
        return evaluate_pairs(model, pairs, args.window, chosen.mesh)
    refuse_pair_fields(chosen)
    result = evaluate(model, source, args.window, args.stride, chosen.mesh)
    if args.stride not in (None, result["stride"]):
        warnings.warn(f"--stride is cut to {result['stride']}, for the tokenizer's own tokens.", stacklevel=2)
    return result


def run(args: argparse.Namespace) -> None:
    measure = _last_words if args.last_word else _loss
    result = measure(args, options.settings(args))
    if args.json:
        show(json.dumps(result))
        return
    classes, confusion = result.pop("classes", {}), result.pop("confusion", None)
    for name, value in result.items():
        if value is not None:
            show(f"{name:<14}{value:{',' if isinstance(value, int) else '.4f'}}")
    if classes:
        shares = ("precision", "recall", "f1")
        rows = [[name, *(f"{own[key]:.4f}" for key in shares), f"{own['count']:,}"] for name, own in classes.items()]
        show("")
        show_table(["class", *shares, "count"], rows)
    if confusion and len(classes) <= MOST_CONFUSED:
        rows = [[name, *row] for name, row in zip(classes, confusion, strict=True)]
        show_table(["label", *classes], rows, "Confusion matrix, with a column for each prediction:")
    elif confusion:
        show("The confusion matrix is too large to show. --json has it.")
