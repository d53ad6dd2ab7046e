"""From a problem and its plan to machine code, by way of the cache and the compiler's workers.

An entry is named by its code. So a launch is compiled once, whichever kernels have it, and plans that come to
the same code share a library. A small entry leads from each plan to its kernel's symbol, which spares a later
process TVM.
"""

import math
import pickle
from collections.abc import Callable
from typing import TYPE_CHECKING

from tvm_ops.dispatch import fingerprint
from tvm_ops.machine.table import MACHINES, Machine
from tvm_ops.problem.base import ITEM_BYTES, Problem
from tvm_ops.problem.conv import in_precision, is_half
from tvm_ops.problem.plan import HALF_WINOGRAD, Plan
from tvm_ops.runtime import background, cache, progress

if TYPE_CHECKING:
    from tvm_ops.compiler.linking import CompiledKernel

WORKERS_FOR_ONE = 2  # kernel. One launch takes half of its time, so more would only have to start
_BUILD = "tvm_ops.compiler.build"


def target_of(problem: Problem, machine: Machine) -> Machine:
    """Without the extensions that only narrow types use, so that more CPUs can share a cache."""
    is_narrow = any(ITEM_BYTES[operand.dtype] < 4 for operand in (*problem.inputs, *problem.outputs))
    return machine if is_narrow or is_half(problem) else MACHINES[machine.isa]


def _as_built(problem: Problem, plan: Plan) -> Problem:
    """A float32 plan has the same kernel in either precision."""
    return problem if plan.algorithm == HALF_WINOGRAD else in_precision(problem, "single")


def _plan_key(problem: Problem, plan: Plan, machine: Machine) -> str:
    problem = _as_built(problem, plan)
    target = target_of(problem, machine).name
    return repr((problem, plan, target, fingerprint.of_tvm(), fingerprint.of(*fingerprint.KERNELS)))


def _code_key(symbol: str, *also: str) -> str:
    return repr((symbol, fingerprint.of_tvm(), fingerprint.of(*fingerprint.COMPILER, *also)))


def library_key(symbol: str) -> str:
    return _code_key(symbol, "runtime")  # whose launcher it calls


def cached_symbol(problem: Problem, plan: Plan, machine: Machine) -> str | None:
    found = cache.read(_plan_key(problem, plan, machine), ".symbol")
    return found and found[1].decode()


def library(problem: Problem, plan: Plan, machine: Machine, timeout: float = math.inf) -> tuple[str, bytes]:
    """The kernel's symbol and its shared library. `timeout` is for each step of compiling."""
    key = _plan_key(problem, plan, machine)
    with cache.making(key):
        symbol = cached_symbol(problem, plan, machine)
        if symbol and (found := cache.read(library_key(symbol), ".so")):
            return symbol, found[1]
        from tvm_ops.compiler.linking import link

        with progress.waiting():
            symbol, compiled = _outlined(problem, plan, machine, timeout)
            content = cache.get(
                library_key(symbol), ".so", lambda: cache.built_bytes(lambda path: link(compiled(), path))
            )
        cache.write(key, ".symbol", symbol.encode())
        return symbol, content


def objects(problem: Problem, plan: Plan, machine: Machine) -> "CompiledKernel":
    """For an exported library."""

    def make() -> bytes:
        return pickle.dumps(_outlined(problem, plan, machine, math.inf)[1]())

    return pickle.loads(cache.get(_plan_key(problem, plan, machine), ".objects", make))


def _outlined(
    problem: Problem, plan: Plan, machine: Machine, timeout: float
) -> tuple[str, Callable[[], "CompiledKernel"]]:
    """The kernel's symbol, and a function that compiles the rest of it."""
    from tvm_ops.compiler import worker

    machine = target_of(_as_built(problem, plan), machine)
    kernel, texts = worker.call_in_worker(f"{_BUILD}:outline", problem, plan, machine, timeout=timeout)

    def launch(symbol: str) -> bytes:
        job = (f"{_BUILD}:launch_object", texts[symbol], machine)
        return cache.get(_code_key(symbol), ".o", lambda: worker.call_in_worker(*job, timeout=timeout))

    def compiled() -> "CompiledKernel":
        longest_first = sorted(texts, key=lambda symbol: -len(texts[symbol]))
        most = None if background.is_current() else WORKERS_FOR_ONE
        made = worker.in_parallel(launch, [(symbol,) for symbol in longest_first], threads=most)
        progress.count_kernel()
        return kernel.with_objects(dict(zip(longest_first, made, strict=True)))

    return kernel.symbol, compiled
