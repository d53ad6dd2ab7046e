"""A single call of a problem's kernel, on raw addresses. It needs no executor, which an old bundle lacks."""

import ctypes
import functools
from collections.abc import Sequence

import numpy as np

from tvm_ops.dispatch.choice import Choice, choose, code_of, forget_choices
from tvm_ops.dispatch.memo import MAX_SOLVERS, clear_memos
from tvm_ops.dispatch.recorder import note, recording
from tvm_ops.problem.base import Problem
from tvm_ops.problem.sizes import round_up
from tvm_ops.runtime import memory
from tvm_ops.runtime.arrays import Form, numpy_dtype
from tvm_ops.runtime.encoding import PARALLEL_FROM_WORK
from tvm_ops.runtime.kernel import Kernel, PackedForms, forms, raise_if_out_of_range
from tvm_ops.runtime.program import weight_place
from tvm_ops.runtime.threads import get_num_threads
from tvm_ops.workloads.layer import KernelLayer

MAX_PACKED_FORMS = 8


class Solver:
    """Runs one size: provides scratch and packs the weight."""

    def __init__(self, problem: Problem, threads: int, algorithm: str, backend: str) -> None:
        self.problem, self.threads, self.algorithm, self.backend = problem, threads, algorithm, backend
        self.choice = choose(problem, threads, algorithm, backend)
        self.kernel, self._form = _kernel_of(problem, self.choice, threads)
        self._launched = threads if is_worth_threads(problem) or self.choice.backend == "dnnl" else 1
        self.packed_bytes, shared, per_thread = self.kernel.sizes
        self.scratch_bytes = round_up(shared + self._launched * per_thread, memory.ALIGNMENT)
        self._weight = weight_place(problem)

    def run(self, addresses: Sequence[int], packed: PackedForms | None = None) -> None:
        """Takes the problem's inputs, its weight unpacked, and then its outputs.

        `packed` keeps the forms of the weight as it now is. Without it the weight is packed into scratch.
        """
        kernel, threads, at = self.kernel, self._launched, self._weight
        if at is None:
            status = kernel.run(memory.scratch(self.scratch_bytes), threads, *addresses)
        else:
            if packed is None:
                scratch = memory.scratch(self.scratch_bytes + self.packed_bytes)
                weight = scratch + self.scratch_bytes
                status = kernel.pack(scratch, threads, addresses[at], weight)
            else:
                scratch = memory.scratch(self.scratch_bytes)
                _buffer, weight, status = packed.get(self._form) or self._keep(scratch, addresses[at], packed)
            status = status or kernel.run(scratch, threads, *addresses, weight)
        if status:
            self._handle(status, addresses, packed)

    def weight_in(self, addresses: Sequence[int]) -> "ctypes.Array[ctypes.c_char]":
        """A view of its bytes."""
        assert self._weight is not None
        return (ctypes.c_char * self.problem.inputs[self._weight].nbytes).from_address(
            addresses[self._weight]
        )

    def _keep(self, scratch: int, weight: int, packed: PackedForms) -> tuple[np.ndarray, int, int]:
        buffer = memory.allocate(self.packed_bytes)
        status = self.kernel.pack(scratch, self._launched, weight, buffer.ctypes.data)
        kept = packed[self._form] = buffer, buffer.ctypes.data, status
        for form in list(packed)[:-MAX_PACKED_FORMS]:
            packed.pop(form, None)
        return kept

    def _handle(self, status: int, addresses: Sequence[int], packed: PackedForms | None) -> None:
        """Our own kernel takes a call that oneDNN declines for its values."""
        raise_if_out_of_range(status)
        if self.backend == "dnnl":
            from tvm_ops import dnnl

            raise ValueError(f"backend='dnnl' cannot serve this call: {dnnl.NON_FINITE}")
        kernel_for(self.problem, self.threads, self.algorithm, "tvm").run(addresses, packed)


def _kernel_of(problem: Problem, choice: Choice, threads: int) -> tuple[Kernel, int]:
    """And its form, which the sizes of a class share."""
    if choice.backend == "dnnl":
        from tvm_ops import dnnl

        return dnnl.Kernel(problem, threads), next(forms)
    code = code_of(choice)
    return code.at(problem.extents), code.form


def is_worth_threads(problem: Problem) -> bool:
    return problem.work >= PARALLEL_FROM_WORK


_solver = functools.lru_cache(MAX_SOLVERS)(Solver)


def kernel_for(problem: Problem, threads: int, algorithm: str = "auto", backend: str = "auto") -> Solver:
    """Memoised. Compiles if it must."""
    return _solver(problem, threads, algorithm, backend)


def forget() -> None:
    """Makes later calls choose again, after a change of records, bundles or environment."""
    _solver.cache_clear()
    forget_choices()
    clear_memos()


def run_problem(
    problem: Problem, inputs: Sequence[np.ndarray], algorithm: str = "auto", backend: str = "auto"
) -> tuple[np.ndarray, ...]:
    """Inputs and results have their operands' `memory_shape`, give or take unit axes."""
    dense = [
        np.require(array, numpy_dtype(operand.dtype), ["C", "A"]).reshape(operand.memory_shape)
        for operand, array in zip(problem.inputs, inputs, strict=True)
    ]
    outputs = tuple(Form(operand.memory_shape, operand.dtype).empty() for operand in problem.outputs)
    addresses = [array.ctypes.data for array in (*dense, *outputs)]
    kernel_for(problem, get_num_threads(), algorithm, backend).run(addresses)
    if recording():
        note(KernelLayer(computes=problem, algorithm=algorithm), "run")
    return outputs
