"""Convolution and deconvolution as nodes."""

import functools
import itertools
from dataclasses import dataclass
from typing import Any

from tvm_ops.graph.lowering import Lowering, Operator
from tvm_ops.graph.network import CHANNELS_LAST, Fusion, Shape, Triple, check_per_channel
from tvm_ops.problem.base import Axis, Operand
from tvm_ops.problem.conv import Conv, in_precision
from tvm_ops.problem.fusion import Epilogue, Prologue
from tvm_ops.problem.sizes import surely
from tvm_ops.runtime.program import Buffer


@dataclass(frozen=True)
class Convolution(Operator):
    """Of x, a weight and an optional bias. The weight is [filters, channels // groups, *kernel], or
    [channels, filters // groups, *kernel] if `transposed`, and its layout calls those two axes O and I.

    `before` and `after` are zero padding, or the cells that a deconvolution drops. Output padding is a
    smaller `after`, which may be negative.
    """

    stride: Triple = (1, 1, 1)
    before: Triple = (0, 0, 0)
    after: Triple = (0, 0, 0)
    dilation: Triple = (1, 1, 1)
    groups: int = 1
    transposed: bool = False
    algorithm: str = "auto"
    precision: str = "single"
    changes_layout = True

    def shape(self, x: Shape, weight: Shape, bias: Shape | None = None) -> Shape:
        channels, filters = weight[1] * self.groups, weight[0]
        if self.transposed:
            channels, filters = filters, channels
        if x[1] != channels or weight[0] % self.groups:
            raise ValueError(
                f"a weight of shape {weight} in {self.groups} groups cannot take {x[1]} channels"
            )
        check_per_channel(filters, bias=bias)
        size = []
        rows = zip(x[2:], weight[2:], self.stride, self.dilation, self.before, self.after, strict=True)
        for cells, taps, step, gap, before, after in rows:
            spare = (taps - 1) * gap - before - after
            size.append(
                (cells - 1) * step + spare + 1 if self.transposed else (cells - spare - 1) // step + 1
            )
            if surely(size[-1], 0):
                raise ValueError(f"a kernel of {weight[2:]} leaves nothing of a volume of {x[2:]}")
        return (x[0], filters, *size)

    def problem(self, x: Any, weight: Any, y: Any, **fused: Any) -> Conv:
        """From anything with the shape, dtype and layout of each operand."""
        if self.transposed:
            x, y = y, x
        columns = (x.shape[2:], y.shape[2:], weight.shape[2:], self.stride, self.dilation, self.before)
        axes: Any = tuple(map(Axis, *columns))
        problem = Conv(
            "data" if self.transposed else "forward", x.shape[0], x.shape[1], y.shape[1], axes, self.groups,
            x_layout=x.layout, y_layout=y.layout, weight_layout=_first_order(weight.layout, weight.shape),
            x_dtype=x.dtype, y_dtype=y.dtype, weight_dtype=weight.dtype, **fused,
        )  # fmt: skip
        return in_precision(problem, self.precision)

    def lower(self, into: Lowering, fusion: Fusion) -> Buffer:
        node = fusion.head
        (source, weight), bias = node.inputs[:2], (*node.inputs, None)[2]
        sources = into.sources(source) if into.is_in_prologue(source) else []
        first, *others = [each for read in sources for each in read.buffers] or [into.stored(source)]
        x = Operand("x", into.nodes[source].shape, node.dtype, CHANNELS_LAST) if sources else first.operand
        ending = []
        if fusion.folded:
            ending = fusion.folded.operator.folded(into, fusion.folded, bias)
        elif bias is not None:
            ending = [into.vector(bias, node.shape[1], node.dtype)]
        shift, scaled = node.dtype if ending else None, bool(fusion.folded)
        epilogue = Epilogue(shift, scaled, fusion.fixed_activation, fusion.residual, fusion.moment_groups)
        layout = CHANNELS_LAST if fusion.moment_groups else into.best_layout(fusion)
        if fusion.added is not None:
            ending.append(into.volume(fusion.added))
            layout = ending[-1].operand.layout
        wide = sources or fusion.moment_groups or fusion.added is not None
        y = Operand("y", node.shape, node.dtype if wide else into.best_dtype(fusion), layout)
        prologue, taps = Prologue(tuple(each.part for each in sources)), into.stored(weight)
        problem = self.problem(x, taps.operand, y, prologue=prologue, epilogue=epilogue)
        result, *moments = into.step(
            problem, first, taps, *ending, *others, algorithm=self.algorithm, loads=sources
        )
        if moments:
            into.moments[fusion.result] = (fusion.moment_groups, moments[0], moments[1])
        return result


@functools.lru_cache(1024)
def _first_order(order: str, shape: Shape) -> str:
    """Of the orders that differ only in unit axes, always the same one, so that they share kernels."""
    order = order.replace("N", "O").replace("C", "I")  # a weight that the network computes is a volume
    long = {letter for letter, extent in zip("OIDHW", shape, strict=True) if extent > 1}
    wanted = [letter for letter in order if letter in long]
    orders = map("".join, itertools.permutations("OIDHW"))
    return next(each for each in orders if [letter for letter in each if letter in long] == wanted)
