"""Where each cell of a resized axis comes from. A first launch tabulates that, for the sizes of the call."""

import numpy as np
from tvm import sym, te, tirx

from tvm_ops.kernels.stages.axes import At, Stage, memory, stage
from tvm_ops.kernels.stages.markers import Expr, index, only_if, put
from tvm_ops.problem.resize import TIE, Resize
from tvm_ops.problem.sizes import Extent


def _real(value: Expr) -> Expr:
    return tirx.const(value, "float64") if isinstance(value, float) else index(value).astype("float64")


def _single(value: Expr) -> Expr:
    """TVM would fold the cast of a constant without rounding it."""
    if isinstance(known := sym.Analyzer().simplify(value), tirx.FloatImm):
        return _real(float(np.float32(known.value)))
    return value.astype("float32").astype("float64")


def _coordinate(problem: Resize, axis: int, cell: Expr) -> Expr:
    """Dividing last keeps a tie between two cells exact."""
    size, out, scale = _real(problem.size[axis]), _real(problem.out[axis]), float(problem.scales[axis])
    one, kind = _real(1.0), problem.coordinates
    above, below = (one, _real(scale)) if scale else (size, out)
    if kind == "align_corners":
        length = size * below if scale and not problem.single else out
        above, below = size - one, tirx.Select(one < length, length - one, one)
    half = _real(0.5 if "half_pixel" in kind else 0.0)
    if problem.single:
        scaled = _single((_real(cell) + half) * _single(above / below))
    else:
        scaled = (_real(cell) + half) * above / below
    found = scaled - half
    if kind == "half_pixel_symmetric" and scale:
        found += (size - out / below) * half
    if kind == "pytorch_half_pixel":
        found = tirx.Select(one < out, found, _real(0.0))
    if problem.single and problem.mode == "linear":  # PyTorch then copies, whatever the scale
        found = tirx.Select(tirx.EQ(size, out), _real(cell), found)
    return tirx.min(tirx.max(found, _real(0.0)), size - one)


def _onnx_runtime_coordinate(problem: Resize, axis: int, cell: Expr) -> Expr:
    size, out, kind = _real(problem.size[axis]), _real(problem.out[axis]), problem.coordinates
    zero, half, one, place = _real(0.0), _real(0.5), _real(1.0), _real(cell)
    scale = _single(_real(float(problem.scales[axis])) if problem.scales[axis] else out / size)
    if kind == "asymmetric":
        found = place / scale
    elif kind == "align_corners":
        found = _single(place * (size - one)) / tirx.max(out - one, one)
    elif kind == "half_pixel_symmetric":
        offset = _single(size * half * _single(one - _single(out / _single(scale * size))))
        found = offset + (place + half) / scale - half
    else:
        found = _single((place + half) / scale) - half
    if kind == "pytorch_half_pixel":
        found = tirx.Select(one < out, found, zero)
    changes = sum(tirx.abs(_real(a) - _real(b)) for a, b in zip(problem.size, problem.out, strict=True))
    return tirx.min(tirx.max(tirx.Select(changes < half, place, _single(found)), zero), size - one)


def _rounded(problem: Resize, coordinate: Expr) -> Expr:
    mode, half = problem.mode, _real(0.5 + TIE * problem.onnx_runtime)
    if mode == "round_prefer_floor":
        return tirx.ceil(coordinate - half)
    if mode == "round_prefer_ceil":
        return tirx.floor(coordinate + half)
    return tirx.ceil(coordinate) if mode == "ceil" else tirx.floor(coordinate)


class Table:
    """Of one axis. A cell of y blends the cell `low` of x with, if there are two `taps`, the one after it."""

    def __init__(self, problem: Resize, axis: int, spare: Extent, dtype: str) -> None:
        """It may be asked about cells up to `spare` past the end of x or y."""
        self.size, self.out, self.taps = problem.size[axis], problem.out[axis], problem.taps[axis]
        name, outs, cells = "dhw"[axis], self.out + spare, self.size + spare + 1
        self._lows = memory(f"lows_{name}", {"cell": outs}, "int32")
        self._shares = memory(f"shares_{name}", {"cell": outs}, dtype)
        self._firsts = memory(f"firsts_{name}", {"cell": cells}, "int32")

        def sources(at: At) -> Expr:
            find = (
                _onnx_runtime_coordinate if problem.onnx_runtime and not problem.keeps(axis) else _coordinate
            )
            coordinate = find(problem, axis, te.min(at.cell, index(self.out - 1)))
            low = _rounded(problem, coordinate)
            share = (coordinate - low).astype(dtype)
            return put(self._lows(at), low.astype("int32")) + put(self._shares(at), share)

        def firsts(at: At) -> Expr:
            begin = tirx.Select(at.cell > 0, self.low(te.max(at.cell - 1, 0)) + 1, index(0))
            end = tirx.Select(at.cell < index(self.out), self.low(at.cell) + 1, index(cells))
            cell = begin + at.step
            return only_if(cell < end, put(self._firsts(cell=cell), at.cell.astype("int32")))

        self.stages: list[Stage] = [
            stage(f"find_lows_{name}", {"cell": outs}, sources),
            stage(f"find_firsts_{name}", {"cell": self.out + 1, "step": cells}, firsts),
        ]

    def low(self, out: Expr) -> Expr:
        return self._lows(cell=out).astype("int64")

    def first(self, cell: Expr) -> Expr:
        """The first cell of y whose `low` is at least this one, or else the end of y."""
        return self._firsts(cell=cell).astype("int64")

    def readers(self, cell: Expr) -> tuple[Expr, Expr]:
        """The first cell of y that reads this one of x, and the end of those that do."""
        return self.first(te.max(cell - (self.taps - 1), 0)), self.first(cell + 1)

    def tap(self, out: Expr, tap: int) -> Expr:
        return te.min(self.low(out) + 1, index(self.size - 1)) if tap else self.low(out)

    def blended(self, out: Expr, taps: list[Expr]) -> Expr:
        if len(taps) == 1:
            return taps[0]
        share = self._shares(cell=out)
        return taps[0] * (1 - share) + taps[1] * share

    def weighted(self, out: Expr, cell: Expr, value: Expr) -> Expr:
        """The value, times the share that this cell of x has in one of its readers."""
        share = self._shares(cell=out)
        return value if self.taps == 1 else value * tirx.Select(self.low(out) < cell, share, 1 - share)
