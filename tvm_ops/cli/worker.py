"""Lend this machine to `tune --rpc`. It will run any code that a client sends it."""

import argparse
import signal


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--rpc", required=True, metavar="HOST:PORT", help="the TVM RPC tracker to register with"
    )
    parser.add_argument("--key", required=True, help="the name of this kind of machine")
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: 127.0.0.1)")
    parser.add_argument("--port", type=int, default=9090, help="the first port to try (default: 9090)")


def run(args: argparse.Namespace) -> None:
    from tvm_ops.tuning import fleet

    server = fleet.serve(args.rpc, args.key, args.host, args.port)
    try:
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # or the server would go on listening
        server.proc.join()
    finally:
        server.terminate()
