"""The executor's plan of memory, on programs whose kernels never run."""

from array import array
from random import Random

import numpy as np

from tvm_ops.problem.base import Operand
from tvm_ops.problem.channelwise import Reorder
from tvm_ops.runtime import executor
from tvm_ops.runtime.encoding import EncodedProgram
from tvm_ops.runtime.executor import Kernels, MemoryPlan
from tvm_ops.runtime.program import Buffer, Program, Step

ANY = Reorder(1, 2, (1, 1, 3), "NDHWC")
WORKSPACE, OUTPUT = 1 << 32, 1 << 40


def placed(sizes_and_lives, output_bytes=1):
    """Each buffer's address, and the bytes of the workspace. The last step writes the output."""
    buffers = {Buffer(Operand("x", (size,), "uint8")): life for size, life in sizes_and_lives}
    output = Buffer(Operand("y", (output_bytes,), "uint8"))
    count = max(last for _, last in buffers.values()) + 1
    steps = [
        Step(ANY, "auto", (), tuple(each for each in buffers if at in buffers[each]), ())
        for at in range(count)
    ]
    program = Program({}, [], [*steps, Step(ANY, "auto", (), (output,), ())], [output])
    encoded = EncodedProgram(program)
    for step in range(count + 1):
        encoded.add_variant(step, 0, [])
    assert executor.is_available()
    plan, found = MemoryPlan(program, bytes(encoded), Kernels([("none", None)]), (), 1), {}
    seconds = array("d", [0] * len(program.steps))
    for number, addresses in plan.run([], [OUTPUT], WORKSPACE, [None] * len(seconds), seconds):
        found.update(zip(program.steps[number].writes, addresses, strict=True))
    return [found[each] for each in buffers], plan.workspace_bytes - 64


def test_buffers_that_live_together_do_not_overlap():
    random = Random(0)
    buffers = [(random.randrange(1, 5000), (first, first + random.randrange(8))) for first in range(100)]
    addresses, total = placed(buffers)
    for step in range(110):
        used, alive = np.zeros(total, int), 0
        for address, (size, (first, last)) in zip(addresses, buffers, strict=True):
            if first <= step <= last:
                used[address - WORKSPACE :][:size] += 1
                alive += size
        assert used.sum() == alive and used.max() <= 1
    assert total < 8 * 5000


def test_a_large_packed_weight_does_not_lift_a_skip_connection():
    assert placed([(192, (1, 1)), (128, (0, 3)), (128, (2, 3)), (128, (3, 4))])[1] == 3 * 128


def test_a_large_output_serves_as_workspace_until_it_is_written():
    buffers = [(1 << 20, (0, 1)), (128, (1, 2))]
    assert placed(buffers, 1 << 20) == ([OUTPUT, WORKSPACE], 128)
    assert placed(buffers, 4096)[1] == (1 << 20) + 128
