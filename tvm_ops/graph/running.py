"""Runs a program on raw addresses."""

import ctypes
import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tvm_ops import dispatch
from tvm_ops.graph.memory_plan import homes, lifetimes
from tvm_ops.graph.program import Buffer, Program, Table
from tvm_ops.problem.base import Operand
from tvm_ops.runtime.arrays import numpy_dtype
from tvm_ops.workloads.layer import KernelLayer


def array_at(address: int, operand: Operand) -> np.ndarray:
    """A flat view of memory that the caller keeps alive."""
    memory: Any = (ctypes.c_char * operand.nbytes).from_address(address)
    return np.frombuffer(memory, numpy_dtype(operand.dtype))


def make_table(table: Table, arrays: Sequence[np.ndarray | None]) -> np.ndarray:
    """`arrays` are those of its sources."""
    made = np.empty(table.buffer.operand.shape, table.buffer.operand.dtype)
    with np.errstate(all="ignore"):
        made[:] = table.make(*[None if each is None else each.astype(np.float64) for each in arrays])
    return made


class Runner:
    """A program with its kernels loaded and its workspace planned. Calls may overlap."""

    def __init__(self, program: Program, threads: int) -> None:
        """Compiles the kernels that are missing, in parallel."""
        self.program, steps = program, program.steps
        dispatch.compile_ahead([(step.problem, step.algorithm) for step in steps], threads, every_size=True)
        self.solvers = [dispatch.kernel_for(step.problem, threads, step.algorithm) for step in steps]
        lives, value_of = lifetimes(program), {buffer: value for value, buffer in program.inputs.items()}
        self.weights: dict[int, int] = {}  # by step, the input that it packs
        rooms: dict[int, Buffer] = {}
        for number, (step, solver) in enumerate(zip(steps, self.solvers, strict=True)):
            for operand, buffer in zip(step.problem.inputs, step.reads, strict=True):
                if operand.name == "weight":
                    rooms[number] = Buffer(Operand("packed", (solver.packed_bytes,), "uint8"))
                    lives[rooms[number]] = (number, number)
                    if buffer in value_of:
                        self.weights[number] = value_of[buffer]
        placed, self.workspace_bytes = homes(program, lives)
        self._homes = list(placed.values())
        tables = [table.buffer for table in program.tables]
        order = (*program.inputs.values(), *tables, *program.outputs, *placed)
        slots = {buffer: slot for slot, buffer in enumerate(order)}
        self._slots = [[slots[buffer] for buffer in (*step.reads, *step.writes)] for step in steps]
        self._rooms = {number: slots[room] for number, room in rooms.items()}
        self._fixed = [None if table.sources else make_table(table, ()) for table in program.tables]

    def tables(self, inputs: Mapping[int, int]) -> list[np.ndarray]:
        """They hold for as long as the per-channel inputs do not change."""
        buffers = self.program.inputs

        def array(value: int | None) -> np.ndarray | None:
            return None if value is None else array_at(inputs[value], buffers[value].operand)

        return [
            make_table(table, list(map(array, table.sources))) if fixed is None else fixed
            for table, fixed in zip(self.program.tables, self._fixed, strict=True)
        ]

    def run(
        self,
        inputs: Mapping[int, int],
        tables: Sequence[np.ndarray],
        outputs: Sequence[int],
        workspace: int,
        packed: Mapping[int, Any],
    ) -> list[float]:
        """Returns each step's seconds. `inputs` and `packed` go by value.

        `workspace` and large outputs are aligned to 64, and no output shares memory with an input.
        `packed` holds a dict for each weight that is to keep its packed forms, which its owner clears if the
        weight changes. Other weights are packed into the workspace.
        """
        regions = (*outputs, workspace)
        addresses = [
            *[inputs[value] for value in self.program.inputs],
            *[table.ctypes.data for table in tables],
            *outputs,
            *[regions[region] + offset for region, offset in self._homes],
        ]
        seconds, start = [], time.perf_counter()
        for number, solver in enumerate(self.solvers):
            kept, room = packed.get(self.weights.get(number, -1)), addresses[self._rooms.get(number, 0)]
            solver.run([addresses[slot] for slot in self._slots[number]], kept, room)
            seconds.append((now := time.perf_counter()) - start)
            start = now
        for step in self.program.steps if dispatch.recording() else ():
            dispatch.note(KernelLayer(computes=step.problem, algorithm=step.algorithm), "run")
        return seconds
