"""Operands in plain C order, read by their axes' names."""

from tvm_ops.kernels.stages.axes import Stage, memory
from tvm_ops.problem.base import Operand


def named(operand: Operand, *axes: str) -> Stage:
    """The operand's memory, with the last of these axes. bfloat16 is held as its bits."""
    extents = zip(axes[-len(operand.shape) :], operand.shape, strict=True)
    return memory(operand.name, dict(extents), "uint16" if operand.dtype == "bfloat16" else operand.dtype)


def volume(operand: Operand) -> Stage:
    return named(operand, "channel", "d", "h", "w")
