"""Tells whether other work kept this process from its CPUs while it was timing."""

import time
from typing import NamedTuple

from tvm_ops.machine import system
from tvm_ops.runtime import openmp

# In CPUs. One late thread holds up a whole kernel, so the allowance grows only slowly with the threads.
_ALLOWED, _ALLOWED_PER_THREAD = 0.25, 0.01


class Clocks(NamedTuple):
    """In seconds, from any origin."""

    wall: float
    waited: float  # by our threads, while they were ready to run, or by their CPUs for the hypervisor
    others: float  # used by other processes, on our CPUs


def read_clocks() -> Clocks:
    (waited, idle), wall = system.waited_and_idle_seconds(openmp.cpus()), time.monotonic()
    return Clocks(wall, waited, wall * len(idle) - sum(idle) - time.process_time())


def was_contended(before: Clocks, after: Clocks, threads: int) -> bool:
    """Neither count is enough alone: our threads also wait for each other, and others may use spare CPUs."""
    lost = min(after.waited - before.waited, after.others - before.others)
    return lost > (_ALLOWED + _ALLOWED_PER_THREAD * threads) * (after.wall - before.wall)
