"""How a kernel tells its caller that the result must not be used."""

from tvm import tirx

from tvm_ops.kernels.stages.axes import memory
from tvm_ops.kernels.stages.markers import Expr, all_of, dtype_of, put
from tvm_ops.problem.status import Status

STATUS = "status"
_word = memory(STATUS, {"word": 1}, "int32")


def report(status: Status, where: Expr) -> Expr:
    """A put, to add to a result stage's others."""
    return put(_word(word=0), tirx.const(int(status), "int32"), where)


def report_non_finite(value: Expr, valid: Expr = True) -> Expr:
    # Tested on the bits, because the simplifier rewrites float comparisons as if NaN did not exist.
    bits, exponent = ("int64", 0x7FF << 52) if dtype_of(value) == "float64" else ("int32", 0xFF << 23)
    mask = tirx.IntImm(bits, exponent)
    return report(Status.NON_FINITE, all_of(valid, tirx.EQ(tirx.reinterpret(bits, value) & mask, mask)))
