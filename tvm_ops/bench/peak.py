"""Measures the arithmetic rate and the bandwidths that bound any kernel."""

import ctypes
import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from tvm_ops.machine.table import Machine
from tvm_ops.runtime import cache, launcher, memory, openmp, toolchain
from tvm_ops.tuning.timing import time_interleaved

_SOURCE = Path(__file__).with_name("peak.c")
_FLAGS = {
    "avx512": ["-mavx512f", "-mfma", "-DSTREAM=_mm512_stream_ps"],
    "avx2": ["-mavx2", "-mfma", "-DSTREAM=_mm256_stream_ps"],
    "generic": ["-DSTREAM=_mm_stream_ps"],
}
_STEPS = 1 << 22
_BYTES = 512 << 20  # beyond the last cache


@dataclass(frozen=True)
class Peak:
    gflops: float  # in float32
    gbytes: float  # read from main memory, a second


def measure_peak(machine: Machine, threads: int) -> Peak:
    multiply = functools.partial(_probes(machine).multiply_and_add, threads, ctypes.c_int64(_STEPS))
    calls = (multiply, traffic_calls(machine, threads, _BYTES, 0)[0])
    return Peak(*(call() / time_interleaved([call], 0.3, 3)[0] / 1e9 for call in calls))


def traffic_calls(machine: Machine, threads: int, read: int, written: int) -> list[Callable[[], int]]:
    """Loops that only move that many bytes, through whichever caches hold them: one with plain stores,
    and one with streamed ones."""
    arguments: list[object] = [threads]
    for nbytes in (read, written):
        block = memory.allocate(nbytes)
        block.fill(0)  # untouched pages would all be one cached page of zeros
        arguments += [block.ctypes.data_as(ctypes.c_void_p), ctypes.c_int64(nbytes)]  # which keeps the block
    return [functools.partial(_probes(machine).move_memory, *arguments, streamed) for streamed in (0, 1)]


@functools.cache
def _probes(machine: Machine) -> ctypes.CDLL:
    def build(path: Path) -> None:
        flags = ["-O2", "-ffp-contract=fast", *_FLAGS[machine.isa], f"-DVECTOR_BYTES={machine.vector_bytes}"]
        toolchain.build_library([_SOURCE], path, [*flags, "-I", launcher.FOLDER], needs=[openmp.SONAME])

    launcher.load()
    probes = cache.cached_library(f"peak {machine.isa} {_SOURCE.read_text()}", build)
    probes.multiply_and_add.restype = probes.move_memory.restype = ctypes.c_int64
    return probes
