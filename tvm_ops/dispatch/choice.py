"""Which plan a problem runs, and where its code comes from.

Records, algorithms, oneDNN and the compiler are imported late: a process that runs a bundle needs none.
"""

import functools
import json
from dataclasses import dataclass, field

from tvm_ops.dispatch import fingerprint
from tvm_ops.machine.detection import host_machine
from tvm_ops.machine.table import Machine
from tvm_ops.problem.base import Problem
from tvm_ops.problem.channelwise import ChannelSum
from tvm_ops.problem.plan import Plan
from tvm_ops.runtime import cache
from tvm_ops.runtime.kernel import Kernel, LibraryKernel, cached_kernel

BACKENDS = ("auto", "tvm", "dnnl")
LITERAL = "literal"  # the family that runs when a kernel reports non-finite values, and never does itself
ONEDNN = Plan("oneDNN", ())


@dataclass(frozen=True)
class Choice:
    backend: str
    plan: Plan
    source: str
    bundled: Kernel | None = field(default=None, compare=False, repr=False)


@dataclass(frozen=True)
class LoadedBundle:
    """Its kernels, by problem and by the value of `algorithm=` that they serve."""

    choices: dict[tuple[Problem, str], Choice]
    strict: bool


bundles: list[LoadedBundle] = []


def choose(problem: Problem, threads: int, algorithm: str, backend: str) -> Choice:
    if isinstance(problem, ChannelSum):
        backend = "tvm"  # oneDNN would keep one running float32 sum of a bias gradient
    for bundle in bundles if backend != "dnnl" else ():
        if (problem, algorithm) in bundle.choices:
            return bundle.choices[problem, algorithm]
    if any(bundle.strict for bundle in bundles):
        raise RuntimeError(
            "no loaded bundle holds this kernel, and strict=True forbids compiling it: "
            f"{json.dumps(problem.to_json())} with algorithm={algorithm!r}, backend={backend!r}"
        )
    if backend == "dnnl":
        if reason := why_not_dnnl(problem, algorithm):
            raise ValueError(f"backend='dnnl' cannot serve this call: {reason}")
        return Choice("dnnl", ONEDNN, "backend='dnnl'")
    return choose_for(problem, host_machine(), threads, algorithm, may_offload=backend == "auto")


def choose_for(
    problem: Problem, machine: Machine, threads: int, algorithm: str, may_offload: bool = False
) -> Choice:
    """From the records, else by the cost model. The machine need not be this one."""
    from tvm_ops.planning import records

    match = records.find(problem, machine, threads, algorithm)
    if not match:
        return Choice("tvm", _default_plan(problem, machine, threads, algorithm), "the cost model")
    if may_offload and match.prefers_dnnl and not why_not_dnnl(problem, algorithm):
        return Choice("dnnl", ONEDNN, match.source)
    return Choice("tvm", match.plan, match.source)


def why_not_dnnl(problem: Problem, algorithm: str) -> str | None:
    from tvm_ops import dnnl

    return "oneDNN has no Winograd kernel for CPUs" if algorithm == "winograd" else dnnl.declines(problem)


def _default_plan(problem: Problem, machine: Machine, threads: int, algorithm: str) -> Plan:
    from tvm_ops.kernels import registry
    from tvm_ops.planning import planner

    modules = (type(each).__module__ for each in registry.algorithms_for(problem))
    code = fingerprint.of_modules(planner.__name__, *modules)
    key = repr((problem, machine.name, threads, algorithm, code, planner.WEIGHTS))
    if found := cache.read(key, ".plan"):
        return Plan.of(*json.loads(found[1]))
    plan = planner.default_plan(problem, machine, threads, algorithm)
    cache.write(key, ".plan", json.dumps([plan.algorithm, plan.knobs]).encode())
    return plan


def kernel_key(problem: Problem, plan: Plan, machine: Machine) -> str:
    from tvm_ops.kernels.registry import ALGORITHMS

    code = fingerprint.of_modules("tvm_ops.compiler.build", type(ALGORITHMS[plan.algorithm]).__module__)
    return repr((problem, plan, machine.name, fingerprint.version_of("apache-tvm"), code))


def compiled_kernel(problem: Problem, plan: Plan, machine: Machine) -> LibraryKernel:
    """From the cache, or else compiled into it."""
    from tvm_ops.compiler import worker

    build = functools.partial(
        worker.call_in_worker, "tvm_ops.compiler.worker:library_bytes", problem, plan, machine
    )
    return cached_kernel(kernel_key(problem, plan, machine), build)


def load(problem: Problem, choice: Choice, threads: int) -> Kernel:
    if choice.backend == "dnnl":
        from tvm_ops import dnnl

        return dnnl.Kernel(problem, threads)
    return choice.bundled or compiled_kernel(problem, choice.plan, host_machine())
