"""Predict a label, tags or an answer for each line or record of a file."""

import argparse
import contextlib
import sys

from train.cli import options
from train.terminal import show, show_table
from transformer.errors import UserError
from transformer.plurals import counted


def arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    options.add_data(parser)
    parser.add_argument("--out", metavar="FILE", help="a new .csv, .tsv, .jsonl or .json file (default: print)")
    text = "the most tokens that the model reads at once (default: the model's own limit)"
    parser.add_argument("--window", type=int, metavar="N", help=text)


def run(args: argparse.Namespace) -> None:
    from train.evaluate import Request
    from train.tasks.head import HeadTask
    from train.tools import record_files
    from train.tools.predict import predict
    from train.tools.run_settings import task_for
    from transformer.storage.files import local_path, new_file

    source, out = options.open_source(args, fixed=["label_field"]), None if args.out is None else local_path(args.out)
    if out is not None:
        record_files.check_suffix(out)
    with contextlib.nullcontext() if out is None else new_file(out) as file:
        model = options.load_model(args)
        if not model.config.has_task_head:
            raise UserError(
                f"{args.model} has no head for a task, so it predicts no labels, tags or answers. Use generate or "
                f"embed, or train one: transformer train --init {args.model} --objective classify --data FILE."
            )
        Request(args.window).check(model.config)
        task = task_for(args.model, model.config, source.reading)
        assert isinstance(task, HeadTask)
        columns, records = predict(model, task, source, args.window)
        if file is not None and out is not None:
            count = record_files.write_records(file, out, columns, records, source)
    if out is not None:
        show(f"{out}: {counted(count, '{} predictions')}")
    elif sys.stdout.isatty():
        show_table(columns, ([record_files.as_cell(record.get(name)) for name in columns] for record in records))
    else:
        for record in records:
            show(record_files.as_json(record))
