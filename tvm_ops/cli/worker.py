"""Lend this machine to `tune --rpc`. It serves only a tuner that holds your secret file."""

import argparse
import signal
import sys


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--rpc", required=True, metavar="HOST:PORT", help="the TVM RPC tracker to register with"
    )
    parser.add_argument("--key", required=True, help="the name of this kind of machine")
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: 127.0.0.1)")
    parser.add_argument("--port", type=int, default=9090, help="the first port to try (default: 9090)")


def run(args: argparse.Namespace) -> None:
    from tvm_ops.tuning.channel import secret_file
    from tvm_ops.tuning.server import Worker

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that uploaded kernels are removed
    with Worker(args.rpc, args.key, args.host, args.port) as worker:
        place = f"{args.host}:{worker.server_address[1]}"
        print(f"Listening on {place} for tuners that hold the secret in {secret_file()}", file=sys.stderr)
        worker.run()
