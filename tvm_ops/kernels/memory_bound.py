"""The problems that memory bounds and that have one algorithm: what each accepts, and its knobs."""

import math
import pkgutil
from typing import Any

from tvm_ops.kernels.across_channels.tiling import tile_width, with_open_channels
from tvm_ops.kernels.algorithm import Algorithm, Choices, Estimate, Launches, P, streamed_if_over
from tvm_ops.kernels.elementwise.tiling import Runs
from tvm_ops.kernels.normalize.tiling import Rows
from tvm_ops.kernels.tiled.fitting import ENOUGH_TASKS
from tvm_ops.machine.table import LINE_BYTES, Machine
from tvm_ops.problem.across_channels import MOST_CHANNELS, ArgMax, LayerNorm, Softmax
from tvm_ops.problem.base import CHANNEL_BLOCKS, INTEGERS, ITEM_BYTES, Operand
from tvm_ops.problem.channelwise import Channelwise, Reorder
from tvm_ops.problem.concat import Concat
from tvm_ops.problem.copies import Pad, StridedCopy
from tvm_ops.problem.elementwise import Elementwise
from tvm_ops.problem.formula import MOST_INPUTS, MOST_WORDS
from tvm_ops.problem.grid_sample import GridSample
from tvm_ops.problem.normalize import Normalize
from tvm_ops.problem.plan import Knobs
from tvm_ops.problem.resample import MinMax, Resample, ResampleLabels, Take
from tvm_ops.problem.resize import BLENDED_TAPS, Resize
from tvm_ops.problem.rows import GatherRows, ScatterRows
from tvm_ops.problem.sequences import Accumulate, Arange
from tvm_ops.problem.sizes import Extent, ceil_div, divides, is_open
from tvm_ops.problem.window_mean import WindowMean

_MOST_AXES = 12  # of a copy
_SATURATED = ("int8", "uint8", "int32")
_SINGLE_PRECISION = {"erf", "gelu", "gelu_slope"}


class MemoryBound(Algorithm[P]):
    """By default it accepts every problem of its type, and has no knob."""

    timed = ("positions", "channels", "vectors", "cells", "streamed")  # every knob that any of them has

    def __init__(self, name: str, solves: type[P], builder: str) -> None:
        """`builder` is the function in kernels/ that makes the launches. Only `build` may import it."""
        self.name, self.solves, self._builder = name, solves, builder

    def choices(self, problem: P, machine: Machine, threads: int) -> Choices:
        return {}

    def tasks(self, problem: P, machine: Machine, knobs: Knobs) -> Extent:
        """The count matters only where knobs change it, since a tuned plan may then leave threads idle."""
        return ENOUGH_TASKS

    def estimate(self, problem: P, machine: Machine, knobs: Knobs) -> Estimate | None:
        return Estimate(self.tasks(problem, machine, knobs), {"memory": problem.nbytes / 8})

    def build(self, problem: P, machine: Machine, knobs: Knobs) -> Launches:
        return Launches(pkgutil.resolve_name(f"{__package__}.{self._builder}")(problem, machine, knobs))


def _streamed_if_large(result: Operand, machine: Machine, usually: bool = False) -> tuple[int, ...]:
    """Large is past the last cache. An open size may be, or with `usually` its typical value must be."""
    large = (is_open(result.nbytes) and not usually) or float(result.nbytes) >= machine.last_level_bytes
    return streamed_if_over(result.nbytes, machine.streamed_bytes) if large else (0,)


class _Reorder(MemoryBound[Reorder]):
    def choices(self, problem: Reorder, machine: Machine, threads: int) -> Choices:
        return {"positions": (256, 64, 1024), "channels": (16, 8, 32)}


class _Concat(MemoryBound[Concat]):
    def declines(self, problem: Concat, machine: Machine) -> str | None:
        return "it takes no 16-bit floats" if "float16" in problem.dtype else None

    def choices(self, problem: Concat, machine: Machine, threads: int) -> Choices:
        in_lines = all(divides(LINE_BYTES, count * ITEM_BYTES[problem.dtype]) for count in problem.channels)
        return {"streamed": _streamed_if_large(problem.whole, machine, usually=True) if in_lines else (0,)}


class _Copy(MemoryBound[StridedCopy | Pad]):
    def declines(self, problem: StridedCopy | Pad, machine: Machine) -> str | None:
        return f"it takes at most {_MOST_AXES} axes" if len(problem.shape) > _MOST_AXES else None

    def choices(self, problem: StridedCopy | Pad, machine: Machine, threads: int) -> Choices:
        return {"streamed": (1, 0)}


class _Elementwise(MemoryBound[Elementwise]):
    def declines(self, problem: Elementwise, machine: Machine) -> str | None:
        if problem.layout in CHANNEL_BLOCKS:
            return "it takes no blocked layout"
        if len(problem.formula) > MOST_WORDS or len(problem.spans) > MOST_INPUTS:
            return f"it takes at most {MOST_WORDS} words and {MOST_INPUTS} inputs"
        if (
            problem.out_dtype == "float64"
            and not problem.wraps
            and _SINGLE_PRECISION.intersection(problem.formula)
        ):
            return "its error function has only the precision of float32"
        if problem.out_dtype in INTEGERS and not problem.wraps and problem.out_dtype not in _SATURATED:
            return f"it does not saturate {problem.out_dtype}"
        return None

    def choices(self, problem: Elementwise, machine: Machine, threads: int) -> Choices:
        in_vectors = Runs(problem, machine).whole_vectors
        return {"streamed": _streamed_if_large(problem.y, machine) if in_vectors else (0,)}


class _Normalize(MemoryBound[Normalize]):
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


class _LayerNorm(_AcrossChannels):
    def declines(self, problem: Channelwise, machine: Machine) -> str | None:
        if (problem.dtype == "float64") != (problem.out_dtype == "float64"):
            return "it does not mix float64 with other types"
        return super().declines(problem, machine)

    def generalized(self, kind: Any, machine: Machine, knobs: Knobs) -> Channelwise:
        return with_open_channels(kind)


class _Resize(MemoryBound[Resize]):
    def declines(self, problem: Resize, machine: Machine) -> str | None:
        if "int" in problem.dtype and (problem.mode in BLENDED_TAPS or problem.backward):
            return "it does not blend integers"
        if problem.mode == "cubic" and problem.backward:
            return "it has no cubic gradient"
        return "it takes no blocked layout" if problem.layout in CHANNEL_BLOCKS else None

    def choices(self, problem: Resize, machine: Machine, threads: int) -> Choices:
        return {"streamed": (0,) if problem.backward else (1, 0)}


class _GridSample(MemoryBound[GridSample]):
    def declines(self, problem: GridSample, machine: Machine) -> str | None:
        return (
            "it takes no blocked layout"
            if CHANNEL_BLOCKS.keys() & {problem.layout, problem.grid_layout}
            else None
        )


class _ScatterRows(MemoryBound[ScatterRows]):
    def declines(self, problem: ScatterRows, machine: Machine) -> str | None:
        is_half = problem.dtype in ("float16", "bfloat16")
        return "it does not reduce in 16 bits" if is_half and problem.reduction != "none" else None


MEMORY_BOUND: tuple[MemoryBound[Any], ...] = (
    _Reorder("tiled_reorder", Reorder, "copies.reorder:reorder"),
    _Normalize("row_normalize", Normalize, "normalize.compute:normalize"),
    _Concat("row_concat", Concat, "copies.concat:concat"),
    _Elementwise("vector_elementwise", Elementwise, "elementwise.compute:elementwise"),
    _AcrossChannels("tiled_softmax", Softmax, "across_channels.compute:softmax"),
    _LayerNorm("tiled_layer_norm", LayerNorm, "across_channels.compute:layer_norm"),
    _AcrossChannels("tiled_argmax", ArgMax, "across_channels.compute:argmax"),
    _Resize("row_resize", Resize, "resize.compute:resize"),
    _GridSample("block_grid_sample", GridSample, "grid_sample.compute:grid_sample"),
    _Copy("block_copy", StridedCopy, "copies.strided:strided_copy"),
    _Copy("block_pad", Pad, "copies.strided:pad"),
    MemoryBound("row_gather", GatherRows, "copies.rows:gather_rows"),
    _ScatterRows("row_scatter", ScatterRows, "copies.scatter:scatter_rows"),
    MemoryBound("vector_arange", Arange, "elementwise.sequences:arange"),
    MemoryBound("row_accumulate", Accumulate, "elementwise.sequences:accumulate"),
    MemoryBound("row_take", Take, "resample.take:take"),
    MemoryBound("separable_resample", Resample, "resample.compute:resample"),
    MemoryBound("separable_labels", ResampleLabels, "resample.compute:resample_labels"),
    MemoryBound("row_min_max", MinMax, "resample.min_max:min_max"),
    MemoryBound("row_window_mean", WindowMean, "resample.window_mean:window_mean"),
)
