"""Operands in plain C order, read by their axes' names."""

from tvm_ops.kernels.stages.axes import At, Stage, memory
from tvm_ops.kernels.stages.markers import Expr, index
from tvm_ops.kernels.stages.prefetch import fetching_cell
from tvm_ops.problem.base import Operand


def named(operand: Operand, *axes: str) -> Stage:
    """The operand's memory, with the last of these axes. bfloat16 is held as its bits."""
    extents = zip(axes[-len(operand.shape) :], operand.shape, strict=True)
    return memory(operand.name, dict(extents), "uint16" if operand.dtype == "bfloat16" else operand.dtype)


def volume(operand: Operand) -> Stage:
    return named(operand, "channel", "d", "h", "w")


def fetching_next_channel(of: Stage, at: At, value: Expr) -> Expr:
    """`value`, whose statement also fetches a volume's cell in the channel after this one.

    A few rows of each channel are too short a run for the CPU to foresee.
    """
    following = at.channel + 1
    wanted = following < index(of.axes["channel"])
    return fetching_cell(of(at, channel=following), wanted, value)
