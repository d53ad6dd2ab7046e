"""How a kernel tells its caller that the result must not be used."""

from tvm import tirx

from tvm_ops.kernels.stages.axes import memory
from tvm_ops.kernels.stages.markers import Expr, put
from tvm_ops.problem.status import Status

STATUS = "status"
_word = memory(STATUS, {"word": 1}, "int32")


def report(status: Status, where: Expr) -> Expr:
    """A put, to add to a result stage's others."""
    return put(_word(word=0), tirx.const(int(status), "int32"), where)
