"""The `tvm-ops` command.

Each subcommand is a module whose docstring is its help, with `configure(parser)` and `run(args)`.
It imports anything heavy inside `run`.
"""

import argparse
import importlib
import sys
import warnings
from collections.abc import Sequence
from importlib.metadata import version

_COMMANDS = (
    "segment",
    "run",
    "tune",
    "bench",
    "networks",
    "export",
    "inspect",
    "info",
    "cache",
    "records",
    "worker",
)
_INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="tvm-ops", description="Fast 3D convolution and pooling for x86 CPUs."
    )
    parser.add_argument("--version", action="version", version=f"tvm-ops {version('tvm-ops')}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name in _COMMANDS:
        module = importlib.import_module(f"{__name__}.{name}")
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        command.set_defaults(run=module.run)
        module.configure(command)
    args = parser.parse_args(argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *where: print(
                f"tvm-ops: warning: {message}", file=sys.stderr
            )  # type: ignore[assignment]
            args.run(args)
    except KeyboardInterrupt:
        print("tvm-ops: interrupted", file=sys.stderr)
        return _INTERRUPTED
    except (ImportError, MemoryError, OSError, RuntimeError, TypeError, ValueError) as error:
        print(f"tvm-ops: error: {error}", file=sys.stderr)
        return 1
    return 0
