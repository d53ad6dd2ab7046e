"""A program on the executor, with the kernels that its sizes have needed so far."""

import functools
import os
import threading
import time
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

from tvm_ops.dispatch.choice import Choice, code_of, exact_extents
from tvm_ops.dispatch.precompile import compile_ahead, expect_compiling
from tvm_ops.dispatch.recorder import note, recording
from tvm_ops.dispatch.solver import Solver, kernel_for
from tvm_ops.problem.base import Problem
from tvm_ops.problem.sizes import Extent, evaluator, is_open
from tvm_ops.runtime import executor, memory
from tvm_ops.runtime.arrays import address_of
from tvm_ops.runtime.encoding import EncodedProgram
from tvm_ops.runtime.executor import Kept, Kernels, MemoryPlan
from tvm_ops.runtime.kernel import Code
from tvm_ops.runtime.program import Program, RefusedError, Requirement, check, sized
from tvm_ops.workloads.layer import KernelLayer

_MOST_VARIANTS = 64  # for each step. One that serves a single size could else pile up for ever
_encoding = threading.Lock()
os.register_at_fork(
    before=_encoding.acquire, after_in_parent=_encoding.release, after_in_child=_encoding.release
)


class Executable:
    """It takes the addresses of the program's inputs in their order, and then those of its tables."""

    def __init__(
        self,
        program: Program,
        threads: int,
        requirements: Sequence[Requirement] = (),
        every_size: bool = False,
    ) -> None:
        """`every_size` says that its layers may come at other sizes, as those of an open program do."""
        given = [*program.inputs.values(), *(table.buffer for table in program.tables)]
        self.program, self.threads = replace(program, inputs=dict(enumerate(given)), tables=[]), threads
        self._requirements, self._every_size = requirements, every_size
        expect_compiling(threads)
        self._start()

    def _start(self) -> None:
        self._encoded = EncodedProgram(self.program, self._requirements)
        self._kernels: dict[tuple[str, Code | None], int] = {}  # their numbers
        self._current = bytes(self._encoded), Kernels([])  # plans hold on to this, and so need no lock

    def at(self, arguments: Sequence[int] = ()) -> "SizedProgram":
        """Compiles the kernels that are missing, in parallel. Raises RefusedError."""
        value, current, lacked = functools.cache(evaluator(arguments)), self._current, None
        if not self._kernels or not executor.is_available():  # which is then built beside the kernels
            check(self._requirements, value)
            current = self._add_variants(range(len(self.program.steps)), value)
        if not executor.is_available():
            return SizedProgram(self, value, None)
        while (plan := MemoryPlan(self.program, *current, arguments, self.threads)).lacking:
            if plan.lacking == lacked:
                raise RefusedError("no kernel takes these sizes")
            current = self._add_variants(lacked := plan.lacking, value)
        return SizedProgram(self, value, plan)

    def _add_variants(self, numbers: Sequence[int], value: Callable[[Extent], int]) -> tuple[bytes, Kernels]:
        """Returns the program with them, since another thread may start afresh at once."""
        steps = [self.program.steps[number] for number in numbers]
        problems = [sized(step.problem, value) for step in steps]
        any_open = any(problem is not step.problem for problem, step in zip(problems, steps, strict=True))
        wanted = zip(problems, (step.algorithm for step in steps), strict=True)
        choices = compile_ahead(wanted, self.threads, every_size=self._every_size or any_open)
        kernels = {choice: _kernel_of(choice) for choice in dict.fromkeys(choices)}
        reserved = exact_extents(choices) if any_open else []
        with _encoding:
            if len(self._encoded.variants) > _MOST_VARIANTS * len(self.program.steps):
                self._start()
            self._encoded.reserve(reserved)
            for number, step, problem, choice in zip(numbers, steps, problems, choices, strict=True):
                exact = problem.extents in self._encoded.reserved
                conditions = () if problem is step.problem else _guards(step.problem, choice, exact, value)
                kernel = self._kernels.setdefault(kernels[choice], len(self._kernels))
                self._encoded.add_variant(number, kernel, conditions, exact=exact)
            self._current = bytes(self._encoded), Kernels(list(self._kernels))
            return self._current


def _kernel_of(choice: Choice) -> tuple[str, Code | None]:
    """oneDNN's kernels and those of old bundles have another interface, and are called from Python."""
    code = None if choice.backend == "dnnl" else code_of(choice)
    return choice.plan.algorithm, code if type(code) is Code else None


def _guards(
    problem: Problem, choice: Choice, exact: bool, value: Callable[[Extent], int]
) -> Iterable[Extent]:
    """Those of the call's class, since its code may also hold sizes that would choose other code."""
    from tvm_ops.planning.class_guards import guards  # late, since only a model with open sizes needs them
    from tvm_ops.planning.classes import class_of

    call, kind = sized(problem, value), choice.compiled_for
    # A kernel for one size may outlive its record, and one of the other layout holds only a single cell.
    if exact or not any(map(is_open, kind.extents)) or kind.with_extents(call.extents) != call:
        return guards(problem, call, value)
    return guards(problem, kind if choice.bundled else class_of(call), value)


class SizedProgram:
    """An executable at one size. Calls may overlap.

    It has no plan where no executor can be had. Each step is then called as an operator is, into new arrays.
    """

    def __init__(
        self, executable: Executable, value: Callable[[Extent], int], plan: MemoryPlan | None
    ) -> None:
        self.value, self._plan, self.workspace_bytes = value, plan, plan.workspace_bytes if plan else 0
        self._program, self._threads = executable.program, executable.threads

    @functools.cached_property
    def problems(self) -> list[Problem]:
        return [sized(step.problem, self.value) for step in self._program.steps]

    @functools.cached_property
    def algorithms(self) -> list[str]:
        if self._plan:
            return [kernel.algorithm.decode() for kernel in self._plan.kernels]
        return [self._solver(step).choice.plan.algorithm for step in range(len(self.problems))]

    def run(
        self, inputs: Sequence[int], outputs: Sequence[int], workspace: int, kept: Sequence[Kept | None]
    ) -> Sequence[float]:
        """Returns each step's seconds. `kept` has a place for each step.

        Large outputs are aligned to 64, and no output shares memory with an input.
        """
        seconds = array("d", bytes(8 * len(kept)))
        if self._plan:
            left = self._plan.run(inputs, outputs, workspace, kept, seconds)
        else:
            left = self._in_new_arrays(inputs, outputs)
        for number, operands in left:
            start, solver, weight = time.perf_counter(), self._solver(number), kept[number]
            solver.run(
                operands, weight.forms(solver.weight_in(operands), solver.packed_bytes) if weight else None
            )
            seconds[number] = time.perf_counter() - start
        for step, problem in zip(self._program.steps, self.problems, strict=True) if recording() else ():
            note(KernelLayer(computes=problem, algorithm=step.algorithm), "run")
        return seconds

    def _solver(self, step: int) -> Solver:
        return kernel_for(self.problems[step], self._threads, self._program.steps[step].algorithm)

    def _in_new_arrays(
        self, inputs: Sequence[int], outputs: Sequence[int]
    ) -> Iterator[tuple[int, list[int]]]:
        program, lives, arrays = self._program, self._program.lifetimes(), {}
        addresses = dict(zip((*program.inputs.values(), *program.outputs), (*inputs, *outputs), strict=True))
        for number, (step, problem) in enumerate(zip(program.steps, self.problems, strict=True)):
            for buffer, operand in zip(step.writes, problem.outputs, strict=True):
                if buffer not in addresses:
                    arrays[buffer] = memory.allocate(operand.nbytes)
                    addresses[buffer] = address_of(arrays[buffer])
            yield number, [addresses[buffer] for buffer in (*step.reads, *step.writes)]
            arrays = {buffer: each for buffer, each in arrays.items() if lives[buffer][1] > number}
