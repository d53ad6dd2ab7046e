"""Join files of tuning records."""

import argparse
from pathlib import Path

from tvm_ops.planning import records


def configure(parser: argparse.ArgumentParser) -> None:
    summary = "Append each record that is new to the output, or faster than its record of the same thing."
    merge = parser.add_subparsers(metavar="ACTION", required=True).add_parser(
        "merge", help=summary, description=summary
    )
    merge.add_argument("files", nargs="+", type=Path, metavar="FILE")
    merge.add_argument("-o", "--output", type=Path, metavar="PATH", help="default: the user's own records")


def run(args: argparse.Namespace) -> None:
    output = args.output or records.user_file()
    print(f"Added {records.merge(args.files, output)} records to {output}")
