"""Evaluate a model on data: its loss, and its perplexity, accuracy, F1 or exact match."""

import argparse
from typing import TYPE_CHECKING, Any

from train.cli import options
from train.terminal import say, show, show_table
from transformer.errors import UserError
from transformer.settings import flag, given, warn_idle

if TYPE_CHECKING:
    from train.data.read import Source

MOST_CONFUSED = 12  # classes whose confusion matrix fits a terminal


def arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    options.add_data(parser, ("label_field", "source_field", "target_field"))
    options.add_settings(parser, ["objective"])
    text = "the most tokens that the model reads at once (default: its context length, up to 1,024)"
    parser.add_argument("--window", type=int, metavar="N", help=text)
    text = "how many tokens the window moves at a time over a long text (default: half a window)"
    parser.add_argument("--stride", type=int, metavar="N", help=text)
    parser.add_argument("--last-word", action="store_true", help="score only each record's last word, as LAMBADA does")
    options.add_json(parser)
    text = "For a run directory, the defaults are the run's own settings."
    group = parser.add_argument_group("scoring sampled replies with a reward", text)
    options.add_reward(group)
    options.add_settings(group, ("max_new_tokens", "temperature"))


def _last_words(args: argparse.Namespace, source: "Source") -> dict[str, Any]:
    from train.tools.predict import count_texts, last_word

    typed = source.reading.given
    if "source_field" in typed or "target_field" in typed:
        raise UserError("--last-word reads single texts, and not pairs. Leave out --source-field and --target-field.")
    flags = {"--window": args.window is not None, "--stride": args.stride is not None}
    flags |= {"--parse-special": "parse_special" in typed, "--label-field": "label_field" in typed}
    warn_idle({flag: "--last-word reads each text whole, and as plain text" for flag in flags if flags[flag]})
    total = count_texts(source)
    return last_word(options.load_model(args), source, total)


def _scores(args: argparse.Namespace, source: "Source") -> dict[str, Any]:
    from train.evaluate import Request
    from train.migrate import open_run
    from train.recipe.objectives import OBJECTIVES, SAMPLING
    from train.recipe.parts import read_reward
    from train.recipe.tasks import objective_of
    from train.tools.run_settings import task_for
    from transformer.storage.files import any_path
    from transformer.storage.run_folder import RunFolder

    chosen, model = options.settings(args), options.load_model(args)
    sampling = {name: getattr(chosen, name) for name in SAMPLING if name in given(chosen)}
    asked = "grpo" if args.reward and chosen.objective == "auto" else chosen.objective
    task = task_for(args.model, model.config, source.reading, asked, sampling)
    if task.needs_reference and asked == "auto" and not _holds_preferences(source):
        task = task_for(args.model, model.config, source.reading, "next_token")
    task.take_reward(read_reward(args.reward))
    if asked != "grpo":
        warn_idle({flag(name): "only a --reward is scored on sampled replies" for name in sampling})
    objective = objective_of(task.recipe, model.config)
    if chosen.label_field is not None and "label_field" not in OBJECTIVES[objective].settings:
        warn_idle({"--label-field": f"{args.model} is scored by the {objective} objective, which reads no labels"})
    stored = open_run(RunFolder(any_path(args.model)), chosen)
    if asked == "auto" and stored.identity.get("objective") == "grpo":
        say("note: This is the language model's loss on the text. For the run's reward, add --reward FILE.py.")
    request = Request(args.window, args.stride, chosen.mesh, stored)
    request.check(model.config)
    return task.evaluate(model, task.reads(chosen.data, source.reading), request)


def _holds_preferences(source: "Source") -> bool:
    return source.is_text and next(source.tables()).find("chosen") is not None


def run(args: argparse.Namespace) -> None:
    from train.tools.record_files import as_json

    source = options.open_source(args, fixed=["parse_special"] if args.last_word else [])
    result = _last_words(args, source) if args.last_word else _scores(args, source)
    if args.json:
        show(as_json(result))
        return
    classes, confusion = result.pop("classes", {}), result.pop("confusion", None)
    for name, value in result.items():
        if value is not None:
            show(f"{name:<16}{value:{',' if isinstance(value, int) else '.4f'}}")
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
