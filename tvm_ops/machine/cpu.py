"""What we ask of an x86-64 CPU. cpu.c reads the same table of flags where there is no Python."""

import ctypes
import functools
import json
from collections.abc import Sequence

from tvm_ops.machine import system
from tvm_ops.machine.table import ISAS, MACHINES

ARCHITECTURE = "x86_64"

_EAX, _EBX, _ECX, _EDX = range(4)
_YMM, _ZMM = 0x06, 0xE6  # the bits of XCR0 by which the operating system promises to save those registers
# Each flag's leaf, subleaf, register and bit, from Intel's manual, and the registers that must be saved.
_FLAGS = {
    "fma": (1, 0, _ECX, 12, 0), "movbe": (1, 0, _ECX, 22, 0), "avx": (1, 0, _ECX, 28, _YMM),
    "f16c": (1, 0, _ECX, 29, 0), "abm": (0x8000_0001, 0, _ECX, 5, 0), "bmi1": (7, 0, _EBX, 3, 0),
    "avx2": (7, 0, _EBX, 5, 0), "bmi2": (7, 0, _EBX, 8, 0), "avx512f": (7, 0, _EBX, 16, _ZMM),
    "avx512dq": (7, 0, _EBX, 17, 0), "avx512cd": (7, 0, _EBX, 28, 0), "avx512bw": (7, 0, _EBX, 30, 0),
    "avx512vl": (7, 0, _EBX, 31, 0), "avx512_vnni": (7, 0, _ECX, 11, 0), "avx_vnni": (7, 1, _EAX, 4, 0),
    "avx512_bf16": (7, 1, _EAX, 5, 0), "amx_bf16": (7, 0, _EDX, 22, 0),
}  # fmt: skip
_OSXSAVE, _EXTENDED_LEAVES = 1 << 27, 0x8000_0000

# As machine code, since a process that runs a bundle has no compiler. Nothing else serves: an emulator's
# /proc/cpuinfo describes its host, NumPy's list lacks flags and can be cut, and glibc's needs release 2.33.
_CPUID = bytes.fromhex(  # void (int leaf, int subleaf, uint32_t out[4])
    "53 4989d0"  # push rbx; mov r8, rdx
    "89f8 89f1 0fa2"  # mov eax, edi; mov ecx, esi; cpuid
    "418900 41895804 41894808"  # mov [r8], eax; mov [r8 + 4], ebx; mov [r8 + 8], ecx
    "4189500c"  # mov [r8 + 12], edx
    "5b c3"  # pop rbx; ret
)
_XGETBV = bytes.fromhex("31c9 0f01d0 c3")  # xor ecx, ecx; xgetbv; ret


@functools.cache
def _cpuid(leaf: int, subleaf: int) -> list[int]:
    """Zeros for a leaf that the CPU lacks."""
    registers, first = (ctypes.c_uint32 * 4)(), leaf & _EXTENDED_LEAVES
    if leaf == first or leaf <= _cpuid(first, 0)[_EAX]:
        system.function_of(_CPUID)(ctypes.c_uint32(leaf), subleaf, registers)
    return list(registers)


@functools.cache
def flags() -> frozenset[str]:
    saved = system.function_of(_XGETBV)() if _cpuid(1, 0)[_ECX] & _OSXSAVE else 0
    return frozenset(
        flag
        for flag, (leaf, subleaf, register, bit, state) in _FLAGS.items()
        if _cpuid(leaf, subleaf)[register] >> bit & 1 and saved & state == state
    )


def c_macros(isas: Sequence[str]) -> dict[str, str]:
    """The tables of cpu.c, for a library that holds kernels for those instruction sets."""
    machines = [
        (ISAS.index(machine.isa), sum(1 << [*_FLAGS].index(flag) for flag in machine.cpu_flags))
        for machine in MACHINES.values()
    ]
    tables = {"CPU_FLAGS": [*_FLAGS.values()], "CPU_MACHINES": machines, "CPU_ISAS": ISAS}
    tables["CPU_ISAS_HELD"] = ", ".join(isas)
    return {name: json.dumps(table).replace("[", "{").replace("]", "}") for name, table in tables.items()}
