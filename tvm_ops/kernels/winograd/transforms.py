"""Winograd's matrices for one axis: outputs = A ((G taps) * (B cells)).

A stride splits an axis into several short correlations, one for each phase. Their matrices are stacked,
so strided convolutions, deconvolutions and untransformed axes all take the same form.
"""

import functools
import math
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from tvm_ops.kernels.conv.geometry import Sweep
from tvm_ops.problem.sizes import Extent, ceil_div

# Interpolation points, by their number with infinity. Pairs of opposite sign share their sums, and
# magnitudes near one keep the rounding error low.
_POINTS = {
    3: "0 1",
    4: "0 1 -1",
    5: "3/8 -3/8 5/4 -5/4",
    6: "0 2/3 -2/3 3/2 -3/2",
    7: "1/4 -1/4 7/8 -7/8 7/4 -7/4",
    8: "0 1 -1 1/2 -1/2 2 -2",
}
_WHOLE_POINTS = _POINTS | {5: "0 1 -1 2", 6: "0 1 -1 2 -2"}  # integer sums have no rounding error to keep low
_MAX_POINTS = 16  # on one axis: a transform is unrolled, and must about fit the registers
_MAX_CELLS = 24


@functools.cache
def toom_cook(outputs: int, taps: int, whole: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A, G and B of F(outputs, taps)."""
    if outputs == 1:
        return np.ones((1, taps)), np.eye(taps), np.eye(taps)
    if taps == 1:
        return np.eye(outputs), np.ones((outputs, 1)), np.eye(outputs)
    # In fractions, so that entries that should be equal, or zero, are exactly that.
    points = [Fraction(point) for point in (_WHOLE_POINTS if whole else _POINTS)[outputs + taps - 1].split()]

    def evaluation(terms: int) -> np.ndarray:
        return np.array(
            [*([point**power for power in range(terms)] for point in points), [0] * (terms - 1) + [1]]
        )

    def with_roots(roots: list[Fraction]) -> list[Fraction]:
        coefficients, zero = [Fraction(1)], Fraction(0)
        for root in roots:
            pairs = zip([zero, *coefficients], [*coefficients, zero], strict=True)
            coefficients = [lower - root * same for lower, same in pairs]
        return coefficients

    # Lagrange's polynomials are left monic, which saves B a multiplication. G, used once, takes the divisors.
    others = [[other for other in points if other != point] for point in points]
    cells = [*([*with_roots(roots), 0] for roots in others), with_roots(points)]
    divisors = [
        *([math.prod(point - root for root in roots)] for point, roots in zip(points, others, strict=True)),
        [1],
    ]
    return (
        evaluation(outputs).T.astype(float),
        (evaluation(taps) / divisors).astype(float),
        np.array(cells, float),
    )


@dataclass(frozen=True, eq=False)
class Transform:
    """A tile reads B's columns from `first` on and writes A's rows, both `spread` cells apart.

    Where several products only ever enter the outputs as their sum, they are `folds` of one point and are
    summed along with the channels: row point * folds + fold of G and B goes with column `point` of A.
    """

    a: np.ndarray
    g: np.ndarray
    b: np.ndarray
    first: int
    advance: int  # source cells from one tile to the next
    spread: int  # the dilation: each of its phases is tiled by itself
    tiles: Extent

    @property
    def outputs(self) -> int:
        return len(self.a)

    @property
    def points(self) -> int:
        return int(self.a.shape[1])

    @property
    def folds(self) -> int:
        return len(self.b) // self.points

    @functools.cached_property
    def denominator(self) -> int:
        """What makes G whole, for exact integer sums, or zero if A or B is not whole."""
        exact = [
            scale
            for scale in (1, 2, 6, 24)
            if all(np.allclose(m, m.round()) for m in (self.a, self.b, self.g * scale))
        ]
        return min(exact, default=0)

    def _amplification(self, last: np.ndarray, other: np.ndarray) -> float:
        """Rounding error over that of the direct sum, for uncorrelated data, in the worst output."""
        variances = last.T**2 @ ((other**2).sum(1) * (self.b**2).sum(1))
        direct = (np.einsum("po,pt,pc->otc", last, other, self.b) ** 2).sum((1, 2))
        return float(np.sqrt(variances.max() / direct.max()))

    @functools.cached_property
    def gather_error(self) -> float:
        return self._amplification(self.a.T.repeat(self.folds, 0), self.g)

    @functools.cached_property
    def gradient_error(self) -> float:
        return self._amplification(self.g, self.a.T.repeat(self.folds, 0))


def _correlations(sweep: Sweep, spread: int, even: bool) -> list[tuple[int, int, list[int]]]:
    """Each phase as (first output, first cell, kernel indices). -1 is a zero that evens the lengths."""
    if sweep.transposed:
        phases = [(phase, sweep.taps_of(phase)[::-1]) for phase in range(sweep.phases)]
        return [
            (
                phase,
                (sweep.first(phase) + js[0] * sweep.spacing - sweep.extremes[0]) // spread,
                [sweep.tap(phase, j) for j in js],
            )
            for phase, js in phases
            if js
        ]
    groups = [list(range(phase, sweep.taps, sweep.step)) for phase in range(min(sweep.step, sweep.taps))]
    return [(0, taps[0], taps + [-1] * (len(groups[0]) - len(taps)) * even) for taps in groups]


@functools.lru_cache(maxsize=1024)
def transform_of(sweep: Sweep, tile: int, even: bool = False, whole: bool = False) -> Transform | None:
    """For `tile` positions at a time, or None if that takes too many points. `whole` is for integers."""
    if sweep.axis.kernel > _MAX_POINTS:
        return None
    spread = sweep.spread
    correlations = _correlations(sweep, spread, even)
    counts = [tile + len(taps) - 1 for *_, taps in correlations]
    span = max(
        cell + (count - 1) * sweep.step + 1 for (_, cell, _), count in zip(correlations, counts, strict=True)
    )
    if (
        (tile > 1 and max(counts) > max(_POINTS))
        or sum(counts) > _MAX_POINTS
        or max(span, tile * sweep.phases) > _MAX_CELLS
    ):
        return None
    products: dict[bytes, list[tuple[np.ndarray, np.ndarray, np.ndarray]]] = {}
    for output, cell, taps in correlations:
        small_a, small_g, small_b = toom_cook(tile, len(taps), whole)
        for point in range(len(small_b)):
            a, g, b = np.zeros(tile * sweep.phases), np.zeros(sweep.axis.kernel + 1), np.zeros(span)
            a[output :: sweep.phases] = small_a[:, point]
            g[taps] = small_g[point]
            b[cell :: sweep.step][: len(small_b)] = small_b[point]
            products.setdefault(a.tobytes(), []).append((a, g[:-1], b))
    folds = min(map(len, products.values()))
    folds = folds if all(len(group) == folds for group in products.values()) else 1
    listed = [product for group in products.values() for product in group]
    if folds == 1:  # in the order of their cells, which makes B the identity where it can be
        listed.sort(key=lambda product: int(np.flatnonzero(product[2])[0]))
    a, g, b = map(np.array, zip(*listed, strict=True))
    tiles = ceil_div(sweep.positions, tile * spread) * spread
    return Transform(a[::folds].T, g, b, sweep.extremes[0], tile * sweep.step, spread, tiles)


def is_identity(matrix: np.ndarray) -> bool:
    return bool(np.array_equal(matrix, np.eye(len(matrix))))
