"""How many threads a kernel runs on."""

import os

from tvm_ops.problem.arguments import integer

MAX_THREADS = 1024
_threads = 0


def usable_cpus() -> int:
    return len(os.sched_getaffinity(0))


def set_num_threads(n: int) -> None:
    """Sets the threads of every later call, from any thread of this process."""
    global _threads
    _threads = integer("n", n, 1, MAX_THREADS)


def get_num_threads() -> int:
    """Until it is set: OMP_NUM_THREADS, else the CPUs that this process may use."""
    if not _threads:
        outermost = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
        asked = int(outermost) if outermost.isdecimal() else 0
        set_num_threads(min(asked or usable_cpus(), MAX_THREADS))
    return _threads
