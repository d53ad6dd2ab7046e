"""The length that a scale gives an axis. The product is rounded before its fraction is dropped.

So 160 cells by float32's 0.9, which is a little less than 0.9, make 144.
"""

import functools
import math
from fractions import Fraction

import numpy as np

from tvm_ops.problem.sizes import Extent, is_open, smaller

_MOST_DENOMINATOR = 1000
_LONGEST = 2**20  # on a longer open axis, a product is rounded as it is at this length


def as_written(scale: float) -> Fraction:
    """The simple fraction that was rounded to this float32, or else the float itself."""
    simple = Fraction(scale).limit_denominator(_MOST_DENOMINATOR)
    return simple if np.float32(float(simple)) == np.float32(scale) else Fraction(scale)


@functools.lru_cache(64)
def _rounds_like(fraction: Fraction, scale: float, dtype: str) -> bool:
    if fraction == scale and fraction.numerator * _LONGEST <= 2**24:  # no product needs rounding
        return True
    sizes = np.arange(_LONGEST)
    products = (sizes.astype(dtype) * np.array(scale, dtype)).astype(np.int64)
    return bool((products == sizes * fraction.numerator // fraction.denominator).all())


def scaled_size(size: Extent, scale: float, dtype: str) -> Extent:
    if not is_open(size):
        return int(np.array(size, dtype) * np.array(scale, dtype))
    exact, simple = Fraction(scale), as_written(scale)
    above, below = simple.as_integer_ratio()
    if _rounds_like(simple, scale, dtype):
        return size * above // below
    # A product rounds up to a whole number from half a unit in its last place below, and that doubles
    # with each power of two that it passes. Both corrections are counted in 1 / (below * unit).
    unit, digits = exact.denominator, np.finfo(dtype).nmant + 1
    correction, reached = size * int((exact - simple) * below * unit), 0
    for power in range(-1, math.ceil(math.log2(_LONGEST * scale))):
        half_place = math.floor(Fraction(2) ** (power - digits) * below * unit)
        correction += (half_place - reached) * smaller(size // (2 ** Fraction(power) // exact + 1), 1)
        reached = half_place
    return (size * above + correction // unit) // below
