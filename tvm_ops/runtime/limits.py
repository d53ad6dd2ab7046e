"""How many CPUs and how much memory the machine, the container and the user allow this process."""

import math

from tvm_ops.machine.system import cpu_quota, memory_bytes, spare_address_space
from tvm_ops.runtime import openmp


def usable_cpus() -> int:
    return math.ceil(min(len(openmp.cpus()), cpu_quota()))


def check_fits(nbytes: int, what: str) -> None:
    """Linux may grant more than there is, and kill the process when it touches the pages."""
    room, cause = min(
        (memory_bytes(), "the machine or container has"), (spare_address_space(), "ulimit leaves")
    )
    if nbytes > room:
        raise MemoryError(f"{what} needs {_shown(nbytes)} of memory, and {cause} {_shown(room)}")


def _shown(nbytes: float) -> str:
    return f"{nbytes / 2**30:,.1f} GiB" if nbytes >= 2**30 else f"{nbytes / 2**20:.0f} MiB"
