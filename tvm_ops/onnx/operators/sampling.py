"""GridSample."""

from typing import Literal

from tvm_ops.graph.sampling import GridSampling
from tvm_ops.onnx.building import Builder
from tvm_ops.onnx.errors import Unsupported
from tvm_ops.onnx.operators.reshaping import reshaped
from tvm_ops.onnx.registry import reads
from tvm_ops.onnx.values import Tensor, Value, channels_at
from tvm_ops.problem.grid_sample import LONGEST_AXIS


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
