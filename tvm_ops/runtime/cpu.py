"""Which row of the machine table this CPU is."""

import functools
import os
import platform
from pathlib import Path

from numpy._core._multiarray_umath import __cpu_features__ as _CPUID

from tvm_ops.problem.arguments import one_of
from tvm_ops.schedules.machine import ISAS, MACHINES, Machine

# NumPy's names, where they are not Linux's in capitals and without underscores.
_NUMPY_NAMES = {"fma": "FMA3", "bmi1": "BMI", "abm": "LZCNT"}


@functools.cache
def _cpuinfo() -> dict[str, str]:
    first_cpu = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
    fields = (line.partition(":") for line in first_cpu.splitlines())
    return {key.strip(): value.strip() for key, _, value in fields}


def cpu_name() -> str:
    return _cpuinfo().get("model name", platform.machine())


@functools.cache
def cpu_flags() -> frozenset[str]:
    """Under an emulator /proc/cpuinfo describes the host, so NumPy's reading of CPUID comes first.

    The file decides only the flags that NumPy does not know, and only if the two agree on the rest.
    """
    listed = set(_cpuinfo().get("flags", "").split())
    flags = {"gfni", "vaes"}.union(*(machine.cpu_flags for machine in MACHINES.values()))
    cpuid = {flag: _CPUID.get(_NUMPY_NAMES.get(flag, flag.upper().replace("_", ""))) for flag in flags}
    agree = all(found in (None, flag in listed) for flag, found in cpuid.items())
    return frozenset(flag for flag in flags if cpuid[flag] or (agree and flag in listed))


def usable_machines() -> list[Machine]:
    """Those whose code this CPU runs and TVM_OPS_ISA allows, best first."""
    if platform.machine() != "x86_64":
        raise RuntimeError(f"tvm-ops runs on x86-64 Linux, and this is {platform.machine()}")
    cap = one_of("TVM_OPS_ISA", os.environ.get("TVM_OPS_ISA") or ISAS[0], ISAS)
    allowed = ISAS[ISAS.index(cap) :]
    return [each for each in MACHINES.values() if each.isa in allowed and each.cpu_flags <= cpu_flags()]


def host_machine() -> Machine:
    return usable_machines()[0]
