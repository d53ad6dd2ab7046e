"""Which row of the machine table this CPU is."""

import ctypes
import functools
import mmap
import os
import platform
from collections.abc import Callable
from pathlib import Path

import numpy as np

from tvm_ops.machine.memory_file import memory_file
from tvm_ops.machine.table import ISAS, MACHINES, Machine

_EAX, _EBX, _ECX, _EDX = range(4)
# Each flag's leaf, subleaf, register and bit, from Intel's manual.
_CPUID_BITS = {
    "fma": (1, 0, _ECX, 12), "movbe": (1, 0, _ECX, 22), "osxsave": (1, 0, _ECX, 27),
    "avx": (1, 0, _ECX, 28), "f16c": (1, 0, _ECX, 29), "abm": (0x8000_0001, 0, _ECX, 5),
    "bmi1": (7, 0, _EBX, 3), "avx2": (7, 0, _EBX, 5), "bmi2": (7, 0, _EBX, 8),
    "avx512f": (7, 0, _EBX, 16), "avx512dq": (7, 0, _EBX, 17), "avx512cd": (7, 0, _EBX, 28),
    "avx512bw": (7, 0, _EBX, 30), "avx512vl": (7, 0, _EBX, 31), "avx512_vnni": (7, 0, _ECX, 11),
    "avx_vnni": (7, 1, _EAX, 4), "avx512_bf16": (7, 1, _EAX, 5), "amx_bf16": (7, 0, _EDX, 22),
}  # fmt: skip
_EXTENDED_LEAVES = 0x8000_0000
# The bits of XCR0 by which the operating system promises to save an instruction set's registers.
_SAVED_STATE = {"avx": 0x06, "avx512f": 0xE6}

# As machine code, since a process that runs a bundle has no compiler.
_CPUID = bytes.fromhex(  # void (int leaf, int subleaf, uint32_t out[4])
    "53 4989d0"  # push rbx; mov r8, rdx
    "89f8 89f1 0fa2"  # mov eax, edi; mov ecx, esi; cpuid
    "418900 41895804 41894808"  # mov [r8], eax; mov [r8 + 4], ebx; mov [r8 + 8], ecx
    "4189500c"  # mov [r8 + 12], edx
    "5b c3"  # pop rbx; ret
)
_XGETBV = bytes.fromhex("31c9 0f01d0 c3")  # xor ecx, ecx; xgetbv; ret


@functools.cache
def cpu_name() -> str:
    first_cpu = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
    fields = (line.partition(":") for line in first_cpu.splitlines())
    return next(
        (value.strip() for key, _, value in fields if key.strip() == "model name"), platform.machine()
    )


@functools.cache
def _function_of(code: bytes) -> Callable[..., int]:
    with open(memory_file("tvm-ops cpuid"), "wb", buffering=0) as file:
        file.write(code)
        pages = np.frombuffer(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ | mmap.PROT_EXEC), np.uint8)
    function = ctypes.CFUNCTYPE(ctypes.c_uint32)(pages.ctypes.data)
    function.pages = pages  # type: ignore[attr-defined]  # keeps them mapped
    return function


def _cpuid(leaf: int, subleaf: int) -> list[int]:
    registers = (ctypes.c_uint32 * 4)()
    _function_of(_CPUID)(ctypes.c_uint32(leaf), subleaf, registers)
    return list(registers)


@functools.cache
def cpu_flags() -> frozenset[str]:
    """From the CPU itself: an emulator's /proc/cpuinfo describes its host, and NumPy's list can be cut."""
    last_leaf = {first: _cpuid(first, 0)[_EAX] for first in (0, _EXTENDED_LEAVES)}
    flags = {
        flag
        for flag, (leaf, subleaf, register, bit) in _CPUID_BITS.items()
        if leaf <= last_leaf[leaf & _EXTENDED_LEAVES] and _cpuid(leaf, subleaf)[register] >> bit & 1
    }
    saved = _function_of(_XGETBV)() if "osxsave" in flags else 0
    return frozenset(flags - {flag for flag, state in _SAVED_STATE.items() if saved & state != state})


def usable_machines() -> list[Machine]:
    """Those whose code this CPU runs and TVM_OPS_ISA allows, best first."""
    if platform.machine() != "x86_64":
        raise RuntimeError(f"tvm-ops runs on x86-64 Linux, and this is {platform.machine()}")
    cap = os.environ.get("TVM_OPS_ISA", "").strip().lower() or ISAS[0]
    if cap not in ISAS:
        raise ValueError(f"TVM_OPS_ISA must be one of {', '.join(map(repr, ISAS))}, not {cap[:40]!r}")
    allowed = ISAS[ISAS.index(cap) :]
    return [each for each in MACHINES.values() if each.isa in allowed and each.cpu_flags <= cpu_flags()]


def host_machine() -> Machine:
    return usable_machines()[0]
