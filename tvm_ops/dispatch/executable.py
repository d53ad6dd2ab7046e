"""A program on the executor, with the kernels that its sizes have needed so far."""

import functools
import os
import threading
import time
from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from tvm_ops.dispatch.choice import Choice, code_of, exact_extents
from tvm_ops.dispatch.precompile import compile_ahead, expect_compiling
from tvm_ops.dispatch.recorder import note, recording
from tvm_ops.dispatch.solver import kernel_for, raise_if_stray
from tvm_ops.problem.base import Problem
from tvm_ops.problem.sizes import Extent, evaluator, is_open
from tvm_ops.runtime import executor, memory
from tvm_ops.runtime.arrays import address_of
from tvm_ops.runtime.encoding import EncodedProgram
from tvm_ops.runtime.executor import Addresses, Kept, KernelEntry, MemoryPlan
from tvm_ops.runtime.kernel import Code
from tvm_ops.runtime.program import Program, RefusedError, Requirement, check
from tvm_ops.workloads.layer import KernelLayer

_MOST_VARIANTS = 64  # for each step. One that serves a single size could else pile up for ever
_encoding = threading.Lock()
os.register_at_fork(
    before=_encoding.acquire, after_in_parent=_encoding.release, after_in_child=_encoding.release
)


class Executable:
    """It takes the addresses of the program's inputs in their order, and then those of its tables."""

    def __init__(self, program: Program, threads: int, requirements: Sequence[Requirement] = ()) -> None:
        given = [*program.inputs.values(), *(table.buffer for table in program.tables)]
        self.program, self.threads = replace(program, inputs=dict(enumerate(given)), tables=[]), threads
        expect_compiling(threads)
        self.requirements, self._has_executor = requirements, executor.is_available()
        self._start()

    def _start(self) -> None:
        self._encoded = EncodedProgram(self.program, self.requirements)
        self._kernels: dict[tuple[str, Code | None], KernelEntry] = {}
        self._publish()

    def _publish(self) -> None:
        """Plans hold on to what they were made from, so that they need no lock."""
        entries = (KernelEntry * len(self._kernels))(*self._kernels.values())
        self._current = bytes(self._encoded), entries, dict(self._kernels)

    def at(
        self, arguments: Sequence[int] = (), progress: bool = True, every_size: bool = False
    ) -> "SizedProgram":
        """Compiles the kernels that are missing, in parallel. Raises RefusedError.

        `every_size` says that the same layers may come at other sizes, as those of an open program do.
        """
        value, lacked = functools.cache(evaluator(arguments)), None
        if not self._has_executor:
            return _Stepwise(self, value, progress)
        while True:
            encoded, entries, loaded = self._current
            plan = MemoryPlan(encoded, len(self.program.steps), entries, arguments, self.threads)
            if not plan.lacking:
                return _Planned(self, value, plan, loaded)
            if plan.lacking == lacked:
                raise RefusedError("no kernel takes these sizes")
            self._add_variants(lacked := plan.lacking, value, progress, every_size)

    def _add_variants(
        self, numbers: list[int], value: Callable[[Extent], int], progress: bool, every_size: bool
    ) -> None:
        steps = [self.program.steps[number] for number in numbers]
        sized = [_sized(step.problem, value) for step in steps]
        wanted = [(problem, step.algorithm) for problem, step in zip(sized, steps, strict=True)]
        any_open = any(problem is not step.problem for problem, step in zip(sized, steps, strict=True))
        choices = compile_ahead(wanted, self.threads, progress, every_size=every_size or any_open)
        kernels = {choice: _kernel_of(choice) for choice in dict.fromkeys(choices)}
        reserved = exact_extents(choices) if any_open else []
        with _encoding:
            if len(self._encoded.variants) > _MOST_VARIANTS * len(self.program.steps):
                self._start()
            self._encoded.reserve(reserved)
            for key in kernels.values():
                self._kernels.setdefault(key, KernelEntry.of(*key))
            places = {key: place for place, key in enumerate(self._kernels)}
            for number, step, problem, choice in zip(numbers, steps, sized, choices, strict=True):
                exact = self._encoded.is_reserved(problem.extents)
                conditions = (
                    [] if problem is step.problem else _conditions(step.problem, choice, exact, value)
                )
                self._encoded.add_variant(number, places[kernels[choice]], conditions, exact=exact)
            self._publish()


def _sized(problem: Problem, value: Callable[[Extent], int]) -> Problem:
    extents = problem.extents
    return problem.with_extents(list(map(value, extents))) if any(map(is_open, extents)) else problem


def _kernel_of(choice: Choice) -> tuple[str, Code | None]:
    """oneDNN's kernels and those of old bundles have another interface, and are called from Python."""
    code = None if choice.backend == "dnnl" else code_of(choice)
    return choice.plan.algorithm, code if type(code) is Code else None


def _conditions(
    problem: Problem, choice: Choice, exact: bool, value: Callable[[Extent], int]
) -> list[Extent]:
    """Under which an open problem gets the same choice as at `value`. The code may serve more than that."""
    from tvm_ops.planning.class_guards import guards
    from tvm_ops.planning.classes import class_of

    sized = _sized(problem, value)
    kind = sized if exact else choice.compiled_for if choice.bundled else class_of(sized)
    return list(guards(problem, kind, value))


class SizedProgram(ABC):
    """An executable at one size. Calls may overlap."""

    workspace_bytes = 0
    algorithms: list[str]  # of each step

    def __init__(self, executable: Executable, value: Callable[[Extent], int]) -> None:
        self.value = value
        self._steps, self._threads = executable.program.steps, executable.threads

    @functools.cached_property
    def problems(self) -> list[Problem]:
        return [_sized(step.problem, self.value) for step in self._steps]

    def run(
        self, inputs: Sequence[int], outputs: Sequence[int], workspace: int, kept: Sequence[Kept | None]
    ) -> Sequence[float]:
        """Returns each step's seconds. `kept` has a place for each step.

        Large outputs are aligned to 64, and no output shares memory with an input.
        """
        seconds = array("d", bytes(8 * len(self._steps)))
        self._run(inputs, outputs, workspace, kept, seconds)
        for step, problem in zip(self._steps, self.problems, strict=True) if recording() else ():
            note(KernelLayer(computes=problem, algorithm=step.algorithm), "run")
        return seconds

    @abstractmethod
    def _run(self, inputs: Any, outputs: Any, workspace: int, kept: Any, seconds: "array[float]") -> None: ...

    def _run_in_python(self, step: int, addresses: list[int], kept: Kept | None) -> float:
        start = time.perf_counter()
        solver = kernel_for(self.problems[step], self._threads, self._steps[step].algorithm)
        solver.run(addresses, kept.forms if kept else None)
        return time.perf_counter() - start


class _Planned(SizedProgram):
    def __init__(self, executable: Executable, value: Any, plan: MemoryPlan, loaded: Any) -> None:
        super().__init__(executable, value)
        self._plan, self._loaded, self.workspace_bytes = plan, loaded, plan.workspace_bytes
        kernels = plan.kernels() if any(code is None for _, code in loaded) else []
        self._in_python = [step for step, kernel in enumerate(kernels) if not kernel.run]

    @functools.cached_property
    def algorithms(self) -> list[str]:  # type: ignore[override]
        return [kernel.algorithm.decode() for kernel in self._plan.kernels()]

    def _run(self, inputs: Any, outputs: Any, workspace: int, kept: Any, seconds: "array[float]") -> None:
        plan, addresses, first = self._plan, Addresses(inputs, outputs, workspace, kept), 0
        for number in self._in_python:
            raise_if_stray(plan.run(addresses, first, number, seconds))
            step, first = self._steps[number], number + 1
            operands = plan.operands(addresses, number, len(step.reads) + len(step.writes))
            seconds[number] = self._run_in_python(number, operands, kept[number])
        raise_if_stray(plan.run(addresses, first, len(seconds), seconds))


class _Stepwise(SizedProgram):
    """Where no executor can be had. Each step is then called as an operator is, into new arrays."""

    def __init__(self, executable: Executable, value: Callable[[Extent], int], progress: bool) -> None:
        super().__init__(executable, value)
        check(executable.requirements, value)
        self._program = executable.program.at(value)
        wanted = [(step.problem, step.algorithm) for step in self._program.steps]
        self.algorithms = [choice.plan.algorithm for choice in compile_ahead(wanted, self._threads, progress)]
        for problem, algorithm in wanted:
            kernel_for(problem, self._threads, algorithm)

    def _run(self, inputs: Any, outputs: Any, workspace: int, kept: Any, seconds: "array[float]") -> None:
        program, lives, arrays = self._program, self._program.working(), {}
        addresses = dict(zip((*program.inputs.values(), *program.outputs), (*inputs, *outputs), strict=True))
        for number, step in enumerate(program.steps):
            for buffer in {*step.writes} - addresses.keys():
                arrays[buffer] = memory.allocate(buffer.operand.nbytes)
                addresses[buffer] = address_of(arrays[buffer])
            operands = [addresses[buffer] for buffer in (*step.reads, *step.writes)]
            seconds[number] = self._run_in_python(number, operands, kept[number])
            arrays = {buffer: each for buffer, each in arrays.items() if lives[buffer][1] > number}
