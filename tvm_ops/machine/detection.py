"""Which row of the machine table this CPU is."""

import functools
import os
import platform

from tvm_ops.machine import cpu, system
from tvm_ops.machine.table import ISAS, MACHINES, Machine


@functools.cache
def cpu_name() -> str:
    return system.cpu_model() or platform.machine()


def is_intel(name: str) -> bool:
    """Of a CPU's name. Intel's cores favour other plans."""
    return "intel" in name.lower()


def usable_machines() -> list[Machine]:
    """Those whose code this CPU runs and TVM_OPS_ISA allows, best first."""
    if platform.machine() != cpu.ARCHITECTURE:
        raise RuntimeError(f"tvm-ops runs on x86-64 Linux, and this is {platform.machine()}")
    cap = os.environ.get("TVM_OPS_ISA", "").strip().lower() or ISAS[0]
    if cap not in ISAS:
        raise ValueError(f"TVM_OPS_ISA must be one of {', '.join(map(repr, ISAS))}, not {cap[:40]!r}")
    allowed = ISAS[ISAS.index(cap) :]
    return [each for each in MACHINES.values() if each.isa in allowed and each.cpu_flags <= cpu.flags()]


def host_machine() -> Machine:
    return usable_machines()[0]
