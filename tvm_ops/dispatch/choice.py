"""Which plan a problem runs, and where its code comes from.

Records, algorithms, oneDNN and the compiler are imported late: a process that runs a bundle needs none.
"""

import contextlib
import contextvars
import functools
import json
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from tvm_ops.dispatch import compilation, fingerprint
from tvm_ops.dispatch.disk_cache import disk_cache
from tvm_ops.machine.detection import cpu_name, host_machine
from tvm_ops.machine.table import Machine
from tvm_ops.problem import sizes
from tvm_ops.problem.base import Problem
from tvm_ops.problem.channelwise import ChannelSum
from tvm_ops.problem.conv import in_precision, is_half
from tvm_ops.problem.plan import HALF_WINOGRAD, Plan
from tvm_ops.runtime import background, cache, progress
from tvm_ops.runtime.kernel import Code, cached_code

BACKENDS = ("auto", "tvm", "dnnl")
ONEDNN = Plan("oneDNN", ())
MAX_KERNELS = 512
_UNGUIDED = "the cost model"


@dataclass(frozen=True)
class Choice:
    """The kernel is `compiled_for` the very call, its class, or a problem that is more open still."""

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


@functools.lru_cache(MAX_KERNELS)  # a network asks once to compile, and again to load
def choose(problem: Problem, threads: int, algorithm: str, backend: str) -> Choice:
    if isinstance(problem, ChannelSum):
        backend = "tvm"  # oneDNN would keep one running float32 sum of a bias gradient
    for served in dict.fromkeys([problem, in_precision(problem, "single")]):  # half is only a permission
        for bundle in bundles if backend != "dnnl" else ():
            if found := bundle.find(served, algorithm):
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
        choice = choose_for_class(_class_of(problem), machine, threads, algorithm)
        if is_half(problem) and choice.plan.algorithm != HALF_WINOGRAD:  # float32 may have a record
            single = choose_for(in_precision(problem, "single"), machine, threads, algorithm, may_offload)
            return replace(single, compiled_for=in_precision(single.compiled_for, "half"))
        return choice
    if may_offload and match.prefers_dnnl and not why_not_dnnl(problem, algorithm):
        return Choice("dnnl", ONEDNN, match.source, problem)
    return Choice("tvm", match.plan, match.source, problem)


@functools.lru_cache(MAX_KERNELS)
def _class_of(problem: Problem) -> Problem:
    from tvm_ops.planning.classes import class_of

    return class_of(problem)


@disk_cache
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
    plan, source, extents = _code_of_class(kind, machine, threads, algorithm)
    return Choice("tvm", Plan.of(*plan), source, kind.with_extents([*map(sizes.from_json, extents)]))


@disk_cache
def _code_of_class(kind: Problem, machine: Machine, threads: int, algorithm: str) -> tuple[Any, str, Any]:
    """The plan, its source, and the extents of the problem that it is compiled for."""
    from tvm_ops.planning import planner

    plan, source = _plan_of_class(kind, machine, threads, algorithm)
    if is_half(kind) and plan[0] != HALF_WINOGRAD and source == _UNGUIDED:
        plan, source = _plan_of_class(in_precision(kind, "single"), machine, threads, algorithm)
    general = planner.compiled_for(kind, Plan.of(*plan), machine)
    return plan, source, [*map(sizes.to_json, general.extents)]


def _plan_of_class(kind: Problem, machine: Machine, threads: int, algorithm: str) -> tuple[Any, str]:
    """The search has a cache entry of its own, which outlasts a change of other records or of the CPU."""
    from tvm_ops.planning import planner, records
    from tvm_ops.planning.weights import weights_for

    match = records.guide(kind, machine, threads, algorithm)
    if not match and (plan := planner.shared_plan(kind, machine, threads, algorithm)):
        return [plan.algorithm, plan.knobs], _UNGUIDED
    code, weights = fingerprint.of(*fingerprint.PLANNER), weights_for(machine.isa, cpu_name())
    machine = compilation.target_of(kind, machine)
    key = repr((kind, machine.name, threads, algorithm, code, weights, match and match.plan))
    search, guide = (planner.guided_plan, [match.plan]) if match else (planner.default_plan, [])
    found = cache.get(key, ".plan", lambda: _searched(search, kind, *guide, machine, threads, algorithm))
    return json.loads(found), f"{match.source}, made at another size" if match else _UNGUIDED


class Unplanned(Exception):
    """A choice needs a search, and that is put off."""


_may_search = contextvars.ContextVar("may search", default=True)


@contextlib.contextmanager
def without_searching() -> Iterator[None]:
    token = _may_search.set(False)
    try:
        yield
    finally:
        _may_search.reset(token)


def _searched(search: Callable[..., Plan], *arguments: Any) -> bytes:
    """A search is all Python, so threads that run side by side each have a worker do theirs."""
    if not _may_search.get():
        raise Unplanned
    plan = None
    if background.is_current():
        from tvm_ops.compiler.worker import call_in_worker

        with contextlib.suppress(RuntimeError):  # and then it raises its own error here
            plan = call_in_worker(f"{search.__module__}:{search.__name__}", *arguments)
    with progress.waiting():
        plan = plan or search(*arguments)
    return json.dumps([plan.algorithm, plan.knobs]).encode()


def why_not_dnnl(problem: Problem, algorithm: str) -> str | None:
    from tvm_ops import dnnl

    return "oneDNN has no Winograd kernel for CPUs" if algorithm == "winograd" else dnnl.declines(problem)


# By symbol, and by each problem, plan and machine that has led to it.
_loaded: weakref.WeakValueDictionary[object, Code] = weakref.WeakValueDictionary()


def is_at_hand(choice: Choice) -> bool:
    """Whether `code_of` would not compile."""
    subject = (choice.compiled_for, choice.plan, host_machine())
    if choice.backend == "dnnl" or choice.bundled or subject in _loaded:
        return True
    symbol = compilation.cached_symbol(*subject)
    return bool(symbol and cache.read(compilation.library_key(symbol), ".so"))


def code_of(choice: Choice) -> Code:
    """From a bundle or the cache, or else compiled into it, once however many threads ask."""
    return choice.bundled or _code_of(choice.compiled_for, choice.plan, host_machine())


@functools.lru_cache(MAX_KERNELS)
def _code_of(problem: Problem, plan: Plan, machine: Machine) -> Code:
    symbol, library = compilation.library(problem, plan, machine)
    code = _loaded.get(symbol) or cached_code(compilation.library_key(symbol), lambda: library)
    return _loaded.setdefault((problem, plan, machine), _loaded.setdefault(symbol, code))


def forget_choices() -> None:
    for memo in (choose, _code_of_class, _recorded_extents, _code_of):
        memo.cache_clear()
    _loaded.clear()
