"""What a runner's process does with a candidate. A kernel is a library's path, or "dnnl"."""

import functools
import time
from typing import Any

from tvm_ops import dnnl
from tvm_ops.machine.detection import cpu_name, host_machine
from tvm_ops.problem.base import Problem
from tvm_ops.runtime import memory
from tvm_ops.runtime.kernel import Kernel, code_at
from tvm_ops.runtime.threads import get_num_threads
from tvm_ops.tuning import contention
from tvm_ops.tuning.test_inputs import TestInputs
from tvm_ops.tuning.timing import time_interleaved

DNNL = "dnnl"
_inputs_of = functools.lru_cache(maxsize=1)(TestInputs)


class LoadedKernel:
    """A kernel with its packed weight and scratch, ready to run on a problem's test inputs."""

    def __init__(self, kernel: Kernel, inputs: TestInputs, threads: int) -> None:
        packed_bytes, shared_bytes, thread_bytes = kernel.sizes
        self._inputs, self._packed = inputs, memory.allocate(max(1, packed_bytes))
        self._scratch = memory.allocate(max(1, shared_bytes + threads * thread_bytes))
        start, addresses = (self._scratch.ctypes.data, threads), inputs.addresses
        self.pack = None
        for at, operand in enumerate(inputs.problem.inputs):
            if operand.name == "weight":
                self.pack = functools.partial(kernel.pack, *start, addresses[at], self._packed.ctypes.data)
                self.pack()
                addresses = [*addresses, self._packed.ctypes.data]
        self.run = functools.partial(kernel.run, *start, *addresses)


def _load(name: str, problem: Problem, threads: int) -> LoadedKernel:
    kernel = dnnl.Kernel(problem, threads) if name == DNNL else code_at(name).at(problem.extents)
    return LoadedKernel(kernel, _inputs_of(problem), threads)


def describe(kernels: list[str]) -> dict[str, Any]:
    return {"cpu": cpu_name(), "machine": host_machine().name, "threads": get_num_threads()}


def dnnl_accepts(kernels: list[str], problem: dict[str, Any]) -> bool:
    return dnnl.declines(Problem.from_json(problem)) is None


def measure(
    kernels: list[str], problem: dict[str, Any], threads: int, seconds: float, rounds: int, cpu_time: bool
) -> dict[str, Any]:
    """For each kernel, the seconds to run and to pack its weight; and whether other work got in the way.

    `cpu_time` runs on one thread and counts its CPU time, which other work hardly disturbs.
    """
    threads, clock = (1, time.thread_time) if cpu_time else (threads, time.perf_counter)
    loaded = [_load(name, Problem.from_json(problem), threads) for name in kernels]
    before = contention.read_clocks()
    runs = time_interleaved([each.run for each in loaded], seconds, rounds, clock, drop_slow=True)
    packs = [
        time_interleaved([each.pack], seconds / 20, 2, clock)[0] if each.pack else 0.0 for each in loaded
    ]
    contended = not cpu_time and contention.was_contended(before, contention.read_clocks(), threads)
    return {"seconds": list(zip(runs, packs, strict=True)), "contended": contended}


def check(kernels: list[str], problem: dict[str, Any], threads: int) -> str | None:
    """What is wrong with the first kernel's result, or None. It must agree with those others that pass."""
    inputs, results = _inputs_of(Problem.from_json(problem)), []
    inputs.take_results()
    for name in kernels:
        loaded = _load(name, inputs.problem, threads)
        if loaded.run():
            return "it reports an error on valid inputs"
        results.append(inputs.take_results())
    return inputs.check(results[0], *(baseline for baseline in results[1:] if not inputs.check(baseline)))


FUNCTIONS = {function.__name__: function for function in (describe, dnnl_accepts, measure, check)}


def serve(function: str, kernels: list[str], details: dict[str, Any]) -> Any:
    return FUNCTIONS[function](kernels, **details)
