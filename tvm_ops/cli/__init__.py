"""The `tvm-ops` command.

Each subcommand is a module whose docstring describes it, with `configure(parser)` and `run(args)`. Only the
chosen one is imported, so that `--help` and `run` start at once.
"""

import argparse
import importlib
import sys
import warnings
from collections.abc import Sequence
from typing import Any

_COMMANDS = {
    "segment": "segment scans with an nnU-Net model",
    "run": "run a command with its PyTorch models on our kernels",
    "tune": "search for the fastest kernels of a workload",
    "bench": "time layers, networks or whole commands",
    "networks": "time whole networks",
    "export": "build a model or a workload's kernels into a shared library",
    "inspect": "describe a bundle, a library or an ONNX model",
    "info": "show the CPU, threads, versions and folders",
    "cache": "show or clear the caches",
    "records": "join files of tuning records",
    "worker": "lend this machine to a tuner",
}
_INTERRUPTED = 130


class _ShowVersion(argparse.Action):
    """argparse's own needs the version beforehand, and finding it takes longer than all the rest."""

    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        from importlib.metadata import version

        print(f"tvm-ops {version('tvm-ops')}")
        parser.exit()


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="tvm-ops", description="Fast 3D convolution and pooling for x86 CPUs."
    )
    parser.add_argument(
        "--version", action=_ShowVersion, nargs=0, default=argparse.SUPPRESS, help="show the version and exit"
    )
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    if [*argv[:1]] == ["networks"]:  # short for `bench networks`
        argv = ["bench", *argv]
    chosen = next((word for word in argv if not word.startswith("-")), None)
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(name, help=summary)
        if name == chosen:
            module = importlib.import_module(f"{__name__}.{name}")
            command.description = module.__doc__
            command.set_defaults(run=module.run)
            module.configure(command)
    return parser.parse_args(argv)


def main(argv: Sequence[str] | None = None) -> int:
    try:
        args = _parse(sys.argv[1:] if argv is None else argv)
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *where: print(
                f"tvm-ops: warning: {message}", file=sys.stderr
            )  # type: ignore[assignment]
            vars(args).pop("run")(args)  # which leaves only the command's own arguments
    except KeyboardInterrupt:
        print("tvm-ops: interrupted", file=sys.stderr)
        return _INTERRUPTED
    except (ImportError, MemoryError, OSError, RuntimeError, TypeError, ValueError) as error:
        print(f"tvm-ops: error: {error}", file=sys.stderr)
        return 1
    return 0
