"""Resizing, which memory bounds."""

import math

from tvm_ops.kernels.algorithm import Algorithm, Choices, Estimate, Program
from tvm_ops.kernels.resize.tiling import Blocks
from tvm_ops.machine.table import Machine
from tvm_ops.problem.base import CHANNEL_BLOCKS, ITEM_BYTES
from tvm_ops.problem.plan import Knobs
from tvm_ops.problem.resize import Resize


class RowResize(Algorithm[Resize]):
    name = "row_resize"
    solves = Resize
    timed = ("streamed",)

    def declines(self, problem: Resize, machine: Machine) -> str | None:
        if "int" in problem.dtype and (problem.mode == "linear" or problem.backward):
            return "it does not blend integers"
        return "it takes no blocked layout" if problem.layout in CHANNEL_BLOCKS else None

    def choices(self, problem: Resize, machine: Machine, threads: int) -> Choices:
        return {"streamed": (0,) if problem.backward else (1, 0)}

    def estimate(self, problem: Resize, machine: Machine, knobs: Knobs) -> Estimate | None:
        return Estimate(math.prod(_blocks(problem, machine).grid.values()), {"memory": problem.nbytes / 8})

    def build(self, problem: Resize, machine: Machine, knobs: Knobs) -> Program:
        from tvm_ops.kernels.resize.compute import resize, resize_gradient
        from tvm_ops.kernels.stages.markers import in_whole_lines
        from tvm_ops.schedules.resize import schedule_resize, schedule_resize_gradient

        blocks = _blocks(problem, machine)
        if problem.backward:
            schedule_resize_gradient(resizing := resize_gradient(problem, blocks), blocks)
        else:
            row_bytes = problem.out[2] * blocks.channels * ITEM_BYTES[problem.dtype]
            streamed = in_whole_lines(row_bytes, problem.outputs[0].nbytes, machine.streamed_bytes)
            schedule_resize(
                resizing := resize(problem, blocks, streamed if knobs["streamed"] else False), blocks
            )
        return Program([resizing.tables, resizing.launch])


def _blocks(problem: Resize, machine: Machine) -> Blocks:
    return Blocks(problem, machine.lanes(max(ITEM_BYTES[problem.dtype], 4)))
