"""A problem's kernel, ready to run on raw addresses."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from tvm_ops.dispatch.choice import Choice, choose, code_of, forget_choices
from tvm_ops.dispatch.recorder import note, recording
from tvm_ops.problem.base import Problem
from tvm_ops.problem.sizes import round_up
from tvm_ops.problem.status import Status
from tvm_ops.runtime import memory
from tvm_ops.runtime.arrays import Form, numpy_dtype
from tvm_ops.runtime.kernel import Kernel
from tvm_ops.runtime.threads import get_num_threads
from tvm_ops.workloads.layer import KernelLayer

PackedForms = dict[Any, tuple[np.ndarray, int, int]]  # buffer, its address and the packing's status

MAX_SOLVERS = 512
MAX_PACKED_FORMS = 8
# Less takes a few microseconds, as waking threads does.
PARALLEL_FROM_WORK = 200_000


class Solver:
    """Runs one size: provides scratch and packs the weight."""

    def __init__(self, problem: Problem, threads: int, algorithm: str, backend: str) -> None:
        self.problem, self.threads, self.algorithm, self.backend = problem, threads, algorithm, backend
        self.choice = choose(problem, threads, algorithm, backend)
        self.kernel, self._token = _kernel_of(problem, self.choice, threads)
        self._launched = threads if is_worth_threads(problem) or self.choice.backend == "dnnl" else 1
        self.packed_bytes, shared, per_thread = self.kernel.sizes
        self.scratch_bytes = round_up(shared + self._launched * per_thread, memory.ALIGNMENT)
        names = [operand.name for operand in problem.inputs]
        self._weight = names.index("weight") if "weight" in names else None

    def run(self, addresses: Sequence[int], packed: PackedForms | None = None, room: int = 0) -> None:
        """Takes the problem's inputs, its weight unpacked, and then its outputs.

        `packed` keeps the weight's packed forms between calls; its owner clears it if the weight changes.
        Without it the weight is packed into scratch, or at `room`, the address of `packed_bytes` to spare.
        """
        kernel, threads, at = self.kernel, self._launched, self._weight
        if at is None:
            status = kernel.run(memory.scratch(self.scratch_bytes), threads, *addresses)
        else:
            if packed is None:
                scratch = memory.scratch(self.scratch_bytes + (0 if room else self.packed_bytes))
                weight = room or scratch + self.scratch_bytes
                status = kernel.pack(scratch, threads, addresses[at], weight)
            else:
                scratch = memory.scratch(self.scratch_bytes)
                _buffer, weight, status = packed.get(self._token) or self._keep(
                    scratch, addresses[at], packed
                )
            status = status or kernel.run(scratch, threads, *addresses, weight)
        if status:
            self._handle(status, addresses, packed)

    def _keep(self, scratch: int, weight: int, packed: PackedForms) -> tuple[np.ndarray, int, int]:
        buffer = memory.allocate(self.packed_bytes)
        address = buffer.ctypes.data
        form = packed[self._token] = (
            buffer,
            address,
            self.kernel.pack(scratch, self._launched, weight, address),
        )
        for token in list(packed)[:-MAX_PACKED_FORMS]:
            packed.pop(token, None)
        return form

    def _handle(self, status: int, addresses: Sequence[int], packed: PackedForms | None) -> None:
        """Our own kernel takes a call that oneDNN declines for its values."""
        if status == Status.STRAY_INDEX:
            raise ValueError("indices are out of range: expected those that the forward pass returned")
        if self.backend == "dnnl":
            from tvm_ops import dnnl

            raise ValueError(f"backend='dnnl' cannot serve this call: {dnnl.NON_FINITE}")
        kernel_for(self.problem, self.threads, self.algorithm, "tvm").run(addresses, packed)


def _kernel_of(problem: Problem, choice: Choice, threads: int) -> tuple[Kernel, object]:
    """And a name for its packed form, which the sizes of a class share and which keeps no library loaded."""
    if choice.backend == "dnnl":
        from tvm_ops import dnnl

        return dnnl.Kernel(problem, threads), object()
    code = code_of(choice)
    return code.at(problem.extents), code.token


def is_worth_threads(problem: Problem) -> bool:
    return problem.work >= PARALLEL_FROM_WORK


_solver = functools.lru_cache(MAX_SOLVERS)(Solver)
prepared_calls: dict[Any, Any] = {}  # the public functions' memo, here so that `forget` reaches it


def kernel_for(problem: Problem, threads: int, algorithm: str = "auto", backend: str = "auto") -> Solver:
    """Memoised. Compiles if it must."""
    return _solver(problem, threads, algorithm, backend)


def forget() -> None:
    """Makes later calls choose again, after a change of records, bundles or environment."""
    _solver.cache_clear()
    forget_choices()
    prepared_calls.clear()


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
