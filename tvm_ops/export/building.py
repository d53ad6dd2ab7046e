"""Compiles the kernels of a library to object files."""

from collections.abc import Iterable, Mapping, Sequence

from tvm_ops.compiler import worker
from tvm_ops.compiler.linking import CompiledKernel
from tvm_ops.dispatch import compilation
from tvm_ops.dispatch.choice import Choice, choose_for, choose_for_class
from tvm_ops.export.manifest import Variant
from tvm_ops.export.size_classes import SizeClass
from tvm_ops.kernels.registry import ALGORITHMS
from tvm_ops.machine.table import ISAS, MACHINES, Machine
from tvm_ops.problem.base import Problem
from tvm_ops.problem.conv import Conv
from tvm_ops.problem.sizes import is_open
from tvm_ops.runtime.progress import waiting

Wanted = tuple[str, Mapping[Machine, Sequence[SizeClass]]]  # a step's `algorithm=` and its classes
# The machines whose extra instructions a convolution in that type or precision can use.
_VNNI = ("avx512_vnni", "avx2_vnni")
_EXTRA_MACHINES = {"int8": _VNNI, "half": _VNNI, "bfloat16": ("avx512_bf16",)}


def machines_for(problems: Iterable[Problem], isas: Sequence[str]) -> list[Machine]:
    """Those that a program of these problems is built for, best first."""
    names = set(ISAS)
    for problem in problems:
        if isinstance(problem, Conv):
            for kind in (problem.precision, *(operand.dtype for operand in problem.inputs)):
                names.update(_EXTRA_MACHINES.get(kind, ()))
    return [machine for machine in MACHINES.values() if machine.name in names and machine.isa in isas]


class Kernels:
    """Each is compiled and linked once, however many classes, steps and models share it."""

    def __init__(self, threads: int, progress: bool) -> None:
        self._threads, self._progress = threads, progress
        self._built: dict[tuple[Problem, str, Machine], Variant] = {}
        self.compiled: dict[str, CompiledKernel] = {}  # by symbol

    def variants(self, steps: Sequence[Wanted]) -> list[list[Variant]]:
        """Of each step, in the order of its machines and classes."""
        worker.check_installed()
        jobs = [
            [((each.kind, algorithm, machine), each) for machine in classes for each in classes[machine]]
            for algorithm, classes in steps
        ]
        missing = list({job: None for step in jobs for job, _ in step if job not in self._built})
        with waiting(self._progress):
            chosen = dict(zip(missing, worker.in_parallel(self._choose, missing), strict=True))
            subjects = {job: (choice.compiled_for, choice.plan, job[2]) for job, choice in chosen.items()}
            distinct = list(dict.fromkeys(subjects.values()))
            kernels = dict(zip(distinct, worker.in_parallel(compilation.objects, distinct), strict=True))
        self.compiled |= {kernel.symbol: kernel for kernel in kernels.values()}
        for job, choice in chosen.items():
            self._built[job] = _variant(job[0], job[2], choice, kernels[subjects[job]].symbol)
        return [
            [self._built[job]._replace(least=each.least, conditions=each.conditions) for job, each in step]
            for step in jobs
        ]

    def _choose(self, problem: Problem, algorithm: str, machine: Machine) -> Choice:
        """What a call would run, or a class."""
        choose = choose_for_class if _is_class(problem) else choose_for
        return choose(problem, machine, self._threads, algorithm)


def _is_class(problem: Problem) -> bool:
    return any(map(is_open, problem.extents))


def _variant(problem: Problem, machine: Machine, choice: Choice, symbol: str) -> Variant:
    source = choice.source.partition(",")[0]  # a record's path means nothing on another machine
    algorithm, kind = ALGORITHMS[choice.plan.algorithm], problem if _is_class(problem) else None
    return Variant(
        machine.name, symbol, choice.plan, algorithm.family, source, kind, precision=algorithm.precision
    )
