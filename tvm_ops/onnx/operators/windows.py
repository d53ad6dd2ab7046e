"""Convolution, deconvolution and pooling."""

import functools
import math
from typing import Any, Literal

from tvm_ops.graph.convolution import Convolution
from tvm_ops.graph.movement import Padding
from tvm_ops.graph.network import PLANAR
from tvm_ops.graph.pooling import MaxIndices, WindowPooling
from tvm_ops.graph.rearrangement import Loop, Rearrangement
from tvm_ops.onnx.building import Builder
from tvm_ops.onnx.errors import Unsupported
from tvm_ops.onnx.operators.formulas import calculated, converted
from tvm_ops.onnx.operators.ranges import arange, computed_sizes
from tvm_ops.onnx.operators.reshaping import reshaped
from tvm_ops.onnx.operators.size_arithmetic import known
from tvm_ops.onnx.registry import completes, reads
from tvm_ops.onnx.values import Extents, Origin, Tensor, Value, channels_at, constant
from tvm_ops.problem.arguments import MAX_STEP, MAX_WINDOW
from tvm_ops.problem.axes import in_3d
from tvm_ops.problem.sizes import Extent, ceil_div, divides, is_open, larger

AutoPad = Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]
_MOST_TAPS = 2**20  # of a pooling window
_EACH_CELL = WindowPooling("max", (1, 1, 1), (1, 1, 1))
_LARGE_EMBEDDING = 256  # filters, and cells of a patch


class _Window:
    """A node's options on three axes, and its input as a volume."""

    is_copied = False  # into a larger volume, with its padding

    def __init__(
        self, builder: Builder, x: Value, kernel: Any, strides: Any, dilations: Any, pads: Any
    ) -> None:
        if x.ndim < 3:
            raise ValueError(f"its input must have a batch, channels and a spatial axis, not {x.ndim} axes")
        if x.ndim > 5:
            raise Unsupported(f"{x.ndim - 2} spatial axes")
        self._builder, self.rank, self._axis_map = builder, x.ndim - 2, channels_at(1, x.ndim)
        self._x, self.size = builder.laid_out(x, self._axis_map), in_3d(x.shape[2:], 1)
        self.kernel = self.per_axis("the kernel", kernel, 1, MAX_WINDOW)
        self.stride = self.per_axis("strides", strides, 1, MAX_STEP)
        self.dilation = self.per_axis("dilations", dilations, 1, MAX_STEP)
        self.reach = [(taps - 1) * gap + 1 for taps, gap in zip(self.kernel, self.dilation, strict=True)]
        self.before = self.per_axis("each half of pads", pads and pads[: len(pads) // 2], 0, MAX_WINDOW)
        self.after = self.per_axis("each half of pads", pads and pads[len(pads) // 2 :], 0, MAX_WINDOW)

    def per_axis(self, name: str, given: Any, least: int, most: int) -> Any:
        if given is not None and (len(given) != self.rank or not least <= min(given) <= max(given) <= most):
            raise ValueError(f"{name} must be {self.rank} numbers from {least} to {most}, not {given!s:.80}")
        return in_3d(tuple(given or ()), least)

    def pad_as(self, auto_pad: AutoPad, fill: float | None) -> None:
        """For a sliding window, to which padding is as good as cells that hold `fill`."""
        if auto_pad == "VALID":
            self.before = self.after = (0, 0, 0)
        elif auto_pad != "NOTSET":
            pads = map(functools.partial(_same, auto_pad), self.size, self.reach, self.stride)
            self.before, self.after = zip(*pads, strict=True)
        if any(map(is_open, self.before)):  # which a kernel's padding cannot be
            if fill is None:
                raise Unsupported(f"auto_pad={auto_pad!r} on open sizes, if its padding is not counted")
            self._x = self.result(Padding(self.before, self.after, value=fill))
            self.before = self.after = (0, 0, 0)
            self.is_copied = True

    def gather_patches(self) -> None:
        """Makes the cells of each window, which must not overlap, the channels of one position."""
        (batch, channels, *_), axes = (shape := self._builder.shape_of(self._x.value)), (2, 3, 4)
        taps = tuple(map(Loop, axes, (1, 1, 1), self.kernel))
        positions = (
            (Loop(axis, step, shape[axis] // step),) for axis, step in zip(axes, self.kernel, strict=True)
        )
        loops = ((Loop(0, 1, batch),), (Loop(1, 1, channels), *taps), *positions)
        self._x = self.result(Rearrangement(loops, view=shape, layout=PLANAR))

    def result(self, operator: Any, *operands: int | None, dtype: str = "") -> Tensor:
        value = self._builder.add(operator, self._x.value, *operands, dtype=dtype)
        return self._builder.result(value, self._axis_map)


def _before(auto_pad: AutoPad, total: Extent) -> Extent:
    return total // 2 if auto_pad == "SAME_UPPER" else total - total // 2


def _same(auto_pad: AutoPad, size: Extent, reach: int, stride: int) -> tuple[Extent, Extent]:
    total = (ceil_div(size, stride) - 1) * stride + reach - size
    if reach < stride:  # else it is never negative, and the result's size stays a plain quotient
        total = larger(total, 0)
    if is_open(total):
        ends = {_before(auto_pad, max(reach - last, 0)) for last in (1, stride)[divides(stride, size) :]}
        if len(ends) == 1:  # then any padding after, up to the most, gives as many windows
            return (before := ends.pop()), reach - 1 - before
    return _before(auto_pad, total), total - _before(auto_pad, total)


def _weight(builder: Builder, weight: Value, x: Value, kernel_shape: list[int] | None, group: int) -> int:
    array = constant(weight, "a weight")
    if array.ndim != x.ndim or kernel_shape not in (None, list(array.shape[2:])) or group < 1:
        raise ValueError(
            f"a weight of shape {array.shape} does not fit an input of {x.ndim} axes, "
            f"kernel_shape {kernel_shape!s:.80} and group {group}"
        )
    return builder.stored(array, (*array.shape[:2], *in_3d(array.shape[2:], 1)), "OIDHW")


def _precision(builder: Builder) -> str:
    return "half" if builder.types[0] == "float16" else "single"


def _embeds_patches(operator: Convolution, weight: Extents, channels: Extent) -> bool:
    """As a transformer's first layer does. A copy and a linear layer then take little over half as long."""
    tiles = operator == Convolution(weight[2:], precision=operator.precision)
    is_large = min(weight[0], math.prod(weight[2:])) >= _LARGE_EMBEDDING
    return tiles and is_large and weight[1] == channels


@reads("Conv")
def conv(
    builder: Builder, x: Value, weight: Value, bias: Value | None = None, *, auto_pad: AutoPad = "NOTSET",
    dilations: list[int] | None = None, group: int = 1, kernel_shape: list[int] | None = None,
    pads: list[int] | None = None, strides: list[int] | None = None,
) -> Tensor:  # fmt: skip
    stored = _weight(builder, weight, x, kernel_shape, group)
    window = _Window(builder, x, weight.shape[2:], strides, dilations, pads)
    window.pad_as(auto_pad, 0.0)
    options = (window.stride, window.before, window.after, window.dilation, group)
    operator = Convolution(*options, precision=_precision(builder))
    if _embeds_patches(operator, builder.shape_of(stored), x.shape[1]):
        window.gather_patches()
        matrix = (weight.shape[0], math.prod(weight.shape[1:]), 1, 1, 1)
        stored = builder.stored(constant(weight, "a weight"), matrix, "OIDHW")
        operator = Convolution()
    return window.result(operator, stored, builder.vector(bias, "a bias"))


@reads("ConvTranspose")
def _conv_transpose(
    builder: Builder, x: Value, weight: Value, bias: Value | None = None, *, auto_pad: AutoPad = "NOTSET",
    dilations: list[int] | None = None, group: int = 1, kernel_shape: list[int] | None = None,
    output_padding: list[int] | None = None, output_shape: list[int] | None = None,
    pads: list[int] | None = None, strides: list[int] | None = None,
) -> Tensor:  # fmt: skip
    stored = _weight(builder, weight, x, kernel_shape, group)
    window = _Window(builder, x, weight.shape[2:], strides, dilations, None if auto_pad == "VALID" else pads)
    extra = window.per_axis("output_padding", output_padding, 0, MAX_STEP)
    before, after = list(window.before), list(window.after)
    if output_shape is not None or auto_pad.startswith("SAME"):
        wanted = output_shape and window.per_axis("output_shape", output_shape[-window.rank :], 1, MAX_WINDOW)
        for axis, (size, stride) in enumerate(zip(window.size, window.stride, strict=True)):
            whole = (size - 1) * stride + window.reach[axis] + extra[axis]
            total = whole - (wanted[axis] if wanted else size * stride)
            if is_open(total):
                raise Unsupported("output_shape on open sizes")
            before[axis] = _before(auto_pad, max(total, 0))
            after[axis] = total - before[axis]
    dropped: Any = tuple(before), tuple(cells - kept for cells, kept in zip(after, extra, strict=True))
    options = (window.stride, dropped[0], dropped[1], window.dilation, group)
    operator = Convolution(*options, transposed=True, precision=_precision(builder))
    return window.result(operator, stored, builder.vector(bias, "a bias"))


@reads(MaxPool="max", AveragePool="avg", LpPool="lp")
def _pool(
    kind: Any, builder: Builder, x: Value, *, kernel_shape: list[int], auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0, count_include_pad: int = 0, dilations: list[int] | None = None, p: int = 2,
    pads: list[int] | None = None, storage_order: int = 0, strides: list[int] | None = None,
) -> Tensor | list[Tensor]:  # fmt: skip
    dtype = builder.dtype_of(x)
    x = converted(builder, x, "float32") if kind == "max" and dtype in ("int8", "uint8") else x
    window = _Window(builder, x, kernel_shape, strides, dilations, pads)
    if math.prod(window.kernel) > _MOST_TAPS or p < 1:
        raise ValueError(f"a window has at most {_MOST_TAPS} taps and p >= 1, not {window.kernel} and p={p}")
    if any(
        max(ends) >= reach for *ends, reach in zip(window.before, window.after, window.reach, strict=True)
    ):
        raise ValueError(f"pads {pads} must be smaller than the window")
    window.pad_as(auto_pad, {"max": -math.inf, "lp": 0.0}.get(kind, 0.0 if count_include_pad else None))
    operator = WindowPooling(
        kind, window.kernel, window.stride, window.before, window.after, window.dilation,
        ceil_mode=bool(ceil_mode) and auto_pad == "NOTSET",  # the specification's other sizes ignore it
        counts_padding=kind == "avg" and bool(count_include_pad),
        power=float(p) if kind == "lp" else None,
    )  # fmt: skip
    y = builder.tensor(converted(builder, window.result(operator), dtype))
    has_indices = kind == "max" and builder.results > 1 and not window.is_copied
    return [y, _indices(builder, window, operator, storage_order)] if has_indices else y


def _indices(builder: Builder, window: _Window, pooling: WindowPooling, storage_order: int) -> Tensor:
    """Into the whole tensor, whose spatial axes are reversed if there is a `storage_order`."""
    places = window.result(MaxIndices(pooling), dtype="int64")
    if storage_order:
        depth, height, width = (computed_sizes(builder, known([n], ()), "int64") for n in window.size)
        text = "x0 x3 mod x2 mul x0 x3 div x2 mod add x1 mul x0 x3 div x2 div add"
        places = calculated(builder, text, places, depth, height, width)
    starts = arange(builder, math.prod(places.shape[:2]), 0, math.prod(window.size))
    builder.shared.add(places.value)
    indices = calculated(
        builder, "x0 x1 add", places, reshaped(starts, (*places.shape[:2], *[1] * window.rank))
    )
    builder.origins[indices] = Origin("MaxPool.indices", (places,), {"size": window.size, "pooling": pooling})
    return indices


@completes("Sub")
def _indices_by_channel(builder: Builder, first: Value, second: Value) -> Tensor | None:
    """PyTorch counts from each channel's start, which it finds as the first index of windows of one cell."""
    whole, slices = builder.crops.get(second, (second, {})) if isinstance(second, Tensor) else (second, {})
    pooled, cells = builder.origin(first), builder.origin(whole)
    if pooled.operator == cells.operator == "MaxPool.indices" and first.shape[:2] == second.shape[:2]:
        firsts = slices == dict.fromkeys(range(2, first.ndim), (0, 1, 1)) and first.ndim == second.ndim
        if firsts and cells.attributes == pooled.attributes | {"pooling": _EACH_CELL}:
            return builder.tensor(pooled.inputs[0])
    return None
