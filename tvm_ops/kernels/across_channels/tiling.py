"""How many positions a task takes."""

from tvm_ops.machine.table import Machine
from tvm_ops.problem.base import ITEM_BYTES
from tvm_ops.problem.channelwise import Channelwise
from tvm_ops.problem.plan import Knobs


def work_dtype(problem: Channelwise) -> str:
    return "float64" if "float64" in (problem.dtype, problem.out_dtype) else "float32"


def tile_width(problem: Channelwise, machine: Machine, knobs: Knobs) -> int:
    """A tile's positions. A plane is read in runs of several lines, for the hardware to fetch ahead."""
    lanes = machine.lanes(ITEM_BYTES[work_dtype(problem)])
    planar = any(operand.layout == "NCDHW" for operand in (*problem.inputs, *problem.outputs))
    return int(max(knobs["cells"] // min(problem.channels, 8 if planar else 32) // lanes, 1) * lanes)
