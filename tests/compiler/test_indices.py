"""Indices that divide a loop variable keep their value through the compiler."""

from types import SimpleNamespace

import numpy as np
import pytest

from support.convolutions import conv
from support.guarded import build_launches, check
from tvm_ops.kernels.algorithm import Launches
from tvm_ops.kernels.stages.axes import Task, stage
from tvm_ops.kernels.stages.launch import Launch
from tvm_ops.kernels.stages.markers import put
from tvm_ops.kernels.stages.views import flat
from tvm_ops.machine.detection import host_machine
from tvm_ops.problem.base import Axis, Operand
from tvm_ops.problem.plan import Plan
from tvm_ops.runtime.kernel import code_at

BLOCKS, BLOCK = 3, 16
INDICES = {
    "remainder of a remainder": lambda i: (i % 5 + 1) % 5,
    "two offsets": lambda i: ((i + 2) % 5 + 1) % 5,
    "quotient of a remainder": lambda i: ((i + 1) % 6 + 1) // 3,
    "quotient and remainder": lambda i: (i + 1) // 3 * 3 + (i + 2) % 3,
}


@pytest.mark.parametrize("name", INDICES)
def test_an_index_keeps_each_offset(name, tmp_path):
    place, task = INDICES[name], Task(block=BLOCKS)
    x, y = np.arange(2 * BLOCKS * BLOCK, dtype=np.float32), np.zeros(BLOCKS * BLOCK, np.float32)
    operands = Operand("x", x.shape, "float32"), Operand("y", y.shape, "float32")
    source, target = map(flat, operands)

    def copied(at):
        cell = task.block * BLOCK + at.cell
        return put(target(offset=cell), source(offset=place(cell)))

    problem = SimpleNamespace(inputs=operands[:1], outputs=operands[1:], extents=(), work=1)
    program = Launches([Launch(task, stage("copy", {"cell": BLOCK}, copied))])
    build_launches(problem, program, host_machine(), tmp_path / "copy.so")
    assert code_at(tmp_path / "copy.so").at(()).run(0, 1, x.ctypes.data, y.ctypes.data) == 0
    assert y.tolist() == [place(cell) for cell in range(y.size)]


def test_a_stride_that_does_not_divide_a_block_of_rows_finds_its_taps():
    axes = (Axis(), Axis(32, 7, kernel=3, stride=5, before=1), Axis(9, 9))
    problem = conv("data", 16, 16, axes, groups=16)
    knobs = {"bands": 16, "lines": 1, "positions": 3, "prefetched": 0, "streamed": 0, "strips": 16}
    check(problem, Plan.of("depthwise_strips", knobs), host_machine())
