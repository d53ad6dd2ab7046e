"""How many CPUs and how much memory the machine, the container and the user allow this process."""

import math
import mmap
import re
import resource
from pathlib import Path

from tvm_ops.runtime import cgroups, openmp


def usable_cpus() -> int:
    return math.ceil(min(len(openmp.cpus()), cgroups.cpu_quota()))


def memory_bytes() -> float:
    """The most that could be in use at once, with swap."""
    sizes = dict(re.findall(r"(MemTotal|SwapTotal): *(\d+) kB", Path("/proc/meminfo").read_text()))
    return min(int(sizes["MemTotal"]) << 10, cgroups.memory_limit()) + (int(sizes["SwapTotal"]) << 10)


def spare_address_space() -> float:
    """The bytes that `ulimit -v` and `ulimit -d` let this process map beyond what it has."""
    mapped, _, _, _, _, data, _ = map(int, Path("/proc/self/statm").read_text().split())
    spare = math.inf
    for kind, pages in ((resource.RLIMIT_AS, mapped), (resource.RLIMIT_DATA, data)):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            spare = min(spare, max(limit - pages * mmap.PAGESIZE, 0))
    return spare


def check_fits(nbytes: int, what: str) -> None:
    """Linux may grant more than there is, and kill the process when it touches the pages."""
    room, cause = min(
        (memory_bytes(), "the machine or container has"), (spare_address_space(), "ulimit leaves")
    )
    if nbytes > room:
        raise MemoryError(f"{what} needs {_shown(nbytes)} of memory, and {cause} {_shown(room)}")


def _shown(nbytes: float) -> str:
    return f"{nbytes / 2**30:,.1f} GiB" if nbytes >= 2**30 else f"{nbytes / 2**20:.0f} MiB"
