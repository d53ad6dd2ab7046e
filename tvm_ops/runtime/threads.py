"""How many threads a kernel runs on."""

import functools
import os

from tvm_ops.machine import system
from tvm_ops.problem.arguments import integer
from tvm_ops.runtime import limits

MAX_THREADS = 1024
_STACKS_SHARE = 0.25  # of the spare address space. libgomp ends the process if it cannot start a thread
_threads = 0


def set_num_threads(n: int) -> None:
    """Sets the threads of every later call, from any thread of this process."""
    global _threads
    _threads = integer("n", n, 1, MAX_THREADS)


def get_num_threads() -> int:
    """Until it is set: OMP_NUM_THREADS, else the CPUs that this process may use."""
    return _threads or _default()


@functools.cache
def _default() -> int:
    stacks = _STACKS_SHARE * limits.spare_address_space() / system.stack_bytes()
    wanted = _count_in("OMP_NUM_THREADS") or limits.usable_cpus()
    return int(min(wanted, _count_in("OMP_THREAD_LIMIT") or MAX_THREADS, 1 + stacks, MAX_THREADS))


os.register_at_fork(after_in_child=_default.cache_clear)  # a pool's worker may narrow its affinity


def _count_in(variable: str) -> int:
    outermost = os.environ.get(variable, "").partition(",")[0].strip()
    return int(outermost) if outermost.isdecimal() else 0
