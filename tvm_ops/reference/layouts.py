"""Moves arrays between their logical axes and an operand's order in memory."""

import numpy as np

from tvm_ops.problem.base import CHANNEL_BLOCKS, Operand


def blank(operand: Operand) -> np.ndarray:
    """Memory for an operand, full of NaN or of a telltale integer, so that an unwritten cell shows."""
    return np.full(operand.memory_shape, 85 if "int" in operand.dtype else np.nan, operand.dtype)


def to_memory(operand: Operand, logical: np.ndarray) -> np.ndarray:
    """A C-ordered copy in the operand's layout. The lanes that fill up a last block stay blank."""
    if block := CHANNEL_BLOCKS.get(operand.layout):
        memory = blank(operand)
        for channel in range(operand.shape[1]):
            memory[:, channel // block, ..., channel % block] = logical[:, channel]
        return memory
    return np.array(logical.transpose(_memory_order(operand)), operand.dtype, order="C")


def from_memory(operand: Operand, memory: np.ndarray) -> np.ndarray:
    """The inverse of to_memory."""
    if operand.layout in CHANNEL_BLOCKS:
        batch, channels, *size = operand.shape
        return np.moveaxis(memory, -1, 2).reshape(batch, -1, *size)[:, :channels]
    return memory.transpose(np.argsort(_memory_order(operand)))


def _memory_order(operand: Operand) -> list[int]:
    letters = "OIDHW" if "O" in operand.layout else "NCDHW"
    return [letters.index(letter) for letter in operand.layout] or list(range(len(operand.shape)))
