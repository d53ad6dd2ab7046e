"""The problems that memory bounds and that have one algorithm: what each accepts, and its knobs."""

import math
import pkgutil
from typing import ClassVar

from tvm_ops.kernels.across_channels.tiling import tile_width
from tvm_ops.kernels.algorithm import Algorithm, Choices, Estimate, P, Program, streamed_if_over
from tvm_ops.kernels.elementwise.tiling import Runs
from tvm_ops.kernels.normalize.tiling import Rows
from tvm_ops.kernels.tiled.fitting import ENOUGH_TASKS
from tvm_ops.machine.table import LINE_BYTES, Machine
from tvm_ops.problem.across_channels import MOST_CHANNELS, ArgMax, LayerNorm, Softmax
from tvm_ops.problem.base import CHANNEL_BLOCKS, ITEM_BYTES, Operand
from tvm_ops.problem.channelwise import Channelwise, Reorder
from tvm_ops.problem.concat import Concat
from tvm_ops.problem.copies import Pad, StridedCopy
from tvm_ops.problem.elementwise import Elementwise
from tvm_ops.problem.formula import MOST_INPUTS, MOST_WORDS
from tvm_ops.problem.normalize import Normalize
from tvm_ops.problem.plan import Knobs
from tvm_ops.problem.resample import MinMax, Resample, ResampleLabels, Take
from tvm_ops.problem.resize import Resize
from tvm_ops.problem.sizes import Extent, ceil_div, divides, is_open
from tvm_ops.problem.window_mean import WindowMean

_MOST_AXES = 12  # of a copy
_SINGLE_PRECISION = {"erf", "gelu", "gelu_slope"}


class MemoryBound(Algorithm[P]):
    """`builder` names the function in kernels/ that makes the launches, whose module imports TVM."""

    builder: ClassVar[str]
    timed: ClassVar[tuple[str, ...]] = ("streamed",)

    def choices(self, problem: P, machine: Machine, threads: int) -> Choices:
        return {}

    def tasks(self, problem: P, machine: Machine, knobs: Knobs) -> Extent:
        """The count matters only where knobs change it, since a tuned plan may then leave threads idle."""
        return ENOUGH_TASKS

    def estimate(self, problem: P, machine: Machine, knobs: Knobs) -> Estimate | None:
        return Estimate(self.tasks(problem, machine, knobs), {"memory": problem.nbytes / 8})

    def build(self, problem: P, machine: Machine, knobs: Knobs) -> Program:
        return Program(pkgutil.resolve_name(f"{__package__}.{self.builder}")(problem, machine, knobs))


def _streamed_if_large(result: Operand, machine: Machine, usually: bool = False) -> tuple[int, ...]:
    """Large is past the last cache. An open size may be, or with `usually` its typical value must be."""
    large = (is_open(result.nbytes) and not usually) or float(result.nbytes) >= machine.last_level_bytes
    return streamed_if_over(result.nbytes, machine.streamed_bytes) if large else (0,)


class TiledReorder(MemoryBound[Reorder]):
    name = "tiled_reorder"
    solves = Reorder
    builder = "copies.reorder:reorder"
    timed = ("positions", "channels")

    def choices(self, problem: Reorder, machine: Machine, threads: int) -> Choices:
        return {"positions": (256, 64, 1024), "channels": (16, 8, 32)}


class RowConcat(MemoryBound[Concat]):
    name = "row_concat"
    solves = Concat
    builder = "copies.concat:concat"

    def declines(self, problem: Concat, machine: Machine) -> str | None:
        return None if problem.dtype in ("float32", "float64") else "it takes only float32 and float64"

    def choices(self, problem: Concat, machine: Machine, threads: int) -> Choices:
        in_lines = all(divides(LINE_BYTES, count * ITEM_BYTES[problem.dtype]) for count in problem.channels)
        return {"streamed": _streamed_if_large(problem.whole, machine, usually=True) if in_lines else (0,)}


class _InBlocks(MemoryBound[StridedCopy | Pad]):
    def declines(self, problem: StridedCopy | Pad, machine: Machine) -> str | None:
        return f"it takes at most {_MOST_AXES} axes" if len(problem.shape) > _MOST_AXES else None

    def choices(self, problem: StridedCopy | Pad, machine: Machine, threads: int) -> Choices:
        return {"streamed": (1, 0)}


class BlockCopy(_InBlocks):
    name = "block_copy"
    solves = StridedCopy
    builder = "copies.strided:strided_copy"


class BlockPad(_InBlocks):
    name = "block_pad"
    solves = Pad
    builder = "copies.strided:pad"


class VectorElementwise(MemoryBound[Elementwise]):
    name = "vector_elementwise"
    solves = Elementwise
    builder = "elementwise.compute:elementwise"

    def declines(self, problem: Elementwise, machine: Machine) -> str | None:
        if problem.layout in CHANNEL_BLOCKS:
            return "it takes no blocked layout"
        if len(problem.formula) > MOST_WORDS or len(problem.spans) > MOST_INPUTS:
            return f"it takes at most {MOST_WORDS} words and {MOST_INPUTS} inputs"
        if problem.out_dtype == "float64" and _SINGLE_PRECISION.intersection(problem.formula):
            return "its error function has only the precision of float32"
        return "it does not saturate int64" if problem.out_dtype == "int64" and not problem.wraps else None

    def choices(self, problem: Elementwise, machine: Machine, threads: int) -> Choices:
        in_vectors = Runs(problem, machine).whole_vectors
        return {"streamed": _streamed_if_large(problem.y, machine) if in_vectors else (0,)}


class RowNormalize(MemoryBound[Normalize]):
    name = "row_normalize"
    solves = Normalize
    builder = "normalize.compute:normalize"
    timed = ("vectors", "streamed")

    def declines(self, problem: Normalize, machine: Machine) -> str | None:
        if problem.layout not in ("NCDHW", "NDHWC"):
            return "it takes no blocked layout"
        if problem.groups != problem.channels and (problem.groups < 1 or problem.channels % problem.groups):
            return "the groups must divide the channels"
        if problem.backward and problem.learnt_slopes:
            return "it has no gradient for learnt slopes"
        return None if problem.dtype in ("float32", "float64") else "it takes only float32 and float64"

    def choices(self, problem: Normalize, machine: Machine, threads: int) -> Choices:
        """A forward pass often overwrites x, whose lines it has just loaded, so streaming would not pay."""
        streamed = _streamed_if_large(problem.x, machine, usually=True) if problem.backward else (0,)
        return {"vectors": (2, 4, 1), "streamed": streamed}

    def tasks(self, problem: Normalize, machine: Machine, knobs: Knobs) -> Extent:
        return math.prod(Rows(problem, machine, knobs).grid.values())


class _AcrossChannels(MemoryBound[Channelwise]):
    timed = ("cells", "streamed")

    def declines(self, problem: Channelwise, machine: Machine) -> str | None:
        if any(operand.layout in CHANNEL_BLOCKS for operand in (*problem.inputs, *problem.outputs)):
            return "it takes no blocked layout"
        if is_open(problem.channels) or problem.channels > MOST_CHANNELS:
            return f"it takes a fixed count of channels, up to {MOST_CHANNELS}"
        return "it takes no integers" if "int" in problem.dtype + problem.out_dtype else None

    def choices(self, problem: Channelwise, machine: Machine, threads: int) -> Choices:
        return {"cells": (512, 256, 1024, 2048), "streamed": _streamed_if_large(problem.outputs[0], machine)}

    def tasks(self, problem: Channelwise, machine: Machine, knobs: Knobs) -> Extent:
        return problem.batch * ceil_div(problem.positions, tile_width(problem, machine, knobs))


class TiledSoftmax(_AcrossChannels):
    name = "tiled_softmax"
    solves = Softmax
    builder = "across_channels.compute:softmax"


class TiledLayerNorm(_AcrossChannels):
    name = "tiled_layer_norm"
    solves = LayerNorm
    builder = "across_channels.compute:layer_norm"

    def declines(self, problem: Channelwise, machine: Machine) -> str | None:
        if (problem.dtype == "float64") != (problem.out_dtype == "float64"):
            return "it does not mix float64 with other types"
        return super().declines(problem, machine)


class TiledArgMax(_AcrossChannels):
    name = "tiled_argmax"
    solves = ArgMax
    builder = "across_channels.compute:argmax"


class RowResize(MemoryBound[Resize]):
    name = "row_resize"
    solves = Resize
    builder = "resize.compute:resize"

    def declines(self, problem: Resize, machine: Machine) -> str | None:
        if "int" in problem.dtype and (problem.mode == "linear" or problem.backward):
            return "it does not blend integers"
        return "it takes no blocked layout" if problem.layout in CHANNEL_BLOCKS else None

    def choices(self, problem: Resize, machine: Machine, threads: int) -> Choices:
        return {"streamed": (0,) if problem.backward else (1, 0)}


class RowTake(MemoryBound[Take]):
    name = "row_take"
    solves = Take
    builder = "resample.take:take"


class SeparableResample(MemoryBound[Resample]):
    name = "separable_resample"
    solves = Resample
    builder = "resample.compute:resample"


class SeparableLabels(MemoryBound[ResampleLabels]):
    name = "separable_labels"
    solves = ResampleLabels
    builder = "resample.compute:resample_labels"


class RowMinMax(MemoryBound[MinMax]):
    name = "row_min_max"
    solves = MinMax
    builder = "resample.min_max:min_max"


class RowWindowMean(MemoryBound[WindowMean]):
    name = "row_window_mean"
    solves = WindowMean
    builder = "resample.window_mean:window_mean"


MEMORY_BOUND = (
    TiledReorder(),
    RowNormalize(),
    RowConcat(),
    VectorElementwise(),
    TiledSoftmax(),
    TiledLayerNorm(),
    TiledArgMax(),
    RowResize(),
    BlockCopy(),
    BlockPad(),
    RowTake(),
    SeparableResample(),
    SeparableLabels(),
    RowMinMax(),
    RowWindowMean(),
)
