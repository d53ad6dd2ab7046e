"""Search for the fastest kernels of a workload, check them and store them."""

import argparse
import sys

from tvm_ops.cli.layers import add_layer_arguments, chosen_layers
from tvm_ops.tuning import tune


def configure(parser: argparse.ArgumentParser) -> None:
    add_layer_arguments(parser)
    parser.add_argument(
        "--seconds", type=float, help="search time for each pass (default: 20, or the budget's share)"
    )
    parser.add_argument(
        "--budget", type=float, metavar="SECONDS", help="time for all passes, spent where most can be gained"
    )
    parser.add_argument("--trials", type=int, help="the most candidates for each pass")
    parser.add_argument(
        "--again", action="store_true", help="also tune the passes that already have a record"
    )
    parser.add_argument("--no-dnnl", action="store_true", help="do not time oneDNN as a candidate")
    parser.add_argument(
        "--records", metavar="PATH", help="append to this file, not to the user's own records"
    )
    parser.add_argument("--trial-log", metavar="PATH", help="append every timed trial to this file")
    parser.add_argument("--rpc", metavar="HOST:PORT", help="measure on the workers of this TVM RPC tracker")
    parser.add_argument("--key", help="the key that those workers registered under")


def run(args: argparse.Namespace) -> None:
    try:
        results = tune(
            chosen_layers(args), seconds=args.seconds, trials=args.trials, threads=args.threads,
            dnnl=not args.no_dnnl, again=args.again, records=args.records, trial_log=args.trial_log,
            budget=args.budget, rpc=args.rpc, key=args.key,
        )  # fmt: skip
    except KeyboardInterrupt:
        print(
            "The finished passes are stored. Run the command again, without --again, to resume.",
            file=sys.stderr,
        )
        raise
    if any(result.busy for result in results):
        raise RuntimeError("some passes were not tuned")
