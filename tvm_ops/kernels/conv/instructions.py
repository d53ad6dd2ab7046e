"""Which word a convolution multiplies on a machine."""

from tvm_ops.kernels.conv.geometry import geometry_of
from tvm_ops.kernels.stages.word import Word
from tvm_ops.machine.table import Machine
from tvm_ops.problem.conv import Conv
from tvm_ops.problem.sizes import divides, surely


def pairs_bfloat16(problem: Conv, machine: Machine) -> bool:
    """Whether vdpbf16ps can serve."""
    types = {operand.dtype for operand in problem.inputs[:2]}
    return "avx512_bf16" in machine.cpu_flags and types == {"bfloat16"}


def word_of(problem: Conv, machine: Machine, paired: bool = False) -> Word:
    if problem.sum_dtype != "int32":
        return (
            Word(2, "bfloat16") if paired and pairs_bfloat16(problem, machine) else Word(1, problem.sum_dtype)
        )
    # vpdpbusd wants an unsigned source. Without it, vpmaddubsw would saturate, so bytes are widened.
    if problem.inputs[0].dtype == "uint8" and machine.cpu_flags & {"avx512_vnni", "avx_vnni"}:
        return Word(4, "int8")
    return Word(2, "int16")


def holds_words(problem: Conv, word: Word) -> bool:
    """Whether the parts of each of the source's words lie side by side."""
    geometry = geometry_of(problem)
    channels = (geometry.source_channels, geometry.source.block, problem.source.shape[1])
    whole = surely(geometry.source.shape[1], geometry.source.block) and not problem.prologue.parts
    return word.size > 1 and whole and all(divides(word.size, count) for count in channels)
