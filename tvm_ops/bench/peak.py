"""Measures the arithmetic rate and the memory bandwidth that bound any kernel."""

import ctypes
import functools
from dataclasses import dataclass
from pathlib import Path

from tvm_ops.machine.table import Machine
from tvm_ops.runtime import cache, launcher, memory, openmp, toolchain
from tvm_ops.tuning.timing import time_interleaved

_SOURCE = Path(__file__).with_name("peak.c")
_FLAGS = {"avx512": ["-mavx512f", "-mfma"], "avx2": ["-mavx2", "-mfma"], "generic": []}
_STEPS = 1 << 22
_BYTES = 512 << 20  # beyond the last cache


@dataclass(frozen=True)
class Peak:
    gflops: float  # in float32
    gbytes: float  # read from main memory, a second


def measure_peak(machine: Machine, threads: int) -> Peak:
    def build(path: Path) -> None:
        flags = ["-O2", "-ffp-contract=fast", *_FLAGS[machine.isa], f"-DVECTOR_BYTES={machine.vector_bytes}"]
        toolchain.build_library([_SOURCE], path, [*flags, "-I", launcher.FOLDER], needs=[openmp.SONAME])

    launcher.load()
    probes = cache.cached_library(f"peak {machine.isa} {_SOURCE.read_text()}", build)
    probes.multiply_and_add.restype = probes.read_memory.restype = ctypes.c_int64
    block = memory.allocate(_BYTES)
    block.fill(0)  # untouched pages would all be one cached page of zeros
    calls = [
        functools.partial(probes.multiply_and_add, threads, ctypes.c_int64(_STEPS)),
        functools.partial(
            probes.read_memory, threads, ctypes.c_void_p(block.ctypes.data), ctypes.c_int64(_BYTES)
        ),
    ]
    return Peak(*(call() / time_interleaved([call], 0.3, 3)[0] / 1e9 for call in calls))
