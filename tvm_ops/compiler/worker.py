"""Long-lived processes that hold TVM, so that the user's own never imports it and survives its crashes."""

import atexit
import contextlib
import functools
import gc
import importlib.util
import os
import pickle
import pkgutil
import select
import subprocess
import sys
import threading
import traceback
from typing import Any

from tvm_ops.machine.table import Machine
from tvm_ops.problem.base import Problem
from tvm_ops.problem.plan import Plan
from tvm_ops.runtime.cache import built_bytes
from tvm_ops.runtime.threads import usable_cpus
from tvm_ops.runtime.toolchain import c_compiler

MAX_WORKERS = 8  # each holds some 300 MB
IDLE_SECONDS = 60


class _Worker:
    def __init__(self) -> None:
        # A session of its own keeps Ctrl-C from it. It ends when its input closes.
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-c", f"import {__name__} as worker; worker.serve()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        )

    def ask(self, request: bytes) -> tuple[Any, Exception | None]:
        assert self.process.stdin and self.process.stdout
        self.process.stdin.write(request)
        self.process.stdin.flush()
        return pickle.load(self.process.stdout)

    def stop(self) -> int:
        with contextlib.suppress(BrokenPipeError), self.process:
            self.process.kill()
        return self.process.wait()


class _Pool:
    def __init__(self) -> None:
        self.idle: list[_Worker] = []
        self.places = threading.Semaphore(worker_count())


def worker_count() -> int:
    return min(usable_cpus(), MAX_WORKERS)


_pools: dict[int, _Pool] = {}  # by process: a forked child must not talk to its parent's workers


def _pool() -> _Pool:
    return _pools.setdefault(os.getpid(), _Pool())


def check_installed() -> None:
    if not importlib.util.find_spec("tvm"):
        raise RuntimeError(
            "this call must compile a kernel, and TVM is not installed. Install tvm-ops with its "
            "dependencies, or load a bundle that holds the kernel"
        )
    c_compiler()


def call_in_worker(function: str, *arguments: Any) -> Any:
    """Calls "module:function" in a worker. Arguments and result are pickled."""
    check_installed()
    request, pool = pickle.dumps((function, arguments)), _pool()
    with pool.places:
        try:
            worker = pool.idle.pop()
        except IndexError:
            worker = _Worker()
        for last_try in (False, True):  # the first may have ended while idle, or been killed
            try:
                result, error = worker.ask(request)
                break
            except (EOFError, BrokenPipeError, pickle.UnpicklingError):
                status = worker.stop()
                if last_try:
                    raise RuntimeError(f"the compiler's process ended with status {status}") from None
                worker = _Worker()
            except BaseException:
                worker.stop()
                raise
        pool.idle.append(worker)
    if error:
        raise error
    return result


@atexit.register
def stop_workers() -> None:
    idle = _pool().idle
    while idle:
        idle.pop().stop()


def serve() -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    with contextlib.suppress(EOFError, BrokenPipeError):
        while select.select([sys.stdin], [], [], IDLE_SECONDS)[0]:
            function, arguments = pickle.load(sys.stdin.buffer)
            pickle.dump(_reply(function, arguments), replies)
            replies.flush()
    os._exit(0)


@functools.cache
def _import_tvm() -> None:
    """In a quarter of the time: without two libraries that it only converts arrays for, or collections."""
    sys.modules.update(dict.fromkeys(("torch", "ml_dtypes")))  # type: ignore[arg-type]
    gc.disable()
    importlib.import_module("tvm")
    gc.freeze()
    gc.enable()
    del sys.modules["ml_dtypes"]


def _reply(function: str, arguments: tuple[Any, ...]) -> tuple[Any, Exception | None]:
    try:
        _import_tvm()
        return pkgutil.resolve_name(function)(*arguments), None
    except Exception as error:
        if type(error) in (OSError, MemoryError):
            return None, error
        # TVM's own exception types would import it on arrival.
        reason = str(error).strip().rpartition("\n")[2][:500]
        details = traceback.format_exc() if os.environ.get("TVM_OPS_DEBUG") else "TVM_OPS_DEBUG=1 tells more"
        return None, RuntimeError(f"a kernel failed to compile: {type(error).__name__}: {reason} ({details})")


def library_bytes(problem: Problem, plan: Plan, machine: Machine) -> bytes:
    """Runs in a worker."""
    from tvm_ops.compiler.build import build_library

    return built_bytes(functools.partial(build_library, problem, plan, machine))


def kernel_parts(problem: Problem, plan: Plan, machine: Machine, symbol: str) -> dict[str, Any]:
    """Runs in a worker. A CompiledKernel itself would import TVM on arrival."""
    from tvm_ops.compiler.build import compile_kernel

    return vars(compile_kernel(problem, plan, machine, symbol))
