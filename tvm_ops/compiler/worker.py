"""Long-lived processes that hold TVM, so that the user's own never imports it and survives its crashes."""

import atexit
import contextlib
import contextvars
import importlib.util
import math
import os
import queue
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from tvm_ops.runtime import background, limits
from tvm_ops.runtime.process import CallFailed, Process, ProcessEnded
from tvm_ops.runtime.progress import waiting
from tvm_ops.runtime.threads import get_num_threads
from tvm_ops.runtime.toolchain import c_compiler

T = TypeVar("T")

MAX_WORKERS = 8
IDLE_SECONDS = 60
_MEMORY_PER_WORKER = 1 << 30  # each holds some 300 MB, and most of the memory is for the user's arrays
_JOBS_PER_WORKER = 2  # since a job also links, and waits for launches that others are compiling
_STARTUP = "tvm_ops.compiler.startup"
_most_workers = contextvars.ContextVar("most workers", default=MAX_WORKERS)


def worker_count(threads: int | None = None) -> int:
    """`threads` is a further limit."""
    allowed = (get_num_threads(), limits.usable_cpus(), limits.memory_bytes() // _MEMORY_PER_WORKER)
    return max(1, int(min(*allowed, threads or MAX_WORKERS, _most_workers.get())))


class _Pool:
    def __init__(self) -> None:
        self.idle: list[Process] = []
        self.busy, self._changed = 0, threading.Condition()

    def __enter__(self) -> None:
        allowed = worker_count()
        with self._changed:
            self._changed.wait_for(lambda: self.busy < allowed)
            self.busy += 1

    def __exit__(self, *error: object) -> None:
        with self._changed:
            self.busy -= 1
            self._changed.notify_all()

    def take(self) -> Process:
        try:
            return self.idle.pop()
        except IndexError:
            return _new_worker()


def _new_worker() -> Process:
    return Process(IDLE_SECONDS, f"{_STARTUP}:import_compiler")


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


def start_workers(most: int | None = None) -> None:
    """Returns at once. They import TVM while this process works out what to ask of them."""
    with contextlib.suppress(OSError, RuntimeError):  # the call that needs one says why there is none
        check_installed()
        pool = _pool()
        pool.idle[:0] = [_new_worker() for _ in range(worker_count(most) - pool.busy - len(pool.idle))]


def call_in_worker(function: str, *arguments: Any, timeout: float = math.inf) -> Any:
    """Calls "module:function" in a worker. Arguments and result are pickled."""
    check_installed()
    pool = _pool()
    with pool:
        for last_try in (False, True):  # the first may have ended while idle, or been killed
            background.check()
            worker = _new_worker() if last_try else pool.take()
            try:
                result, error = worker.call(f"{_STARTUP}:call", function, arguments, timeout=timeout)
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
    work: Callable[..., T], jobs: Sequence[tuple[Any, ...]], progress: bool = True, threads: int | None = None
) -> list[T]:
    """work(*job) for each job, begun in order, on threads enough to keep the workers busy.

    An error or Ctrl-C ends them all. `threads` limits the workers, also for the jobs that these start.
    """
    unbegun = iter(list(enumerate(jobs)))
    finished: queue.SimpleQueue[tuple[int, T] | BaseException] = queue.SimpleQueue()

    def serve() -> None:
        try:
            _most_workers.set(workers)
            for number, job in unbegun:
                background.check()
                finished.put((number, work(*job)))
        except BaseException as error:
            finished.put(error)

    workers, results = worker_count(threads), {}
    with waiting(progress):
        servers = [background.Thread(serve) for _ in jobs[: _JOBS_PER_WORKER * workers]]
        try:
            for server in servers:
                _start(server)
            for _ in jobs:
                if isinstance(outcome := finished.get(), BaseException):
                    raise outcome
                results[outcome[0]] = outcome[1]
        finally:
            for server in servers:
                server.cancelled = True
    for server in servers:  # PyTorch's front end fuses less beside other threads, and bits would then differ
        server.join()
    return [results[number] for number in range(len(jobs))]


def _start(thread: threading.Thread) -> None:
    try:
        thread.start()
    except RuntimeError as error:
        raise RuntimeError(_with_advice(str(error))) from None


@atexit.register
def stop_workers() -> None:
    idle = _pool().idle
    while idle:
        idle.pop().stop()
