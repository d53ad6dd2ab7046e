"""Long-lived processes that hold TVM, so that the user's own never imports it and survives its crashes."""

import atexit
import functools
import gc
import importlib.util
import math
import os
import pkgutil
import queue
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from tvm_ops.machine.table import Machine
from tvm_ops.problem.base import Problem
from tvm_ops.problem.plan import Plan
from tvm_ops.runtime import background, limits
from tvm_ops.runtime.cache import built_bytes
from tvm_ops.runtime.process import CallFailed, Process, ProcessEnded
from tvm_ops.runtime.threads import get_num_threads
from tvm_ops.runtime.toolchain import c_compiler

T = TypeVar("T")

MAX_WORKERS = 8
IDLE_SECONDS = 60
_MEMORY_PER_WORKER = 1 << 30  # each holds some 300 MB, and most of the memory is for the user's arrays


def worker_count(threads: int | None = None) -> int:
    """`threads` is a further limit."""
    allowed = (get_num_threads(), limits.usable_cpus(), limits.memory_bytes() // _MEMORY_PER_WORKER)
    return max(1, int(min(*allowed, threads or MAX_WORKERS, MAX_WORKERS)))


class _Pool:
    def __init__(self) -> None:
        self.idle: list[Process] = []
        self._busy, self._changed = 0, threading.Condition()

    def __enter__(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._busy < worker_count())
            self._busy += 1

    def __exit__(self, *error: object) -> None:
        with self._changed:
            self._busy -= 1
            self._changed.notify_all()

    def take(self) -> Process:
        try:
            return self.idle.pop()
        except IndexError:
            return Process(IDLE_SECONDS)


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


def call_in_worker(function: str, *arguments: Any, timeout: float = math.inf) -> Any:
    """Calls "module:function" in a worker. Arguments and result are pickled."""
    check_installed()
    pool = _pool()
    with pool:
        for last_try in (False, True):  # the first may have ended while idle, or been killed
            background.check()
            worker = Process(IDLE_SECONDS) if last_try else pool.take()
            try:
                result, error = worker.call(f"{__name__}:_with_tvm", function, arguments, timeout=timeout)
                break
            except ProcessEnded as ended:
                if last_try:
                    message = f"the compiler's process ended with status {ended.status}"
                    raise RuntimeError(_with_advice(message)) from None
        pool.idle.append(worker)
    if isinstance(error, CallFailed):
        details = error.details if os.environ.get("TVM_OPS_DEBUG") else "TVM_OPS_DEBUG=1 tells more"
        raise RuntimeError(_with_advice(f"a kernel failed to compile: {error.summary} ({details})"))
    if isinstance(error, MemoryError):
        raise MemoryError(_with_advice("the compiler ran out of memory"))
    if error:
        raise error
    return result


def _with_advice(message: str) -> str:
    """Short of address space, TVM fails in ways that do not name the cause."""
    if math.isinf(limits.spare_address_space()):
        return message
    return f"{message}. The compiler needs about 700 MB of address space: see ulimit -v"


def in_parallel(
    work: Callable[..., T], jobs: Sequence[tuple[Any, ...]], progress: bool, threads: int | None = None
) -> list[T]:
    """work(*job) for each job, on as many threads as there are workers. An error or Ctrl-C ends them all."""
    from tqdm import tqdm

    waiting = iter(list(enumerate(jobs)))
    finished: queue.SimpleQueue[tuple[int, T] | BaseException] = queue.SimpleQueue()

    def serve() -> None:
        try:
            for number, job in waiting:
                background.check()
                finished.put((number, work(*job)))
        except BaseException as error:
            finished.put(error)

    servers, results = [background.Thread(serve) for _ in jobs[: worker_count(threads)]], {}
    try:
        for server in servers:
            server.start()
        # None hides the bar unless the output is a terminal.
        with tqdm(jobs, "Compiling kernels", leave=False, disable=None if progress else True) as bar:
            for _ in bar:
                if isinstance(outcome := finished.get(), BaseException):
                    raise outcome
                results[outcome[0]] = outcome[1]
    finally:
        for server in servers:
            server.called_off = True
    return [results[number] for number in range(len(jobs))]


@atexit.register
def stop_workers() -> None:
    idle = _pool().idle
    while idle:
        idle.pop().stop()


@functools.cache
def _import_tvm() -> None:
    """In a quarter of the time: without two libraries that it only converts arrays for, or collections."""
    sys.modules.update(dict.fromkeys(("torch", "ml_dtypes")))  # type: ignore[arg-type]
    gc.disable()
    importlib.import_module("tvm")
    gc.freeze()
    gc.enable()
    del sys.modules["ml_dtypes"]


def _with_tvm(function: str, arguments: tuple[Any, ...]) -> Any:
    """Runs in a worker."""
    _import_tvm()
    return pkgutil.resolve_name(function)(*arguments)


def library_bytes(problem: Problem, plan: Plan, machine: Machine) -> bytes:
    """Runs in a worker."""
    from tvm_ops.compiler.build import build_library

    return built_bytes(functools.partial(build_library, problem, plan, machine))


def kernel_parts(problem: Problem, plan: Plan, machine: Machine, symbol: str) -> dict[str, Any]:
    """Runs in a worker. A CompiledKernel itself would import TVM on arrival."""
    from tvm_ops.compiler.build import compile_kernel

    return vars(compile_kernel(problem, plan, machine, symbol))
