"""Tells whether other work kept this process from its CPUs while it was timing."""

import contextlib
import os
import time
from pathlib import Path
from typing import NamedTuple

from tvm_ops.runtime import openmp

# In CPUs. One late thread holds up a whole kernel, so the allowance grows only slowly with the threads.
_ALLOWED, _ALLOWED_PER_THREAD = 0.25, 0.01


class Clocks(NamedTuple):
    """In seconds, from any origin."""

    wall: float
    waited: float  # by our threads, while they were ready to run, or by their CPUs for the hypervisor
    others: float  # used by other processes, on our CPUs


def read_clocks() -> Clocks:
    waited = 0
    for thread in os.scandir("/proc/self/task"):
        with contextlib.suppress(OSError):  # it has ended, or Linux keeps no such count
            waited += int(Path(thread, "schedstat").read_text().split()[1])
    ours = {f"cpu{number}" for number in openmp.cpus()}
    rows = [row for row in map(str.split, Path("/proc/stat").read_text().splitlines()) if row[0] in ours]
    idle = sum(int(row[4]) + int(row[5]) for row in rows) / os.sysconf("SC_CLK_TCK")
    stolen = sum(int(row[8]) for row in rows) / os.sysconf("SC_CLK_TCK")
    wall = time.monotonic()
    return Clocks(wall, waited / 1e9 + stolen, wall * len(rows) - idle - time.process_time())


def was_contended(before: Clocks, after: Clocks, threads: int) -> bool:
    """Neither count is enough alone: our threads also wait for each other, and others may use spare CPUs."""
    lost = min(after.waited - before.waited, after.others - before.others)
    return lost > (_ALLOWED + _ALLOWED_PER_THREAD * threads) * (after.wall - before.wall)
