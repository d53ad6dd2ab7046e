"""Sampling a volume by a grid of coordinates, and making such a grid."""

from typing import Literal

from tvm_ops.graph.sampling import GridSampling
from tvm_ops.onnx.building import Builder
from tvm_ops.onnx.errors import Unsupported
from tvm_ops.onnx.operators.formulas import calculated
from tvm_ops.onnx.operators.ranges import arange, computed_sizes
from tvm_ops.onnx.operators.reshaping import reshaped
from tvm_ops.onnx.operators.size_arithmetic import known
from tvm_ops.onnx.operators.slicing import sliced
from tvm_ops.onnx.registry import reads
from tvm_ops.onnx.values import Tensor, Value, channels_at, extents
from tvm_ops.problem.grid_sample import LONGEST_AXIS
from tvm_ops.problem.sizes import Extent


@reads("GridSample")
def _grid_sample(
    builder: Builder, x: Value, grid: Value, *, align_corners: int = 0,
    mode: Literal["nearest", "linear", "bilinear", "cubic", "bicubic"] = "linear",
    padding_mode: Literal["zeros", "border", "reflection"] = "zeros",
) -> Tensor:  # fmt: skip
    if x.ndim < 3 or grid.ndim != x.ndim:
        raise ValueError(f"both inputs must have the same three or more axes, not {x.ndim} and {grid.ndim}")
    if x.ndim > 5:
        raise Unsupported(f"{x.ndim - 2} spatial axes")
    builder.require(grid.shape[-1], x.ndim - 2, "the grid needs a coordinate for each axis", equal=True)
    builder.agreed([x.shape[0], grid.shape[0]], 0)
    for size in x.shape[2:]:
        builder.require(size, LONGEST_AXIS, "an axis is too long for coordinates in float32")
    coordinates = builder.volume(
        reshaped(grid, (*grid.shape[:-1], x.ndim - 2)), channels_at(x.ndim - 1, x.ndim)
    )
    operator = GridSampling(mode.removeprefix("bi"), padding_mode, bool(align_corners))
    return builder.applied_in(channels_at(1, x.ndim), operator, x, coordinates)


def _centres(builder: Builder, size: Extent, align_corners: int) -> Value:
    """Of an axis's cells, from -1 to 1."""
    cells, length = (
        builder.tensor(arange(builder, size)),
        computed_sizes(builder, known([size], ()), "float32"),
    )
    text = (
        "x0 float32 2 mul x1 1 sub 1 max div 1 sub"
        if align_corners
        else "x0 float32 2 mul 1 add x1 div 1 sub"
    )
    return calculated(builder, text, cells, length)


@reads("AffineGrid")
def _affine_grid(builder: Builder, theta: Value, size: Value, *, align_corners: int = 0) -> Value:
    sizes = extents(size, "a size")
    rank = len(sizes) - 2
    if rank not in (2, 3) or theta.ndim != 3:
        raise ValueError(f"it needs a matrix for each item and 4 or 5 sizes, not {len(sizes)}")
    for given, wanted in zip(theta.shape, (sizes[0], rank, rank + 1), strict=True):
        builder.require(given, wanted, "its matrices do not fit its size", equal=True)
    *columns, shift = (
        reshaped(sliced(builder, builder.tensor(theta), {2: (at, 1, 1)}), (theta.shape[0], *[1] * rank, rank))
        for at in range(rank + 1)
    )
    centres = (
        reshaped(_centres(builder, cells, align_corners), (cells, *[1] * (1 + at)))
        for at, cells in enumerate(reversed(sizes[2:]))
    )
    text = "x0" + "".join(f" x{1 + at} x{1 + rank + at} mul add" for at in range(rank))
    return calculated(builder, text, shift, *columns, *centres)
