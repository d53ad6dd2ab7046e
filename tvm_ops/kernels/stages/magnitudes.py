"""Magnitudes of floats as their bits, which are ordered as they are, with NaN above infinity.

The simplifier rewrites comparisons of floats as if NaN did not exist, and `max` drops it.
"""

import numpy as np
from tvm import tirx

from tvm_ops.kernels.stages.elementary import Shared, expanded
from tvm_ops.kernels.stages.markers import Expr, dtype_of


def bits_type(dtype: str) -> str:
    return dtype.replace("float", "int")


def magnitude(value: Expr) -> Expr:
    bits = bits_type(dtype_of(value))
    return tirx.reinterpret(bits, value) & tirx.IntImm(bits, int(np.iinfo(bits).max))


def magnitude_of(number: float, dtype: str) -> Expr:
    return tirx.IntImm(bits_type(dtype), int(np.array(abs(number), dtype).view(bits_type(dtype))))


def is_not_finite(value: Expr) -> Expr:
    return magnitude(value) >= magnitude_of(np.inf, dtype_of(value))


@expanded
def largest_lane(shared: Shared, magnitudes: Expr) -> Expr:
    """In every lane of the vectorised loop, the largest of them."""
    if not shared.suffix:
        return magnitudes
    largest = tirx.call_llvm_pure_intrin(shared.real, "llvm.vector.reduce.smax", magnitudes)
    return tirx.Broadcast(largest, magnitudes.ty.dtype.lanes)
