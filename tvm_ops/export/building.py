"""Compiles the kernels of a library to object files."""

from collections.abc import Mapping, Sequence

from tvm_ops.compiler import worker
from tvm_ops.compiler.linking import CompiledKernel
from tvm_ops.dispatch import compilation
from tvm_ops.dispatch.choice import choose_for, choose_for_class
from tvm_ops.export.manifest import Variant
from tvm_ops.export.size_classes import SizeClass
from tvm_ops.kernels.registry import ALGORITHMS
from tvm_ops.machine.table import Machine
from tvm_ops.problem.base import Problem
from tvm_ops.problem.sizes import is_open

Wanted = tuple[str, Mapping[Machine, Sequence[SizeClass]]]  # a step's `algorithm=` and its classes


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
        self._built.update(
            zip(missing, worker.in_parallel(self._build, missing, self._progress), strict=True)
        )
        return [
            [self._built[job]._replace(least=each.least, conditions=each.conditions) for job, each in step]
            for step in jobs
        ]

    def _build(self, problem: Problem, algorithm: str, machine: Machine) -> Variant:
        """The kernel that a call would run, or that of a class."""
        kind = problem if any(map(is_open, problem.extents)) else None
        choice = (choose_for_class if kind else choose_for)(problem, machine, self._threads, algorithm)
        source = choice.source.partition(",")[0]  # a record's path means nothing on another machine
        family = ALGORITHMS[choice.plan.algorithm].family
        kernel = compilation.objects(choice.compiled_for, choice.plan, machine)
        self.compiled[kernel.symbol] = kernel
        return Variant(machine.name, kernel.symbol, choice.plan, family, source, kind)
