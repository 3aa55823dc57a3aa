"""Write a task model's label, tags or answer for each line or record of a file."""

import argparse
import contextlib
import sys

from train.cli import options
from train.terminal import show, show_table


def arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    options.add_settings(parser, ("data", "text_field", "encoding", "data_format"), required=["data"])
    parser.add_argument("--out", metavar="FILE", help="a new .csv, .tsv, .jsonl or .json file; default: print them")
    parser.add_argument("--window", type=int, metavar="N", help="tokens that are read at once; default: the model's")


def run(args: argparse.Namespace) -> None:
    from train.data import files
    from train.tools import record_files
    from train.tools.eval_tasks import TaskFiles
    from train.tools.predict import predict
    from transformer.storage.files import local_path, new_file

    chosen = options.settings(args)
    paths = options.data_files(chosen)
    out = None if args.out is None else local_path(args.out)
    if out is not None:
        record_files.check_suffix(out)
    with contextlib.nullcontext() if out is None else new_file(out) as file:
        records = predict(options.load_model(args), TaskFiles(args.model, chosen), args.window)
        if file is not None and out is not None:
            is_from_excel = files.suffix(paths[0]) != ".parquet" and files.states_its_encoding(paths[0])
            file.write(record_files.encode_records(records, out, marked=is_from_excel))
    if out is not None:
        show(f"{out}: {len(records):,} predictions")
    elif sys.stdout.isatty():
        columns = record_files.columns_of(records)
        show_table(columns, ([record_files.as_cell(record.get(name)) for name in columns] for record in records))
    else:
        show("\n".join(map(record_files.as_json, records)))
