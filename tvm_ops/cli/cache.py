"""Show the size of the caches of kernels and converted models, or clear them."""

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
    from tvm_ops.predict.nnunet import cache as models

    for each in (cache, models) if models.size()[0] else (cache,):
        files, size = each.size()
        held = f"{files} files, {size / 2**20:.1f} MB"
        if args.action == "clear":
            each.clear()
            print(f"Removed {held}, from {each.folder()}")
        else:
            print(f"{held} of at most {each.limit_bytes() >> 20} MB, in {each.folder()}")
