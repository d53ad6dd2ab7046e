"""Run a command, with every 3D PyTorch model in its Python processes on tvm-ops kernels."""

import argparse
import contextlib
import os
import signal
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn

_STARTUP = Path(__file__).resolve().with_name("startup")
_NOT_FOUND, _NOT_EXECUTABLE = 127, 126  # as in a shell
_PASSED_ON = {signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--report", action="store_true", help="at exit, say what ran on our kernels and what on PyTorch's"
    )
    parser.add_argument(
        "--precision", choices=("single", "half"), help="half: convolutions may multiply in 16 bits"
    )
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="COMMAND [ARG ...]")


def run(args: argparse.Namespace) -> None:
    """The command replaces this process, and so takes over its streams, signals and exit status."""
    command = args.command[1:] if args.command[:1] == ["--"] else args.command
    if not command:
        raise ValueError("run needs a command, as in: tvm-ops run python predict.py")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(_STARTUP), os.environ.get("PYTHONPATH")]))
    if args.precision:
        os.environ["TVM_OPS_RUN_PRECISION"] = args.precision  # which startup/sitecustomize.py reads
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    if args.report:
        _run_and_report(command)
    with _starting(command):
        os.execvp(command[0], command)


@contextlib.contextmanager
def _starting(command: list[str]) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        print(f"tvm-ops: error: cannot run {command[0]!r}: {error.strerror}", file=sys.stderr)
        sys.exit(_NOT_FOUND if isinstance(error, FileNotFoundError) else _NOT_EXECUTABLE)


def _run_and_report(command: list[str]) -> NoReturn:
    """This process stays, and ends as the command did."""
    import tempfile

    from tvm_ops.runtime import run_report

    with tempfile.TemporaryDirectory(prefix="tvm-ops-", ignore_cleanup_errors=True) as folder:
        os.environ[run_report.FOLDER_VARIABLE] = folder
        status = _status_of(command)
        summary = run_report.summary(folder)
    print(summary, file=sys.stderr, flush=True)
    if status < 0:
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-status])
        signal.raise_signal(-status)
    sys.exit(status if status >= 0 else 128 - status)  # a container's first process survives its own signal


def _status_of(command: list[str]) -> int:
    """Runs it, and passes on the signals that a process sends us. A terminal's reach it directly."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it were ignored, there would be no status
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGCHLD, *_PASSED_ON})
    with _starting(command):
        child = os.posix_spawnp(command[0], command, os.environ, setsigmask=mask)
    while True:
        received = signal.sigwaitinfo({signal.SIGCHLD, *_PASSED_ON})
        if received.si_signo != signal.SIGCHLD and received.si_code <= 0:  # the kernel's codes are positive
            os.kill(child, received.si_signo)
        ended, status = os.waitpid(child, os.WNOHANG)
        if ended:
            return os.waitstatus_to_exitcode(status)
