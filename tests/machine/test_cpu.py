"""Which instruction sets the CPU is found to have."""

import shutil
from pathlib import Path

import pytest

from tvm_ops.machine import cpu
from tvm_ops.machine.detection import host_machine
from tvm_ops.machine.table import MACHINES

PRINT_MACHINE = f"from {host_machine.__module__} import host_machine; print(host_machine().name)"


def test_the_flags_are_those_that_linux_lists():
    listed = next(line for line in Path("/proc/cpuinfo").read_text().splitlines() if line.startswith("flags"))
    needed = set().union(*(machine.cpu_flags for machine in MACHINES.values()))
    assert needed & cpu.flags() == needed & set(listed.split())


def test_numpys_switches_do_not_hold_us_back(python):
    from numpy._core._multiarray_umath import __cpu_dispatch__

    done = python(PRINT_MACHINE, NPY_DISABLE_CPU_FEATURES=" ".join(__cpu_dispatch__))
    assert done.stdout.strip() == host_machine().name


def test_an_emulated_cpu_is_not_taken_for_its_host(python):
    if not shutil.which("qemu-x86_64"):
        pytest.skip("needs qemu-user")
    # It has AVX2, but with no XSAVE the wide registers cannot be used.
    emulator = ("qemu-x86_64", "-cpu", "Haswell,-xsave")
    done = python(PRINT_MACHINE, prefix=emulator, OPENBLAS_CORETYPE="Nehalem")  # in case the host's is forced
    assert done.stdout.strip() == "generic"
