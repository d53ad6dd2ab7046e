"""Run a command, with every 3D PyTorch model in its Python processes on tvm-ops kernels."""

import argparse
import os
import signal
import sys
from pathlib import Path

_STARTUP = Path(__file__).resolve().with_name("startup")
_NOT_FOUND, _NOT_EXECUTABLE = 127, 126  # as in a shell


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="COMMAND [ARG ...]")


def run(args: argparse.Namespace) -> None:
    """The command replaces this process, and so takes over its streams, signals and exit status."""
    command = args.command[1:] if args.command[:1] == ["--"] else args.command
    if not command:
        raise ValueError("run needs a command, as in: tvm-ops run python predict.py")
    path = os.pathsep.join(filter(None, [str(_STARTUP), os.environ.get("PYTHONPATH")]))
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, os.environ | {"PYTHONPATH": path})
    except OSError as error:
        print(f"tvm-ops: error: cannot run {command[0]!r}: {error.strerror}", file=sys.stderr)
        sys.exit(_NOT_FOUND if isinstance(error, FileNotFoundError) else _NOT_EXECUTABLE)
