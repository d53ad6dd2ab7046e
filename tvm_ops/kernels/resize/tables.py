"""Where each cell of a resized axis comes from. A first launch tabulates that, for the sizes of the call."""

import numpy as np
from tvm import sym, te, tirx

from tvm_ops.kernels.stages.axes import At, Stage, memory, own_memory, stage
from tvm_ops.kernels.stages.markers import Expr, dtype_of, index, only_if, put
from tvm_ops.problem.resize import BLENDED_TAPS, CENTRED, TIE, Resize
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
    found = scaled - half if kind in CENTRED else scaled
    if kind == "half_pixel_symmetric" and scale:
        found += (size - out / below) * half
    if kind == "pytorch_half_pixel":
        found = tirx.Select(one < out, found, _real(0.0))
    if problem.single and problem.mode == "linear":  # PyTorch then copies, whatever the scale
        found = tirx.Select(tirx.EQ(size, out), _real(cell), found)
    return found


def _onnx_runtime_coordinate(problem: Resize, axis: int, cell: Expr) -> Expr:
    size, out, kind = _real(problem.size[axis]), _real(problem.out[axis]), problem.coordinates
    zero, half, one, place = _real(0.0), _real(0.5), _real(1.0), _real(cell)
    scale = _single(_real(float(problem.scales[axis])) if problem.scales[axis] else out / size)
    if kind == "asymmetric":
        found = place / scale
    elif kind == "tf_half_pixel_for_nn":
        found = (place + half) / scale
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
    return tirx.Select(changes < half, place, _single(found))


def _rounded(problem: Resize, coordinate: Expr) -> Expr:
    mode, half = problem.mode, _real(0.5 + TIE * problem.onnx_runtime)
    if mode == "round_prefer_floor":
        return tirx.ceil(coordinate - half)
    if mode == "round_prefer_ceil":
        return tirx.floor(coordinate + half)
    return tirx.ceil(coordinate) if mode == "ceil" else tirx.floor(coordinate)


def cubic_weight(share: Expr, tap: int, a: float) -> Expr:
    """Of one of four neighbouring cells, at a place `share` of the way from the second to the third."""
    a, distance = tirx.const(a, dtype_of(share)), (share + 1, share, 1 - share, 2 - share)[tap]
    if tap in (1, 2):
        return ((a + 2) * distance - (a + 3)) * distance * distance + 1
    return (((distance - 5) * distance + 8) * distance - 4) * a


class Table:
    """Of one axis. A cell of y blends `taps` neighbouring cells of x, of which the first is `low`."""

    def __init__(self, problem: Resize, axis: int, spare: Extent, dtype: str) -> None:
        """It may be asked about cells up to `spare` past the end of x or y."""
        self.size, self.out, self.taps = problem.size[axis], problem.out[axis], problem.taps[axis]
        self._is_cubic = self.taps == BLENDED_TAPS["cubic"]
        name, outs, cells = "dhw"[axis], self.out + spare, self.size + spare + 1
        self._lows = memory(f"lows_{name}", {"cell": outs}, "int32")
        self._shares = memory(f"shares_{name}", {"tap": 4 if self._is_cubic else 1, "cell": outs}, dtype)
        self._firsts = memory(f"firsts_{name}", {"cell": cells}, "int32")
        places = own_memory(f"places_{name}", {"cell": outs}, "float64")

        def sources(at: At) -> Expr:
            find = _onnx_runtime_coordinate if problem.onnx_runtime else _coordinate
            cell = te.min(at.cell, index(self.out - 1))
            coordinate = _real(cell) if problem.keeps(axis) else find(problem, axis, cell)
            if problem.coordinates == "tf_half_pixel_for_nn" and problem.scales[axis] in (0, 1):
                # It would shift an axis whose open size happens to stay.
                coordinate = tirx.Select(tirx.EQ(index(self.size), index(self.out)), _real(cell), coordinate)
            beyond = float(self._is_cubic)
            return put(
                places(at), tirx.min(tirx.max(coordinate, _real(-beyond)), _real(self.size - 1) + beyond)
            )

        def lows(at: At) -> Expr:
            low = _rounded(problem, places(at))
            shares = [places(at) - low]
            if self._is_cubic:
                low, shares = (
                    low - 1,
                    [cubic_weight(shares[0], tap, problem.cubic_coefficient) for tap in range(4)],
                )
            if self._is_cubic and problem.exclude_outside:
                inside = [tirx.And(low + tap >= 0, low + tap < _real(self.size)) for tap in range(4)]
                kept = [tirx.Select(*pair, _real(0.0)) for pair in zip(inside, shares, strict=True)]
                shares = [share / sum(kept) for share in kept]
            puts = (put(self._shares(at, tap=tap), share.astype(dtype)) for tap, share in enumerate(shares))
            return sum(puts, put(self._lows(at), low.astype("int32")))

        def firsts(at: At) -> Expr:
            begin = tirx.Select(at.cell > 0, self.low(te.max(at.cell - 1, 0)) + 1, index(0))
            end = tirx.Select(at.cell < index(self.out), self.low(at.cell) + 1, index(cells))
            cell = begin + at.step
            return only_if(cell < end, put(self._firsts(cell=cell), at.cell.astype("int32")))

        self.stages: list[Stage] = [
            stage(f"find_places_{name}", {"cell": outs}, sources),
            stage(f"find_lows_{name}", {"cell": outs}, lows),
            stage(f"find_firsts_{name}", {"cell": self.out + 1, "step": cells}, firsts),
        ]

    def low(self, out: Expr) -> Expr:
        return self.tap(out, 0)

    def first(self, cell: Expr) -> Expr:
        """The first cell of y whose `low` is at least this one, or else the end of y."""
        return self._firsts(cell=cell).astype("int64")

    def readers(self, cell: Expr) -> tuple[Expr, Expr]:
        """The first cell of y that reads this one of x, and the end of those that do."""
        return self.first(te.max(cell - (self.taps - 1), 0)), self.first(cell + 1)

    def tap(self, out: Expr, tap: int) -> Expr:
        cell = self._lows(cell=out).astype("int64") + tap
        cell = te.max(cell, 0) if self._is_cubic else cell
        return te.min(cell, index(self.size - 1)) if tap else cell

    def blended(self, out: Expr, taps: list[Expr]) -> Expr:
        if len(taps) == 1:
            return taps[0]
        if self._is_cubic:
            return sum(value * self._shares(tap=tap, cell=out) for tap, value in enumerate(taps))
        share = self._shares(tap=0, cell=out)
        return taps[0] * (1 - share) + taps[1] * share

    def weighted(self, out: Expr, cell: Expr, value: Expr) -> Expr:
        """The value, times the share that this cell of x has in one of its readers."""
        share = self._shares(tap=0, cell=out)
        return value if self.taps == 1 else value * tirx.Select(self.low(out) < cell, share, 1 - share)
