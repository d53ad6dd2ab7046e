"""Which plan a problem runs, and where its code comes from.

Records, algorithms, oneDNN and the compiler are imported late: a process that runs a bundle needs none.
"""

import functools
import json
import os
import threading
from dataclasses import dataclass, field
from typing import Any

from tvm_ops.dispatch import fingerprint
from tvm_ops.dispatch.remembered import remembered
from tvm_ops.machine.detection import cpu_name, host_machine
from tvm_ops.machine.table import Machine
from tvm_ops.problem.base import Problem
from tvm_ops.problem.channelwise import ChannelSum
from tvm_ops.problem.plan import Plan
from tvm_ops.runtime import cache
from tvm_ops.runtime.kernel import Code, cached_code

BACKENDS = ("auto", "tvm", "dnnl")
ONEDNN = Plan("oneDNN", ())
MAX_KERNELS = 512


@dataclass(frozen=True)
class Choice:
    """`compiled_for` is the problem that the kernel is built for: a call's class, or the very call."""

    backend: str
    plan: Plan
    source: str
    compiled_for: Problem
    bundled: Code | None = field(default=None, compare=False, repr=False)


@dataclass(frozen=True)
class LoadedBundle:
    """Its kernels, by problem and by the value of `algorithm=` that they serve.

    Those that take any size go by that value alone. Of those whose class holds a call, the first serves whose
    least positions the call has.
    """

    choices: dict[tuple[Problem, str], Choice]
    strict: bool
    any_size: dict[str, list[tuple[int, Choice]]] = field(default_factory=dict)

    def find(self, problem: Problem, algorithm: str) -> Choice | None:
        serving = (
            choice
            for least, choice in self.any_size.get(algorithm, ())
            if problem.volume >= least and choice.compiled_for.holds(problem)
        )
        return self.choices.get((problem, algorithm)) or next(serving, None)


bundles: list[LoadedBundle] = []


def choose(problem: Problem, threads: int, algorithm: str, backend: str) -> Choice:
    if isinstance(problem, ChannelSum):
        backend = "tvm"  # oneDNN would keep one running float32 sum of a bias gradient
    for bundle in bundles if backend != "dnnl" else ():
        if found := bundle.find(problem, algorithm):
            return found
    if any(bundle.strict for bundle in bundles):
        raise RuntimeError(
            "no loaded bundle holds this kernel, and strict=True forbids compiling it: "
            f"{json.dumps(problem.to_json())} with algorithm={algorithm!r}, backend={backend!r}"
        )
    if backend == "dnnl":
        if reason := why_not_dnnl(problem, algorithm):
            raise ValueError(f"backend='dnnl' cannot serve this call: {reason}")
        return Choice("dnnl", ONEDNN, "backend='dnnl'", problem)
    return choose_for(problem, host_machine(), threads, algorithm, may_offload=backend == "auto")


def choose_for(
    problem: Problem, machine: Machine, threads: int, algorithm: str, may_offload: bool = False
) -> Choice:
    """A size with a record has a kernel of its own, and any other that of its class. The machine need not be
    this one."""
    match = None
    if list(problem.extents) in _recorded_extents(machine):
        from tvm_ops.planning import records

        match = records.find(problem, machine, threads, algorithm)
    if not match:
        return choose_for_class(_class_of(problem), machine, threads, algorithm)
    if may_offload and match.prefers_dnnl and not why_not_dnnl(problem, algorithm):
        return Choice("dnnl", ONEDNN, match.source, problem)
    return Choice("tvm", match.plan, match.source, problem)


@functools.lru_cache(MAX_KERNELS)
def _class_of(problem: Problem) -> Problem:
    from tvm_ops.planning.classes import class_of

    return class_of(problem)


@remembered
def _recorded_extents(machine: Machine) -> list[tuple[object, ...]]:
    from tvm_ops.planning import records

    return list(records.recorded_extents(machine))


def exact_extents(choices: list[Choice]) -> list[Any]:
    """Those at which a bundle or a record may have a kernel for one size, in place of these choices."""
    bundled = [problem.extents for bundle in bundles for problem, _ in bundle.choices]
    recorded = [] if all(choice.bundled for choice in choices) else _recorded_extents(host_machine())
    return [*bundled, *map(tuple, recorded)]


def choose_for_class(kind: Problem, machine: Machine, threads: int, algorithm: str) -> Choice:
    """Guided by a record of one of its sizes, else by the cost model."""
    plan, source = _plan_of_class(kind, machine, threads, algorithm)
    return Choice("tvm", Plan.of(*plan), source, kind)


@remembered
def _plan_of_class(kind: Problem, machine: Machine, threads: int, algorithm: str) -> tuple[Any, str]:
    """The search has a cache entry of its own, which outlasts a change of other records or code."""
    from tvm_ops.kernels import registry
    from tvm_ops.planning import planner, records
    from tvm_ops.planning.weights import weights_for

    match = records.guide(kind, machine, threads, algorithm)
    modules = (type(each).__module__ for each in registry.algorithms_for(kind))
    code = fingerprint.of_modules(planner.__name__, *modules)
    weights = weights_for(machine.isa, cpu_name())
    key = repr((kind, machine.name, threads, algorithm, code, weights, match and match.plan))
    source = f"{match.source}, made at another size" if match else "the cost model"
    if found := cache.read(key, ".plan"):
        return json.loads(found[1]), source
    subject = (machine, threads, algorithm)
    plan = planner.guided_plan(kind, match.plan, *subject) if match else planner.default_plan(kind, *subject)
    cache.write(key, ".plan", json.dumps([plan.algorithm, plan.knobs]).encode())
    return [plan.algorithm, plan.knobs], source


def why_not_dnnl(problem: Problem, algorithm: str) -> str | None:
    from tvm_ops import dnnl

    return "oneDNN has no Winograd kernel for CPUs" if algorithm == "winograd" else dnnl.declines(problem)


@remembered
def _code_of_algorithm(name: str) -> str:
    from tvm_ops.kernels.registry import ALGORITHMS

    return fingerprint.of_modules("tvm_ops.compiler.build", type(ALGORITHMS[name]).__module__)


def kernel_key(problem: Problem, plan: Plan, machine: Machine) -> str:
    code = _code_of_algorithm(plan.algorithm)
    return repr((problem, plan, machine.name, fingerprint.version_of("apache-tvm"), code))


_LOCKS = 1024  # shared out by hash, so that two kernels seldom wait for each other
_locks: dict[int, Any] = {}
os.register_at_fork(after_in_child=_locks.clear)
_loaded: dict[tuple[Problem, Plan, Machine], Code] = {}


def is_at_hand(choice: Choice) -> bool:
    """Whether `code_of` would not compile."""
    subject = (choice.compiled_for, choice.plan, host_machine())
    return bool(choice.bundled or subject in _loaded or cache.read(kernel_key(*subject), ".so"))


def code_of(choice: Choice) -> Code:
    """From a bundle or the cache, or else compiled into it, once however many threads ask."""
    if choice.bundled:
        return choice.bundled
    subject = (choice.compiled_for, choice.plan, host_machine())
    with _locks.setdefault(hash(subject) % _LOCKS, threading.Lock()):
        code = _loaded.pop(subject, None) or cached_code(
            kernel_key(*subject), functools.partial(_compiled, *subject)
        )
        _loaded[subject] = code
    for old in list(_loaded)[:-MAX_KERNELS]:
        _loaded.pop(old, None)
    return code


def _compiled(problem: Problem, plan: Plan, machine: Machine) -> bytes:
    from tvm_ops.compiler import worker

    return worker.call_in_worker(f"{worker.__name__}:library_bytes", problem, plan, machine)


def forget_choices() -> None:
    _plan_of_class.cache_clear()
    _recorded_extents.cache_clear()
    _loaded.clear()
