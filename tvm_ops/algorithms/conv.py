"""The convolution algorithms."""

from tvm_ops.algorithms.direct import Depthwise, Direct, DirectRows, Literal
from tvm_ops.algorithms.winograd import Winograd

CONV_ALGORITHMS = (Direct(), DirectRows(), Depthwise(), Winograd(), Literal())
