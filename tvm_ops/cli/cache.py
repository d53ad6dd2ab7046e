"""Show the size of the kernel cache, or clear it."""

import argparse

from tvm_ops.runtime import cache


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "action",
        nargs="?",
        choices=["show", "clear"],
        default="show",
        help="clearing keeps the tuning records",
    )


def run(args: argparse.Namespace) -> None:
    files, size = cache.size()
    held = f"{files} files, {size / 2**20:.1f} MB"
    if args.action == "clear":
        cache.clear()
        print(f"Removed {held}, from {cache.folder()}")
    else:
        print(f"{held} of at most {cache.limit_bytes() >> 20} MB, in {cache.folder()}")
