"""The algorithms of batched products and of attention, which have the same knobs."""

import math
from typing import TypeVar

from tvm_ops.kernels.algorithm import Algorithm, Choices, Estimate, Launches
from tvm_ops.kernels.products.tiling import AttentionTiling, ProductTiling
from tvm_ops.machine.table import Machine
from tvm_ops.problem.plan import Knobs
from tvm_ops.problem.products import Attention, BatchedProduct

_Product = TypeVar("_Product", BatchedProduct, Attention)
_TASKS_PER_THREAD = 4


class _Tiled(Algorithm[_Product]):
    timed = ("rows", "columns", "block")
    tiling: type
    few_registers: tuple[int, ...]  # the columns of a register tile then

    def choices(self, problem: _Product, machine: Machine, threads: int) -> Choices:
        """Rows divide the usual widths of a head. Few columns waste little of a short axis."""
        rows, columns = ((8, 4), (2, 3)) if machine.registers == 32 else ((4,), self.few_registers)
        tasks = _TASKS_PER_THREAD * threads if threads > 1 else 1
        return {"rows": rows, "columns": columns, "block": (128, 64, 256), "tasks": (tasks,)}

    def estimate(self, problem: _Product, machine: Machine, knobs: Knobs) -> Estimate | None:
        tasks = math.prod(self.tiling(problem, machine, knobs).grid.values())
        return Estimate(tasks, {"multiplications": problem.flops / machine.vector_bytes})


class TiledProduct(_Tiled[BatchedProduct]):
    name, solves, tiling = "tiled_product", BatchedProduct, ProductTiling
    few_registers = (3, 2)

    def build(self, problem: BatchedProduct, machine: Machine, knobs: Knobs) -> Launches:
        from tvm_ops.kernels.products.product import product

        return Launches([product(problem, ProductTiling(problem, machine, knobs))])


class OnlineAttention(_Tiled[Attention]):
    name, solves, tiling = "online_attention", Attention, AttentionTiling
    few_registers = (2, 3)

    def build(self, problem: Attention, machine: Machine, knobs: Knobs) -> Launches:
        from tvm_ops.kernels.products.attention import attention

        return Launches(attention(problem, AttentionTiling(problem, machine, knobs)))
