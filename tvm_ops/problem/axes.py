"""From kernel, stride, dilation and padding to the axes of a problem."""

from typing import Any, TypeVar

from tvm_ops.problem.arguments import Padding, axis_letters
from tvm_ops.problem.base import CHANNEL_BLOCKS, Axis
from tvm_ops.problem.sizes import ceil_div, larger, smaller, surely

T = TypeVar("T")
Sizes = tuple[int, ...]


def in_3d(items: tuple[T, ...], unit: T) -> Any:
    """1D and 2D are 3D with leading unit axes."""
    return (unit,) * (3 - len(items)) + items


def pads(padding: Padding, index: int, same_total: int) -> tuple[int, int]:
    """Before and after on one axis. "same" puts the odd cell at the end."""
    if isinstance(padding, str):
        total = larger(same_total, 0)
        return total // 2, total - total // 2
    item = padding[index]
    return (item, item) if isinstance(item, int) else item


def sliding_axes(
    size: Sizes, kernel: Sizes, stride: Sizes, dilation: Sizes, padding: Padding, ceil_mode: bool = False
) -> tuple[tuple[Axis, ...], Sizes]:
    """The axes of a convolution or pooling, and the padding after each."""
    axes, afters = [], []
    for index, (cells, taps, step, gap) in enumerate(zip(size, kernel, stride, dilation, strict=True)):
        reach = (taps - 1) * gap + 1
        before, after = pads(padding, index, (ceil_div(cells, step) - 1) * step + reach - cells)
        room = before + cells + after - reach
        out = (ceil_div(room, step) if ceil_mode else room // step) + 1
        if ceil_mode:  # no window starts in the trailing padding
            out -= smaller(larger(out - ceil_div(before + cells, step), 0), 1)
        if surely(out, 0):
            raise ValueError(
                f"the output would be empty on axis {axis_letters(len(size))[index]}: the kernel spans "
                f"{reach} cells, and x has size {cells} with padding ({before}, {after})"
            )
        axes.append(Axis(cells, out, taps, step, gap, before))
        afters.append(after)
    return tuple(axes), tuple(afters)


def transposed_axes(
    size: Sizes, kernel: Sizes, stride: Sizes, dilation: Sizes, padding: Padding, output_padding: Sizes
) -> tuple[Axis, ...]:
    """The axes of the convolution whose input gradient is this deconvolution."""
    axes = []
    rows = zip(size, kernel, stride, dilation, output_padding, strict=True)
    for index, (cells, taps, step, gap, extra) in enumerate(rows):
        if extra >= max(step, gap):
            raise ValueError(
                f"output_padding must be smaller than stride {stride} or dilation {dilation}, "
                f"not {output_padding}"
            )
        reach = (taps - 1) * gap + 1
        before, after = pads(padding, index, reach - step)
        out = extra + (cells * step if padding == "same" else (cells - 1) * step + reach - before - after)
        if surely(out, 0):
            raise ValueError(
                f"the output would be empty on axis {axis_letters(len(size))[index]}: "
                f"padding ({before}, {after}) removes all of its {out + before + after} cells"
            )
        axes.append(Axis(out, cells, taps, step, gap, before))
    return tuple(axes)


def simplest_layout(layout: str, channels: int, *sizes: Sizes) -> str:
    """One name for the two plain layouts where they are the same in memory, so that they share kernels."""
    if layout in CHANNEL_BLOCKS:
        return layout
    if channels == 1:
        return "NCDHW"
    return "NDHWC" if all(edge == 1 for size in sizes for edge in size) else layout
