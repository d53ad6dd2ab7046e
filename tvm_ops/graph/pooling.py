"""Pooling as nodes."""

from dataclasses import dataclass
from typing import Any, Literal

from tvm_ops.graph.lowering import Lowering, Operator
from tvm_ops.graph.network import Fusion, Shape, Triple
from tvm_ops.problem.base import Axis, Operand
from tvm_ops.problem.pool import AdaptivePool, Pool
from tvm_ops.problem.sizes import surely
from tvm_ops.runtime.program import Buffer


def _formats(x: Operand) -> dict[str, Any]:
    return {"layout": x.layout, "x_dtype": x.dtype, "y_dtype": x.dtype}


@dataclass(frozen=True)
class WindowPooling(Operator):
    """With `ceil_mode` a last window may pass the padding's end, but does not start in the padding."""

    kind: Literal["max", "avg", "lp"]
    kernel: Triple
    stride: Triple
    before: Triple = (0, 0, 0)
    after: Triple = (0, 0, 0)
    dilation: Triple = (1, 1, 1)
    ceil_mode: bool = False
    counts_padding: bool = False  # in an average's divisor
    divisor: int | None = None
    power: float | None = None

    def shape(self, x: Shape) -> Shape:
        size = []
        rows = zip(x[2:], self.kernel, self.stride, self.dilation, self.before, self.after, strict=True)
        for cells, taps, step, gap, before, after in rows:
            reach = (taps - 1) * gap + 1
            beyond = min(after + step - 1, reach - 1) if self.ceil_mode else after
            size.append((before + cells + beyond - reach) // step + 1)
            if surely(size[-1], 0):
                raise ValueError(f"a window of {self.kernel} leaves nothing of a volume of {x[2:]}")
        return (*x[:2], *size)

    def problem(self, x: Operand, shape: Shape) -> Pool:
        columns = (x.shape[2:], shape[2:], self.kernel, self.stride, self.dilation, self.before)
        axes: Any = tuple(map(Axis, *columns))
        counted = self.after if self.counts_padding and self.divisor is None else None
        return Pool(self.kind, shape[0], shape[1], axes, self.divisor, counted, self.power, **_formats(x))

    def lower(self, into: Lowering, fusion: Fusion) -> Buffer:
        x = into.volume(fusion.head.inputs[0])
        return into.step(self.problem(x.operand, fusion.head.shape), x)[0]


@dataclass(frozen=True)
class AdaptivePooling(Operator):
    """None in `size` keeps that axis. Global pooling has a size of (1, 1, 1)."""

    kind: Literal["max", "avg"]
    size: tuple[int | None, ...]

    def shape(self, x: Shape) -> Shape:
        return (*x[:2], *(cells if out is None else out for cells, out in zip(x[2:], self.size, strict=True)))

    def problem(self, x: Operand, shape: Shape) -> AdaptivePool:
        sizes: Any = (x.shape[2:], shape[2:])
        return AdaptivePool(self.kind, shape[0], shape[1], *sizes, **_formats(x))

    def lower(self, into: Lowering, fusion: Fusion) -> Buffer:
        x = into.volume(fusion.head.inputs[0])
        return into.step(self.problem(x.operand, fusion.head.shape), x)[0]
