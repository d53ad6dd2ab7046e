"""Time whole PyTorch networks beside their peers: short for `tvm-ops bench networks`."""

import argparse

from tvm_ops.cli import bench

configure = bench.configure


def run(args: argparse.Namespace) -> None:
    bench.run(argparse.Namespace(arguments=["networks", *args.arguments]))
