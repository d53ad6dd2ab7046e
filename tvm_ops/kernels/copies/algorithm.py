"""Strided copies and padding, which memory bounds."""

import math
from abc import abstractmethod
from typing import TYPE_CHECKING, TypeVar

from tvm_ops.kernels.algorithm import Algorithm, Choices, Estimate, Program
from tvm_ops.kernels.copies.tiling import Blocks, contiguous_axis, with_long_rows
from tvm_ops.machine.table import Machine
from tvm_ops.problem.base import ITEM_BYTES
from tvm_ops.problem.copies import Pad, StridedCopy
from tvm_ops.problem.plan import Knobs

if TYPE_CHECKING:
    from tvm_ops.kernels.stages.launch import Launch
    from tvm_ops.kernels.stages.markers import Expr

P = TypeVar("P", StridedCopy, Pad)
_MOST_AXES = 12


class _Copy(Algorithm[P]):
    timed = ("streamed",)

    def declines(self, problem: P, machine: Machine) -> str | None:
        return f"it takes at most {_MOST_AXES} axes" if len(problem.shape) > _MOST_AXES else None

    def choices(self, problem: P, machine: Machine, threads: int) -> Choices:
        return {"streamed": (1, 0)}

    def estimate(self, problem: P, machine: Machine, knobs: Knobs) -> Estimate | None:
        return Estimate(
            math.prod(self.blocks(problem, machine).grid.values()), {"memory": problem.nbytes / 8}
        )

    def build(self, problem: P, machine: Machine, knobs: Knobs) -> Program:
        from tvm_ops.kernels.stages.markers import in_whole_lines
        from tvm_ops.schedules.elementwise import schedule_elementwise

        blocks, nbytes = self.blocks(problem, machine), problem.outputs[0].nbytes
        streamed = in_whole_lines(
            blocks.shape[-1] * ITEM_BYTES[problem.dtype], nbytes, machine.streamed_bytes
        )
        launch = self.describe(problem, blocks, streamed if knobs["streamed"] else False)
        schedule_elementwise(launch)
        return Program([launch])

    @abstractmethod
    def blocks(self, problem: P, machine: Machine) -> Blocks: ...

    @abstractmethod
    def describe(self, problem: P, blocks: Blocks, streamed: "Expr") -> "Launch": ...


class BlockCopy(_Copy[StridedCopy]):
    name = "block_copy"
    solves = StridedCopy

    def blocks(self, problem: StridedCopy, machine: Machine) -> Blocks:
        return Blocks(problem.shape, _lanes(problem.dtype, machine), contiguous_axis(problem))

    def describe(self, problem: StridedCopy, blocks: Blocks, streamed: "Expr") -> "Launch":
        from tvm_ops.kernels.copies.compute import strided_copy

        return strided_copy(problem, blocks, streamed)


class BlockPad(_Copy[Pad]):
    name = "block_pad"
    solves = Pad

    def blocks(self, problem: Pad, machine: Machine) -> Blocks:
        return Blocks(with_long_rows(problem).out, _lanes(problem.dtype, machine))

    def describe(self, problem: Pad, blocks: Blocks, streamed: "Expr") -> "Launch":
        from tvm_ops.kernels.copies.compute import pad

        return pad(with_long_rows(problem), blocks, streamed)


def _lanes(dtype: str, machine: Machine) -> int:
    return machine.lanes(max(ITEM_BYTES[dtype], 4))
